"""Golden runs: small, seeded studies in float32, run by the real planner and job scripts.

A stored result is reused while its job's settings, data and revisions are the same. golden.json
holds a sketch of each job's output under a hash of exactly those, so a known key with another
sketch means that users would keep a stale result. Each built-in component gets a case by itself.
After an edit to how this file runs or sketches a job, delete that job's line and `make release`.
"""

import json
import re
import shutil
import zlib
from collections import defaultdict
from contextlib import chdir, contextmanager
from functools import reduce
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from jobs import plan_study, run_jobs
from safetensors.numpy import load_file

from weatherproof import load_variation
from weatherproof.config.loading import merge_configs
from weatherproof.data.image_set import ImageSet
from weatherproof.pipeline.plan import variations
from weatherproof.pipeline.stages import STAGES
from weatherproof.registry import COMPONENTS
from weatherproof.runtime.syntax import hash_value
from weatherproof.schema.conditions import CURE_TSR
from weatherproof.variation.fitted import chain, context

GOLDEN = Path(__file__).with_name("golden.json")
PROJECTION_COUNT = 4
# The relative L2 error that another CPU's rounding may cause. A built-in variation model amplifies
# it, with Adam and by rounding to 8 bits, in its own job and in those downstream.
DEFAULT_TOLERANCE = 2.5e-3
VARIATION_TOLERANCE = 2e-2
VARIATION_NAMES = {entry.name for entry in COMPONENTS if entry.kind == "variations"}

# SGD, unlike Adam, does not amplify the rounding errors of small gradients.
SGD = {"optimiser": "sgd", "rate": 0.02}
BASE = {
    "study": "golden",
    "dataset": {"kind": "drawn"},
    "drawn": {"train": 56, "test": 28},
    "corruptions": ["snow"],
    "train_severities": [5],
    "seeds": [0],
    "methods": ["vanilla"],
    "variations": ["golden_components:Tint"],
    "cnn": {"width": 4, "hidden": 16},
    "resnet": {"width": 4},
    "overlay": {"iterations": 8, "batch_size": 8, "width": 4},
    "munit": {"iterations": 3, "width": 4, "blocks": 1, "mlp_width": 8},
    "training": {"epochs": 2, "batch_size": 16, **SGD},
    "search": {"samples": 3, "steps": 2, "step_size": 0.4},
    "at": {"steps": 3, "step_size": 0.04, "radius": 0.1},
    "evaluation": {"severities": [5]},
    "compute": {"threads": 1, "device": "cpu", "precision": "float32", "compile": False},
}
UNTRAINED = {"methods": ["pretrained"], "classifiers": ["golden_components:ConfidentNetwork"]}
TIMM = {"classifiers": ["timm/test_resnet.r160_in1k"], "dataset": {"size": 64}}
BATCH_NORM = {"classifiers": ["resnet"], "training": {"epochs": 1, "rate": 0.001}}
AUTO_PRIOR = {
    "dataset": {"validation": 0.25},
    "evaluation": {"adaptations": ["batchnorm"], "holdout_corruptions": ["haze"]},
    "batchnorm": {"prior": "auto", "batch_size": 8},
}
# These replace the values in any component's section that has such a field.
SECTION_VALUES = {"batch_size": 8, "effort": 0.01, "optimiser": "sgd", "rate": 0.1}
# Laid over a component's default case, or a case of its own.
CASE_SETTINGS = {
    "methods/pretrained": UNTRAINED,
    "classifiers/cnn": {
        "training": {"optimiser": "adamw", "rate": 0.003, "schedule": "one-cycle"}
        | {"label_smoothing": 0.1, "weight_decay": 0.05}
    },
    # Its gradients are large and ill-conditioned.
    "classifiers/timm": TIMM | {"training": {"epochs": 1, "rate": 1e-5}},
    "adaptations/batchnorm-site": BATCH_NORM | {"methods": ["vanilla"]},
    "datasets/drawn": {"dataset": {"path": None}, "corruptions": list(CURE_TSR)},
    "datasets/imagenet-c": UNTRAINED
    | {"dataset": {"path": "imagenet-c/corrupted", "clean": "imagenet-c/clean"}},
    "datasets/padded": {"dataset": {"kind": "folder", "path": "folder", "fit": "pad", "size": 16}},
    "datasets/imagecorruptions": {"corruptions": ["gaussian-noise", "contrast"]},
    "training/adadelta": {"training": {"optimiser": "adadelta", "rate": 0.3}},
    "training/augmented": {"training": {"augment": ["crop", "colour", "rotate", "flip"]}},
    "evaluation/trained-prior": BATCH_NORM | AUTO_PRIOR,
    "evaluation/pretrained-prior": UNTRAINED | AUTO_PRIOR,
    "evaluation/streams": UNTRAINED
    | {
        "corruptions": ["snow", "haze"],
        "evaluation": {"adaptations": ["tent"], "streams": ["continual", "mixed", "sorted"]},
        "tent": {"batch_size": 8, "rate": 0.01},
    },
}


def get_default_settings(entry):
    """Return the settings that select the registry's `entry`."""
    fields = entry.section.model_fields if entry.section else {}
    values = {name: value for name, value in SECTION_VALUES.items() if name in fields}
    section = (
        {entry.section.get_section_key(): values}
        if values and entry.section.get_section_key() not in BASE
        else {}
    )
    return {
        "datasets": {"dataset": {"kind": entry.name, "path": entry.name}},
        "classifiers": BATCH_NORM | {"classifiers": [entry.name]},
        "variations": {"variations": [entry.name], "methods": ["mda"]}
        | {"corruptions": ["darkening"], **section},
        "methods": {"methods": [entry.name]} | (TIMM if vars(entry).get("is_probe") else {}),
        "adaptations": UNTRAINED | {"evaluation": {"adaptations": [entry.name]}, **section},
    }[entry.kind]


DEFAULT_SETTINGS = {entry.id: get_default_settings(entry) for entry in COMPONENTS}
CASES = list(DEFAULT_SETTINGS | CASE_SETTINGS)


@contextmanager
def enter_study_directory(directory):
    """Work in `directory`, where cases share finished jobs, with the fits made reproducible."""
    if not (directory / "folder").exists():
        shutil.unpack_archive(Path(__file__).parent / "fixtures/datasets.zip", directory)
    get_judge_settings = variations.make_judge_settings

    def get_short_judge_settings(*arguments, **keywords):
        settings = get_judge_settings(*arguments, **keywords)
        recipe = {"epochs": 3, "batch_size": 16, "optimiser": "sgd", "rate": 0.001}
        return settings.model_copy(update={"training": settings.training.model_copy(update=recipe)})

    # Rounding grows over a judge's 50 epochs of AdamW and a probe's unconverged L-BFGS refits, and
    # could choose a chain's second link.
    with (
        chdir(directory),
        mock.patch.object(variations, "make_judge_settings", get_short_judge_settings),
        mock.patch.object(chain, "MAX_LINKS", 1),
        mock.patch("weatherproof.probes.adaptation.REFIT_ITERATION_COUNT", 2),
        mock.patch.object(context, "THUMBNAIL_SIZE", 4),  # makes a fit's batch_size 8, for speed
    ):
        yield


def plan_case(case, **overrides):
    """Return the plan of `case`, and the jobs whose outputs it compares."""
    layers = [BASE, DEFAULT_SETTINGS.get(case, {}), CASE_SETTINGS.get(case, {}), overrides]
    plan = plan_study(reduce(merge_configs, layers))
    stages = {name for name, stage in STAGES.items() if stage.role != "page"}
    if case.startswith("datasets/"):
        stages = {"data", "duplicates"}
    elif not case.startswith("variations/"):
        stages -= {"judges", "diagnostics"}
    return plan, plan.list_stage_jobs(*stages)


def run_case(case, **overrides):
    """Run `case` in the working directory. Return each job's sketches under the job's key."""
    plan, jobs = plan_case(case, **overrides)
    run_jobs(plan, jobs)
    return {get_key(job): sketch_output(job) for job in jobs}


def get_key(job):
    """Hash what a release's address covers: not the library's code, but its revisions."""
    items = ("revision ", "golden_components")
    lineage = {item: state for item, state in job.lineage.items() if item.startswith(items)}
    recipe = job.recipe
    if job.source and job.settings.source.startswith("cifar"):
        # The fixture's identity is a hash of the pixels that were read, so it would follow a change
        # to the reader. The published archive's identity, its MD5, would not.
        recipe = job.settings.model_dump(mode="json", exclude={"identity"})
    return f"{job.stage}/{job.name}-{hash_value([recipe, lineage])}"


def read_arrays(job):
    """Yield (group, name, array) for all of a job's results but its durations."""
    if job.stage == "data":
        images = ImageSet.load(job.output)
        yield "images", "", images.images[:]
        yield from ((name, "", getattr(images, name)) for name in ("labels", "names", "classes"))
    elif job.stage == "variations":
        yield from apply_variation(job)
    elif job.output.suffix == ".safetensors":
        yield from ((name.split(".")[-1], name, x) for name, x in load_file(job.output).items())
    elif job.output.suffix == ".npz":
        with np.load(job.output) as arrays:
            names = [name for name in arrays if not name.startswith("seconds")]
            yield from ((name.partition("_")[0], name, arrays[name]) for name in names)
    else:
        content = json.loads(job.output.read_text())
        for group, value in content.items() if isinstance(content, dict) else [("rows", content)]:
            yield from ((group, path, leaf) for path, leaf in flatten_json(value))
    for index, epoch in enumerate(job.read_record(job.address).get("history", [])):
        yield "loss", str(index), epoch["loss"]


def flatten_json(value, path=""):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_json(item, f"{path}/{key}")
    elif path or isinstance(value, int | float):  # top-level text is prose for the report
        yield path, value


@torch.no_grad()
def apply_variation(job):
    """Compare a model's output, since Adam moves a weight that has no effect at random."""
    model = load_variation(job.output, job.custom_classes)
    images = (
        torch.tensor(ImageSet.load(job.get_input_path("clean")).images[:16]).permute(0, 3, 1, 2)
        / 255
    )
    torch.manual_seed(0)
    yield "change", "", (model(images) - images).numpy()
    if isinstance(model, chain.Chain):
        for kind in range(len(chain.OPERATIONS)):
            model.kinds[0], model.knobs[0] = kind, torch.tensor([[0.5], [0.2]])
            yield f"operation {kind}", "", (model(images) - images).numpy()


def sketch_output(job):
    """Reduce each group of arrays to its L2 norm and some Gaussian random projections.

    The RMS difference of two sketches' projections estimates the L2 distance of the arrays, so
    unlike a mean or a deviation, a sketch changes with any element.
    """
    squares, projections = defaultdict(float), defaultdict(float)
    for group, name, array in read_arrays(job):
        values = np.ravel(array)
        if values.dtype.kind not in "biuf":
            values = np.array([zlib.crc32(str(text).encode()) % 1000 for text in values])
        rng = np.random.RandomState(zlib.crc32(name.encode()))  # its stream is frozen
        projections[group] += rng.standard_normal((PROJECTION_COUNT, len(values))) @ values
        squares[group] += np.square(values, dtype=float).sum()
    return {
        group: [float(f"{x:.6g}") for x in (np.sqrt(squares[group]), *projections[group])]
        for group in sorted(squares)
    }


def measure_error(key, actual, expected):
    """Return the largest relative error of a job's groups, as a multiple of its tolerance."""
    errors = [0.0]
    for group, (norm, *projections) in expected.items():
        difference = np.subtract(actual.get(group, [0, np.inf])[1:], projections)
        errors.append(np.sqrt(np.mean(difference**2)) / max(norm, 1e-6))
    uses_variation = not VARIATION_NAMES.isdisjoint(re.split("[/-]", key))
    tolerance = VARIATION_TOLERANCE if uses_variation else DEFAULT_TOLERANCE
    return np.inf if actual and not expected else np.max(errors) / tolerance


def find_changed_jobs(actual, expected):
    """List the keys that both dictionaries of sketches have, and whose outputs differ."""
    shared = (key for key in actual if key in expected)
    return [key for key in shared if not measure_error(key, actual[key], expected[key]) <= 1]

"""Small datasets, trainers and study directories for the tests."""

import copy
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from forked import ForkedSnakemake
from jobs import enter_study, plan_study, run_jobs
from PIL import Image

from weatherproof.config.loading import load_config, merge_configs
from weatherproof.data.synthetic.corruptions import apply_corruption
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.data.tensors import DeviceImages
from weatherproof.methods.base import Batch
from weatherproof.models.thumbnail import ThumbnailResNet
from weatherproof.pipeline.plan.models import get_run_settings
from weatherproof.pipeline.plan.variations import make_variation_settings
from weatherproof.pipeline.store.publishing import publish_page
from weatherproof.registry import build_component, get_entry
from weatherproof.registry.entries import TrainingMethod, VariationModel
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.machine import has_compiler
from weatherproof.schema.conditions import Condition
from weatherproof.training.loop import train_classifier
from weatherproof.training.step import Trainer
from weatherproof.variation.fitted.context import FitContext
from weatherproof.variation.loop import train_learner

ROOT = Path(__file__).parents[1]
METHODS = ["vanilla", "at", "augmix", "mda", "mrt", "mat", "mdat", "mrat", "mat-fast", "oracle"]
SIGNS = draw_signs("train", 42, 32, seed=0)
SNOWY = apply_corruption(SIGNS, Condition("train", "snow", 5))[np.arange(41, 9, -1)]
TINY = {
    "study": "tiny",
    "dataset": {"kind": "drawn"},
    "drawn": {"train": 56, "test": 28},
    "corruptions": ["snow"],
    "train_severities": [5],
    "seeds": [0],
    "methods": ["vanilla"],
    "variations": ["overlay"],
    "cnn": {"width": 4, "hidden": 8},
    "overlay": {"iterations": 3, "batch_size": 4},
    "munit": {"iterations": 3, "width": 4, "blocks": 1, "mlp_width": 8},
    "training": {"epochs": 2, "batch_size": 16},
    "search": {"samples": 3, "steps": 2},
    "at": {"steps": 5},
    "compute": {"threads": 1, "device": "cpu"},
}
IMPORT_TIME_VARIABLES = ("CXX", "TMPDIR", "CUDA_VISIBLE_DEVICES", "HF_HOME", "HF_ENDPOINT")

needs_compiler = pytest.mark.skipif(not has_compiler(), reason="needs a C++ compiler")


def create_tiny_config(**changes):
    return load_config(merge_configs(TINY, changes))


def create_variation(name, **options):
    return build_component(
        VariationModel, make_variation_settings(load_config({name: options}), name, 0).variation
    )


def create_small_overlay():
    return create_variation("overlay")


def create_small_munit():
    torch.manual_seed(0)
    model = create_variation("munit", width=4, blocks=2, mlp_width=16)
    for name, weights in model.named_parameters():
        if name.endswith("bias"):
            weights.data.fill_(0.1)  # with the initial zeros, z = 0 has no gradient
    return model


def make_trainer(method, classifier="cnn", seed=0, engine=None, variation=None, **changes):
    settings = get_run_settings(create_tiny_config(**changes), classifier, method, seed)
    if get_entry(TrainingMethod, method).trains_on == "variation":
        variation = variation or create_small_munit()
    return Trainer(settings, engine or Engine(), SIGNS, variation, SNOWY), settings


def add_step_hook(call_number, owner, action):
    """Call `action` after call `call_number` of `owner.step`, counting from 1."""
    step, calls = owner.step, []

    def step_with_hook(*arguments):
        result = step(*arguments)
        calls.append(None)
        if len(calls) == call_number:
            action()
        return result

    owner.step = step_with_hook


def send_sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def run_training(
    directory, method="mda", interrupt=None, checkpoint_minutes=9, classifier="cnn-bn", **options
):
    trainer, settings = make_trainer(method, classifier, **options)
    if interrupt:
        add_step_hook(4, trainer, interrupt)
    outcome = train_classifier(trainer, settings, directory, checkpoint_minutes)
    return trainer, outcome


def run_fitting(directory, create_model, engine, iterations=4, interrupt=None):
    torch.manual_seed(0)
    model, images = create_model(), DeviceImages(SIGNS, engine.device)
    learner = model.learner()
    if interrupt:
        add_step_hook(2, learner, interrupt)
    train_learner(learner, engine, (images, images), iterations, directory, 9)
    return model


def create_fit_context(site, clean=SIGNS, batch_size=16):
    """With a reference classifier that is untrained, but for its batch norms' statistics."""
    torch.manual_seed(0)
    sets, reference = [DeviceImages(x, "cpu") for x in (clean, site)], ThumbnailResNet(14, 32)
    for _ in range(10):
        reference(sets[0][:32])
    evidence = FitContext(*sets, reference, Engine())
    evidence.batch_size = batch_size
    return evidence


def create_batch(trainer, indices=range(0, 42, 3)):
    return Batch.from_indices(trainer.data, torch.tensor(list(indices)))


def have_equal_weights(first, second):
    first_state, second_state = first.state_dict(), second.state_dict()
    return first_state.keys() == second_state.keys() and all(
        torch.equal(first_state[name], second_state[name]) for name in first_state
    )


def encode_image(image, image_format="PNG", **options):
    stream = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        stream, image_format, **options
    )
    return stream.getvalue()


def create_zip(files, compression=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def create_tar(files, mode="w"):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return stream.getvalue()


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def create_dataset_files(classes=("a", "b", "c"), images_per_class=12):
    files = {}
    for split in ("train", "test"):
        signs = draw_signs(split, 14 * images_per_class, 32, seed=1)
        for label, name in enumerate(classes):
            for index, image in enumerate(signs.images[signs.labels == 4 * label]):
                files[f"{split}/{name}/{index}.png"] = encode_image(image)
    return files


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition not met within {timeout} s"
        time.sleep(0.05)


def kill_process_group(process):
    """Send SIGKILL to Snakemake and its jobs."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


@contextmanager
def edit_temporarily(path, change):
    original = path.read_bytes()
    assert change(original) != original
    path.write_bytes(change(original))
    try:
        yield
    finally:
        path.write_bytes(original)


def create_fake_executables(directory, **scripts):
    """Write shell scripts that replace programs, and return a PATH that finds them first."""
    for name, body in scripts.items():
        write_files(directory, {name: f"#!/bin/sh\n{body}\n".encode()})
        (directory / name).chmod(0o755)
    return f"{directory}:{os.environ['PATH']}"


def copy_project(directory):
    for name in ("src", "workflow", "envs", "profiles", "slurm", "studies", "examples"):
        shutil.copytree(ROOT / name, directory / name)
    for name in ("Snakefile", "config.yaml", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    return directory


class Study:
    """Runs the real Snakemake in its own directory, by default on a copy of the project.

    Snakemake and its jobs inherit their third-party imports, unless `is_forked` is set to False or
    `environment` changes one of IMPORT_TIME_VARIABLES.
    """

    def __init__(self, directory, python=None, **settings):
        self.directory = directory if python else copy_project(directory)
        self.python = python or sys.executable
        self.is_forked = self.python == sys.executable
        self.environment = {**os.environ, "PYTHONPATH": "" if python else str(directory / "src")}
        self.settings = merge_configs(TINY, settings)
        self.results = directory / "results" / self.settings["study"]

    def start(self, *arguments, file="study.yaml", stdin=subprocess.DEVNULL, **changes):
        text = yaml.safe_dump(merge_configs(self.settings, changes), sort_keys=False)
        (self.directory / file).write_text(text)
        arguments = [*map(str, arguments), "--configfile", file]
        if self.is_forked and all(
            self.environment.get(name) == os.environ.get(name) for name in IMPORT_TIME_VARIABLES
        ):
            return ForkedSnakemake(arguments, self.directory, self.environment, stdin)
        return subprocess.Popen(
            [self.python, "-m", "snakemake", *arguments],
            cwd=self.directory,
            env=self.environment,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as at a terminal
        )

    def run(self, *arguments, expect_success=True, **changes):
        process = self.start(*arguments, **changes)
        output = process.communicate()[0]
        assert (process.returncode == 0) == expect_success, output[-6000:]
        return output

    def list_planned_jobs(self, *arguments, **changes):
        """Dry-run, and return the names of the jobs that would run, by rule."""
        jobs = {}
        for rule, body in re.findall(
            r"rule (\w+):\n((?: .*\n)+)", self.run("-n", *arguments, **changes)
        ):
            name = re.search(r"job=(.*)-[0-9a-f]{12}", body)
            jobs.setdefault(rule, Counter())[name[1] if name else ""] += 1
        return jobs

    def list_pending(self, **changes):
        """Plan in this process, and return the addresses of the jobs that would run, by stage."""
        pending = {}
        with enter_study(self.directory):
            for job in plan_study(merge_configs(self.settings, changes)).list_pending_jobs():
                pending.setdefault(job.stage, []).append(job.directory.name)
        return pending

    def run_in_process(self, until="reports", **changes):
        """Run the stage `until` and what it needs without Snakemake, which saves all imports."""
        with enter_study(self.directory):
            plan = plan_study(merge_configs(self.settings, changes))
            run_jobs(
                plan,
                plan.list_required_jobs(plan.report)
                if until == "reports"
                else plan.list_stage_jobs(until),
            )
            plan.inventory.save_snapshot(plan.config)
            if until in ("summaries", "reports"):
                publish_page(plan.list_stage_jobs(until)[0])

    def snapshot_models(self):
        """Return the mtime and the bytes of each finished model, to detect a rewrite."""
        files = self.results.glob("*/*/weights.safetensors")
        return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in files}

    def copy_to(self, directory):
        """Copy the study with its results to `directory`, and return the copy."""
        shutil.copytree(self.directory, directory, dirs_exist_ok=True, symlinks=True)
        duplicate = copy.copy(self)
        duplicate.directory = directory
        duplicate.results = directory / "results" / self.results.name
        duplicate.environment = {**self.environment, "PYTHONPATH": str(directory / "src")}
        return duplicate

    def read_table(self, name):
        return pd.read_csv(self.results / "tables" / f"{name}.csv")

    def read_scores(self):
        """Return `metrics.csv` without its timing column."""
        return self.read_table("metrics").drop(columns="seconds")

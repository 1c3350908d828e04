"""Planning for a user's own site and for sweeps, and one site study from files to `best/`."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from support import SIGNS, SNOWY, Study, create_dataset_files, create_tiny_config, write_files
from weatherproof import load_classifier
from weatherproof.adaptation.site import SiteStatistics
from weatherproof.data.image_set import UNLABELLED, ImageSet
from weatherproof.data.split import ValidationSplit, remove_labels
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.pipeline.plan.study import Plan
from weatherproof.schema.conditions import SITE

FILES = create_dataset_files()
SITE_STUDY = {
    "dataset": {"kind": "folder", "path": "photos"},
    "corruptions": ["yard"],
    "classifiers": ["cnn-bn"],
    "methods": ["vanilla", "self-training"],
}


def make_site_files(name, flat=False):
    """Return files for the directory `name`, distinct from the clean training images."""
    sources = [
        (path.split("/"), content) for path, content in FILES.items() if path.startswith("test/")
    ]
    return {
        f"{name}/{label}{'-' if flat else '/'}other{file}": content
        for (_, label, file), content in sources
    }


@pytest.fixture
def make_plan(tmp_path, monkeypatch):
    def plan_study(*file_sets, **changes):
        clean = {path: content for path, content in FILES.items() if path.startswith("train/")}
        for files in (clean, *file_sets):
            write_files(tmp_path / "photos", files)
        return Plan(create_tiny_config(**SITE_STUDY | changes))

    monkeypatch.chdir(tmp_path)
    return plan_study


def list_set_names(plan, rows):
    jobs = {job for row in rows for job, _ in row.stored.values()}
    return sorted(
        {
            plan.index.jobs[address].name
            for job in jobs
            for address in plan.index.jobs[job].inputs["sets"]
        }
    )


@pytest.mark.parametrize(
    ("directories", "validation_fraction", "tested", "selected_on"),
    [
        ([], 0.1, ["test"], ["train", "train-yard"]),
        (["val"], 0, [], ["train-yard", "validation"]),
        (["val", "test-yard"], 0, ["test-yard"], ["train-yard", "validation"]),
        (
            ["test", "val-yard", "test-yard"],
            0.1,
            ["test", "test-yard"],
            ["train", "validation-yard"],
        ),
    ],
)
def test_site_is_scored_and_selected_on_available_splits(
    make_plan, directories, validation_fraction, tested, selected_on
):
    plan = make_plan(make_site_files("train-yard", flat=True), *map(make_site_files, directories))
    assert plan.config.validation_fraction == validation_fraction
    assert [(run.method, run.train_severity) for run in plan.runs] == [
        ("vanilla", ""),
        ("self-training", ""),
    ]
    for run in plan.runs:
        assert (list_set_names(plan, run.predictions), list_set_names(plan, run.validation)) == (
            tested,
            selected_on,
        )
        assert [(row.model, list(row.stored)) for row in run.validation] == [(run.job, [0, SITE])]
    assert ["set aside" in remark for remark in plan.conditions.list_warnings()] == [True] * (
        not directories
    )


@pytest.mark.parametrize(
    ("directories", "changes", "message"),
    [
        (
            [],
            {"methods": ["oracle"]},
            "oracle needs labels, and the images of train-yard have none",
        ),
        ([], {"evaluation": {"split": "validation"}}, "val-yard/<class>/"),
        (["test-yard-3"], {}, "test-yard-3 has a severity and train-yard has none"),
        (["test"], {"corruptions": ["yards"]}, "no directory train-yards/.*Did you mean yard"),
    ],
)
def test_invalid_site_config_is_rejected_at_planning(make_plan, directories, changes, message):
    with pytest.raises(UserError, match=message):
        make_plan(
            make_site_files("train-yard", flat=True), *map(make_site_files, directories), **changes
        )


def test_missing_site_training_set_fails_only_methods_that_need_it(make_plan):
    assert make_plan(make_site_files("test-yard"), methods=["vanilla"]).runs[0].predictions
    with pytest.raises(UserError, match="no images for train-yard"):
        make_plan()


def test_site_named_like_a_corruption_is_not_synthesised(make_plan):
    plan = make_plan(
        make_site_files("train-snow", flat=True), make_site_files("test"), corruptions=["snow"]
    )
    assert not plan.conditions.synthesised


def test_unused_site_images_are_reported(make_plan):
    sites = map(make_site_files, ["train-yard", "val-yard", "test-yard"])
    remarks = make_plan(*sites, methods=["vanilla"]).conditions.list_warnings()
    assert list(remarks) == ["The images under train-yard/ are not used."]


def test_planning_lists_real_and_synthetic_sets(make_plan):
    plan = make_plan(
        make_site_files("train-yard", flat=True),
        make_site_files("test"),
        corruptions=["yard", "rain"],
    )
    sets, synthetic = plan.conditions.describe_sets()
    assert "train (36)" in sets and "unlabelled" in sets.partition("train-yard")[2]
    assert synthetic.endswith(": rain.")


def test_site_images_are_held_out_only_if_labelled(tmp_path):
    site = ImageSet(SIGNS.images, SIGNS.labels, np.char.add("other", SIGNS.names), SIGNS.classes)
    site.save(labelled := tmp_path / "labelled.npz")
    remove_labels(site).save(flat := tmp_path / "flat.npz")
    split = ValidationSplit(SIGNS, 1 / 3)
    training, validation = split.load_training_sets([labelled]), split.load_validation(labelled)
    assert (len(training), sorted(validation.labels)) == (28, list(range(14)))
    assert not {*training.names} & {*validation.names}
    assert len(split.load_training_sets([flat])) == 42
    assert split.load_validation(flat).labels.tolist() == [UNLABELLED] * 42


@pytest.mark.parametrize("prior", [0, 32, float("inf")])
def test_frozen_statistics_blend_source_and_site_statistics(prior):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten()).eval()
    images, adapter = convert_to_tensor(SNOWY.images), SiteStatistics(network, prior)
    adapter.accumulate_statistics(images.split([5, 20, 7]), 32)
    variance, mean = torch.var_mean(network[0](images), (0, 2, 3), correction=0)
    site_weight, norm = 32 / (32 + prior), adapter.network[1]
    torch.testing.assert_close(norm.running_mean, site_weight * mean)
    torch.testing.assert_close(norm.running_var, site_weight * variance + 1 - site_weight)
    torch.testing.assert_close(adapter(images[:1]), adapter(images)[:1])
    assert not network[1].running_mean.any()


def test_sweep_shares_unaffected_jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = Plan(create_tiny_config(methods=["vanilla", "mat"], sweep={"search.steps": [1, "2", 5]}))
    trained = Counter(
        job.name.partition("-")[0] for job in plan.list_stage_jobs("runs", "variations")
    )
    assert trained == {"vanilla": 1, "mat": 3, "overlay": 1}
    for run in (run for run in plan.runs if run.method == "mat"):
        assert (
            plan.index.jobs[run.job].settings.method.options["steps"] == run.swept["search.steps"]
        )
        assert list_set_names(plan, run.validation) == ["train", "train-snow-5"]
    nested = Plan(
        create_tiny_config(methods=["vanilla", "mat"], sweep={"search": {"steps": "1,2,5"}})
    )
    assert nested.runs == plan.runs


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"search.step": [1, 2]}, "Did you mean steps"),
        ({"search.steps": [1, 0]}, "search.steps = 0.*\n.*at least 1"),
        ({"search.steps": [1, 1.0]}, "more than once"),
        ({"search.steps": []}, "needs a list"),
        ({"search.steps": [1, 2], "at.steps": [1, 2]}, "at.steps changes no result"),
        ({"seeds": [0, 1]}, "compared already"),
        ({"search.steps": [*range(1, 30)], "training.epochs": [*range(1, 30)]}, "limit is 256"),
    ],
)
def test_invalid_sweep_is_rejected(sweep, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        Plan(create_tiny_config(methods=["mat"], sweep=sweep))


def test_unlabelled_site_yields_fine_tuned_model(tmp_path):
    changes = {"classifiers": ["timm/test_resnet.r160_in1k"], "methods": ["self-training"]}
    changes["evaluation"] = {"adaptations": ["batchnorm-site"]}
    changes["dataset"] = SITE_STUDY["dataset"] | {"size": 64, "test": 0}
    study = Study(tmp_path, **SITE_STUDY | changes)
    clean = {path: content for path, content in FILES.items() if path.startswith("train/")}
    write_files(tmp_path / "photos", clean | make_site_files("train-yard", flat=True))
    study.run("--cores", "2")
    assert study.read_table("metrics").empty
    best = load_classifier(study.results / "best")
    assert (best.classes, best.size) == (["a", "b", "c"], 64)
    assert best.network(torch.rand(2, 3, 64, 64)).shape == (2, 3)
    assert "self-training" in json.dumps(
        json.loads((study.results / "best/choice.json").read_text())
    )

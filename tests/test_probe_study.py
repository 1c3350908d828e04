"""The methods on frozen features in a study: what they share, and the model that they store."""

import json
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from staged import run_stages

from support import SIGNS, create_dataset_files, create_tiny_config, encode_image, write_files
from weatherproof import evaluate, load_classifier, monitor
from weatherproof.data.image_set import UNLABELLED, ImageSet
from weatherproof.data.split import remove_labels
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.store.publishing import get_public_directory
from weatherproof.training.site_labels import add_site_labels

VIT = "timm/test_vit.r160_in1k"
FILES = create_dataset_files()
STUDY = {
    "dataset": {"kind": "folder", "path": "photos", "size": 32, "test": 0},
    "corruptions": ["yard"],
    "classifiers": [VIT],
    "weights": {VIT: "vit.pt"},
    "methods": ["linear-probe", "adapted-probe", "mda-adapted-probe"],
    "variations": ["overlay"],
}


@pytest.fixture(autouse=True)
def write_dataset(tmp_path, monkeypatch):
    """The site's first four images of each class are its training set, of which one has a label."""
    monkeypatch.chdir(tmp_path)
    files = {path: content for path, content in FILES.items() if path.startswith("train/")}
    for path in (path for path in FILES if path.startswith("test/")):
        _, label, name = path.split("/")
        number = int(name.removesuffix(".png"))
        directory = (
            f"train-yard/{f'{label}/' * (number == 0)}" if number < 4 else f"test-yard/{label}/"
        )
        files[f"{directory}yard-{label}{name}"] = FILES[path]
    write_files(tmp_path / "photos", files)
    torch.manual_seed(0)
    torch.save(timm.create_model("test_vit", num_classes=0).state_dict(), "vit.pt")


def test_methods_and_seeds_share_features():
    plan = Plan(create_tiny_config(**STUDY | {"seeds": [0, 1]}))
    conditions = Counter(str(job.settings.condition) for job in plan.list_stage_jobs("features"))
    assert conditions == {"train": 3, "train-yard": 1, "test-yard": 1}  # 2 of them are generated
    methods = Counter(job.settings.method.name for job in plan.list_stage_jobs("probes"))
    assert methods == {"linear-probe": 1, "adapted-probe": 1, "mda-adapted-probe": 2}
    assert not plan.list_stage_jobs("runs", "evaluations")


@pytest.mark.parametrize(
    ("methods", "baseline"),
    [(["adapted-probe"], "linear-probe"), (["self-training", "augmix"], "vanilla")],
)
def test_label_free_selection_always_has_the_unadapted_model(methods, baseline):
    plan = Plan(create_tiny_config(**STUDY | {"methods": methods}))
    assert [run.method for run in plan.runs] == plan.config.methods == [baseline, *methods]
    assert any(remark.startswith(f"{baseline} is added") for remark in plan.list_remarks())


def test_a_single_trained_method_gets_advice_and_no_second_model():
    plan = Plan(create_tiny_config(**STUDY | {"methods": ["self-training"]}))
    assert [run.method for run in plan.runs] == ["self-training"]
    assert any(remark.startswith("Add vanilla") for remark in plan.list_remarks())


def test_partial_labels_reach_every_method_for_the_site_or_are_reported():
    plan = Plan(create_tiny_config(**STUDY | {"methods": ["vanilla", "mda"]}))
    assert ["corrupted" in job.inputs for job in plan.list_stage_jobs("runs")] == [False, True]
    remarks = Plan(create_tiny_config(**STUDY | {"methods": ["vanilla"]})).list_remarks()
    assert any("No method trains on the labels in train-yard" in remark for remark in remarks)


def test_only_partial_site_labels_join_the_training_set():
    labels = np.where(np.arange(42) < 2, SIGNS.labels, UNLABELLED)
    partial = ImageSet(SIGNS.images[::-1], labels, SIGNS.names, SIGNS.classes)
    assert add_site_labels(SIGNS, [SIGNS, remove_labels(SIGNS)]) is SIGNS
    joined = add_site_labels(SIGNS, [partial])
    assert joined.labels[42:].tolist() == labels[:2].tolist() * 5
    assert np.array_equal(joined.images[42:44], partial.images[:2])


def test_best_is_an_ordinary_model_with_the_logits_that_the_study_scored():
    plan = Plan(create_tiny_config(**STUDY | {"methods": ["adapted-probe"]}))
    (report,) = run_stages(plan, "reports")
    choice = json.loads((get_public_directory(report) / "best/choice.json").read_text())
    best = load_classifier(get_public_directory(report) / "best")
    (test,) = (job for job in plan.list_stage_jobs("data") if job.name == "test-yard")
    images = ImageSet.load(test.output)
    with torch.no_grad():
        logits = best.network(convert_to_tensor(images.images)).numpy()
    (run,) = (run for run in plan.runs if run.job == choice["run"])
    ((address, key),) = run.predictions[0].stored.values()
    assert np.allclose(logits, np.load(plan.index.jobs[address].output)[f"logits_{key}"], atol=1e-3)
    assert best.network.pools_patches
    assert choice["test_accuracy"] == pytest.approx(
        100 * np.mean(logits.argmax(1) == images.labels)
    )
    assert evaluate(best, "photos/test-yard").accuracy == pytest.approx(choice["test_accuracy"])
    assert monitor(best, "photos/train").shifted is False
    curve = pd.read_csv(get_public_directory(report) / "tables/risk-coverage.csv")
    assert curve.error.iloc[-1] == pytest.approx(100 - choice["test_accuracy"])

    confusion = pd.read_csv(get_public_directory(report) / "tables/confusion.csv")
    pairs = zip(images.classes[images.labels], images.classes[logits.argmax(1)], strict=True)
    assert confusion.set_index(["class", "predicted"]).images.to_dict() == Counter(pairs)
    assert "confusion matrix" in (get_public_directory(report) / "report.html").read_text()
    distribution = pd.read_csv(get_public_directory(report) / "tables/predicted-classes.csv")
    assert distribution.clean_percent.tolist() == pytest.approx([100 / 3] * 3)


def test_an_update_computes_few_features_and_equals_a_first_run(tmp_path):
    def extract_features():
        changes = {"methods": ["mda-adapted-probe"], "variations": ["spectrum"]}
        jobs = run_stages(Plan(create_tiny_config(**STUDY | changes)), "features")
        records = {job.name: job.read_record(job.address) for job in jobs}
        reused = {name: x["reused_images"] / x["images"] for name, x in records.items()}
        return reused, [np.load(job.output)["features"] for job in jobs]

    extract_features()
    site = tmp_path / "photos/train-yard"
    unlabelled = next(site.glob("*.png"))
    unlabelled.rename(next(site.glob("*/")) / "renamed.png")
    write_files(site, {"new.png": encode_image(Image.fromarray(255 - SIGNS.images[0]))})
    reused, updated = extract_features()
    assert next(x for name, x in reused.items() if name.startswith("train-yard")) == 12 / 13
    assert 0.7 < next(x for name, x in reused.items() if "spectrum" in name) < 1
    shutil.rmtree("results")
    for actual, expected in zip(updated, extract_features()[1], strict=True):
        assert np.allclose(actual, expected, atol=1e-4)

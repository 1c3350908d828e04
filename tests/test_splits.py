"""Validation splits of partly labelled sets, and of sets whose file names repeat or coincide."""

import numpy as np
import pytest
from PIL import Image
from staged import run_stages

from support import create_tiny_config, encode_image, write_files
from weatherproof.data.image_set import UNLABELLED, ImageSet
from weatherproof.data.split import ValidationSplit
from weatherproof.pipeline.plan.study import Plan
from weatherproof.schema.conditions import SITE, TRAIN, Condition

YARD, SNOW = Condition("train", "yard", SITE), Condition("train", "snow", 5)


def make_image(seed, brightness=1.0):
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3)) * brightness
    return encode_image(Image.fromarray(pixels.astype(np.uint8)).resize((16, 16)))


def make_classes(directory, indices, seed, brightness=1.0):
    return {
        f"{directory}/{name}/{index}.png": make_image([seed, label, index], brightness)
        for label, name in enumerate(("cat", "dog"))
        for index in indices
    }


CLEAN = make_classes("train", range(80), 0) | make_classes("test", range(2), 1)
UNLABELLED_FILES = {f"train-yard/{index}.png": make_image([2, index]) for index in range(20)}


@pytest.fixture
def make_plan(tmp_path, monkeypatch):
    def plan(files, validation="auto", corruptions="yard", methods="mda"):
        dataset = {"kind": "folder", "path": "data", "size": 16, "validation": validation}
        write_files(tmp_path / "data", files)
        return Plan(create_tiny_config(dataset=dataset, corruptions=corruptions, methods=methods))

    monkeypatch.chdir(tmp_path)
    return plan


def split_set(plan, condition):
    run_stages(plan, "data")
    split = ValidationSplit(ImageSet.load(plan.data[TRAIN].output), plan.config.validation_fraction)
    path = plan.data[condition].output
    return split.load_training_sets([path]), split.load_validation(path)


@pytest.mark.parametrize("table", [None, "train-yard.csv", "train-yard/labels.csv"])
def test_partly_labelled_site_keeps_labels_and_holds_nothing_out(make_plan, table):
    files = {f"train-yard/dog/{index}.png": make_image([3, index]) for index in (9, 10, 11)}
    if table:  # dog/9 and dog/10 are also the names of clean validation images
        files = {table: b"file,label\n9.png,dog\n10.png,dog\n11.png,dog\n12.png,\n"}
    plan = make_plan(CLEAN | UNLABELLED_FILES | files)
    training, validation = split_set(plan, YARD)
    unlabelled_count = 17 if table else 20
    assert training.labels.tolist() == [UNLABELLED] * unlabelled_count + [1] * 3
    assert validation.labels.tolist() == [UNLABELLED] * (unlabelled_count + 3)
    assert f"train-yard ({unlabelled_count + 3}, 3 labelled)" in next(
        plan.conditions.describe_sets()
    )


@pytest.mark.parametrize(
    ("directory", "expected_warning"),
    [
        ("2026-05-01", None),
        ("camera-2", None),
        ("cats", "'cats' (did you mean 'cat'?)"),
        ("dgo", "'dgo' (did you mean 'dog'?)"),
        ("monday/dog", "'monday/dog' (move it up to dog/?)"),
    ],
)
def test_other_subdirectories_are_unlabelled(make_plan, directory, expected_warning):
    plan = make_plan(CLEAN | UNLABELLED_FILES | {f"train-yard/{directory}/x.png": make_image(4)})
    assert "train-yard (21, unlabelled)" in next(plan.conditions.describe_sets())
    warnings = [x.rpartition("unlabelled: ")[2] for x in plan.conditions.list_warnings()]
    assert warnings == ([f"{expected_warning}."] if expected_warning else [])
    assert plan.data[YARD].settings.paired is None


def test_partly_labelled_corruption_still_holds_out_twins(make_plan):
    files = make_classes("train-snow-5", range(80), 0, 0.5) | {"train-snow-5/x.png": make_image(4)}
    training, _ = split_set(make_plan(CLEAN | files, 0.1, "snow"), SNOW)
    assert len(training) == 161 - 16


@pytest.mark.parametrize(
    ("indices", "seed", "expected_paired", "expected_count"),
    [
        (range(28), 5, False, 6),  # unrelated images with the same numbering
        (range(8), 5, None, 2),  # likewise, but no name is that of a validation image
        (range(28), 0, None, 4),  # twins: 9 and 10 of each class
        (range(80), 0, None, 16),
        ([*range(28), *range(100, 140)], 0, True, 4 + 8),  # twins and other images
    ],
)
def test_names_pair_only_twins(make_plan, indices, seed, expected_paired, expected_count):
    plan = make_plan(CLEAN | make_classes("train-yard", indices, seed, 0.5))
    training, validation = split_set(plan, YARD)
    assert plan.data[YARD].settings.paired is expected_paired
    assert (len(validation), len(training)) == (expected_count, 2 * len(indices) - expected_count)
    assert not {*training.names} & {*validation.names}
    assert make_plan({}, validation=0).data[YARD].settings.paired is None


@pytest.mark.parametrize("pattern", ["scans/{0}/image.png", "scans/{1}.{2}"])
@pytest.mark.parametrize("has_test_split", [False, True])
def test_repeated_base_names_are_distinct_samples(make_plan, pattern, has_test_split):
    paths = [pattern.format(x, x // 2, ("png", "bmp")[x % 2]) for x in range(100)]
    files = {path: make_image(index) for index, path in enumerate(paths)}
    splits = ["test" if has_test_split and index % 50 >= 40 else "train" for index in range(100)]
    rows = [f"{path},{'ab'[index // 50]},{splits[index]}" for index, path in enumerate(paths)]
    files["labels.csv"] = "\n".join(["file,label,split", *rows]).encode()
    plan = make_plan(files, 0.1, "snow", "vanilla")
    training, validation = split_set(plan, TRAIN)
    assert (len(training), len(validation)) == (72, 8)
    assert len({*training.names, *validation.names}) == 80
    assert plan.data[TRAIN].settings.unique_names
    assert make_plan({}, 0, "snow", "vanilla").data[TRAIN].settings.unique_names is None

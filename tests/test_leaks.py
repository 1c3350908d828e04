"""Scored images that duplicate training images are listed and excluded."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from staged import run_stages

from support import Study, create_dataset_files, create_tiny_config, encode_image, write_files
from weatherproof.data.decoding import decode_image
from weatherproof.data.duplicates import find_duplicates
from weatherproof.data.image_set import ImageSet
from weatherproof.data.perceptual import Signatures, find_originals
from weatherproof.data.split import ValidationSplit, remove_labels
from weatherproof.data.synthetic.corruptions import apply_corruption
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.store.publishing import get_public_directory
from weatherproof.schema.conditions import Condition
from weatherproof.schema.framing import Framing

TRAIN, VALIDATION, SNOW = Condition("train"), Condition("validation"), Condition("train", "snow", 5)
SCORED = draw_signs("test", 112, 32, 0)


def test_twins_match_and_coincidental_names_do_not():
    others = draw_signs("train", 112, 32, 0)
    others = replace(
        others[np.argsort(others.labels)], names=SCORED.names[np.argsort(SCORED.labels)]
    )
    twins = remove_labels(apply_corruption(SCORED, SNOW))[:30]
    rows = find_duplicates({TRAIN: others, SNOW: twins}, {VALIDATION: SCORED})
    assert [(x["test_image"], x["train_image"]) for x in rows] == [(x, x) for x in twins.names]
    assert {(x["train_set"], x["match"]) for x in rows} == {("train-snow-5", "name")}


@pytest.mark.parametrize("name", ["{1}{2}", "{1}_{1}{2}", "all/{1}{2}"])
def test_flat_twins_of_validation_images_are_not_trained_on(name, tmp_path):
    files = {}
    for path, content in create_dataset_files(images_per_class=8).items():
        files["{0}/{1}/{1}{2}".format(*path.split("/"))] = content
        if path.startswith("train"):
            files[f"train-snow-5/{name.format(*path.split('/'))}"] = content
    dataset = {"kind": "folder", "path": str(write_files(tmp_path / "d", files))}
    plan = Plan(create_tiny_config(dataset=dataset, methods="mda"))
    clean, snow = (plan.config.source.read(plan.data[c].settings) for c in (TRAIN, SNOW))
    snow.save(tmp_path / "snow.npz")
    split = ValidationSplit(clean, 0.25)
    trained_on = {x.tobytes() for x in split.load_training_sets([tmp_path / "snow.npz"]).images[:]}
    assert trained_on == {x.tobytes() for x in split.clean.images[:]}
    assert len(trained_on) == 18


def run_study(files, **overrides):
    """Run a study of `files`, and return the directory of its tables."""
    write_files(Path("images"), files)
    dataset = {"kind": "folder", "path": "images", "size": 16, **overrides.pop("dataset", {})}
    (summary,) = run_stages(Plan(create_tiny_config(dataset=dataset, **overrides)), "summaries")
    return get_public_directory(summary) / "tables"


def test_copies_are_listed_whichever_sets_they_are_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b, c, d, e = map(encode_image, SCORED.images[:5])
    copies = {"train-mud-5/a/x.png": a, "test-mud-5/a/y.png": a, "test-mud-5/a/z.png": e}
    copies |= {"train-mud-5/b/x.png": b, "test/b/y.png": b, "val/a/x.png": c, "test/a/y.png": c}
    copies |= {"train/a/x.png": d, "val/a/y.png": d}
    tables = run_study(
        create_dataset_files(images_per_class=3) | copies, corruptions="mud", methods="oracle"
    )
    assert sorted(pd.read_csv(tables / "duplicates.csv").to_numpy().tolist()) == [
        ["a/y", "a/x", "test", "validation", "pixels"],
        ["a/y", "a/x", "test-mud-5", "train-mud-5", "pixels"],
        ["a/y", "a/x", "validation", "train", "pixels"],
        ["b/y", "b/x", "test", "train-mud-5", "pixels"],
    ]
    assert pd.read_csv(tables / "metrics.csv").images.tolist() == [9, 1]


def test_scores_are_those_of_a_dataset_without_the_copies(tmp_path, monkeypatch):
    """The copies sort first in their class, so that they shift the index of every later image."""
    monkeypatch.chdir(tmp_path)
    files = create_dataset_files(images_per_class=8)
    columns = ["severity", "images", "accuracy", "nll", "temperature"]
    files |= {
        x.replace("test", "val"): y
        for x, y in create_dataset_files(images_per_class=12).items()
        if x.startswith("test") and int(Path(x).stem) > 7
    }
    files |= {x.replace("test", "test-mud-5"): y for x, y in files.items() if "test" in x}
    settings = {"corruptions": "mud", "evaluation": {"temperature": True}}
    clean = pd.read_csv(run_study(files, **settings) / "metrics.csv")
    copies = {f"{x}/a/!.png": files["train/a/5.png"] for x in ("val", "test")}
    copies["test-mud-5/a/!.png"] = encode_image(decode_image(files["train/a/5.png"], "") // 2)
    tables = run_study(copies, **settings)
    assert np.allclose(
        pd.read_csv(tables / "metrics.csv")[columns], clean[columns], rtol=1e-4, equal_nan=True
    )
    assert (
        "include 2 test images, some as corrupted twins, which the scores leave out"
        in (tables / "notes.txt").read_text()
    )
    settings["evaluation"]["overlaps"] = "keep"
    tables = run_study({}, **settings)
    assert pd.read_csv(tables / "metrics.csv").images.tolist() == [25, 25]
    assert "which inflates the scores" in (tables / "notes.txt").read_text()
    assert len(list(tmp_path.glob("results/tiny/runs/*"))) == 1


def test_validation_excludes_duplicates_of_training_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = create_dataset_files(images_per_class=8)
    files["train/a/7.png"] = files["train/a/0.png"]  # of which a quarter holds out 0 and 2
    tables = run_study(files, dataset={"validation": 0.25}, evaluation={"severities": 5})
    assert pd.read_csv(tables / "validation.csv").images.tolist() == [5, 5]  # clean, and drawn snow


def test_fully_leaked_set_fails_before_training(tmp_path):
    files = create_dataset_files(images_per_class=2)
    site = {x: y for x, y in files.items() if x.startswith("test")}
    files |= {x.replace("test", "test-fog"): y for x, y in site.items()}
    files |= {f"train-fog/{n}.png": content for n, content in enumerate(site.values())}
    write_files(tmp_path / "images", {x: y for x, y in files.items() if x not in site})
    study = Study(
        tmp_path, dataset={"kind": "folder", "path": "images", "validation": 0}, corruptions="fog"
    )
    output = study.run(methods="self-training", expect_success=False)
    assert "Every image of test-fog is also in train-fog" in output
    assert not study.snapshot_models()


def test_site_without_validation_images_has_no_duplicates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    site = {f"train-yard/{x}/own.png": encode_image(SCORED.images[n]) for n, x in enumerate("abc")}
    tables = run_study(create_dataset_files(images_per_class=8) | site, corruptions="yard")
    assert not (tables / "duplicates.csv").exists()


def make_set(images, prefix):
    names = np.array([f"{prefix}{index}" for index in range(len(images))])
    return ImageSet(np.array(images), np.zeros(len(images), int), names, np.array(["a"]))


@pytest.mark.parametrize(
    ("image_format", "quality", "size"), [("JPEG", 95, 96), ("JPEG", 50, 96), ("WEBP", 80, 64)]
)
@pytest.mark.parametrize("train_count", [1, 40])
def test_reencoded_copies_are_found(image_format, quality, size, train_count):
    images = [Image.fromarray(x).resize((96, 96)) for x in SCORED.images[: 2 * train_count]]
    train = [decode_image(encode_image(x), "", Framing(32)) for x in images[:train_count]]
    files = [encode_image(x.resize((size, size)), image_format, quality=quality) for x in images]
    test = make_set([decode_image(x, "", Framing(32)) for x in files], "test")
    rows = find_duplicates({TRAIN: make_set(train * 5, "train")}, {VALIDATION: test})
    expected = [(index, f"train{index}", "perceptual") for index in range(train_count)]
    assert [(x["place"], x["train_image"], x["match"]) for x in rows] == expected


def test_frames_of_a_fixed_camera_are_not_copies():
    noise = np.random.default_rng(0).normal(0, 3, (200, 32, 32, 3))
    frames = (SCORED.images[0] + noise).clip(0, 255).astype(np.uint8)
    train, test = make_set(frames[:150], "train"), make_set(frames[150:], "test")
    assert find_duplicates({TRAIN: train}, {VALIDATION: test}) == []


def test_search_finds_hashes_that_differ_in_four_bits_among_many():
    generator = np.random.default_rng(0)
    hashes = generator.integers(0, 2**64, 20_000, np.uint64)
    thumbnails = generator.integers(0, 256, (20_000, 256), np.uint8)
    flips = [sum(1 << int(x) for x in generator.choice(64, 4, replace=False)) for _ in range(200)]
    queries = Signatures(hashes[::100] ^ np.array(flips, np.uint64), thumbnails[::100])
    originals = find_originals(queries, Signatures(hashes, thumbnails))
    assert originals.tolist() == list(range(0, 20_000, 100))


@pytest.mark.parametrize("validation_directory", ["val", "train"])
def test_prior_search_excludes_duplicates(validation_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = create_dataset_files(images_per_class=8)
    if validation_directory == "val":
        files |= {f"val/a/copy{x}.png": files[f"train/a/{x}.png"] for x in range(3)}
        files |= {f"val/a/{x}.png": encode_image(SCORED.images[x]) for x in range(5)}
    else:
        files["train/a/7.png"] = files["train/a/0.png"]  # one of the 6 that are held out
    write_files(tmp_path / "images", files)
    fraction = 0.25 * (validation_directory == "train")
    config = create_tiny_config(
        dataset={"kind": "folder", "path": "images", "size": 16, "validation": fraction},
        classifiers="cnn-bn",
        batchnorm={"prior": "auto"},
        evaluation={"adaptations": "batchnorm", "holdout_corruptions": "noise", "severities": 1},
    )
    (job,) = run_stages(Plan(config), "priors")
    error_rates = json.loads(job.output.read_text())["errors"].values()
    assert max(error_rates) > 0
    assert {round(rate) for rate in error_rates} <= {0, 20, 40, 60, 80}  # of the 5 other images

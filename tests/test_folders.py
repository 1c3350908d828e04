"""Reading class directories, GTSRB in torchvision's layout, and CIFAR-C."""

import io
import pickle
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
from staged import run_stages

from support import (
    SIGNS,
    create_dataset_files,
    create_tar,
    create_tiny_config,
    create_zip,
    encode_image,
    write_files,
)
from weatherproof.config.loading import load_config
from weatherproof.config.networks import get_framing
from weatherproof.data import pixels as lazy
from weatherproof.data.image_set import UNLABELLED, ImageSet
from weatherproof.data.settings import DatasetConfig
from weatherproof.data.sources import folder, gtsrb
from weatherproof.data.sources.file_tree import Member
from weatherproof.errors import UserError
from weatherproof.models.weights import TrainedClassifier, load_classifier
from weatherproof.pipeline.migrations import format1
from weatherproof.pipeline.plan.study import Plan
from weatherproof.registry import build_component, get_entry
from weatherproof.registry.entries import Classifier
from weatherproof.schema.conditions import Condition
from weatherproof.schema.framing import Framing

TRAIN, TEST = Condition("train"), Condition("test")
SQUARE = Framing(32)
FILES = create_dataset_files(("2 stop", "10 café", "train"), images_per_class=3)
IMAGE = SIGNS.images[0] // 64 * 64


def read_set(root, condition=TEST):
    return (
        folder.FolderSource(DatasetConfig(path=str(root)))
        .list_images({TRAIN, TEST, condition})
        .read(condition, SQUARE)
    )


@pytest.mark.parametrize("as_zip", [False, True])
def test_case_unicode_form_and_system_files_do_not_change_a_set(as_zip, tmp_path):
    def mangle_name(name):
        name = name[0].upper() + name[1:].replace(".png", ".PNG")
        return unicodedata.normalize("NFD", f"test/my données 2/{name}")

    files = {mangle_name(name): content for name, content in reversed(FILES.items())}
    for ignored_name in (".DS_Store", "Thumbs.db", "2 stop/._0.png", "2 stop/notes.txt"):
        files[f"test/my données 2/Test/{ignored_name}"] = b"litter"
    files["__MACOSX/train/a/0.png"] = files["__MACOSX/test/a/0.png"] = b"litter"
    root = write_files(tmp_path / "b", {"x.zip": create_zip(files)} if as_zip else files)
    actual = read_set(root / "x.zip" if as_zip else root)
    clean = read_set(write_files(tmp_path / "a", FILES))
    assert clean.classes.tolist() == ["2 stop", "10 café", "train"]
    for field in ("images", "labels", "names", "classes"):
        assert np.array_equal(getattr(actual, field)[:], getattr(clean, field)[:])


def test_a_class_missing_from_the_test_set_shifts_no_label(tmp_path):
    files = {name: x for name, x in FILES.items() if not name.startswith("test/2 stop")}
    assert read_set(write_files(tmp_path, files)).labels.tolist() == [1, 1, 1, 2, 2, 2]


def test_corrupted_training_images_need_no_labels(tmp_path):
    root = write_files(tmp_path, FILES | {"Train_Lens Blur_5/any.jpg": encode_image(IMAGE, "JPEG")})
    assert read_set(root, Condition("train", "lens-blur", 5)).labels.tolist() == [UNLABELLED]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"test/train/cut.png": encode_image(IMAGE)[:200]}, r"cut\.png is damaged"),
        ({"test/train/empty.png": b""}, r"empty\.png is damaged"),
        ({"test/dog/1.png": encode_image(IMAGE)}, r"dog/1\.png is of the class 'dog'"),
        ({"test/loose.png": encode_image(IMAGE)}, r"loose\.png is not in a class directory"),
        ({"test-snow-5/Thumbs.db": b""}, "test-snow-5 holds no images"),
    ],
)
def test_invalid_file_errors_name_the_file(extra, message, tmp_path):
    condition = Condition("test", "snow", 5) if "holds no" in message else TEST
    with pytest.raises(UserError, match=message):
        read_set(write_files(tmp_path, FILES | extra), condition).images[:]


def test_missing_sets_are_synthesised_except_for_user_corruptions(tmp_path):
    user_files = {
        f"{c}/train/1.png": encode_image(IMAGE)
        for c in ("test-snow-2", "test-mud-3", "train-mud-5")
    }
    dataset = {"kind": "folder", "path": str(write_files(tmp_path, FILES | user_files))}
    plan = Plan(create_tiny_config(dataset=dataset, corruptions=["snow", "mud"], methods=["mda"]))
    sources = {str(c): job.settings.source for c, job in plan.data.items()}
    assert (sources["test-snow-2"], sources["test-snow-3"]) == ("folder", "corrupt")
    assert {name for name in sources if "mud" in name} == {"test-mud-3", "train-mud-5"}
    with pytest.raises(UserError, match="Did you mean snow"):
        Plan(create_tiny_config(dataset=dataset, corruptions=["snwo"]))


def make_gtsrb_files():
    ppm = encode_image(IMAGE, "PPM")
    header = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId\n"
    rows = "00000.ppm;32;32;1;1;30;30;42\n00001.ppm;32;32;1;1;30;30;7\n"
    return {
        **{f"gtsrb/GTSRB/Training/{n:05}/00000_00000.ppm": ppm for n in range(43)},
        **{f"gtsrb/GTSRB/Final_Test/Images/{n:05}.ppm": ppm for n in range(2)},
        "gtsrb/GT-final_test.csv": (header + rows).encode(),
    }


@pytest.mark.parametrize("subdirectory", ["", "gtsrb"])
def test_gtsrb_is_read_in_its_published_format(subdirectory, tmp_path):
    root = write_files(tmp_path, make_gtsrb_files()) / subdirectory
    listing = gtsrb.Gtsrb(DatasetConfig(path=str(root))).list_images({TRAIN, TEST})
    assert listing.read(TRAIN, SQUARE).labels.tolist() == list(range(43))
    test = listing.read(TEST, SQUARE)
    assert test.labels.tolist() == [7, 42]
    assert np.array_equal(test.images[0], IMAGE)
    plan = Plan(create_tiny_config(dataset={"kind": "gtsrb", "path": str(root)}))
    assert plan.data[TEST].cost.units == 2


def test_gtsrb_recovers_from_interrupted_extraction(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {name.removeprefix("gtsrb/"): x for name, x in make_gtsrb_files().items()}
    write_files(tmp_path / "downloads/gtsrb", dict([*files.items()][:3]))
    write_files(tmp_path / "downloads/gtsrb", dict.fromkeys(gtsrb.MD5, create_zip(files)))
    assert len(gtsrb.Gtsrb(DatasetConfig()).list_images({TRAIN}).samples[TRAIN]) == 43


def test_missing_severities_of_user_corruption_are_not_synthesised(tmp_path):
    root = write_files(tmp_path, FILES | {"test-fog-2/train/1.png": encode_image(IMAGE)})
    dataset = {"kind": "folder", "path": str(root)}
    assert not Plan(create_tiny_config(dataset=dataset, corruptions="fog")).conditions.synthesised
    with pytest.raises(UserError, match="no images for test-fog-3"):
        Plan(create_tiny_config(dataset=dataset, corruptions="fog", evaluation={"severities": 3}))


def test_a_large_set_is_read_from_its_file(tmp_path, monkeypatch):
    SIGNS.save(tmp_path / "images.npz")
    monkeypatch.setattr(lazy, "MAX_EAGER_BYTES", 0)
    stored = ImageSet.load(tmp_path / "images.npz")
    assert isinstance(stored.images, lazy.LazyImages)
    assert np.array_equal(stored[5:20].images[np.array([3, 0])], SIGNS.images[[8, 5]])
    assert set(stored.take_subset(5).names) < set(SIGNS[::-1].take_subset(9).names)


def test_job_reads_each_file_once_and_rejects_modified_files(tmp_path, monkeypatch):
    config = create_tiny_config(
        dataset={"kind": "folder", "path": str(write_files(tmp_path, FILES))}
    )
    settings, opened_paths, original_open = Plan(config).data[TEST].settings, [], Member.open
    monkeypatch.setattr(
        Member, "open", lambda file: opened_paths.append(file.path) or original_open(file)
    )
    images = config.source.read(settings).images
    assert len(images[:]) == len(opened_paths) == 9
    write_files(tmp_path, {"test/train/1.png": encode_image(IMAGE)})
    with pytest.raises(UserError, match=r"train/1\.png has changed since"):
        images[:]
    with pytest.raises(UserError, match="has changed since"):
        config.source.read(settings)


def plan_data_jobs(root, files, **dataset):
    dataset |= {"kind": "folder", "path": str(write_files(root, files))}
    return Plan(create_tiny_config(dataset=dataset)).data


def test_only_the_sets_that_release_0_1_misread_have_new_addresses(tmp_path):
    before = plan_data_jobs(tmp_path, FILES)
    assert {*before[TEST].settings.model_dump()} == {
        *("source", "condition", "size", "identity", "unreal")
    }
    squashed = plan_data_jobs(tmp_path, {}, fit="squash")[TEST]
    assert format1.compute_address(replace(squashed, changes={}), {}) == format1.compute_address(
        replace(before[TEST], changes={}), {}
    )
    for pixels in (np.zeros((8, 8, 4), np.uint8), np.zeros((8, 8), np.float32)):
        after = plan_data_jobs(tmp_path, {"test/train/odd.tif": encode_image(pixels, "TIFF")})
        assert after[TRAIN].address == before[TRAIN].address
        assert after[TEST].settings.converted


@pytest.mark.parametrize(
    ("fit", "framing"),
    [("auto", Framing(32, 1)), ("pad", Framing(32, pad=True)), ("squash", Framing(32))],
)
def test_fit_propagates_to_all_sets_and_the_weights_file(fit, framing, tmp_path):
    jobs = plan_data_jobs(
        tmp_path, FILES | {"test/train/wide.png": encode_image(IMAGE[:20])}, fit=fit
    )
    assert jobs[TRAIN].settings.framing == jobs[TEST].settings.framing == framing
    spec = create_tiny_config().make_spec(get_entry(Classifier, "cnn"))
    network = build_component(Classifier, spec, classes=2, size=32)
    TrainedClassifier(network, ["a", "b"], framing, 0).save(tmp_path / "weights.safetensors", spec)
    assert load_classifier(tmp_path).framing == framing


def test_a_model_of_square_images_records_how_to_frame_others(tmp_path, monkeypatch):
    monkeypatch.chdir(
        write_files(
            tmp_path, {f"d/{x}": y for x, y in create_dataset_files(images_per_class=2).items()}
        )
    )
    for fit, framing in (("auto", Framing(32, 1)), ("squash", Framing(32))):
        plan = Plan(create_tiny_config(dataset={"kind": "folder", "path": "d", "fit": fit}))
        (run,) = run_stages(plan, "runs")
        assert load_classifier(run.directory).framing == framing


def test_default_study_uses_squash_framing():
    assert get_framing(load_config({}), "cnn") == Framing(32)


@pytest.mark.parametrize("packed", [False, True])
def test_cifar_100_c_uses_fine_labels_and_ignores_cifar_10_c(packed, tmp_path):
    def encode_npy(array):
        np.save(stream := io.BytesIO(), array)
        return stream.getvalue()

    fine, planes = 99 - SIGNS.labels, SIGNS.images.transpose(0, 3, 1, 2).reshape(-1, 3072)
    batch = {b"data": planes, b"fine_labels": fine.tolist(), b"coarse_labels": [0] * len(fine)}
    fog = np.concatenate([SIGNS.images // severity for severity in range(1, 6)])
    releases = {
        "CIFAR-100-C": {"fog.npy": encode_npy(fog), "labels.npy": encode_npy(np.tile(fine, 5))},
        "cifar-100-python": dict.fromkeys(("train", "test"), pickle.dumps(batch, 2)),
        "other/CIFAR-10-C": {
            "fog.npy": encode_npy(fog * 0),
            "labels.npy": encode_npy(np.tile(fine % 10, 5)),
        },
    }
    for name, files in releases.items():
        files = {f"{name}/{file}": content for file, content in files.items()}
        write_files(tmp_path, {f"{name}.tar": create_tar(files)} if packed else files)
    config = create_tiny_config(
        dataset={"kind": "cifar-100-c", "path": str(tmp_path)}, corruptions="fog"
    )
    jobs = Plan(config).data
    for condition, dimming in ((TRAIN, 1), (TEST, 1), (Condition("test", "fog", 3), 3)):
        actual = config.source.read(jobs[condition].settings)
        assert np.array_equal(actual.images, SIGNS.images // dimming)
        assert (actual.labels.tolist(), len(actual.classes)) == (fine.tolist(), 100)

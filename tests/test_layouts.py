"""In every dataset layout, each image is either used as intended or reported."""

import os
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import create_tar, create_tiny_config, create_zip, encode_image, write_files
from weatherproof.errors import UserError
from weatherproof.pipeline.plan.study import Plan


def make_image(number):
    return encode_image(np.full((4, 4), number, np.uint8))


def make_class_files(*directories, each=5, names=("cat", "dog")):
    """An image's grey level is 100 times its class, plus its number."""
    return {
        f"{directory}/{name}/{name}{n}.png".lstrip("/"): make_image(100 * label + n)
        for directory in directories
        for label, name in enumerate(names)
        for n in range(each)
    }


def make_flat_files(directory, each=5):
    return {
        f"{directory}/{x.rpartition('/')[2]}": y for x, y in make_class_files("", each=each).items()
    }


def read_study(root, files, path="", dataset=(), **overrides):
    """Return each set's (class, grey level) pairs, and the planning warnings."""
    dataset = {"kind": "folder", "path": str(write_files(root, files) / path), **dict(dataset)}
    plan, sets = Plan(create_tiny_config(dataset=dataset, **overrides)), {}
    for condition in plan.conditions.loaded:
        images = plan.config.source.read(plan.data[condition].settings)
        class_names = [str(images.classes[x]) if x >= 0 else None for x in images.labels]
        sets[str(condition)] = [
            *zip(class_names, images.images[:][:, 0, 0, 0].tolist(), strict=True)
        ]
    return sets, " ".join(plan.conditions.list_warnings())


def make_pairs(each=5, names=("cat", "dog")):
    return [(name, 100 * label + n) for label, name in enumerate(names) for n in range(each)]


@pytest.mark.parametrize("names", [("cat", "dog"), ("1", "2"), ("car", "train")])
@pytest.mark.parametrize("wrapper", ["", "photos/2026", "train"])
def test_class_directories_are_split(wrapper, names, tmp_path):
    sets, warnings = read_study(tmp_path, make_class_files(wrapper, names=names))
    assert sorted(sets["train"] + sets["test"]) == make_pairs(names=names)
    assert [name for name, _ in sets["test"]] == [*names]
    assert "2 of its 10 labelled images are set aside" in warnings


def test_twins_are_split_with_their_clean_images(tmp_path):
    files = make_class_files("", "train-mud-5") | make_flat_files("train-snow-5")
    sets, _ = read_study(tmp_path, files, corruptions=["snow", "mud"], methods="mda")
    assert (sets["train-mud-5"], sets["test-mud-5"]) == (sets["train"], sets["test"])
    assert sets["train-snow-5"] == [(None, level) for _, level in sets["train"]]


def test_corrupted_copies_of_training_images_are_not_scored(tmp_path):
    sets, _ = read_study(
        tmp_path, make_class_files("train", "snow/5") | make_class_files("snow/4", each=2)
    )
    assert (sets["test-snow-5"], sets["test-snow-4"]) == (sets["test"], make_pairs(2))


@pytest.mark.parametrize("name", ["val", "Valid", "validation"])
def test_validation_directory_is_the_fallback_test_set(name, tmp_path):
    files = make_class_files("train") | make_class_files(name, each=3)
    sets, warnings = read_study(tmp_path, files)
    assert (sets, warnings) == (
        {"train": make_pairs(), "test": make_pairs(3)},
        f"{name}/ serves as test, since there is no test directory.",
    )
    sets, _ = read_study(tmp_path, {}, dataset={"test": 0.4})
    assert (len(sets["train"]), len(sets["test"]), sets["validation"]) == (6, 4, make_pairs(3))
    sets, _ = read_study(tmp_path, make_class_files("test", each=2))
    assert sets == {"train": make_pairs(), "validation": make_pairs(3), "test": make_pairs(2)}
    _, warnings = read_study(tmp_path, {}, dataset={"validation": 0.2})
    assert warnings == f"The images under {name}/ are not used."


@pytest.mark.parametrize("directory", ["snow/5", "Corrupted/snow/5", "test-snow/5", "test_snow_5"])
def test_corruption_directory_layouts_are_read(directory, tmp_path):
    files = make_class_files("train", "test", "Corrupted/fog/5") | make_class_files(
        directory, each=2
    )
    sets, warnings = read_study(tmp_path, files)
    assert sets["test-snow-5"] == make_pairs(2)
    unused = "Corrupted/fog/" if "Corrupted" in directory else "Corrupted/"
    assert warnings.startswith(f"The images under {unused} are not used.")
    assert (f"{directory}/ is read as test-snow-5." in warnings) == ("/" in directory)


def test_directory_without_severity_is_a_site(tmp_path):
    assert (
        read_study(tmp_path, make_class_files("train", "test", "test_snow"))[0]["test-snow"]
        == make_pairs()
    )


@pytest.mark.parametrize(
    "directory",
    ["test-snow5", "test-snwo-5", "val-snow-5", "corrupted/test-snow-5", "snow", "snow/6"],
)
def test_misnamed_directory_is_not_replaced_by_synthetic_images(directory, tmp_path):
    with pytest.raises(UserError, match="snow would be synthesised, but"):
        read_study(tmp_path, make_class_files("train", "test", directory))
    _, warnings = read_study(tmp_path, {}, corruptions="haze")
    assert warnings == f"The images under {directory.split('/')[0]}/ are not used."


def test_unrelated_unused_directory_only_warns(tmp_path):
    files = make_class_files("train", "test", "train_old", names=("rain", "sun")) | make_flat_files(
        "train-rain-5"
    )
    files |= {"train/sun/clip.mp4": b"", "train/sun/Thumbs.db": b"", "README.txt": b""}
    _, warnings = read_study(tmp_path / "d", files, corruptions="rain")
    assert warnings == (
        "The images under train-rain-5/, train_old/ are not used. "
        "These files are skipped: d/train/sun/clip.mp4."
    )


def test_uncommon_image_suffixes_are_read(tmp_path):
    grey = np.full((16, 16), 200, np.uint8)
    web = {
        f"train/web/a.{x}": encode_image(grey, y) for x, y in (("avif", "AVIF"), ("heic", "HEIF"))
    }
    sets, _ = read_study(
        tmp_path, make_class_files("train", "test") | web | {"train/web/b.jfif": make_image(200)}
    )
    assert sets["train"] == make_pairs() + [("web", pytest.approx(200, abs=2))] * 3


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (make_class_files("test_snow_5", "snow/5"), "Both .* hold test-snow-5"),
        (make_class_files("val", "valid"), "Both .*val/ and .*valid/ hold validation"),
        (make_class_files("train", names=["Cat"]), "'Cat' and 'cat', which differ only in case"),
        (make_class_files("test", names=["Cat"]), "'Cat' and 'cat' differ in case"),
        ({"train/cat/a.heic": b"ftypheic"}, r"a\.heic is damaged"),
        ({"train.csv": b"file,label\ngone.png,cat"}, "images that do not exist: gone.png"),
        ({"train.csv": b"file,label\ncat1.png,cat\ncat1.png,dog"}, "both cat and dog"),
        ({"train.csv": "file,label\ncat1.png,é".encode("cp1252")}, "save it as CSV UTF-8"),
    ],
)
def test_ambiguous_datasets_are_rejected_at_planning(files, message, tmp_path):
    root = write_files(tmp_path, make_class_files("train", "test") | files)
    with pytest.raises(UserError, match=message):
        Plan(create_tiny_config(dataset={"kind": "folder", "path": str(root)}))


@pytest.mark.parametrize("directory", ["test", "test1", "snow", "train_station"])
def test_ambiguous_class_or_set_directory_is_rejected(directory, tmp_path):
    with pytest.raises(UserError, match=f"/{directory}/ may be a class or a set"):
        read_study(tmp_path / "a", make_class_files("") | make_flat_files(directory))
    sets, _ = read_study(
        tmp_path / "b", make_class_files("train") | make_flat_files(f"train/{directory}")
    )
    assert {name for name, _ in sets["train"]} == {"cat", "dog", directory}


def test_image_outside_class_directories_is_reported(tmp_path):
    _, warnings = read_study(tmp_path / "d", make_class_files("") | {"stray.png": make_image(0)})
    assert "These files are skipped: d/stray.png." in warnings


@pytest.mark.parametrize(
    "directories", [("train/train", "test/test"), ("train/images", "test/images")]
)
def test_wrapper_directory_is_not_a_class(directories, tmp_path):
    assert read_study(tmp_path, make_class_files(*directories)) == (
        {"train": make_pairs(), "test": make_pairs()},
        "",
    )


def test_a_sites_name_may_end_in_a_number(tmp_path):
    files = make_class_files("train", "val") | make_class_files("test-camera-2", each=2)
    sets, _ = read_study(tmp_path, files, corruptions="camera-2")
    assert sets == {
        "train": make_pairs(),
        "validation": make_pairs(),
        "test-camera-2": make_pairs(2),
    }


def test_table_ids_match_without_leading_zeros(tmp_path):
    files = {f"train_images/{level:04}.png": make_image(level) for _, level in make_pairs()}
    table = "\n".join(["id_code,diagnosis", *(f"{level},{name}" for name, level in make_pairs())])
    files |= make_flat_files("train-fog") | {"notes.csv": table.encode()}
    sets, _ = read_study(tmp_path, files, dataset={"label_column": "diagnosis"})
    assert sorted(sets["train"] + sets["test"]) == make_pairs()


def make_kaggle_gtsrb():
    files, tables = {"Meta/0.png": make_image(0), "Meta.csv": b"Path,ClassId\nMeta/0.png,0"}, {}
    for label, level in make_pairs(names=("0", "1")):
        for split, path in (("Train", f"{label}/{level}.png"), ("Test", f"{level:05}.png")):
            files[f"{split}/{path}"] = make_image(level)
            table = tables.setdefault(f"{split}.csv", "Width,Height,Roi.X1,ClassId,Path\n")
            tables[f"{split}.csv"] = table + f"4,4,1,{label},{split}/{path}\n"
    return files, tables


@pytest.mark.parametrize("excel", [False, True])
def test_kaggles_gtsrb_is_read_by_its_tables(excel, tmp_path):
    files, tables = make_kaggle_gtsrb()
    for name, text in tables.items():
        saved = "\ufeff" + text.translate(str.maketrans({",": ";", "/": "\\", "\n": "\r\n"}))
        files[name] = (saved + ";;;;\r\n" if excel else text).encode()
    files |= {name.lower(): x for name, x in files.items() if "/" in name}  # it has both
    sets, warnings = read_study(tmp_path, files)
    assert sets["train"] == sets["test"] == make_pairs(names=("0", "1"))
    assert "under Meta/, meta/, test/, train/ are not used" in warnings


@pytest.mark.parametrize(
    ("table", "heading", "row"),
    [
        ("labels.csv", "id,class", "{stem},{label}"),
        ("my photos.csv", "Class\tFile name", "{label}\t{stem}.PNG"),
        ("train.csv", ",image_path,label", r"0,C:\Users\me\images\{stem}.png, {label}"),
        ("images/metadata.csv", "file_name,label", '"./{stem}.png","{label}"'),
    ],
)
def test_one_table_labels_a_flat_directory(table, heading, row, tmp_path):
    rows = [row.format(stem=f"{name}{level % 100}", label=name) for name, level in make_pairs()]
    files = make_flat_files("images") | {
        table: "\n".join([heading, *rows]).encode(),
        "images/x.png": make_image(9),
    }
    sets, warnings = read_study(tmp_path, files)
    assert sorted(sets["train"] + sets["test"]) == make_pairs()
    assert "No table labels these images" in warnings and "images/x.png" in warnings


def test_base_name_resolves_to_clean_image_before_site_image(tmp_path):
    table = "\n".join(["file,label", *(f"{x}{n % 100}.png,{x}" for x, n in make_pairs())]).encode()
    files = make_flat_files("images") | make_flat_files("train-fog") | {"labels.csv": table}
    sets, _ = read_study(tmp_path, files, corruptions="fog")
    assert sorted(sets["train"] + sets["test"]) == make_pairs()
    with pytest.raises(UserError, match=r"cat0\.png may be"):
        read_study(tmp_path, make_flat_files("more images"), corruptions="fog")


def test_a_table_may_state_the_splits(tmp_path):
    rows = [f"{x}{n % 100}.png,{x},{'test' if n % 100 < 2 else 'train'}" for x, n in make_pairs()]
    table = "\n".join(["file,label,split", *rows]).encode()
    sets, _ = read_study(tmp_path, make_flat_files("images") | {"labels.csv": table})
    assert (sets["test"], sorted(sets["test"] + sets["train"])) == (make_pairs(2), make_pairs())


@pytest.mark.parametrize("name", ["d.zip", "d.tar", "d.tar.gz", "d.tgz", "d.tar.xz"])
def test_archive_and_extracted_directory_are_equivalent(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = make_class_files("./d/train", "./d/test") | {"./d/train/cat/._cat0.png": b"litter"}
    mode = {"tar": "w", "xz": "w:xz"}.get(name.rpartition(".")[2], "w:gz")
    packed = create_zip(files) if name == "d.zip" else create_tar(files, mode)
    assert read_study(tmp_path, {name: packed}, name) == read_study(tmp_path, files, "d")
    plans = [Plan(create_tiny_config(dataset={"kind": "folder", "path": x})) for x in (name, "d")]
    assert plans[0].runs == plans[1].runs
    for length in (len(packed) // 2, 3072 if mode == "w" else 20):
        with pytest.raises(UserError, match="is truncated"):
            read_study(tmp_path, {name: packed[:length]}, name)


def test_external_link_in_tar_is_rejected(tmp_path):
    link = tarfile.TarInfo("train/cat/link.png")
    link.type, link.linkname = tarfile.SYMTYPE, "/elsewhere/a.png"
    with pytest.raises(UserError, match=r"link\.png: it is a link"):
        read_study(
            tmp_path,
            {"d.tar": link.tobuf() + create_tar(make_class_files("train", "test"))},
            "d.tar",
        )


OTHERS = ["val", "test", "train-snow-5", "test-snow-5", "snow/4", "val-fog", "test-fog", "old"]


@given(st.sampled_from(["", "train"]), st.sets(st.sampled_from(OTHERS)), st.booleans())
def test_every_image_is_used_once_or_reported(tmp_path_factory, clean, others, at_site):
    directories = [clean, *sorted(others - (set() if clean else {"val", "test", "old"}))]
    files = {
        f"{directory}/{name}/{number}-{n}.png".lstrip("/"): make_image(20 * number + 10 * label + n)
        for number, directory in enumerate(directories)
        for label, name in enumerate(("cat", "dog"))
        for n in range(10)
    }
    corruptions = ["snow", "fog"] if at_site and {"val-fog", "test-fog"} & others else ["snow"]
    sets, warnings = read_study(tmp_path_factory.mktemp("d"), files, corruptions=corruptions)
    read = [pair for images in sets.values() for pair in images]
    assert len(read) == len({*read})
    assert all(name == ("cat", "dog")[level % 20 // 10] for name, level in read)
    for number, directory in enumerate(directories):
        count = sum(level // 20 == number for _, level in read)
        unused = warnings.partition(" are not used")[0]
        assert count == 20 or (count == 0 and f" {directory.split('/')[0]}/" in unused)


def test_unlabelled_validation_directory_is_reported(tmp_path):
    files = (
        make_class_files("train", "test")
        | make_flat_files("train-fog")
        | make_flat_files("val-fog")
    )
    _, warnings = read_study(tmp_path, files, corruptions="fog", methods="self-training")
    assert warnings == (
        "The images under val-fog/ are not used. val-fog/ has no labels to score with. "
        "To learn from its images, move them to train-fog/."
    )


@pytest.mark.parametrize("directory", ["Training_Yard", "test-yard", "yard/3", "train-yard-2"])
def test_unknown_site_error_lists_available_sites(directory, tmp_path):
    with pytest.raises(UserError, match=r"'site' has no directory .* Choose from yard\."):
        read_study(tmp_path, make_class_files("train", "test", directory), corruptions="site")


def test_results_and_nas_thumbnails_are_ignored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = read_study(tmp_path, make_class_files(""))
    ignored_paths = [
        "results/tiny/figures/a.png",
        "@eaDir/cat/a.jpg",
        "cat/@eaDir/cat0.png/small.jpg",
    ]
    assert read_study(tmp_path, dict.fromkeys(ignored_paths, make_image(0))) == before


def test_symlink_cycles_are_rejected(tmp_path):
    write_files(tmp_path, make_class_files("train"))
    (tmp_path / "train/cat/more").symlink_to("../dog")
    assert len(read_study(tmp_path, {})[0]["train"]) == 12
    (tmp_path / "train/dog/more").symlink_to("../cat")
    with pytest.raises(UserError, match="train/cat/more/more is a link to one of its ancestors"):
        read_study(tmp_path, {})


def test_a_name_that_is_not_utf_8_can_be_written_in_a_table(tmp_path):
    sets, _ = read_study(
        tmp_path, make_class_files("train", names=["cat", os.fsdecode(b"caf\xe9")])
    )
    assert {name.encode() for name, _ in sets["test"]} == {b"cat", rb"caf\xe9"}

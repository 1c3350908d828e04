import zipfile

import numpy as np
import pytest

from support import create_tiny_config, create_zip, encode_image, write_files
from weatherproof.data.settings import DatasetConfig
from weatherproof.data.sources import cure_tsr
from weatherproof.errors import UserError
from weatherproof.pipeline.plan.study import Plan
from weatherproof.runtime.files import hash_file
from weatherproof.schema.conditions import CURE_TSR, Condition
from weatherproof.schema.framing import Framing

DIRECTORIES = [
    *("Decolorization", "LensBlur", "CodecError", "Darkening", "DirtyLens", "Exposure"),
    *("GaussianBlur", "Noise", "Rain", "Shadow", "Snow", "Haze"),
]
CLEAN, SNOW = Condition("train"), Condition("test", "snow", 5)


def make_half(sequence="01"):
    """Each image's red, green and blue are its sign, challenge and level."""
    conditions = [("ChallengeFree", 0, 0)]
    conditions += [(f"{f}-{n}", c, n) for c, f in enumerate(DIRECTORIES, 1) for n in range(1, 6)]
    return {
        f"{directory}/{sequence}_{sign:02}_{challenge:02}_{level:02}_0001.bmp": encode_image(
            np.full((7, 3, 3), (sign, challenge, level), np.uint8), "BMP"
        )
        for directory, challenge, level in conditions
        for sign in (14, 1, 6)
    }


PARTS = {
    f"{kind}_{split}": make_half(sequence)
    for kind, sequence in (("Real", "01"), ("Unreal", "02"))
    for split in ("Train", "Test")
}
EXTRACTED = {
    f"{part}/{name}": content for part, files in PARTS.items() for name, content in files.items()
}
INNER = {f"{part}.zip": create_zip(files) for part, files in PARTS.items()}
REPEATING = {
    f"{p}.zip": create_zip({f"{p}/{n}": content for n, content in f.items()})
    for p, f in PARTS.items()
}
LAYOUTS = {
    "published": {"CURE-TSR.zip": create_zip(REPEATING, zipfile.ZIP_STORED)},
    "zipped again": {"CURE-TSR.zip": create_zip(INNER)},
    "inner zips": INNER,
    "unpacked": EXTRACTED,
    "unpacked beside its zips": EXTRACTED | INNER,
}


def list_images(root, conditions, unreal):
    return cure_tsr.CureTsr(DatasetConfig(path=str(root), unreal=unreal)).list_images(conditions)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("cure"), LAYOUTS["published"]) / "CURE-TSR.zip"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_images_and_identity(layout, archive, tmp_path):
    listing = list_images(write_files(tmp_path, LAYOUTS[layout]), {CLEAN, SNOW}, unreal=False)
    images, identity = listing.read(SNOW, Framing(32)), listing.get_set_info(SNOW).identity
    assert set(listing.samples) == {CLEAN, SNOW}
    assert images.images.shape == (3, 32, 32, 3)
    assert images.images[:][:, 9, 9].tolist() == [[1, 11, 5], [6, 11, 5], [14, 11, 5]]
    assert images.labels.tolist() == [0, 5, 13]
    assert identity == list_images(archive, {SNOW}, unreal=False).get_set_info(SNOW).identity


def test_all_twelve_challenges_are_found(archive):
    conditions = [Condition("train", name, 2) for name in CURE_TSR]
    listing = list_images(archive, conditions, unreal=False)
    assert [listing.read(c, Framing(16)).images[0][0, 0, 1] for c in conditions] == list(
        range(1, 13)
    )
    assert [name.replace("-", "") for name in CURE_TSR] == [f.lower() for f in DIRECTORIES]


def test_the_unreal_half_is_added_on_request(archive):
    assert len(list_images(archive, {CLEAN}, unreal=True).samples[CLEAN]) == 6


def test_partial_copy_error_names_missing_conditions(tmp_path):
    write_files(
        tmp_path, {n: content for n, content in EXTRACTED.items() if "Real_Test/Snow-3" not in n}
    )
    with pytest.raises(UserError, match="no images for test-snow-3"):
        Plan(create_tiny_config(dataset={"kind": "cure-tsr", "path": str(tmp_path)}))


def test_truncated_zip_error_names_the_file(archive, tmp_path):
    (tmp_path / "cut.zip").write_bytes(archive.read_bytes()[:500])
    with pytest.raises(UserError, match=r"cut\.zip is not a zip"):
        list_images(tmp_path / "cut.zip", {CLEAN}, unreal=False)


def test_a_wrong_checksum_names_the_file(archive):
    dataset = {"kind": "cure-tsr", "path": str(archive), "checksum": "a" * 32}
    with pytest.raises(
        UserError, match=rf"CURE-TSR\.zip has the checksum {hash_file(archive, 'md5')}"
    ):
        Plan(create_tiny_config(dataset=dataset))


def test_published_archive_is_identified_by_checksum(archive, tmp_path, monkeypatch):
    copy = write_files(tmp_path, {"copy.zip": archive.read_bytes()}) / "copy.zip"
    assert not Plan(
        create_tiny_config(dataset={"kind": "cure-tsr", "path": str(archive)})
    ).inventory.is_published
    published = cure_tsr.CureTsr.archives[0]._replace(
        md5=hash_file(archive, "md5"), sizes=range(10**7)
    )
    monkeypatch.setattr(cure_tsr.CureTsr, "archives", (published,))
    local, downloaded = (
        Plan(create_tiny_config(dataset={"kind": "cure-tsr", "path": p})) for p in (copy, None)
    )
    assert local.inventory.is_published
    assert [job.address for job in local.list_stage_jobs("data", "runs")] == [
        job.address for job in downloaded.list_stage_jobs("data", "runs")
    ]


def test_unreal_half_increases_estimated_cost():
    real, both = (
        Plan(create_tiny_config(dataset={"kind": "cure-tsr", "unreal": unreal}))
        .list_stage_jobs("runs")[0]
        .cost
        for unreal in (False, True)
    )
    assert both.seconds / real.seconds == pytest.approx((7292 + 19610) / 7292)

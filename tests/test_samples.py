"""The script that extracts the sample datasets, on small mocks of the public releases."""

import numpy as np
import pytest

from examples.samples import write_sample
from support import create_tar, create_tiny_config, create_zip, encode_image, write_files
from weatherproof.errors import UserError
from weatherproof.pipeline.plan.study import Plan


def encode_grey_image(level, image_format):
    return encode_image(np.full((40, 50, 3), level, np.uint8), image_format)


def read_grey_levels(sample, corruption):
    """Read the sample as a study does: each set's (class, grey level) pairs."""
    plan = Plan(
        create_tiny_config(dataset={"kind": "folder", "path": str(sample)}, corruptions=corruption)
    )
    sets = {
        str(condition): plan.config.source.read(plan.data[condition].settings)
        for condition in plan.conditions.loaded
    }
    return {
        name: sorted(
            ([*image_set.classes, ""][label], image_set.images[row][0, 0, 0])
            for row, label in enumerate(image_set.labels)
        )
        for name, image_set in sets.items()
    }


def test_gtsrb_is_cut_from_its_three_zips(tmp_path, capsys):
    train = {
        f"GTSRB/Final_Training/Images/{c:05}/00000_{n:05}.ppm": encode_grey_image(c + n, "PPM")
        for c in (0, 42)
        for n in range(10)
    }
    test = {f"GTSRB/Final_Test/Images/{n:05}.ppm": encode_grey_image(n, "PPM") for n in range(6)}
    rows = "".join(f"{n:05}.ppm;50;40;5;5;45;35;{42 * (n < 3)}\n" for n in range(6))
    table = f"Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId\n{rows}"
    release, sample = tmp_path / "release", tmp_path / "sample.zip"
    write_files(release, {"GTSRB_Final_Training_Images.zip": create_zip(train)})
    with pytest.raises(UserError, match="has no images for test"):
        write_sample("gtsrb", release, sample)
    write_files(release, {"GTSRB_Final_Test_Images.zip": create_zip(test)})
    with pytest.raises(UserError, match="Add GTSRB_Final_Test_GT"):
        write_sample("gtsrb", release, sample)
    write_files(release, {"GTSRB_Final_Test_GT.zip": create_zip({"GT-final_test.csv": table})})
    write_sample("gtsrb", release, sample)
    assert read_grey_levels(sample, "snow") == {
        "train": [("00", 4), ("00", 9), ("42", 46), ("42", 51)],
        "test": [("00", 4), ("42", 0)],
    }
    assert "train: 4 images, where the measured sample has 7,841" in capsys.readouterr().out
    with pytest.raises(UserError, match="exists already"):
        write_sample("gtsrb", release, sample)


def test_office_is_cut_from_its_tar(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = {
        f"{domain}/images/{name}/frame_{n:04}.jpg": encode_grey_image(start + 10 * n, "JPEG")
        for domain, start, count in (("amazon", 0, 8), ("webcam", 100, 3), ("dslr", 200, 2))
        for name in ("back_pack", "mug", "stapler")
        for n in range(1, count + 1)
    }
    write_files(tmp_path, {"office.tar.gz": create_tar(files, "w:gz")})
    write_sample("office", tmp_path / "office.tar.gz", tmp_path / "sample.zip")
    assert read_grey_levels(tmp_path / "sample.zip", "webcam") == {
        "train": [(name, 10 * n) for name in ("backpack", "mug") for n in range(1, 8)],
        "validation": [("backpack", 80), ("mug", 80)],
        "train-webcam": [("", 110), ("", 110), ("", 130), ("", 130)],
        "test-webcam": [("backpack", 120), ("mug", 120)],
    }
    assert "train-webcam: 4 images" in capsys.readouterr().out

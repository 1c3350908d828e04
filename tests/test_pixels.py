"""ICC profiles, bit depths and image sizes, from a dataset's files to `predict`."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms
from staged import run_stages

from support import create_dataset_files, create_tiny_config, encode_image, write_files
from weatherproof.data.decoding import decode_image, read_bit_depth
from weatherproof.data.image_set import ImageSet
from weatherproof.data.settings import DatasetConfig
from weatherproof.data.sources.imagenet_c import ImageNetC
from weatherproof.deployment.images import ImageFiles, list_image_files
from weatherproof.errors import UserError
from weatherproof.models.weights import load_classifier
from weatherproof.pipeline.plan.study import Plan
from weatherproof.schema.conditions import TEST, TRAIN, Condition
from weatherproof.schema.framing import Framing

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def make_display_p3():
    """Display P3 is sRGB's transfer function with these D50-adapted primaries."""
    primaries = [(0.5151, 0.2412, -0.001), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]
    profile = bytearray(SRGB)
    for tag, primary in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(65536 * x) for x in primary))
    return bytes(profile)


def make_profile(colour_space, tag, data):
    header = struct.pack(
        ">I4xI4s4s4s12x4s", 144 + len(data), 0x02100000, b"scnr", colour_space, b"XYZ ", b"acsp"
    )
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, tag, 144, len(data)) + data


def encode_16_bit_png(samples):
    def make_chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, channel_count = samples.shape
    header = struct.pack(">IIBB3x", width, height, 16, {3: 2, 4: 6}[channel_count])
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    chunks = make_chunk(b"IHDR", header) + make_chunk(b"IDAT", data) + make_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def scale_ramp(bit_depth, dtype=np.uint16):
    return (RAMP / 255 * (2**bit_depth - 1)).round().astype(dtype)


def make_plan(files, **dataset):
    dataset |= {"kind": "folder", "path": "data", "size": 16}
    write_files(Path("data"), files)
    return Plan(create_tiny_config(dataset=dataset, evaluation={"severities": 1}))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("RGB", "PNG"), ("RGBA", "PNG"), ("P", "PNG"), ("RGB", "JPEG"), ("RGB", "HEIF")],
)
def test_display_p3_is_converted_to_srgb(mode, image_format):
    image = Image.new("RGB", (16, 16), (234, 51, 35))  # sRGB's red, as CSS Color 4 gives it
    image = image.quantize() if mode == "P" else image.convert(mode)
    pixels = decode_image(
        encode_image(image, image_format, icc_profile=make_display_p3(), quality=100), "x"
    )
    assert pixels[0, 0].tolist() == pytest.approx([255, 0, 0], abs=8)


def test_linear_grey_profile_is_applied():
    profile = make_profile(b"GRAY", b"kTRC", b"curv" + bytes(8))
    expected = np.where(RAMP > 0, 255 * (1.055 * (RAMP / 255) ** (1 / 2.4) - 0.055), 0)
    for samples in (RAMP, scale_ramp(16)):
        pixels = decode_image(encode_image(samples, icc_profile=profile), "x")[..., 0]
        assert np.abs(pixels - expected)[1:].max() <= 2


def test_cmyk_profile_is_applied():
    """This profile maps all but full ink to a grey of 21.6% luminance, which is sRGB's 128."""
    grey = [round(32768 * 0.216 * x) for x in (0.9642, 1, 0.8249)]
    table = struct.pack(
        ">4s4x3Bx9i2H", b"mft2", 4, 3, 2, *(65536 * np.eye(3, dtype=int)).flat, 2, 2
    )
    table += struct.pack(">62H", *[0, 65535] * 4, *grey * 15, 0, 0, 0, *[0, 65535] * 3)
    profile = make_profile(b"CMYK", b"A2B0", table)
    image = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert decode_image(encode_image(image, "JPEG"), "x")[0, 0].tolist() == [0, 255, 255]
    pixels = decode_image(encode_image(image, "JPEG", icc_profile=profile), "x")
    assert pixels[0, 0].tolist() == pytest.approx([128] * 3, abs=2)


def test_only_profiles_other_than_srgb_change_addresses():
    image = np.dstack([RAMP, RAMP.T, RAMP[::-1]])
    assert np.array_equal(decode_image(encode_image(image, icc_profile=SRGB), "x"), image)
    files = create_dataset_files(images_per_class=1) | {
        "train/a/x.png": encode_image(image, icc_profile=SRGB)
    }
    data = make_plan(
        files | {"test/a/x.png": encode_image(image, icc_profile=make_display_p3())}
    ).data
    assert [data[c].settings.colour_managed for c in (TRAIN, TEST)] == [None, True]


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14])
@pytest.mark.parametrize("channel_count", [3, 4])
def test_16_bit_colour_keeps_its_low_bytes(bit_depth, channel_count):
    ramp = scale_ramp(bit_depth)
    channels = [ramp, ramp.T, ramp[::-1], np.full_like(ramp, 65535)][:channel_count]
    content = encode_16_bit_png(np.dstack(channels))
    assert read_bit_depth(content, "x") == bit_depth
    pixels = decode_image(content, "x", Framing(16, bit_depth=bit_depth))
    assert np.array_equal(pixels, np.dstack([RAMP, RAMP.T, RAMP[::-1]]))


@pytest.mark.parametrize(
    ("bit_depth", "dtype"),
    [(10, np.uint16), (14, np.uint16), (16, np.uint16), (10, np.int32), (12, np.float32)],
)
def test_bit_depth_is_inferred_for_the_whole_dataset(bit_depth, dtype):
    ramp = scale_ramp(bit_depth, dtype)
    dark = np.full_like(ramp, ramp[1, 0])
    files = {
        f"{x}/{y}.tif": encode_image(z, "TIFF")
        for x in ("train", "test")
        for y, z in (("a/0", ramp), ("b/0", dark))
    }
    plan = make_plan(files)
    settings = plan.data[TEST].settings
    assert settings.bit_depth == (bit_depth if bit_depth < 16 else None)
    images = plan.config.source.read(settings).images[:][..., 0]
    assert np.array_equal(images, [RAMP, np.full_like(RAMP, 16)])


def test_predict_reads_pixels_as_the_study_does():
    files = {
        f"{x}/{y}/0.png": encode_image(scale_ramp(12)) for x in ("train", "test") for y in "ab"
    }
    plan = make_plan(files)
    assert "use only 12 bits" in " ".join(plan.conditions.list_warnings())
    (run,) = run_stages(plan, "runs")
    framing = load_classifier(run.directory).framing
    expected = ImageSet.load(plan.data[TRAIN].output).images[:1]
    assert np.array_equal(ImageFiles(list_image_files("data/train/a/0.png"), framing)[:], expected)
    with pytest.raises(UserError, match=r"up to 65535, but dataset\.bit_depth is 12"):
        decode_image(encode_image(scale_ramp(16)), "x", framing)


@pytest.mark.parametrize("other_image", [RAMP, scale_ramp(16)], ids=["8-bit", "16-bit"])
def test_ambiguous_bit_depth_needs_the_setting(other_image):
    files = {f"train/{x}/0.png": encode_image(other_image) for x in "ab"}
    files |= {"test/a/0.png": encode_image(scale_ramp(12)), "test/b/0.png": encode_image(RAMP)}
    with pytest.raises(UserError, match=r"dataset\.bit_depth: .* of test use only 12 bits"):
        make_plan(files)
    assert make_plan({}, bit_depth=16).data[TEST].settings.bit_depth is None


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_200_megapixel_jpeg_is_read():
    """Its header is that of a large image; the decoder fills in the scan data that is absent."""
    content = bytearray(encode_image(np.full((16, 16), 128, np.uint8), "JPEG"))
    struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, 12288, 16384)
    assert Image.open(io.BytesIO(content)).size == (16384, 12288)
    assert (decode_image(bytes(content), "x", Framing(32, 1)) == 128).all()


@pytest.mark.parametrize(("size", "expected_count"), [(64, 1), (224, 0)])
def test_imagenet_c_of_another_size_is_reported(size, expected_count, tmp_path):
    image = encode_image(np.zeros((size, size, 3), np.uint8), "JPEG")
    write_files(tmp_path, {"data/fog/5/n01443537/0.JPEG": image})
    source = ImageNetC(DatasetConfig(kind="imagenet-c", path="data"))
    notes = source.scan_dataset([Condition("test", "fog", 5)]).notes
    assert [f"are {size}x{size} pixels" in note for note in notes] == [True] * expected_count

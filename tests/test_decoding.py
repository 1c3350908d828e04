"""Decoded pixels match those of an image viewer."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from support import SIGNS, encode_image
from weatherproof.data.decoding import decode_image, is_image, needs_no_conversion
from weatherproof.errors import UserError
from weatherproof.schema.framing import Framing

SQUARE = Framing(32)
IMAGE = SIGNS.images[0] // 64 * 64
GREY = IMAGE[..., 0] + np.uint8(7)
RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def encode_rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(np.rot90(IMAGE).copy(), exif=exif)


@pytest.mark.parametrize(
    "content",
    [
        encode_image(IMAGE, "BMP"),
        encode_image(IMAGE, "PPM"),
        encode_image(Image.fromarray(IMAGE).convert("RGBA")),
        encode_image(Image.fromarray(IMAGE).quantize(256)),
        encode_rotated(),
    ],
    ids=["bmp", "ppm", "alpha", "palette", "exif"],
)
def test_colour_formats_give_the_same_pixels(content):
    assert np.array_equal(decode_image(content, "x", SQUARE), IMAGE)


@pytest.mark.parametrize("image_format", ["PNG", "PPM", "TIFF"])
@pytest.mark.parametrize("pixels", [GREY, GREY.astype(np.uint16) * 257], ids=["8-bit", "16-bit"])
def test_grey_images_give_the_same_pixels(pixels, image_format):
    assert np.array_equal(
        decode_image(encode_image(pixels, image_format), "x", SQUARE), np.dstack([GREY] * 3)
    )


def test_jpeg_is_read():
    actual = decode_image(encode_image(IMAGE, "JPEG", quality=100, subsampling=0), "x", SQUARE)
    assert np.abs(actual.astype(int) - IMAGE).max() < 5


@pytest.mark.parametrize("side", [16_001, 100_000])
def test_oversized_image_is_rejected_from_its_header(side):
    png = bytearray(encode_image(IMAGE))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(UserError, match=r"big\.png has more than 256,000,000 pixels"):
        decode_image(bytes(png), "big.png", SQUARE)


def test_exif_orientation_applies_despite_a_mistyped_tag():
    tags = [(274, 3, 1, struct.pack("<HH", 6, 0)), (282, 2, 3, b"72\0\0")]  # a resolution as text
    exif = (
        b"Exif\0\0II*\0"
        + struct.pack("<IH", 8, 2)
        + b"".join(struct.pack("<HHI4s", *x) for x in tags)
    )
    content = encode_image(np.rot90(GREY).copy(), "JPEG", exif=exif + bytes(4), quality=100)
    assert np.abs(decode_image(content, "x", SQUARE)[..., 0].astype(int) - GREY).max() < 5


def test_invalid_metadata_is_ignored():
    metadata = PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    for options in ({"pnginfo": metadata}, {"exif": b"Exif\0\0nonsense"}, {"icc_profile": b"none"}):
        assert np.array_equal(decode_image(encode_image(IMAGE, **options), "x"), IMAGE)


@pytest.mark.parametrize(
    ("suffix", "image_format"),
    [
        *(("jfif", "JPEG"), ("JPE", "JPEG"), ("avif", "AVIF"), ("HEIC", "HEIF")),
        *(("jp2", "JPEG2000"), ("webp", "WEBP"), ("pcx", "PCX")),
    ],
)
def test_other_formats_are_read(suffix, image_format):
    assert is_image(f"a.{suffix}")
    actual = decode_image(encode_image(GREY, image_format, quality=95), "x")
    assert np.abs(actual[..., 1].astype(int) - GREY).mean() < 2


def test_is_image_rejects_documents():
    assert not any(is_image(f"a.{x}") for x in ("pdf", "eps", "h5", "mpg", "txt"))


@pytest.mark.parametrize(
    ("values", "plain"),
    [
        (RAMP / np.float32(255), False),
        (RAMP.astype(np.float32), False),
        (RAMP * np.float32(257), False),
        (RAMP.astype(np.int32), False),
        (RAMP * np.int32(257), False),
        (RAMP * np.uint16(257), True),
        ((RAMP * np.uint16(257)).astype(">u2"), True),
    ],
)
def test_high_bit_depth_tiff_keeps_its_contrast(values, plain):
    assert np.array_equal(decode_image(content := encode_image(values, "TIFF"), "x")[..., 0], RAMP)
    assert needs_no_conversion(Image.open(io.BytesIO(content))) == plain


@pytest.mark.parametrize(
    ("bits", "black_is_zero", "row"),
    [(12, 1, bytes.fromhex("000333fff666")), (16, 0, struct.pack("<4H", 65535, 52428, 0, 39321))],
)
def test_tiff_tags_define_the_sample_range(bits, black_is_zero, row):
    tags = {256: 4, 257: 1, 258: bits, 262: black_is_zero, 273: 8, 279: len(row)}
    fields = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header, count = struct.pack("<2sHI", b"II", 42, 8 + len(row)), struct.pack("<H", len(tags))
    actual = decode_image(header + row + count + fields + bytes(4), "x")
    assert actual[0, :, 0].tolist() == [0, 51, 255, 102]


@pytest.mark.parametrize("values", [RAMP / np.float32(128) - 1, RAMP * np.int32(4)])
def test_ambiguous_sample_range_is_rejected(values):
    with pytest.raises(UserError, match=r"odd\.tif has values from"):
        decode_image(encode_image(values, "TIFF"), "odd.tif")


def test_transparency_is_composited_on_white():
    black = np.zeros_like(RAMP)
    for layers in ([black, RAMP], [black, black, black, RAMP]):
        assert np.array_equal(
            decode_image(encode_image(np.dstack(layers)), "x")[..., 2], 255 - RAMP
        )
    for image_format in ("PNG", "GIF"):
        keyed = encode_image(Image.fromarray(RAMP).convert("P"), image_format, transparency=1)
        assert decode_image(keyed, "x")[0, :3, 0].tolist() == [0, 255, 2]


@given(st.integers(40, 160), st.integers(40, 160), st.booleans())
def test_crop_and_pad_preserve_aspect_ratio(width, height, pad):
    scene, shorter = np.full((height, width), 100, np.uint8), min(width, height)
    top, left, side = (height - shorter // 2) // 2, (width - shorter // 2) // 2, shorter // 2
    scene[top : top + side, left : left + side] = 255
    actual = decode_image(
        encode_image(scene), "x", Framing(64, pad=True) if pad else Framing(64, 1)
    )[..., 0]
    scale = 64 / (max(width, height) if pad else shorter)
    extent = [(actual > 177).any(axis).sum() for axis in (0, 1)]
    assert extent == pytest.approx([side * scale] * 2, abs=2)
    bars = 1 - shorter / max(width, height) if pad else 0
    assert (actual == 0).mean() == pytest.approx(bars, abs=1 / 64)


def test_jpeg_draft_mode_matches_full_decoding():
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encode_image(Image.fromarray(IMAGE).resize((1600, 1200)), "JPEG", exif=exif)
    full_size = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    expected = ImageOps.fit(full_size, (96, 96), Image.Resampling.BILINEAR)
    assert np.abs(decode_image(content, "x", Framing(96, 1)).astype(int) - expected).mean() < 1

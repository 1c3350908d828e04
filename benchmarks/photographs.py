"""Time preparing 12-megapixel JPEGs, from planning to the stored array, against decoding each one
whole. They are synthetic, with noise that gives a camera's file sizes. Times are CPU time."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from weatherproof.data.settings import DatasetConfig
from weatherproof.data.sources.folder import FolderSource
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.schema.conditions import Condition
from weatherproof.schema.framing import Framing

SHAPE, IMAGE_COUNT, TEST = (4032, 3024), 8, Condition("test")
NOISE_LEVELS = (2, 4, 8)  # standard deviations, in grey levels
FRAMING = Framing(224, 0.875, "bicubic")


def write_photographs(directory: Path, noise_level: float) -> list[Path]:
    """Every second image is rotated by its EXIF data, as a phone's portraits are."""
    scene = Image.fromarray(draw_signs("test", 14, 224, 0).images[0]).resize(SHAPE)
    noise = noise_level * np.random.default_rng(0).standard_normal((*SHAPE[::-1], 1), np.float32)
    photograph = Image.fromarray((np.asarray(scene) + noise).clip(0, 255).astype(np.uint8))
    directory.mkdir(parents=True)
    files, exif = [directory / f"{index}.jpg" for index in range(IMAGE_COUNT)], Image.Exif()
    for index, file in enumerate(files):
        exif[ExifTags.Base.Orientation] = 6 if index % 2 else 1
        photograph.save(file, quality=92, exif=exif)
    return files


def decode_at_full_size(files: list[Path]) -> np.ndarray:
    def load_image(file: Path) -> np.ndarray:
        ImageOps.exif_transpose(image := Image.open(file), in_place=True)
        return np.asarray(FRAMING.apply(image.convert("RGB")))

    return np.stack([load_image(file) for file in files])


def prepare_images(files: list[Path]) -> np.ndarray:
    root = files[0].parents[3]
    files[0].touch()  # invalidates the planning cache
    source = FolderSource(DatasetConfig(kind="folder", path=str(root / "images")))
    settings = source.make_settings(TEST, source.scan_dataset([TEST]).contents[TEST], FRAMING)
    source.read(settings).save(root / "images.npz")
    return np.load(root / "images.npz")["images"]


def time_function(function: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    """Return the milliseconds per image, as the median of three, and the pixels."""
    seconds = []
    for _ in range(3):
        start_time, pixels = time.process_time(), function()
        seconds.append(time.process_time() - start_time)
    return 1000 * float(np.median(seconds)) / IMAGE_COUNT, pixels.astype(int)


def print_report() -> None:
    print("\n| File (MB) | Decoded whole (ms) | Prepared (ms) | Ratio | Grey levels apart |")
    print("|" + " ---: |" * 5)
    for noise_level in NOISE_LEVELS:
        with tempfile.TemporaryDirectory() as working_directory:
            files = write_photographs(
                Path(working_directory, "images", "test", "sign"), noise_level
            )
            plain, expected = time_function(partial(decode_at_full_size, files))
            tuned, actual = time_function(partial(prepare_images, files))
            print(
                f"| {files[0].stat().st_size / 1e6:.1f} | {plain:.0f} | {tuned:.0f} "
                f"| {plain / tuned:.1f}x | {np.abs(actual - expected).mean():.2f} |",
                flush=True,
            )

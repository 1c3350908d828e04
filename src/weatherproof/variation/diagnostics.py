"""Three diagnostics of a variation model, and a sheet of its samples."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn

from weatherproof.data.image_set import UNLABELLED, ImageSet
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.variation.appearance import compute_appearance_features, compute_energy_distance
from weatherproof.variation.base import Variation

MAX_MEASURED_IMAGES = 512
BATCH_SIZE = 64
SHEET_COLUMN_COUNT = 12
TILE_SIZE = 64


def subsample_evenly(images: ImageSet, count: int) -> ImageSet:
    return images[np.unique(np.linspace(0, len(images) - 1, count).astype(int))]


def _iterate_batches(images: ImageSet) -> Iterator[Tensor]:
    return (
        convert_to_tensor(images.images[start : start + BATCH_SIZE])
        for start in range(0, len(images), BATCH_SIZE)
    )


@torch.no_grad()
def compute_diagnostics(
    model: Variation, judge: nn.Module, clean: ImageSet, corrupted: ImageSet
) -> dict[str, float | str | None]:
    """Return the diagnostics. Accuracies are `judge`'s in percent; `z_response` is in levels of
    255.
    """
    clean = subsample_evenly(clean, MAX_MEASURED_IMAGES)
    corrupted = subsample_evenly(corrupted, MAX_MEASURED_IMAGES)
    responses = []

    def generate_images(images: Tensor) -> Tensor:
        code = model.encode(images)
        z, noise = model.draw(code)
        output, other_output = (
            model.decode(code, sample_z, noise) for sample_z in (z, model.draw(code)[0])
        )
        responses.append((output - other_output).abs().mean((1, 2, 3)))
        return output

    def evaluate_batches(
        batches: Iterable[Tensor], labels: np.ndarray
    ) -> tuple[float | None, Tensor]:
        outputs = [
            (judge(images).argmax(1), compute_appearance_features(images)) for images in batches
        ]
        predictions, features = map(torch.cat, zip(*outputs, strict=True))
        accuracy = 100 * float(np.mean(predictions.numpy() == labels))
        return None if UNLABELLED in labels else accuracy, features

    on_corrupted, real = evaluate_batches(_iterate_batches(corrupted), corrupted.labels)
    on_clean, originals = evaluate_batches(_iterate_batches(clean), clean.labels)
    on_generated, generated = evaluate_batches(
        map(generate_images, _iterate_batches(clean)), clean.labels
    )
    scale = torch.cat([real, originals]).std(0) + 1e-6
    return {
        "judge_on_clean": on_clean,
        "judge_on_corrupted": on_corrupted,
        "judge_on_generated": on_generated,
        "z_response": 255 * torch.cat(responses).mean().item(),
        "distance_clean": compute_energy_distance(originals / scale, real / scale).item(),
        "distance_generated": compute_energy_distance(generated / scale, real / scale).item(),
        "description": model.description,
        "warning": model.warning,
    }


@torch.no_grad()
def render_sample_sheet(model: Variation, clean: ImageSet, corrupted: ImageSet) -> Image.Image:
    """Return a grid with rows of clean, corrupted and generated images."""
    originals, real = (
        convert_to_tensor(subsample_evenly(image_set, SHEET_COLUMN_COUNT).images)
        for image_set in (clean, corrupted)
    )
    rows = {"clean": originals, "corrupted": real}
    rows |= {f"generated {number}": model(originals) for number in (1, 2, 3)}
    margin, pitch = 100, TILE_SIZE + 2
    sheet = Image.new("RGB", (margin + SHEET_COLUMN_COUNT * pitch, len(rows) * pitch), "white")
    resampling = (
        Image.Resampling.NEAREST if originals.shape[3] <= TILE_SIZE else Image.Resampling.BOX
    )
    canvas, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for row, (title, images) in enumerate(rows.items()):
        canvas.text((4, (row + 0.5) * pitch), title, "black", font, anchor="lm")
        for column, image in enumerate((255 * images).round().byte().permute(0, 2, 3, 1)):
            tile = Image.fromarray(image.numpy()).resize((TILE_SIZE, TILE_SIZE), resampling)
            sheet.paste(tile, (margin + column * pitch, row * pitch))
    return sheet

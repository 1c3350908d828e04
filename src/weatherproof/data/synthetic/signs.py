"""The synthetic `drawn` dataset: traffic signs with random pose, lighting and background."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from weatherproof.data.image_set import ImageSet

RED, BLUE, YELLOW = (200, 30, 35), (25, 70, 170), (240, 200, 40)
WHITE, BLACK = (235, 235, 230), (25, 25, 25)
CANVAS_SIZE = 96

# Side count (0 for a disc), rotation in degrees, rim colour, face colour, text colour, text.
SIGNS = {
    "limit 30": (0, 0, RED, WHITE, BLACK, "30"),
    "limit 50": (0, 0, RED, WHITE, BLACK, "50"),
    "limit 80": (0, 0, RED, WHITE, BLACK, "80"),
    "no vehicles": (0, 0, RED, WHITE, BLACK, ""),
    "no stopping": (0, 0, RED, BLUE, RED, "X"),
    "no parking": (0, 0, RED, BLUE, RED, "\\"),
    "stop": (8, 0, WHITE, RED, WHITE, "STOP"),
    "danger": (3, 0, RED, WHITE, BLACK, "!"),
    "crossing": (3, 0, RED, WHITE, BLACK, "x"),
    "yield": (3, 180, RED, WHITE, BLACK, ""),
    "priority": (4, 45, WHITE, YELLOW, BLACK, ""),
    "keep left": (0, 0, WHITE, BLUE, WHITE, "<"),
    "keep right": (0, 0, WHITE, BLUE, WHITE, ">"),
    "parking": (4, 0, WHITE, BLUE, WHITE, "P"),
}


def draw_signs(split: str, count: int, size: int, seed: int) -> ImageSet:
    """Render `count` signs of `size` x `size` pixels, sorted by class as real datasets are."""
    templates = [_render_template(name) for name in SIGNS]
    labels = np.sort(np.arange(count) % len(SIGNS))
    images = np.empty((count, size, size, 3), np.uint8)
    for row, label in enumerate(labels):
        rng = np.random.default_rng([seed, split == "test", row])
        images[row] = _render_scene(templates[label], size, rng)
    return ImageSet(images, labels, np.arange(count).astype(str), np.array(list(SIGNS)))


def _render_template(name: str) -> Image.Image:
    sides, rotation, rim, face, text_colour, text = SIGNS[name]
    sign = Image.new("RGBA", (CANVAS_SIZE, CANVAS_SIZE))
    draw, centre = ImageDraw.Draw(sign), (CANVAS_SIZE / 2, CANVAS_SIZE / 2)
    for radius, colour in ((46, rim), (31 if sides == 3 else 36 if rim == RED else 41, face)):
        if sides:
            draw.regular_polygon((*centre, radius), sides, rotation, fill=colour)
        else:
            draw.circle(centre, radius, fill=colour)
    height = 30 if sides == 3 else {1: 60, 2: 44}.get(len(text), 26)
    draw.text(
        centre, text, text_colour, ImageFont.load_default(height), anchor="mm", stroke_width=1
    )
    return sign


def _render_scene(template: Image.Image, size: int, rng: np.random.Generator) -> np.ndarray:
    patches = rng.uniform(30, 200, (5, 5, 1)) + rng.normal(0, 22, (5, 5, 3))
    scene = Image.fromarray(patches.clip(0, 255).astype(np.uint8))
    scene = scene.resize((CANVAS_SIZE, CANVAS_SIZE), Image.Resampling.BICUBIC)
    width, height = (CANVAS_SIZE * rng.uniform(0.75, 1) * rng.uniform(0.88, 1, 2)).astype(int)
    sign = template.resize((width, height)).rotate(rng.normal(0, 7), Image.Resampling.BILINEAR)
    left, top = (
        np.array([CANVAS_SIZE - width, CANVAS_SIZE - height]) / 2 + rng.normal(0, 3, 2)
    ).astype(int)
    scene.paste(sign, (left, top), sign)
    scene = scene.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.6)))
    pixels = np.asarray(scene.resize((size, size), Image.Resampling.BILINEAR))
    illuminated = pixels * 1.1 * 0.15 ** rng.random() * rng.uniform(0.92, 1.08, 3)
    return (illuminated + rng.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8)

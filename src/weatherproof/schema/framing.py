"""The geometry of resizing and cropping an image to a network's input."""

from typing import NamedTuple

from PIL import Image

MAX_PIXEL_COUNT = 256_000_000  # phones have sensors of 200 megapixels


class Framing(NamedTuple):
    """How an image is resized to a square: stretched, unless `crop` or `pad` is set."""

    size: int
    crop: float | None = None  # fraction of the shorter side that the centre crop keeps
    interpolation: str | None = None  # None is bilinear
    pad: bool | None = None  # letterbox with black bars
    # With `crop`, timm's transform of this name: center, squash or border.
    crop_mode: str | None = None
    fill: tuple[int, int, int] | None = None  # padding colour; None is black
    bit_depth: int | None = None  # significant bits of 16-bit samples, if fewer than 16

    def get_resized_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the (width, height) after resizing and before the centre crop."""
        if self.pad:
            longer = max(width, height)
            return max(1, self.size * width // longer), max(1, self.size * height // longer)
        if self.crop:
            side, shorter = int(self.size / self.crop), min(width, height)
            if self.crop_mode == "squash":
                return side, side
            if self.crop_mode == "border":
                ratio = max(width, height) / side
                return max(1, round(width / ratio)), max(1, round(height / ratio))
            return side * width // shorter, side * height // shorter
        return self.size, self.size

    def apply(self, image: Image.Image) -> Image.Image:
        width, height = self.get_resized_size(*image.size)
        if width * height > MAX_PIXEL_COUNT:
            raise Image.DecompressionBombError
        resampling = Image.Resampling[(self.interpolation or "bilinear").upper()]
        square = Image.new(image.mode, (self.size, self.size), self.fill or 0)
        offsets = (self._get_offset(width), self._get_offset(height))
        square.paste(image.resize((width, height), resampling), offsets)
        return square

    def _get_offset(self, length: int) -> int:
        """Return where a side of `length` pixels starts in the square. timm rounds padding down."""
        margin = self.size - length
        return margin // 2 if self.crop_mode and margin > 0 else round(margin / 2)

"""Lazily loaded image arrays, for datasets that are larger than memory."""

import os
import struct
import weakref
import zipfile
from collections.abc import Callable, Sequence
from copy import copy
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from weatherproof.errors import UserError

MAX_EAGER_BYTES = 2**26


class LazyImages:
    """A (count, height, width, 3) uint8 array whose images are read on indexing.

    That of a user's torch dataset may be float32, and have any number of channels.
    """

    decodes = False  # whether reads are CPU-bound, so that worker processes help
    is_constant = True  # False if a random transform may change an image between reads

    def __init__(
        self,
        count: int,
        image: Sequence[int],
        read: Callable[[int], np.ndarray],
        dtype: DTypeLike = np.uint8,
    ) -> None:
        self.rows, self.image_shape, self.read = np.arange(count), tuple(image), read
        self.dtype = np.dtype(dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.image_shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Any) -> np.ndarray:
        rows = self.rows[indices]
        images = np.empty((rows.size, *self.image_shape), self.dtype)
        for index, row in enumerate(rows.flat):
            images[index] = self.read(int(row))
        return images.reshape(*rows.shape, *self.image_shape)

    def select_rows(self, indices: Any) -> Self:
        """Return a view of the images at `indices`, without reading them."""
        view = copy(self)
        view.rows = self.rows[indices]
        return view


Pixels = np.ndarray | LazyImages


def is_constant(images: Pixels) -> bool:
    """Whether `images` may be cached, since each read returns the same values."""
    return not isinstance(images, LazyImages) or images.is_constant


def load_if_small(images: Pixels) -> Pixels:
    return images[:] if np.prod(images.shape) <= MAX_EAGER_BYTES else images


def concatenate_lazily(parts: Sequence[Pixels]) -> LazyImages:
    if len({part.dtype for part in parts}) > 1:
        raise UserError("Cannot concatenate uint8 and float images. Give them the same transform.")
    starts = np.cumsum([0, *map(len, parts)])
    part_indices = np.repeat(np.arange(len(parts)), np.diff(starts))
    combined = LazyImages(
        starts[-1],
        parts[0].shape[1:],
        lambda row: parts[part_indices[row]][row - starts[part_indices[row]]],
        parts[0].dtype,
    )
    combined.is_constant = all(map(is_constant, parts))
    combined.decodes = any(isinstance(part, LazyImages) and part.decodes for part in parts)
    return combined


class RangeReader:
    """Thread-safe reads of byte ranges of a file."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def __call__(self, start: int, length: int) -> bytes:
        return os.pread(self.descriptor, length, start)


def get_member_offset(archive: IO[bytes], info: zipfile.ZipInfo) -> int:
    """Return the offset of a zip member's data in `archive`."""
    header = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
    archive.seek(info.header_offset)
    return info.header_offset + header.size + sum(header.unpack(archive.read(header.size)))


def open_npz_images(path: Path) -> LazyImages:
    """Open the array `images` of an .npz file in place. NumPy stores it uncompressed."""
    with path.open("rb") as file:
        file.seek(get_member_offset(file, zipfile.ZipFile(file).getinfo("images.npy")))
        np.lib.format.read_magic(file)
        (count, *image), _, _ = np.lib.format.read_array_header_1_0(file)
        start, length, read = file.tell(), int(np.prod(image)), RangeReader(path)
    return LazyImages(
        count,
        image,
        lambda row: np.frombuffer(read(start + row * length, length), np.uint8).reshape(image),
    )

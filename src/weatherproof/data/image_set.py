"""The images, labels and names of one condition."""

import hashlib
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from weatherproof.data.decoding import decode_image
from weatherproof.data.pixels import (
    LazyImages,
    Pixels,
    RangeReader,
    concatenate_lazily,
    load_if_small,
    open_npz_images,
)
from weatherproof.errors import UserError
from weatherproof.runtime.files import link_or_copy, write_atomically

UNLABELLED = -1


class EncodedImages(LazyImages):
    """Image files that stay encoded, and are decoded on access without resizing."""

    decodes = True

    def __init__(self, names: Sequence[str], content: Callable[[int], bytes]) -> None:
        def read_image(row: int) -> np.ndarray:
            if (pixels := decode_image(content(row), names[row])).shape != self.image_shape:
                raise UserError(
                    f"{names[row]} is not of the size of {names[0]}, {self.image_shape[:2]}."
                )
            return pixels

        super().__init__(len(names), decode_image(content(0), names[0]).shape, read_image)
        self.content = content
        self.pack: tuple[Path, np.ndarray] | None = None

    @classmethod
    def from_pack(cls, names: Sequence[str], file: Path, spans: np.ndarray) -> "EncodedImages":
        """Open a file of concatenated images. `spans` (count, 2) has their offsets and lengths."""
        read = RangeReader(file)
        images = cls(names, lambda row: read(*spans[row]))
        images.pack = file, spans
        return images

    def save(self, file: Path) -> np.ndarray:
        """Concatenate the encoded images into `file`, and return their spans."""
        if self.pack and len(self) == len(self.pack[1]):
            link_or_copy(self.pack[0], file)
            return self.pack[1][self.rows]
        with write_atomically(file) as temporary_path, temporary_path.open("wb") as pack:
            return np.array(
                [(pack.tell(), pack.write(self.content(row))) for row in self.rows.tolist()]
            )


@dataclass(frozen=True)
class ImageSet:
    images: Pixels  # (count, height, width, 3), uint8
    labels: np.ndarray  # (count,), indices into `classes`, or UNLABELLED
    names: np.ndarray  # (count,); a photograph has the same name in every condition
    classes: np.ndarray
    # Whether an image is a corrupted copy of the clean training image of the same name. None means
    # that it is, unless the set is partly labelled.
    paired: bool | None = None

    @property
    def is_partly_labelled(self) -> bool:
        return 0 < int(np.count_nonzero(self.labels == UNLABELLED)) < len(self)

    def count_by_class(self) -> list[int]:
        """Return the number of images of each class. All must have labels."""
        return np.bincount(self.labels, minlength=len(self.classes)).tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: np.ndarray | slice) -> "ImageSet":
        images = (
            self.images.select_rows(indices)
            if isinstance(self.images, LazyImages)
            else self.images[indices]
        )
        return replace(self, images=images, labels=self.labels[indices], names=self.names[indices])

    def take_subset(self, count: int) -> "ImageSet":
        """Select `count` images by name hash, so that all conditions get the same photographs."""
        ranks = [hashlib.sha256(name.encode()).digest() for name in self.names]
        return self[np.sort(np.argsort(ranks)[:count])]

    def save(self, path: Path) -> None:
        columns = {"labels": self.labels, "names": self.names, "classes": self.classes}
        if self.paired is not None:
            columns["paired"] = np.array(self.paired)
        if isinstance(self.images, EncodedImages):
            columns["spans"] = self.images.save(path.with_suffix(".pack"))
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, allow_pickle=False, **columns)
            if "spans" not in columns:
                _append_images(temporary_path, self.images)

    @classmethod
    def load(cls, path: Path) -> "ImageSet":
        with np.load(path) as stored:
            columns = {name: stored[name] for name in stored if name != "images"}
        if "paired" in columns:
            columns["paired"] = bool(columns["paired"])
        if (spans := columns.pop("spans", None)) is not None:
            return cls(
                EncodedImages.from_pack(columns["names"], path.with_suffix(".pack"), spans),
                **columns,
            )
        return cls(load_if_small(open_npz_images(path)), **columns)


def concatenate_sets(sets: Sequence[ImageSet]) -> ImageSet:
    labels, names = (
        np.concatenate([getattr(image_set, column) for image_set in sets])
        for column in ("labels", "names")
    )
    return replace(
        sets[0],
        images=concatenate_lazily([image_set.images for image_set in sets]),
        labels=labels,
        names=names,
    )


def find_name_matches(names: Iterable[str], references: Iterable[str]) -> np.ndarray:
    """Return each name's index in `references`, or -1.

    The reference `cat/7` also matches `cat_7`, `cat-7` and, if no other class has a 7, `7`.
    """
    references = list(references)
    files = [name.rpartition("/")[2] for name in references]
    counts = Counter(files)
    lookup = {file: index for index, file in enumerate(files) if counts[file] == 1}
    for separator in "-_/":
        lookup |= {name.replace("/", separator): index for index, name in enumerate(references)}
    return np.array(
        [lookup.get(name, lookup.get(name.rpartition("/")[2], -1)) for name in names],
        int,
    )


def _append_images(npz: Path, images: Pixels) -> None:
    """Append `images` to an .npz file in order, in batches."""
    header = {"descr": "|u1", "fortran_order": False, "shape": tuple(map(int, images.shape))}
    with (
        zipfile.ZipFile(npz, "a") as archive,
        archive.open("images.npy", "w", force_zip64=True) as file,
    ):
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(images), 64):
            file.write(images[start : start + 64].tobytes())

"""CIFAR-10-C and CIFAR-100-C (Hendrycks and Dietterich 2019), with CIFAR's own Python archives
(Krizhevsky 2009) for the clean images. Each may be a tar or a directory."""

import hashlib
import io
import pickle
import tarfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

from weatherproof.data.image_set import ImageSet
from weatherproof.data.sources.file_tree import (
    DOWNLOADS,
    TAR_SUFFIXES,
    Member,
    list_tar_members,
    walk_directory,
)
from weatherproof.data.sources.listing import SetInfo, is_checksum
from weatherproof.data.sources.source import Archive, DatasetIndex, Source
from weatherproof.errors import UserError
from weatherproof.schema.conditions import IMAGENET_C, SEVERITIES, Condition
from weatherproof.schema.jobs import DataSettings

IMAGE_SHAPE = (32, 32, 3)
_NUMPY_PICKLE_GLOBALS = ("ndarray", "dtype", "_reconstruct", "_frombuffer")


def _make_archive(url: str, md5: str, size: int, corruptions: tuple[str, ...]) -> Archive:
    name = url.removesuffix("?download=1").rpartition("/")[2]
    return Archive(url, md5, DOWNLOADS / name, range(size - 10**6, size + 10**6), corruptions)


class CifarC(Source):
    corruptions, synthetic_splits, benchmark_size = IMAGENET_C, ("train",), 32
    classes: ClassVar[list[str]]
    batches: ClassVar[dict[str, list[str]]]  # the clean files of each split
    label_key: ClassVar[bytes]

    def get_expected_info(self, condition: Condition) -> SetInfo | None:
        if condition.corruption and condition.split == "train":
            return None
        md5 = self.archives[0 if condition.corruption else 1].md5
        return SetInfo(f"published, MD5 {md5}", 50_000 if condition.split == "train" else 10_000)

    def scan_dataset(self, conditions: Collection[Condition]) -> DatasetIndex:
        files, set_infos = self._index_files(self.roots), {}
        for condition in (
            c
            for c in conditions
            if self._get_file_names(c) and {*self._get_file_names(c)} <= {*files}
        ):
            origin = Path(files[self._get_file_names(condition)[0]].on_disk)
            if any(archive.matches_file(origin) for archive in self.archives):
                set_infos[condition] = self.get_expected_info(condition)
            else:
                images = self._load_set(files, condition)
                set_infos[condition] = SetInfo(_compute_identity(images), len(images))
        return DatasetIndex({condition: info for condition, info in set_infos.items() if info})

    def read(self, settings: DataSettings) -> ImageSet:
        downloaded = [archive.file for archive in self.list_downloads([settings.condition])]
        images = self._load_set(self._index_files(downloaded or self.roots), settings.condition)
        if not is_checksum(settings.identity):
            self.require_unchanged(settings, _compute_identity(images))
        return images

    def _get_file_names(self, condition: Condition) -> list[str]:
        if not condition.corruption:
            return self.batches[condition.split]
        array = f"{condition.corruption.replace('-', '_')}.npy"
        return [array, "labels.npy"] if condition.split == "test" else []

    def _index_files(self, roots: list[Path]) -> dict[str, Member]:
        """Index files by base name, excluding those of the other CIFAR dataset."""
        other_dataset = "cifar-100" if len(self.classes) == 10 else "cifar-10-"
        return {
            file.path.rpartition("/")[2]: file
            for root in roots
            for file in _list_files(root)
            if other_dataset not in "/".join(file.path.lower().split("/")[-2:])
        }

    def _load_set(self, files: dict[str, Member], condition: Condition) -> ImageSet:
        streams = [files[name].open() for name in self._get_file_names(condition)]
        try:
            if condition.corruption:
                images, labels = _read_severity(streams[0], streams[1], condition.severity)
            else:
                batches = [_ArrayUnpickler(stream, encoding="bytes").load() for stream in streams]
                planes = np.concatenate([batch[b"data"] for batch in batches])
                images = planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
                labels = np.concatenate([batch[self.label_key] for batch in batches])
            if len(labels) != len(images) or not np.isin(labels, range(len(self.classes))).all():
                raise ValueError(f"its labels are not those of {self.dataset.kind}")
        except (ValueError, KeyError, EOFError, pickle.UnpicklingError, tarfile.TarError) as error:
            raise UserError(f"Cannot read {self._get_file_names(condition)[0]}: {error}") from error
        names = np.arange(len(labels)).astype(str)
        return ImageSet(images, labels.astype(np.int64), names, np.array(self.classes))


class Cifar10C(CifarC):
    archives = (
        _make_archive("https://zenodo.org/records/2535967/files/CIFAR-10-C.tar?download=1",
                      "56bf5dcef84df0e2308c6dcbcbbd8499", 2_918_471_680, IMAGENET_C),
        _make_archive("https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
                      "c58f30108f718f92721af3b95e74349a", 170_500_000, ("",)),
    )  # fmt: skip
    classes = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905
    batches = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
    label_key = b"labels"


class Cifar100C(CifarC):
    archives = (
        _make_archive("https://zenodo.org/records/3555552/files/CIFAR-100-C.tar?download=1",
                      "11f0ed0f1191edbf9fa23466ae6021d3", 2_918_473_216, IMAGENET_C),
        _make_archive("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
                      "eb9058c3a382ffc7106e4002c42a8d85", 169_000_000, ("",)),
    )  # fmt: skip
    classes = [f"{number:02}" for number in range(100)]
    batches = {"train": ["train"], "test": ["test"]}
    label_key = b"fine_labels"


def _list_files(root: Path) -> Iterator[Member]:
    for member in walk_directory(root, lambda _: True):
        if root.is_file() or member.path.lower().endswith(TAR_SUFFIXES):
            yield from list_tar_members(Path(member.on_disk))
        else:
            yield member


def _read_severity(
    pixels: IO[bytes], labels: IO[bytes], severity: int
) -> tuple[np.ndarray, np.ndarray]:
    """Read one severity of an array that concatenates the test set at all five."""
    np.lib.format.read_magic(pixels)
    (count, *image_shape), is_fortran_order, dtype = np.lib.format.read_array_header_1_0(pixels)
    image_count, remainder = divmod(count, len(SEVERITIES))
    if (tuple(image_shape), dtype, is_fortran_order, remainder) != (
        IMAGE_SHAPE,
        np.uint8,
        False,
        0,
    ):
        raise ValueError("it does not hold five severities of 32x32 images")
    length = image_count * int(np.prod(IMAGE_SHAPE))
    pixels.seek((severity - 1) * length, 1)
    images = np.frombuffer(pixels.read(length), np.uint8).reshape(image_count, *IMAGE_SHAPE)
    start = (severity - 1) * image_count
    return images, np.resize(_load_array(labels), count)[start : start + image_count]


def _load_array(file: IO[bytes]) -> np.ndarray:
    return np.asarray(np.load(io.BytesIO(file.read())))


def _compute_identity(images: ImageSet) -> str:
    return hashlib.sha256(images.images[:].tobytes() + images.labels.tobytes()).hexdigest()[:32]


class _ArrayUnpickler(pickle.Unpickler):
    """Unpickles CIFAR's batches, and rejects all globals except those of NumPy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        is_numpy_global = module.partition(".")[0] == "numpy" and name in _NUMPY_PICKLE_GLOBALS
        if not (is_numpy_global or (module, name) == ("_codecs", "encode")):
            raise pickle.UnpicklingError(f"it references the forbidden global {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)

"""A user's torch dataset as an `ImageSet`, which training and scoring read."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from weatherproof.data.image_set import UNLABELLED, ImageSet
from weatherproof.data.pixels import LazyImages
from weatherproof.errors import UserError

MAX_CHANNELS_LAST = 4
IMAGE_KEYS = ("pixel_values", "image", "img")
LABEL_KEYS = ("label", "labels", "target", "fine_label")
# The classes of torchvision whose items are `transform(image), target_transform(targets[index])`.
TORCHVISION_DATASETS = ("DatasetFolder", "CIFAR10", "MNIST")
DETERMINISTIC_TRANSFORMS = (
    *("Resize", "CenterCrop", "Pad", "Grayscale", "RGB", "Normalize", "ConvertImageDtype"),
    *("ToTensor", "MaybeToTensor", "PILToTensor", "ToImage", "ToDtype", "ToPureTensor"),
)


def wrap_dataset(dataset: Any, reads_labels: bool = True) -> ImageSet:
    """Return a lazy view of `dataset`. Each access to an image runs its transform again.

    Args:
        dataset: A map-style dataset or sequence of `(image, label, ...)`, of dicts with those keys,
            or of images alone. An image is a PIL image, or a tensor or array with its channels
            first or last. uint8 is later divided by 255, and floats reach the network unchanged.
            A label is a class index; None and -1 mean unlabelled. An `ImageSet` is returned as is.
        reads_labels: If False, all images are unlabelled. Reading the labels takes one pass over a
            dataset whose class is not torch's or torchvision's.
    """
    if isinstance(dataset, ImageSet):
        return dataset
    is_indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not is_indexable or isinstance(dataset, IterableDataset | str | Mapping):
        raise UserError(
            "Expected a dataset with __len__ and __getitem__, such as ImageFolder(path) or a "
            f"DataLoader's .dataset, but got {type(dataset).__name__}."
        )
    if not (image_count := len(dataset)):
        raise UserError("The dataset is empty.")
    with torch.random.fork_rng([]):  # a random transform must not advance the caller's RNG here
        images = DatasetImages(dataset)
        labels = (
            [_read_label(dataset, index) for index in range(image_count)]
            if reads_labels and not _is_image(dataset[0])
            else [UNLABELLED] * image_count
        )
    classes = [str(name) for name in getattr(_locate_item(dataset, 0)[0], "classes", None) or []]
    classes += map(str, range(len(classes), max(labels) + 1))
    names = np.arange(image_count).astype(str)
    return ImageSet(images, np.array(labels, np.int64), names, np.array(classes, str))


class DatasetImages(LazyImages):
    """The images of a torch dataset, as (count, height, width, channels) uint8 or float32."""

    decodes = True

    def __init__(self, dataset: Any) -> None:
        def read_image(index: int) -> np.ndarray:
            image = _convert_to_array(_split_item(dataset[index])[0])
            if (image.shape, image.dtype) != (first.shape, first.dtype):
                raise UserError(
                    f"Image {index} of the dataset is {image.dtype} with (height, width, channels) "
                    f"{image.shape}, but image 0 is {first.dtype} with {first.shape}. Give the "
                    "dataset a transform that makes them equal, such as Resize and CenterCrop."
                )
            return image

        first = _convert_to_array(_split_item(dataset[0])[0])
        super().__init__(len(dataset), first.shape, read_image, first.dtype)
        self.is_constant = _is_constant(dataset)


def _is_image(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray | Image.Image)


def _split_item(item: Any) -> tuple[Any, Any]:
    """Return an item's image, and its label or None."""
    if isinstance(item, Mapping):
        image, label = (
            next((item[key] for key in keys if key in item), None)
            for keys in (IMAGE_KEYS, LABEL_KEYS)
        )
    else:
        image, label, *_ = (*item, None, None) if isinstance(item, tuple | list) else (item, None)
    if not _is_image(image):
        raise UserError(
            f"A dataset's item must be an image, (image, label), or a dict with one of the keys "
            f"{IMAGE_KEYS}, where the image is a tensor, an array or a PIL image. Got {item!r:.80}."
        )
    return image, label


def _convert_to_array(image: Tensor | np.ndarray | Image.Image) -> np.ndarray:
    if isinstance(image, Image.Image):
        is_grey = Image.getmodebase(image.mode) == "L" and image.mode not in ("1", "LA")
        array = np.asarray(image if is_grey or image.mode == "RGB" else image.convert("RGB"))
    elif isinstance(image, Tensor):
        array = (image.float() if image.is_floating_point() else image).numpy(force=True)
    else:
        array = image.astype(np.float32, copy=False) if image.dtype.kind == "f" else image
    if array.ndim not in (2, 3) or array.dtype not in (np.uint8, np.float32):
        raise UserError(
            "An image must be uint8 or floating point, with 2 or 3 dimensions. The dataset has "
            f"{array.dtype} of shape {array.shape}."
        )
    if array.ndim == 2:
        return array[:, :, None]
    is_channels_last = array.shape[2] <= MAX_CHANNELS_LAST < array.shape[0]
    return array if is_channels_last or isinstance(image, Image.Image) else array.transpose(1, 2, 0)


def _reads_like(dataset: Any, base: type) -> bool:
    """Whether `dataset` is a `base` that does not override `__getitem__`."""
    return type(dataset).__getitem__ is vars(base)["__getitem__"]


def _is_torchvision_dataset(dataset: Any) -> bool:
    read_item = type(dataset).__getitem__
    is_listed = read_item.__qualname__.partition(".")[0] in TORCHVISION_DATASETS
    return is_listed and read_item.__module__.startswith("torchvision.")


def _locate_item(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the dataset under any Subset and ConcatDataset that holds an item, and its index."""
    if _reads_like(dataset, Subset):
        return _locate_item(dataset.dataset, int(dataset.indices[index]))
    if _reads_like(dataset, ConcatDataset):
        for part in dataset.datasets:
            if index < len(part):
                return _locate_item(part, index)
            index -= len(part)
    return dataset, index


def _read_label(dataset: Any, index: int) -> int:
    source, source_index = _locate_item(dataset, index)
    if _is_torchvision_dataset(source):
        # Users filter an ImageFolder by assigning `samples`, which leaves `targets` stale.
        samples = getattr(source, "samples", None)
        label = samples[source_index][1] if samples else int(source.targets[source_index])
        label = source.target_transform(label) if source.target_transform else label
    else:
        label = _split_item(source[source_index])[1]
    try:
        if (class_index := UNLABELLED if label is None else operator.index(label)) >= UNLABELLED:
            return class_index
    except TypeError:
        pass
    raise UserError(
        f"The label of item {index} is {label!r:.80}. Expected an integer class index, or "
        f"{UNLABELLED} or None for an unlabelled image."
    )


def _is_constant(dataset: Any) -> bool:
    """Whether every read certainly returns the same image. Unknown code counts as random."""
    if _reads_like(dataset, Subset):
        return _is_constant(dataset.dataset)
    if _reads_like(dataset, ConcatDataset):
        return all(map(_is_constant, dataset.datasets))
    if _is_torchvision_dataset(dataset):
        loader_module = getattr(getattr(dataset, "loader", None), "__module__", "torchvision.")
        return loader_module.startswith("torchvision.") and _is_deterministic(dataset.transform)
    return _reads_like(dataset, TensorDataset) or type(dataset) in (list, tuple, Tensor, np.ndarray)


def _is_deterministic(transform: Any) -> bool:
    kind = type(transform)
    if not kind.__module__.startswith(("torchvision.", "timm.")):
        return transform is None
    if kind.__name__ == "Compose":
        return all(map(_is_deterministic, transform.transforms))
    return kind.__name__ in DETERMINISTIC_TRANSFORMS

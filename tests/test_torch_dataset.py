"""Reading users' torch datasets."""

import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from weatherproof.data.image_set import concatenate_sets
from weatherproof.data.tensors import DeviceImages, convert_to_tensor
from weatherproof.data.torch_dataset import wrap_dataset
from weatherproof.errors import UserError

PIXELS = torch.randint(256, (6, 3, 8, 10), generator=torch.Generator().manual_seed(0)).byte()
LABELS = torch.tensor([0, 0, 0, 1, 1, 1])
NORMALISED = (PIXELS / 255 - 0.45) / 0.22
ARRAYS = PIXELS.permute(0, 2, 3, 1).numpy()


@pytest.fixture
def image_directory(tmp_path):
    for index, (array, label) in enumerate(zip(ARRAYS, LABELS, strict=True)):
        (directory := tmp_path / ["cat", "dog"][label]).mkdir(exist_ok=True)
        Image.fromarray(array).save(directory / f"{index}.png")
    return tmp_path


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (PIXELS, PIXELS / 255),
        (ARRAYS, PIXELS / 255),
        (NORMALISED, NORMALISED),
        (NORMALISED.bfloat16(), NORMALISED.bfloat16().float()),
        (NORMALISED.double().numpy(), NORMALISED),
        (NORMALISED[:, 0], NORMALISED[:, :1]),
        ([Image.fromarray(array) for array in ARRAYS], PIXELS / 255),
        ([Image.fromarray(array).convert("RGBA") for array in ARRAYS], PIXELS / 255),
        ([Image.fromarray(array[..., 0]) for array in ARRAYS], PIXELS[:, :1] / 255),
    ],
)
def test_images_keep_their_values(images, expected):
    labelled = wrap_dataset(list(zip(images, LABELS, strict=True)))
    assert labelled.labels.tolist() == LABELS.tolist()
    assert torch.equal(DeviceImages(labelled, "cpu")[torch.arange(6)], expected)
    unlabelled = concatenate_sets([wrap_dataset(images)])
    assert unlabelled.labels.tolist() == [-1] * 6
    assert torch.equal(convert_to_tensor(unlabelled.images), expected)


def test_nested_datasets_match_their_own_items(image_directory):
    files = ImageFolder(image_directory, transforms.ToTensor(), lambda label: 1 - label)
    files.samples = files.samples[2:]
    dicts = [{"image": NORMALISED[0], "label": 4}]
    dataset = Subset(ConcatDataset([files, TensorDataset(NORMALISED, LABELS)]), [3, 0, 9, 4])
    wrapped = wrap_dataset(ConcatDataset([dataset, dicts]))
    images, labels = zip(*dataset, strict=True)
    assert wrapped.labels.tolist() == [*labels, 4]
    assert torch.equal(convert_to_tensor(wrapped.images), torch.stack([*images, NORMALISED[0]]))
    assert wrapped.classes.tolist() == ["cat", "dog", "2", "3", "4"]
    assert DeviceImages(wrapped, "cpu").is_resident


def test_random_transform_is_lazy_and_sampled_on_each_read(image_directory):
    calls = []
    transform = transforms.Compose([transforms.ToTensor(), transforms.RandomCrop(4)])
    transform.transforms.append(lambda image: calls.append(1) or image)
    state = torch.get_rng_state()
    images = DeviceImages(wrap_dataset(ImageFolder(image_directory, transform)), "cpu")
    assert len(calls) <= 2
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(images[:], images[:])


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (DataLoader(TensorDataset(PIXELS)), "got DataLoader"),
        ([], "empty"),
        ([("a.png", 0)], "a.png"),
        ([(PIXELS[0], "cat")], "'cat'"),
        ([(PIXELS[0], 0.5)], "integer class index"),
        ([(PIXELS[0].long(), 0)], "int64"),
        ([PIXELS[0], PIXELS[1, :, :6]], r"Image 1 .* \(6, 10, 3\)"),
    ],
)
def test_invalid_dataset_raises_a_clear_error(dataset, message):
    with pytest.raises(UserError, match=message):
        wrap_dataset(dataset).images[:]

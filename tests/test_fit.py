"""`weatherproof.fit`, on networks and datasets that the pipeline did not build."""

import random
from copy import deepcopy
from functools import partial

import golden
import numpy as np
import pytest
import timm
import torch
from jobs import run_jobs
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from support import SIGNS, create_small_overlay, have_equal_weights, send_sigterm
from weatherproof import Method, fit, load_classifier
from weatherproof.data.image_set import ImageSet
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.models.cnn import Cnn
from weatherproof.runtime.engine import Engine
from weatherproof.training import fitting, step

IMAGES, LABELS = convert_to_tensor(SIGNS.images), torch.from_numpy(SIGNS.labels)
DATASET = TensorDataset(IMAGES, LABELS)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALISED = TensorDataset(transforms.Normalize(MEAN, STD)(IMAGES), LABELS)
fit_briefly = partial(fit, epochs=2, batch_size=16, device="cpu", precision="float32")


def create_network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Dropout(), nn.Linear(196, 14))


class Recording(Method):
    """Records its batches, and stops the process after step `stop_step`."""

    def __init__(self, tools, stop_step=None):
        super().__init__(tools)
        self.batches, self.stop_step = [], stop_step

    def counterpart(self, batch):
        self.batches.append(batch)
        if len(self.batches) == self.stop_step:
            send_sigterm()


class Noisy(torch.utils.data.Dataset):
    """A transform that uses all three global RNGs."""

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        factor = random.random() * np.random.rand() * torch.rand(())
        return IMAGES[index] * factor, LABELS[index]


def run_pipeline(case, directory, **overrides):
    """Return the trained network of a golden case, and its training images."""
    with golden.enter_study_directory(directory):
        plan, _ = golden.plan_case(case, seeds=[3], **overrides)
        (job,) = plan.list_stage_jobs("runs")
        run_jobs(plan, [job])
        return load_classifier(job.output).network, ImageSet.load(job.get_input_path("clean"))


def test_timm_model_on_an_image_folder_matches_the_pipeline_bit_for_bit(tmp_path):
    recipe = {"epochs": 1, "batch_size": 32, "optimiser": "adamw", "rate": 0.001}
    expected, clean = run_pipeline("classifiers/timm", tmp_path, training=recipe)
    for index, pixels in enumerate(clean.images[:]):
        (tmp_path / "png/all").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / f"png/all/{index:03}.png")
    torch.manual_seed(3)
    network = timm.create_model("test_resnet.r160_in1k", pretrained=True, num_classes=14)
    normalise = transforms.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    dataset = ImageFolder(tmp_path / "png", transforms.Compose([transforms.ToTensor(), normalise]))
    dataset.samples = [(x[0], y) for x, y in zip(dataset.samples, clean.labels, strict=True)]
    fit(network, dataset, epochs=1, device="cpu", precision="float32")
    assert have_equal_weights(network, expected.body)


def test_network_from_scratch_matches_the_pipeline_bit_for_bit(tmp_path):
    expected, clean = run_pipeline("methods/at", tmp_path)
    torch.manual_seed(3)
    network = Cnn(14, 32, width=4, hidden=16)
    dataset = [(Image.fromarray(x), y) for x, y in zip(clean.images[:], clean.labels, strict=True)]
    fit_briefly(network, dataset, "at", **golden.SGD, **golden.BASE["at"])
    assert have_equal_weights(network, expected)


def test_full_batch_matches_a_plain_torch_loop_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3072, 14))
    expected = deepcopy(network)
    optimiser = torch.optim.SGD(expected.parameters(), 0.01, 0.9, nesterov=True)
    for _ in range(2):
        optimiser.zero_grad()
        (loss := F.cross_entropy(expected(NORMALISED[:][0]), LABELS)).backward()
        optimiser.step()
    with torch.inference_mode():
        result = fit_briefly(network, NORMALISED, batch_size=64, optimiser="sgd", rate=0.01)
    torch.testing.assert_close(network.state_dict(), expected.state_dict())
    assert result.history[-1]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert not network.training
    assert not list(tmp_path.iterdir())


def test_method_gets_unit_range_images_and_network_gets_the_datasets_values():
    network, inputs = create_network(), []
    network.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    batch = fit_briefly(network, NORMALISED, Recording, normalisation=(MEAN, STD)).method.batches[
        -1
    ]
    assert torch.equal(batch.images, IMAGES[batch.indices])
    assert torch.equal(inputs[-1], NORMALISED[batch.indices][0])


def test_random_transforms_are_resampled_and_independent_of_workers_and_resuming(tmp_path):
    expected = fit_briefly(create_network(), Noisy(), Recording)
    batches = expected.method.batches
    first, second = (
        torch.cat([x.images for x in epoch])[torch.cat([x.indices for x in epoch]).argsort()]
        for epoch in (batches[:3], batches[3:])
    )
    assert (first != second).flatten(1).any(1).all()
    fit_resumably = partial(fit_briefly, dataset=Noisy(), output_directory=tmp_path, workers=1)

    class Stopping(Recording):
        stop_step = 4

        def __init__(self, tools):
            super().__init__(tools, self.stop_step)

    with pytest.raises(UserError, match="Stopped after step 4"):
        fit_resumably(create_network(), method=Stopping)
    with pytest.raises(UserError, match="differs in: training"):
        fit_resumably(create_network(), method=Stopping, rate=0.5)
    resumed = fit_resumably(create_network(), method=Stopping)
    assert len(resumed.method.batches) == 2
    assert have_equal_weights(resumed.network, expected.network)
    assert not (tmp_path / "checkpoint.safetensors").exists()  # so an edited method trains again


def test_trained_network_is_fine_tuned_and_keeps_a_head_that_fits(monkeypatch):
    heads = []
    monkeypatch.setattr(step, "initialise_head", lambda _, head, *__: heads.append(head))
    network = create_network()
    assert fit_briefly(network, DATASET, epochs=25).history[0]["learning_rate"] == 1
    assert fit_briefly(network, DATASET).history[0]["learning_rate"] <= 0.001
    network[-1] = nn.Linear(196, 14)
    fit_briefly(network, DATASET)
    assert heads == [[network[-1]]]
    network[-1] = nn.Linear(196, 14)
    fit_briefly(nn.Sequential(network, nn.LogSoftmax(1)), DATASET)
    assert heads[1:] == [[network[-1]]]


def test_failed_compilation_restarts_eagerly_with_the_original_layers(monkeypatch):
    expected = fit_briefly(create_network(), DATASET).network
    monkeypatch.setattr(fitting, "choose_engine", lambda *_: Engine(compiled=True))
    monkeypatch.setattr(torch, "compile", lambda _: lambda: 1 / 0)  # fails after a backward pass
    network = fit_briefly(create_network(), DATASET).network
    assert (type(network), type(network[2])) == (nn.Sequential, nn.MaxPool2d)
    assert have_equal_weights(network, expected)


def test_variation_model_is_used_and_left_trainable():
    variation = create_small_overlay()
    result = fit_briefly(create_network(), DATASET, "mrt", variation=variation, samples=3)
    assert result.passes["generator_forward"] == 3
    assert all(parameter.requires_grad for parameter in variation.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "mixpu"}, "Did you mean mixup"),
        ({"method": "linear-probe"}, "only in a study"),
        ({"method": "mda"}, "needs variation="),
        ({"method": "mda", "steps": 3}, "steps: no such setting"),
        ({"method": "mixup", "alpha": -1}, "alpha=-1"),
        ({"method": Recording, "stop": 1}, "Did you mean stop_step"),
        ({"head": nn.Linear(196, 14)}, "layers of network"),
        ({"lr": 0.1}, "Did you mean rate"),
        ({"method": "dann"}, "needs target="),
        ({"target": IMAGES}, "does not use target="),
        ({"method": "dann", "target": NORMALISED}, "same normalisation"),
        ({"method": "dann", "target": IMAGES[..., :16]}, r"\(32, 16, 3\)"),
        ({"dataset": NORMALISED, "method": "augmix"}, r"AugMix needs images in \[0, 1\]"),
        ({"dataset": NORMALISED, "method": Recording}, r"needs images in \[0, 1\]"),
        ({"dataset": NORMALISED, "augment": ["colour"]}, "colour needs"),
        ({"dataset": NORMALISED, "method": "at", "normalisation": (0, 2)}, "even after undoing"),
        ({"dataset": IMAGES}, "has no label"),
        ({"dataset": TensorDataset(IMAGES, LABELS + 1)}, "only 14 logits"),
        ({"dataset": TensorDataset(IMAGES[:, :1], LABELS)}, r"shape \(2, 1, 32, 32\)"),
    ],
)
def test_invalid_arguments_raise_a_clear_error(arguments, message):
    with pytest.raises(UserError, match=message):
        fit_briefly(create_network(), **{"dataset": DATASET} | arguments)

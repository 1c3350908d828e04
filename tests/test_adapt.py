"""The library's test-time adaptation: `adapt`, `prepare_adapter` and `predict_dataset`."""

import inspect
from contextlib import chdir
from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
from golden import BASE, UNTRAINED
from golden_components import ConfidentNetwork
from jobs import plan_study, run_jobs
from torch import nn
from torch.utils.data import TensorDataset

import weatherproof
from support import have_equal_weights
from weatherproof import Adapter, adapt, predict_dataset, prepare_adapter
from weatherproof.data.image_set import ImageSet
from weatherproof.errors import UserError
from weatherproof.models.cnn import BatchNormCnn
from weatherproof.models.pretrained import Timm
from weatherproof.registry import get_built_in_entries
from weatherproof.registry.entries import Adaptation

ENTRIES = get_built_in_entries(Adaptation)
NEW_METHODS = ["cmf", "zerosiam", "spa", "neo", "lame"]
METHODS = ["batchnorm", "tent", "eata", "sar", "roid", *NEW_METHODS]
IMAGES = torch.rand(24, 3, 16, 16, generator=torch.Generator().manual_seed(0))
DATASET = TensorDataset(IMAGES, torch.arange(24) % 3)


@pytest.fixture
def network():
    torch.manual_seed(0)
    return ConfidentNetwork(10, 16)


class Sharpening(Adapter):
    """A user's adapter that takes gradients, and does nothing to enable them."""

    def __init__(self, network, classes, rate=0.1):
        super().__init__(network)
        self.bias = nn.Parameter(torch.zeros(classes))
        self.optimisers = [torch.optim.SGD(self.parameters(), rate)]

    def forward(self, images):
        logits = self.network(images) + self.bias
        self.zero_grad()
        (-logits.log_softmax(1).amax(1).mean()).backward()
        self.optimisers[0].step()
        return logits.detach()


def run_batches(adapter, images=IMAGES, batch_size=8):
    torch.manual_seed(0)
    return torch.cat([adapter(batch.clone()) for batch in images.split(batch_size)])


@pytest.mark.parametrize("method", ["none", *ENTRIES, Sharpening])
def test_adapter_ignores_grad_mode_and_leaves_network_unchanged(method, network):
    original, results = deepcopy(network), []
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            adapter = adapt(network, method).to(torch.float32)
            if method in ("eata", "batchnorm-site"):
                prepare_adapter(adapter, DATASET)
            results.append(run_batches(adapter))
            adapter.reset()
            assert torch.equal(run_batches(adapter), results[0])
    assert all(torch.equal(logits, results[0]) and not logits.requires_grad for logits in results)
    assert have_equal_weights(network, original)
    assert all(module.training for module in network.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in network.parameters())
    assert torch.equal(results[0][16:], network.eval()(IMAGES[16:])) == (method == "none")


@pytest.mark.parametrize("method", METHODS)
def test_class_has_the_defaults_of_the_config(method, network):
    entry = ENTRIES[method]
    adapter_class = getattr(weatherproof, entry.target.partition(":")[2])
    expected = run_batches(adapt(network, method))
    assert torch.equal(run_batches(adapter_class(network)), expected)
    defaults = entry.options(entry.section())
    assert torch.equal(run_batches(adapter_class(network, **defaults)), expected)
    parameters = inspect.signature(adapter_class).parameters
    assert all(parameters[key].default == defaults[key] for key in defaults.keys() & parameters)


@pytest.mark.parametrize("method", ["roid", "spa"])
def test_plain_timm_network_on_normalised_images_matches_the_wrapped_one(method):
    torch.manual_seed(0)
    wrapped, images = Timm("timm/test_resnet", 5, 16), IMAGES[:16]
    expected = run_batches(adapt(wrapped, method), images)
    actual = run_batches(adapt(wrapped.body, method), (images - wrapped.mean) / wrapped.std)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_default_rate_follows_architecture_image_size_and_batch_size():
    transformer = timm.create_model("test_vit", img_size=80, patch_size=40, depth=1)
    adapter, dataset = adapt(transformer, "tent"), torch.rand(4, 3, 80, 80)
    adapter(dataset)
    assert adapter.optimisers[0].defaults["lr"] == 1e-3 * 4 / 64
    predict_dataset(adapter, dataset, 32)
    assert adapter.optimisers[0].defaults["lr"] == 1e-3 * 32 / 64


@pytest.mark.parametrize(("method", "rate"), [("roid", 2.5e-5), ("cmf", 2.5e-5), ("spa", 2.5e-4)])
def test_convnext_gets_a_tenth_of_the_rate_of_a_resnet(method, rate):
    for name, expected in (("test_convnext", rate), ("test_resnet", 10 * rate)):
        adapter = adapt(timm.create_model(name), method)
        adapter.start_stream(torch.rand(2, 3, 80, 80), adapter.default_stream)
        assert adapter.optimisers[0].param_groups[0]["lr"] == pytest.approx(expected)


def test_batch_size_option_splits_the_input(network):
    expected = run_batches(adapt(network, "tent"))
    assert torch.equal(adapt(network, "tent", batch_size=8)(IMAGES), expected)
    expected = run_batches(adapt(network, "batchnorm"), batch_size=1)
    assert torch.equal(adapt(network, "batchnorm-single")(IMAGES), expected)


@pytest.mark.parametrize("method", NEW_METHODS)
def test_first_single_image_gets_the_unadapted_label_with_two_classes(method):
    torch.manual_seed(0)
    network = BatchNormCnn(2, 16, 2, 8).eval()
    logits = run_batches(adapt(network, method), IMAGES[:10], batch_size=1)
    torch.testing.assert_close(logits[0], network(IMAGES[:1])[0], atol=0.02, rtol=0)
    assert logits.isfinite().all()


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("tnet", {}, "'tnet' is no adapter. Did you mean tent?"),
        (nn.Linear, {}, "must be a name or a subclass of Adapter"),
        ("tent", {"lr": 1}, "no option 'lr'. Choose from batch_size, optimiser, rate"),
        ("tent", {"rate": -1}, "rate=-1. Input should be greater than 0"),
        ("batchnorm", {"prior": "auto"}, "prior must be a number"),
        ("batchnorm-full", {"batch_size": 8}, "has a fixed batch size"),
        ("batchnorm-site", {}, "Call weatherproof.prepare_adapter"),
        ("tent", {"batch_size": 1}, "cannot adapt this network to a batch of 1"),
        (Sharpening, {"lr": 1}, "do not fit Sharpening: got an unexpected keyword argument 'lr'"),
        (Sharpening, {"batch_size": 0}, "batch_size must be a whole number"),
    ],
)
def test_invalid_request_is_reported(method, options, message):
    with pytest.raises(UserError, match=message):
        adapt(BatchNormCnn(2, 16, 2, 8), method, **options)(IMAGES)


def test_16_bit_norm_layers_are_rejected(network):
    with pytest.raises(UserError, match=r"must be float32, not torch\.bfloat16"):
        adapt(network.bfloat16(), "tent")


@pytest.mark.parametrize("method", ["roid", "spa"])
def test_augmenting_method_rejects_input_that_is_no_image(method):
    with pytest.raises(UserError, match="not of 2 dimensions"):
        adapt(nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 2)), method)(torch.rand(4, 3))


def test_lame_warns_only_of_a_shuffled_stream(network, caplog):
    adapt(network, "lame")(IMAGES)
    predict_dataset(adapt(network, "lame"), DATASET, stream="sorted")
    assert not caplog.text
    predict_dataset(adapt(network, "lame"), DATASET)
    assert "shuffled stream" in caplog.text


def test_unprepared_eata_warns(network, caplog):
    prepare_adapter(adapt(network, "eata"), DATASET)(IMAGES)
    assert not caplog.text
    adapt(network, "eata")(IMAGES)
    assert "runs as ETA" in caplog.text


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_predict_dataset_preserves_order_network_and_rng(precision, network):
    original, rng_state = deepcopy(network), torch.get_rng_state()
    logits, labels = predict_dataset(network, DATASET, 5, precision=precision)
    assert labels.tolist() == [0, 1, 2] * 8
    assert network.training
    tolerance = 1e-4 if precision == "float32" else 0.5
    np.testing.assert_allclose(logits, network.eval()(IMAGES).detach(), atol=tolerance)
    predict_dataset(adapter := adapt(network, "spa"), DATASET, 8, precision=precision)
    adapter.reset()
    assert have_equal_weights(network, original)
    assert torch.equal(adapter.network[0].weight, original[0].weight)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_library_gives_the_logits_of_the_pipeline(tmp_path):
    methods = ["batchnorm-full", *METHODS]
    evaluation = {"adaptations": methods, "severities": [5], "streams": ["continual"]}
    settings = BASE | UNTRAINED | {"evaluation": evaluation, "seeds": [3]}
    settings |= {"drawn": {"train": 14, "test": 70}, "corruptions": ["snow", "haze"]}
    with chdir(tmp_path):
        plan = plan_study(settings)
        jobs = {
            job.settings.adaptation.name: job
            for job in plan.list_stage_jobs("evaluations")
            if job.settings.adaptation and "clean" not in job.name
        }
        assert sorted(jobs) == sorted(methods)
        run_jobs(plan, list(jobs.values()))
        for method, job in jobs.items():
            trained = weatherproof.load_classifier(job.get_input_path("run"), job.custom_classes)
            adapter = adapt(trained.network, method)
            if method == "eata":
                preparation = plan.index.jobs[job.inputs["state"][0]]
                prepare_adapter(adapter, ImageSet.load(preparation.get_input_path("clean")), seed=3)
            sets = map(ImageSet.load, job.list_input_paths("sets"))
            datasets = {
                key: list(zip(images.images, images.labels, strict=True))
                for key, images in zip(job.settings.keys, sets, strict=True)
            }
            logits, _ = predict_dataset(adapter, datasets, stream="continual", seed=3)
            with np.load(job.output) as stored:
                expected = np.concatenate([stored[f"logits_{key}"] for key in datasets])
            assert np.array_equal(logits, expected), method


@pytest.mark.parametrize("method", [None, "tent"])
def test_plain_timm_network_gets_the_memory_format_of_the_pipeline(method):
    network, is_channels_last = timm.create_model("test_resnet", num_classes=5), []
    network.conv1.register_forward_pre_hook(
        lambda _, inputs: is_channels_last.append(inputs[0].stride(1) == 1)
    )
    predict_dataset(adapt(network, method) if method else network, torch.rand(4, 3, 32, 32))
    assert is_channels_last[-1]
    network(torch.rand(2, 3, 32, 32))
    assert not is_channels_last[-1]  # the caller's network is unchanged

import errno
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import (
    METHODS,
    add_step_hook,
    create_batch,
    create_small_munit,
    create_small_overlay,
    create_tiny_config,
    have_equal_weights,
    make_trainer,
    needs_compiler,
    run_fitting,
    run_training,
    send_sigterm,
)
from weatherproof.data.synthetic.corruptions import apply_corruption
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.data.tensors import DeviceImages
from weatherproof.errors import UserError
from weatherproof.evaluation.inference import predict_logits
from weatherproof.models.resnet import ResNet
from weatherproof.pipeline.plan.models import get_run_settings
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.pooling import FusedMaxPool, fuse_pooling
from weatherproof.schema.conditions import Condition
from weatherproof.training import codes
from weatherproof.training.loop import make_epoch_batches, train_classifier
from weatherproof.training.step import Trainer
from weatherproof.variation.loop import train_learner
from weatherproof.variation.overlay import Overlay


@pytest.mark.parametrize("method", METHODS)
def test_seed_determines_weights_across_interruption(method, tmp_path):
    uninterrupted, expected = run_training(tmp_path / "unbroken", method)
    with pytest.raises(UserError, match="Stopped after step 4"):
        run_training(tmp_path / "broken", method, interrupt=send_sigterm)
    resumed, outcome = run_training(tmp_path / "broken", method)
    assert have_equal_weights(resumed, uninterrupted)
    assert [e["loss"] for e in outcome["history"]] == [e["loss"] for e in expected["history"]]
    assert not have_equal_weights(
        run_training(tmp_path / "other", method, seed=1)[0], uninterrupted
    )


@pytest.mark.parametrize("optimiser", ["adadelta", "adamw", "sgd"])
def test_full_disk_preserves_checkpoint(optimiser, tmp_path, monkeypatch):
    def write_partially(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk():
        monkeypatch.setattr(Path, "write_bytes", write_partially)

    options = {"training": {"optimiser": optimiser, "schedule": "one-cycle"}}
    options["engine"] = Engine(precision="bfloat16")
    with pytest.raises(UserError, match="No space left"):
        run_training(tmp_path / "a", interrupt=fill_disk, checkpoint_minutes=0, **options)
    monkeypatch.undo()
    assert [x.name for x in (tmp_path / "a").iterdir() if x.is_file()] == ["checkpoint.safetensors"]
    assert have_equal_weights(*(run_training(tmp_path / name, **options)[0] for name in "ab"))


@needs_compiler
def test_compiled_run_resumes_exactly(tmp_path):
    options = {"method": "vanilla", "engine": Engine(compiled=True)}
    with pytest.raises(UserError, match="Stopped after step 4"):
        run_training(tmp_path / "a", interrupt=send_sigterm, **options)
    assert have_equal_weights(*(run_training(tmp_path / name, **options)[0] for name in "ab"))


@pytest.mark.parametrize("build_model", [create_small_munit, create_small_overlay])
def test_variation_model_resumes_exactly(build_model, tmp_path):
    engine = Engine(precision="bfloat16")
    with pytest.raises(UserError, match="Stopped after step 2"):
        run_fitting(tmp_path / "a", build_model, engine, interrupt=send_sigterm)
    assert have_equal_weights(*(run_fitting(tmp_path / name, build_model, engine) for name in "ab"))


def test_nan_loss_raises_without_checkpoint(tmp_path):
    trainer, settings = make_trainer("vanilla")
    add_step_hook(1, trainer, lambda: trainer.network.head[0].weight.data.fill_(torch.nan))
    with pytest.raises(UserError, match="diverged"):
        train_classifier(trainer, settings, tmp_path, 9)
    assert not list(tmp_path.glob("checkpoint*"))


@pytest.mark.parametrize("classifier", ["cnn", "cnn-bn", "resnet"])
def test_training_learns(classifier, tmp_path):
    sizes = {"cnn": {"width": 8, "hidden": 64}, "resnet": {"width": 8}}
    training = {"epochs": 40, "optimiser": "adamw"}
    trainer, settings = make_trainer("vanilla", classifier, training=training, **sizes)
    train_classifier(trainer, settings, tmp_path, 9)
    predictions = trainer.network.eval()(trainer.data[:]).argmax(1)
    assert (predictions == trainer.data.labels).float().mean() > 0.6


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("vanilla", (1, 1, 0, 0)),
        ("at", (7, 7, 0, 0)),
        ("mda", (2, 2, 1, 0)),
        ("mrt", (5, 2, 3, 0)),
        ("mat", (4, 4, 3, 2)),
        ("mrat", (7, 4, 6, 2)),
        ("mat-fast", (2, 2, 1, 1)),
    ],
)
def test_pass_counts_match_manual_calculation(method, expected, tmp_path):
    """With k = 3, T = 2 and R = 5."""
    passes = run_training(tmp_path, method)[1]["passes"]
    names = [f"{a}_{b}" for a in ("classifier", "generator") for b in ("forward", "backward")]
    assert tuple(passes.get(name, 0) for name in names) == expected


@given(st.integers(2, 300), st.integers(2, 70))
def test_epoch_yields_each_image_once_in_batches_above_one(count, size):
    batches = make_epoch_batches(count, size, 0, 0, "cpu")
    assert sorted(torch.cat(batches).tolist()) == list(range(count))
    assert all(2 <= len(batch) <= size + 1 for batch in batches)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("memory", "disk"), [(2**30, 0), (0, 2**30), (0, 0)])
def test_codes_match_in_memory_on_disk_and_uncached(memory, disk, precision, monkeypatch):
    monkeypatch.setattr(codes, "MAX_MEMORY_BYTES", memory)
    monkeypatch.setattr(codes, "MAX_DISK_BYTES", disk)
    monkeypatch.setattr(codes, "CHUNK_SIZE", 16)
    model, engine = create_small_munit(), Engine(precision=precision)
    trainer, _ = make_trainer("mat-fast", variation=model, engine=engine)
    batch = create_batch(trainer, [41, 0, 17])
    with engine.autocast():
        expected = model.encode(batch.images)
        if memory or disk:
            model.encode = None
        assert torch.allclose(trainer.method.generator.code(batch), expected, atol=1e-4)


@needs_compiler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_pooling_matches_torch_with_ties_and_odd_sizes(dtype):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.MaxPool2d(2), torch.nn.MaxPool2d(2, stride=1))
    fuse_pooling(network)
    assert [isinstance(layer, FusedMaxPool) for layer in network] == [True, False]
    for batch, height in [(3, 6), (5, 6), (3, 7)]:
        maps = torch.randint(3, (batch, height, 4, 19)).to(dtype).permute(0, 3, 1, 2)
        actual, expected = network[0](maps.requires_grad_()), torch.max_pool2d(maps, 2)
        weights = torch.randn_like(expected)
        assert torch.equal(actual, expected)
        assert torch.equal(*(torch.autograd.grad(y, maps, weights)[0] for y in (actual, expected)))


@pytest.mark.parametrize("size", [16, 33])
def test_resnet_is_invariant_to_uniform_haze(size):
    torch.manual_seed(0)
    network, images = ResNet(5, size, width=4).eval(), torch.rand(3, 3, size, size)
    assert torch.allclose(network(0.5 * images + 0.4), network(images), atol=1e-3)


def test_learning_rate_schedule_matches_manual_calculation(tmp_path):
    """Over 10 steps, each taken at its middle: a line up to 20%, then half a cosine."""
    training = {"epochs": 10, "batch_size": 42, "rate": 2, "schedule": "one-cycle"}
    (trainer, settings), rates = make_trainer("vanilla", training=training), []
    trainer.update = lambda: rates.append(trainer.optimiser.param_groups[0]["lr"])
    train_classifier(trainer, settings, tmp_path, 9)
    decay = [1 + math.cos(math.pi * (2 * step + 1) / 16) for step in range(8)]
    assert rates == pytest.approx([0.5, 1.5, *decay])


def test_overrides_apply_only_to_their_classifier():
    training = {"epochs": 3, "per_classifier": {"resnet": {"optimiser": "sgd", "rate": 0.5}}}
    (cnn, default_settings), (resnet, overridden_settings) = (
        make_trainer("vanilla", x, training=training) for x in ("cnn", "resnet")
    )
    assert (type(cnn.optimiser).__name__, cnn.rate, default_settings.training.epochs) == (
        "Adadelta",
        1,
        3,
    )
    assert (type(resnet.optimiser).__name__, resnet.rate, overridden_settings.training.epochs) == (
        "SGD",
        0.5,
        3,
    )


def test_model_based_training_beats_vanilla_under_the_corruption(tmp_path):
    torch.manual_seed(0)
    clean, model = draw_signs("train", 560, 16, 0), Overlay(width=8, batch_size=16, rate=0.002)
    hazy, test = (
        apply_corruption(x, Condition(split, "haze", 5))
        for split, x in [
            ("train", draw_signs("train", 280, 16, 1)),
            ("test", draw_signs("test", 280, 16, 0)),
        ]
    )
    domains = DeviceImages(clean, "cpu"), DeviceImages(hazy, "cpu")
    train_learner(model.learner(), Engine(), domains, 300, tmp_path, 9)
    config = create_tiny_config(
        cnn={"width": 8, "hidden": 64}, training={"epochs": 20, "optimiser": "adamw"}
    )
    accuracy = {}
    for method in ("vanilla", "mda"):
        settings = get_run_settings(config, "cnn", method, 0)
        trainer = Trainer(settings, Engine(), clean, model)
        train_classifier(trainer, settings, tmp_path / method, 9)
        accuracy[method] = (
            predict_logits(trainer.network, test.images).argmax(1) == test.labels
        ).mean()
    assert accuracy["mda"] > accuracy["vanilla"] + 0.1


@pytest.mark.parametrize("length", [0, 7, 1000])
def test_truncated_checkpoint_is_renamed_to_backup(length, tmp_path):
    with pytest.raises(UserError, match="Stopped after step 4"):
        run_training(tmp_path / "a", interrupt=send_sigterm)
    checkpoint = tmp_path / "a/checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:length])
    assert have_equal_weights(*(run_training(tmp_path / name)[0] for name in "ab"))
    assert [file.stat().st_size for file in tmp_path.glob("a/*damaged*")] == [length]


def test_vanilla_skips_freezing_the_network_with_identical_weights(tmp_path):
    trainer, settings = make_trainer("vanilla", "cnn-bn")
    trainer.network.eval = lambda: pytest.fail("the network was frozen")
    train_classifier(trainer, settings, tmp_path / "skipped", 9)
    reference, settings = make_trainer("vanilla", "cnn-bn")
    modes = []

    class Overriding(type(reference.method)):
        def counterpart(self, batch):
            modes.append(self.tools.network.training)

    reference.method = Overriding(reference.method.tools)
    train_classifier(reference, settings, tmp_path / "frozen", 9)
    assert set(modes) == {False}
    assert have_equal_weights(trainer.network, reference.network)

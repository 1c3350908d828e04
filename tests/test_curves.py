"""Training curves, read back with TensorBoard's own reader."""

import logging

import golden
import pandas as pd
import pytest
import torch
from jobs import enter_study, plan_study, run_jobs
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.ao.quantization import MinMaxObserver

from support import (
    SIGNS,
    SNOWY,
    add_step_hook,
    create_small_overlay,
    have_equal_weights,
    make_trainer,
    run_fitting,
    send_sigterm,
)
from weatherproof import load_classifier
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.report.style import Styles
from weatherproof.report.training_figures import list_curve_columns, plot_training_curves
from weatherproof.runtime import curves, progress
from weatherproof.runtime.engine import Engine
from weatherproof.training.loop import train_classifier

RECIPE = {"epochs": 3, "optimiser": "adamw", "schedule": "one-cycle"}


def read_curves(directory):
    events = EventAccumulator(str(directory / "tensorboard")).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def train_model(directory, validation=SNOWY, hook=None):
    trainer, settings = make_trainer("coral", "cnn-bn", training=RECIPE)
    if hook:
        add_step_hook(hook[0], trainer, hook[1])
    return trainer, train_classifier(trainer, settings, directory, 9, validation)["history"]


def test_events_history_and_log_agree_with_the_network(tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(progress, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(
        logging.getLogger(progress.__name__), "info", lambda x, *y: messages.append(x % y)
    )
    (trainer, history), events = train_model(tmp_path), read_curves(tmp_path)
    for tag, column in [("train/loss", "loss"), ("method/coral_loss", "method/coral_loss")]:
        steps, values = zip(*events[tag], strict=True)
        assert steps == tuple(range(1, 10))
        assert sum(values[6:]) / 3 == pytest.approx(history[2][column])
    assert events["train/learning_rate"][0] == (1, pytest.approx(0.003 * (0.5 / 9) / 0.2))
    predictions = trainer.network.eval()(convert_to_tensor(SNOWY.images)).argmax(1).numpy()
    expected = 100 * (predictions == SNOWY.labels).mean()
    assert history[2]["validation_accuracy"] == pytest.approx(expected)
    assert events["validation/accuracy"][2] == (9, pytest.approx(expected))
    assert f"loss {events['train/loss'][-1][1]:.3g}, validation accuracy" in messages[-1]


def test_stopped_and_killed_jobs_continue_their_curves(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "FLUSH_INTERVAL_SECONDS", 0)
    with pytest.raises(UserError, match="Stopped after step 4"):
        train_model(tmp_path / "resumed", hook=(4, send_sigterm))
    with pytest.raises(ZeroDivisionError):  # steps 5 to 7 are in the events but in no checkpoint
        train_model(tmp_path / "resumed", hook=(4, lambda: 1 / 0))
    assert len(read_curves(tmp_path / "resumed")["train/loss"]) == 7
    histories = [
        [row | {"seconds": 0} for row in train_model(tmp_path / name)[1]]
        for name in ("resumed", "whole")
    ]
    assert histories[0] == histories[1]
    assert read_curves(tmp_path / "resumed") == read_curves(tmp_path / "whole")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_validation_changes_no_weight_buffer_or_rng_state():
    trainers, states = [], []
    for validation in (None, SIGNS):
        trainer, settings = make_trainer("vanilla", "cnn-bn")
        trainer.network.head.append(MinMaxObserver())  # which also updates in eval mode
        trainer.network.register_forward_pre_hook(lambda _, x: x[0] + torch.rand(()))
        train_classifier(trainer, settings, None, 9, validation)
        trainers.append(trainer)
        states.append(torch.get_rng_state())
    assert have_equal_weights(*trainers)
    assert torch.equal(*states)


def test_steps_between_flushes_read_no_tensor_value():
    """A meta tensor has no value, so any read that would synchronise a GPU raises."""
    method, writer = make_trainer("vanilla")[0].method, curves.CurveWriter(None, 0, 10)
    for step in range(2):
        method.log_scalar("x", torch.ones((), device="meta"))
        writer.add_scalars(step, method.logged_scalars)
    with pytest.raises(RuntimeError, match="meta"):
        writer.flush()


def test_validation_directory_gives_a_curve_and_keeps_the_runs_address(tmp_path):
    config = golden.BASE | {"dataset": {"kind": "folder", "path": "signs"}}
    addresses = []
    with enter_study(tmp_path):
        for seed, split in enumerate(["train", "test", "val"]):
            images = draw_signs("train", 28, 32, seed)
            for index, label in enumerate(images.labels):
                (directory := tmp_path / f"signs/{split}/c{label}").mkdir(
                    parents=True, exist_ok=True
                )
                Image.fromarray(images.images[index]).save(directory / f"{split}{index}.png")
            if split != "train":
                (job,) = (plan := plan_study(config)).list_stage_jobs("runs")
                addresses.append(job.address)
        run_jobs(plan, [*plan.list_stage_jobs("data"), job])
        history = job.read_record(job.address)["history"]
        network = load_classifier(job.output).network
    assert addresses[0] == addresses[1]
    class_names = sorted(f"c{label}" for label in range(14))
    predictions = network(convert_to_tensor(images.images)).argmax(1)
    is_correct = [
        class_names[x] == f"c{y}" for x, y in zip(predictions, images.labels, strict=True)
    ]
    assert history[-1]["validation_accuracy"] == pytest.approx(100 * sum(is_correct) / 28)


def test_figure_has_a_panel_for_each_curve_that_any_record_has():
    old = [{"variant": "A", "method": "vanilla", "epoch": x, "loss": 1.0} for x in (1, 2)]
    new = [
        {"variant": "B", "method": "dann", "epoch": epoch, "learning_rate": 1.0}
        | {"validation_accuracy": 10.0 * epoch + seed, "method/domain_loss": 0.7}
        for seed in (0, 2)
        for epoch in (1, 2)
    ]
    assert list_curve_columns(pd.DataFrame(old)) == {}
    panels = plot_training_curves(pd.DataFrame(old + new), Styles(["dann"])).axes
    assert [axes.get_ylabel() for axes in panels] == ["Validation accuracy (%)", "domain_loss"]
    assert list(panels[0].lines[1].get_ydata()) == [11, 21]


def test_variation_model_continues_its_curve(tmp_path):
    with pytest.raises(UserError, match="Stopped after step 2"):
        run_fitting(tmp_path / "resumed", create_small_overlay, Engine(), interrupt=send_sigterm)
    for name in ("resumed", "whole"):
        run_fitting(tmp_path / name, create_small_overlay, Engine())
    events = read_curves(tmp_path / "resumed")
    assert events == read_curves(tmp_path / "whole")
    assert [step for step, _ in events["train/loss"]] == [1, 2, 3, 4]

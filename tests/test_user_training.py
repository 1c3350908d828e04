"""Training with a user's method that has parameters, or network that has auxiliary outputs."""

import pytest
import torch
from torch import nn

from support import create_tiny_config, have_equal_weights, make_trainer, run_training, send_sigterm
from weatherproof import Method
from weatherproof.errors import UserError
from weatherproof.pipeline.plan.models import get_run_settings

INDICES = torch.arange(8)


class Discriminating(Method):
    def __init__(self, tools):
        super().__init__(tools)
        self.classifier = tools.network  # its parameters must not be optimised twice
        self.discriminator = nn.Linear(14, 1)

    def objective(self, batch):
        logits = self.tools.classify(batch.images)
        return (
            self.tools.compute_total_loss(logits, batch.labels) + self.discriminator(logits).mean()
        )


class Lazy(Discriminating):
    def __init__(self, tools):
        super().__init__(tools)
        self.discriminator = nn.LazyLinear(1)


class SelfOptimising(Discriminating):
    def __init__(self, tools):
        super().__init__(tools)
        self.optimiser = torch.optim.SGD(self.discriminator.parameters(), 0.25, momentum=0.5)

    def after_step(self):
        self.optimiser.step()
        self.optimiser.zero_grad()


class LateCreating(Discriminating):
    def objective(self, batch):
        self.discriminator = nn.Linear(14, 1)
        return super().objective(batch)


class Auxiliary(nn.Linear):
    def __init__(self, classes, size, always=False):
        super().__init__(3, classes)
        self.always = always

    def forward(self, images):
        logits = super().forward(images.mean((2, 3)))
        return (logits, -logits) if self.training or self.always else logits


@pytest.mark.parametrize("name", ["Discriminating", "Lazy"])
def test_method_parameters_are_optimised_and_their_gradients_zeroed(name):
    trainer, _ = make_trainer(f"{__name__}:{name}", training={"optimiser": "adamw", "rate": 0.01})
    trainer.step(INDICES)
    bias = trainer.method.discriminator.bias
    before = bias.item()
    trainer.step(INDICES)
    assert bias.grad.item() == pytest.approx(1)
    assert before - bias.item() == pytest.approx(0.01, rel=1e-3)  # Adam's step is its rate


def test_parameters_in_the_methods_own_optimiser_are_stepped_once():
    trainer, _ = make_trainer(f"{__name__}:SelfOptimising")
    before = trainer.method.discriminator.bias.item()
    trainer.step(INDICES)
    assert before - trainer.method.discriminator.bias.item() == pytest.approx(0.25)


@pytest.mark.parametrize("name", ["Discriminating", "SelfOptimising"])
def test_method_parameters_resume_from_a_checkpoint(name, tmp_path):
    method = f"{__name__}:{name}"
    with pytest.raises(UserError, match="Stopped after step 4"):
        run_training(tmp_path / "resumed", method, interrupt=send_sigterm)
    resumed, uninterrupted = (
        run_training(tmp_path / directory_name, method)[0]
        for directory_name in ("resumed", "whole")
    )
    assert have_equal_weights(resumed.method, uninterrupted.method)


def test_parameter_created_after_init_is_refused():
    with pytest.raises(UserError, match="created after __init__"):
        make_trainer(f"{__name__}:LateCreating")[0].step(INDICES)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (f"{__name__}:Discriminating", True),
        (f"{__name__}:SelfOptimising", None),
        ("examples.method:Corners", None),
    ],
)
def test_only_methods_with_untrained_parameters_get_new_addresses(method, expected):
    assert get_run_settings(create_tiny_config(), "cnn", method, 0).trains_method is expected


def test_network_with_auxiliary_logits_trains_on_its_main_logits():
    trainer, _ = make_trainer("vanilla", f"{__name__}:Auxiliary")
    logits, _ = trainer.network(trainer.data[INDICES])
    expected = nn.functional.cross_entropy(logits, trainer.data.labels[INDICES])
    assert trainer.step(INDICES).item() == pytest.approx(expected.item())


def test_network_that_returns_a_tuple_in_eval_mode_is_refused():
    name = f"{__name__}:Auxiliary"
    with pytest.raises(UserError, match=r"one tensor of shape \(batch, classes\), not tuple"):
        create_tiny_config(classifiers=[name], custom={name: {"always": True}})

"""Optimisers and learning-rate schedules, by the names that the config uses."""

import math
from collections.abc import Iterable
from typing import Any

import torch

DEFAULT_LEARNING_RATES = {"adadelta": 1.0, "adamw": 0.003, "sgd": 0.05}
WARMUP_FRACTION = 0.2


def make_optimiser(
    name: str, parameters: Iterable[Any], rate: float, weight_decay: float
) -> torch.optim.Optimizer:
    if name == "adamw":
        return torch.optim.AdamW(parameters, rate, weight_decay=weight_decay, fused=True)
    if name == "sgd":
        return torch.optim.SGD(parameters, rate, 0.9, weight_decay=weight_decay, nesterov=True)
    return torch.optim.Adadelta(parameters, rate, weight_decay=weight_decay)


def compute_lr_factor(schedule: str, step: int, step_count: int) -> float:
    """Return the learning-rate multiplier. It is stateless, so resuming restores no scheduler."""
    if schedule == "constant":
        return 1.0
    progress = (step + 0.5) / step_count
    if progress < WARMUP_FRACTION:
        return progress / WARMUP_FRACTION
    return (1 + math.cos(math.pi * (progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION))) / 2

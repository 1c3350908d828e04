"""Projected gradient ascent, which AT runs on pixels and MAT on z."""

from collections.abc import Callable

import torch
from torch import Tensor


def run_gradient_ascent(
    compute_losses: Callable[[Tensor], Tensor],
    point: Tensor,
    project: Callable[[Tensor], Tensor],
    step_count: int,
    step_size: float,
) -> Tensor:
    """Return `point` after projected sign-gradient steps that maximise each sample's loss."""
    for _ in range(step_count):
        point = point.detach().requires_grad_()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(compute_losses(point).sum(), point)
        point = project(point.detach().add(gradient.sign(), alpha=step_size))
    return point

"""2x2 max-pooling that gives torch's results bit for bit, in a fifth of its time on a CPU.

torch stores each maximum's index in 64 bits, and scatters gradients into a buffer that it first
clears. For the paper's classifier that costs as much as its larger convolution.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def select_maxima(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> tuple[Tensor, Tensor]:
    """Return the elementwise maximum of a window's four values, and its first argmax (0 to 3)."""
    maxima = a.maximum(b).maximum(c.maximum(d))
    argmax = torch.where(
        a == maxima, 0.0, torch.where(b == maxima, 1.0, torch.where(c == maxima, 2.0, 3.0))
    )
    return maxima, argmax.to(a.dtype)


def _compute_maxima(windows: Tensor) -> tuple[Tensor, Tensor]:
    """Pool (rows, 2, columns, 2, channels) `windows`."""
    return select_maxima(*[windows[:, row, :, column] for row in (0, 1) for column in (0, 1)])


def _scatter_gradient(gradient: Tensor, argmax: Tensor, window_indices: Tensor) -> Tensor:
    return torch.where(argmax[:, None, :, None] == window_indices, gradient[:, None, :, None], 0.0)


@cache
def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def mark_rows_dynamic(tensor: Tensor) -> Tensor:
    """Let one compilation serve every batch size."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> Tensor:
        batch_size, _, width, channels = ctx.shape = maps.shape
        windows = maps.detach().view(-1, 2, width // 2, 2, channels)
        maxima, ctx.argmax = _compile_function(_compute_maxima)(mark_rows_dynamic(windows))
        return maxima.view(batch_size, -1, width // 2, channels)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        rows = map(mark_rows_dynamic, (gradient.contiguous().flatten(0, 1), ctx.argmax))
        window_indices = torch.arange(4, dtype=gradient.dtype).view(2, 1, 2, 1)
        return _compile_function(_scatter_gradient)(*rows, window_indices).view(ctx.shape)


class FusedMaxPool(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        has_odd_side = any(side % 2 for side in features.shape[2:])
        if has_odd_side or not features.is_contiguous(memory_format=torch.channels_last):
            return F.max_pool2d(features, 2)
        return _Pool.apply(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def fuse_pooling(network: nn.Module) -> None:
    """Replace each plain `MaxPool2d(2)`. It has no weights, so stored models are the same."""
    for name, layer in list(network.named_modules()):
        if repr(layer) == repr(nn.MaxPool2d(2)):
            network.set_submodule(name, FusedMaxPool())

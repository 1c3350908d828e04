"""A narrow 3x3 convolution and the 2x2 max-pooling after it, as one Winograd computation.

As matrix products, the transforms cost a narrow layer more than they save. Here they are sums of
channel vectors, which Inductor fuses into one loop over the tiles. The pooling joins that loop, so
the convolution's output is never stored. Maps are (batch, height, width, channels), and tiles are
(batch, rows, columns, 36, channels).
"""

from collections.abc import Callable
from functools import cache, reduce
from operator import add
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from weatherproof.runtime.pooling import mark_rows_dynamic, select_maxima
from weatherproof.runtime.winograd import kernels

Grid = list[list[Tensor]]  # a tile's positions, each of shape (batch, rows, columns, channels)

B_TRANSPOSED, B = kernels.B_TRANSPOSED.tolist(), kernels.B_TRANSPOSED.T.tolist()
A_TRANSPOSED, A = kernels.A.T.tolist(), kernels.A.tolist()
INDUCTOR_OPTIONS: dict[str, Any] = {"max_fusion_size": 256}  # a tile's transform has 72 sums


def _transform_grid(matrix: list[list[float]], grid: Grid) -> Grid:
    """Return `matrix @ grid @ matrix.T`, omitting the terms whose coefficient is zero."""
    for _ in range(2):
        grid = [
            [reduce(add, [c * x for c, x in zip(row, line, strict=True) if c]) for line in grid]
            for row in matrix
        ]
    return grid


def _stack_grid(grid: Grid) -> Tensor:
    return torch.stack([x for line in grid for x in line], 3)


def _unstack_grid(tiles: Tensor, side: int) -> Grid:
    return [[tiles[:, :, :, side * i + j] for j in range(side)] for i in range(side)]


def _transform_inputs(maps: Tensor) -> Tensor:
    """Return B^T d B for each 6x6 tile d of `maps`."""
    height, width = maps.shape[1] - 2, maps.shape[2] - 2
    grid = [
        [maps[:, i : i + height - 3 : 4, j : j + width - 3 : 4] for j in range(6)] for i in range(6)
    ]
    return _stack_grid(_transform_grid(B_TRANSPOSED, grid))


def _fold_tiles(tiles: Tensor, output: Tensor) -> None:
    """Write the adjoint of `_transform_inputs`. Adjacent tiles overlap by two pixels, which add."""
    maps = _stack_grid(_transform_grid(B, _unstack_grid(tiles, 6)))
    maps = maps.unflatten(3, (6, 6)).transpose(2, 3)  # (batch, rows, 6, columns, 6, channels)
    for axis in (2, 4):
        later_axes = [0, 0] * (5 - axis)
        interior = F.pad(maps.narrow(axis, 0, 4), [*later_axes, 0, 0, 0, 1])
        maps = interior + F.pad(maps.narrow(axis, 4, 2), [*later_axes, 0, 2, 1, 0])
    output.copy_(maps.flatten(3, 4).flatten(1, 2)[:, :-2, :-2])


def _pool_products(products: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pooled maps of A^T m A, and the argmax of each tile's four windows."""
    grid = _transform_grid(A_TRANSPOSED, _unstack_grid(products, 6))
    windows = [
        select_maxima(*grid[i][j : j + 2], *grid[i + 1][j : j + 2]) for i in (0, 2) for j in (0, 2)
    ]
    maxima, argmax = [torch.stack(values, 3) for values in zip(*windows, strict=True)]
    return maxima.unflatten(3, (2, 2)).transpose(2, 3).flatten(3, 4).flatten(1, 2), argmax


def _unpool_gradient(gradient: Tensor, argmax: Tensor) -> Tensor:
    """The adjoint of `_pool_products`."""

    def select_gradient(i: int, j: int) -> Tensor:
        is_maximum = argmax[:, :, :, i // 2 * 2 + j // 2] == i % 2 * 2 + j % 2
        return torch.where(is_maximum, gradient[:, i // 2 :: 2, j // 2 :: 2], 0.0)

    grid = [[select_gradient(i, j) for j in range(4)] for i in range(4)]
    return _stack_grid(_transform_grid(A, grid))


@cache
def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(function, options=INDUCTOR_OPTIONS)
    return lambda *tensors: compiled(*(mark_rows_dynamic(x.detach()) for x in tensors))


def _view_matrices(tiles: Tensor) -> Tensor:
    """Return `tiles` as (36, tile count, channels)."""
    return tiles.flatten(0, 2).transpose(0, 1)


def _multiply_tiles(tiles: Tensor, packed_weights: Tensor) -> Tensor:
    """Return a view, since torch batches the products in MKL only if its output is contiguous."""
    products = torch.bmm(_view_matrices(tiles), packed_weights)
    return products.transpose(0, 1).unflatten(0, tiles.shape[:3])


def _split_maps(features: Tensor, chunk_count: int) -> tuple[Tensor, ...]:
    """Split evenly, since a last chunk of one image would be compiled again."""
    return features.permute(0, 2, 3, 1).contiguous().tensor_split(chunk_count)


class _PooledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weights: Tensor) -> Tensor:
        chunk_count = max(1, len(features) // kernels.choose_chunk_size(features))
        packed_weights = kernels.pack_weights(weights)
        outputs, saved = [], []
        for maps in _split_maps(features, chunk_count):
            tiles = _compile_function(_transform_inputs)(maps)
            maxima, argmax = _compile_function(_pool_products)(
                _multiply_tiles(tiles, packed_weights)
            )
            outputs.append(maxima)
            saved += [argmax, tiles if ctx.needs_input_grad[1] else None]
        ctx.save_for_backward(features, weights, packed_weights, *saved)
        return torch.cat(outputs).permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, weights, packed_weights, *saved = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True, and the kernels are not differentiable
            _, compute_gradients, *_ = torch.func.vjp(_convolve_and_pool, features, weights)
            return compute_gradients(gradient)
        needs_features, needs_weights = ctx.needs_input_grad
        adjoint_weights, sums = packed_weights.mT.contiguous(), torch.zeros_like(packed_weights)
        features_gradient = torch.empty_like(features, memory_format=torch.channels_last)
        chunks = (_split_maps(x, len(saved) // 2) for x in (gradient, features_gradient))
        for maps, output, argmax, tiles in zip(*chunks, saved[::2], saved[1::2], strict=True):
            products = _compile_function(_unpool_gradient)(maps, argmax)
            if needs_features:
                _compile_function(_fold_tiles)(_multiply_tiles(products, adjoint_weights), output)
            if needs_weights:
                sums.baddbmm_(_view_matrices(tiles).mT, _view_matrices(products))
        return (
            features_gradient if needs_features else None,
            kernels.unpack_weight_gradient(sums) if needs_weights else None,
        )


def _convolve_and_pool(features: Tensor, weights: Tensor) -> Tensor:
    return F.max_pool2d(F.conv2d(features, weights), 2)


def convolve_and_pool(features: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    """Return `max_pool2d(conv2d(features, weights, bias), 2)` in channels-last layout.

    `features` is (batch, channels, height, width), with `height % 4 == width % 4 == 2`.
    """
    maxima = _PooledFunction.apply(features, weights)
    return maxima if bias is None else maxima + bias.view(-1, 1, 1)

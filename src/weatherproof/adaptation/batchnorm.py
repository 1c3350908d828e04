"""Test-time adaptation of batch-norm statistics (Schneider et al. 2020)."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from weatherproof.adaptation.base import Adapter, BatchSize
from weatherproof.errors import UserError
from weatherproof.models.layers import find_batch_norms, requires_multiple_samples
from weatherproof.models.outputs import get_logits


def blend_statistics(source: Tensor, target: Tensor, prior: float, n: int) -> Tensor:
    """Return N/(N+n) of `source` plus n/(N+n) of `target`, where N is `prior`."""
    if prior == float("inf"):
        return source.expand_as(target)
    return prior / (prior + n) * source + n / (prior + n) * target


class BatchNormInterceptor(TorchFunctionMode):
    """Replaces `F.batch_norm` while a layer runs, and preserves the rest of its `forward`."""

    def attach(self, layer: nn.Module) -> None:
        layer.register_forward_pre_hook(self._enter_layer)
        layer.register_forward_hook(self._exit_layer, always_call=True)

    def batch_norm(self, features: Tensor, *statistics: Tensor, **options: Any) -> Tensor:
        raise NotImplementedError

    def run_fallback(self, layer: Any, features: Tensor) -> Tensor | None:
        """Return the output of a layer that does not call `F.batch_norm`, or None to keep it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_intercepted |= func is F.batch_norm
        return (self.batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _enter_layer(self, *_: Any) -> None:
        self.is_intercepted = False
        self.__enter__()

    def _exit_layer(
        self, layer: nn.Module, arguments: tuple[Tensor, ...], output: Any
    ) -> Tensor | None:
        self.__exit__(None, None, None)
        return (
            None
            if self.is_intercepted or output is None
            else self.run_fallback(layer, arguments[0])
        )


class BlendedStatistics(BatchNormInterceptor):
    """Normalises with blended statistics, separately for each of `batch_count` batches."""

    def __init__(self, prior: float) -> None:
        super().__init__()
        self.prior, self.batch_count, self.n, self.call_index = prior, 1, 1, 0
        self.pool: dict[int, Tensor] | None = None  # by layer: sums of 1, x and x^2 over images
        self.is_pooling, self.pooled_count = False, 0

    def record_batch_size(
        self, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        """Set `n` to the number of images in a batch. A layer's first axis may count tokens."""
        self.n, self.call_index = len([*arguments, *keywords.values()][0]) // self.batch_count, 0

    def batch_norm(self, features: Tensor, *source: Tensor, **options: Any) -> Tensor:
        weight, bias, eps = options["weight"], options["bias"], options["eps"]
        # This is far faster than converting to float32.
        if features.dtype != torch.float32 and self.batch_count == 1:
            mean, variance = (moment.flatten() for moment in self._blend_moments(features, *source))
            return F.batch_norm(features, mean, variance, weight, bias, eps=eps)
        channels_last = features.movedim(1, -1)
        rows = channels_last.reshape(self.batch_count, -1, features.shape[1]).float()
        mean, variance = self._blend_moments(rows, *source, as_rows=True)
        scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        result = torch.addcmul(shift, rows, scale).view(channels_last.shape)
        result = result.movedim(-1, 1).to(features.dtype)
        return result if channels_last.is_contiguous() else result.contiguous()

    def run_fallback(self, layer: Any, features: Tensor) -> Tensor:
        source = layer.running_mean, layer.running_var
        layer.running_mean, layer.running_var = (
            moment.flatten() for moment in self._blend_moments(features, *source)
        )
        try:
            return layer.forward(features)
        finally:
            layer.running_mean, layer.running_var = source

    def _blend_moments(
        self, features: Tensor, *source: Tensor, as_rows: bool = False
    ) -> list[Tensor]:
        self.call_index, n = self.call_index + 1, self.n
        if self.pool is None or self.is_pooling:
            mean, variance = (
                _compute_row_moments(features) if as_rows else _compute_moments(features, source[0])
            )
        if self.pool is not None:
            if self.is_pooling:
                sums = n * torch.stack([torch.ones_like(mean), mean, variance]).double()
                sums[2] += n * mean.double().square()
                self.pool[self.call_index] = self.pool.get(self.call_index, 0) + sums
            image_count, total, squares = self.pool[self.call_index]
            mean, n = (total / image_count).float(), self.pooled_count
            variance = (squares / image_count - (total / image_count).square()).float()
        return [
            blend_statistics(source[0], mean, self.prior, n),
            blend_statistics(source[1], variance, self.prior, n),
        ]


def _compute_moments(features: Tensor, template: Tensor) -> tuple[Tensor, Tensor]:
    return torch.batch_norm_update_stats(
        features.detach(), torch.zeros_like(template), torch.ones_like(template), 1
    )


def _compute_row_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Compute in chunks that fit the CPU's cache; `torch.var` is many times slower here."""
    mean = rows.mean(1, keepdim=True)
    chunks = rows.split(max(1, 2**17 // (len(rows) * rows.shape[2])) if rows.is_cpu else 2**30, 1)
    sums = [(chunk - mean).square_().sum(1, keepdim=True) for chunk in chunks]
    return mean, torch.stack(sums).sum(0) / rows.shape[1]


def adapted(network: nn.Module, prior: float = 16) -> nn.Module:
    """Return a copy of `network`, in eval mode, that adapts to each batch that it is given."""
    return BatchNorm(network, prior).network


class BatchNorm(Adapter):
    resumable = stateless = True
    takes_snapshot = False

    def __init__(
        self, network: nn.Module, prior: float = 16, batch_size: BatchSize = "auto"
    ) -> None:
        """The stored statistics count as `prior` images."""
        super().__init__(network, batch_size)
        if isinstance(prior, str):
            raise UserError(f"prior must be a number, not {prior!r}. Only a study can choose it.")
        if not prior >= 0:
            raise UserError(f"The prior must be at least 0, not {prior}.")
        self.statistics = BlendedStatistics(prior)
        self.network.register_forward_pre_hook(
            self.statistics.record_batch_size, with_kwargs=True, prepend=True
        )
        for layer in find_batch_norms(self.network):
            self.statistics.attach(layer)
        self.separable: bool | None = None

    @staticmethod
    def check(network: nn.Module) -> None:
        if not find_batch_norms(network):
            raise UserError("This network has no batch norm, so it cannot be adapted.")

    def reset(self) -> None:
        self.statistics.pool = None

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        return get_logits(self.network(images))

    def get_min_batch_size(self, images: Tensor) -> int:
        return (
            2
            if self.statistics.prior == 0 and requires_multiple_samples(self.network, images)
            else 1
        )

    def accumulate_statistics(self, batches: Iterable[Tensor], image_count: int) -> None:
        """Accumulate each layer's statistics in one pass, and use them until `reset`."""
        statistics = self.statistics
        statistics.pool, statistics.pooled_count, statistics.is_pooling = {}, image_count, True
        for batch in batches:
            self.forward(batch)
        statistics.is_pooling = False

    def predict_batches(self, images: Tensor, batch_size: int) -> Tensor:
        """Small batches are far faster in one pass, except in a CPU's bfloat16."""
        if len(images) == batch_size or torch.is_autocast_enabled("cpu"):
            return super().predict_batches(images, batch_size)
        if self.separable is None:
            self.separable = deepcopy(self).float()._is_separable(images, batch_size)
        return (
            self._predict_in_one_pass(images, batch_size)
            if self.separable
            else super().predict_batches(images, batch_size)
        )

    def _is_separable(self, images: Tensor, batch_size: int) -> bool:
        """Return whether one pass gives the logits of separate batches.

        That fails if the network mixes or reorders images. The comparison is in float32, since
        bfloat16's rounding would hide a difference.
        """
        with torch.autocast(images.device.type, enabled=False):
            expected = super().predict_batches(images, batch_size)
            try:
                return torch.allclose(
                    self._predict_in_one_pass(images, batch_size), expected, 1e-3, 1e-3
                )
            except RuntimeError:
                return False

    def _predict_in_one_pass(self, images: Tensor, batch_size: int) -> Tensor:
        self.statistics.batch_count = len(images) // batch_size
        try:
            return self.forward(images)
        finally:
            self.statistics.batch_count = 1

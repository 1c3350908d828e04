"""The interface of test-time adaptation methods."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import wraps
from numbers import Integral
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from weatherproof.adaptation.defaults import IMAGENET_BATCH_SIZE
from weatherproof.errors import UserError
from weatherproof.schema.jobs import Stream

BatchSize = int | Literal["auto"] | None
# These create or modify tensors that autograd may save, which inference mode would forbid.
_STATE_METHODS = ("__init__", "build_state", "reset", "prepare", "accumulate_statistics")


def parse_batch_size(batch_size: BatchSize) -> int | None:
    """Return `batch_size`, or None for `auto`."""
    if batch_size in ("auto", None):
        return None
    if not isinstance(batch_size, Integral) or batch_size < 1:
        raise UserError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
    return int(batch_size)


def _wrap_forward(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Enable autograd whatever the caller's mode, and start a stream at the first batch."""

    @wraps(forward)
    def run_forward(self: "Adapter", images: Tensor, *arguments: Any, **options: Any) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            images = images.clone() if images.is_inference() else images
            if not self._is_started:
                batch_size = self.max_batch_size or len(images)
                self.start_stream(images, Stream(batch_size=batch_size, shuffle=False))
            if self.takes_snapshot:
                self._ensure_snapshot()
            logits = forward(self, images, *arguments, **options)
        if not self.stateless:
            torch.clear_autocast_cache()  # which would hold the weights from before a step
        return logits

    vars(run_forward)["is_wrapped"] = True
    return run_forward


class _Snapshot(NamedTuple):
    state: dict[str, Any]
    unsaved_buffers: dict[str, Tensor]  # registered with persistent=False
    hyperparameters: list[list[dict[str, Any]]]  # of each optimiser's groups, such as lr


class Adapter(nn.Module):
    """Predicts one batch at a time.

    It may keep state, compute gradients and modify `self.network`, which is a copy in eval mode.
    `forward` runs with autograd enabled, even under `torch.no_grad()` or inference mode.

    Args:
        network: The classifier.
        batch_size: A call splits a larger input into batches of this size. With `auto`, the input
            of each call is one batch.
    """

    # Whether all its state is in parameters, buffers and `optimisers`, which a checkpoint saves.
    resumable: ClassVar[bool] = False
    stateless: ClassVar[bool] = False
    takes_snapshot: ClassVar[bool] = True  # False where `reset` needs no copy of the network
    freezes_statistics: ClassVar[bool] = False  # `accumulate_statistics` is its preparation
    optimisers: Sequence[torch.optim.Optimizer] = ()
    default_stream = Stream(batch_size=IMAGENET_BATCH_SIZE)  # of `predict_dataset`

    def __init__(self, network: nn.Module, batch_size: BatchSize = "auto") -> None:
        super().__init__()
        self.check(network)
        self.network = deepcopy(network).eval()
        self.max_batch_size = parse_batch_size(batch_size)
        if self.max_batch_size:
            self.default_stream = Stream(batch_size=self.max_batch_size)
        self._snapshot: _Snapshot | None = None
        self._is_started = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in _STATE_METHODS:
            if name in vars(cls) or name == "__init__":
                setattr(cls, name, torch.inference_mode(False)(getattr(cls, name)))
        if not hasattr(cls.forward, "is_wrapped"):
            cls.forward = _wrap_forward(cls.forward)  # type: ignore[method-assign]

    def __call__(self, images: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if self.max_batch_size and len(images) > self.max_batch_size:
            batches = images.split(self.max_batch_size)
            return torch.cat([self(batch, *arguments, **options) for batch in batches])
        return super().__call__(images, *arguments, **options)

    @torch.inference_mode(False)
    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """`to(device)` calls this, and must not create inference tensors."""
        return super()._apply(*arguments, **options)

    @staticmethod
    def check(network: nn.Module) -> None:
        """Raise `UserError` if `network` lacks the layers that the method adapts."""

    def start_stream(self, images: Tensor, stream: Stream) -> None:
        """Call `build_state` for a stream of such `images`. The first batch does so implicitly."""
        self.end_stream()
        with torch.inference_mode(False):
            self.build_state(images[[0, -1]].detach(), stream)
        self._is_started = True

    def end_stream(self) -> None:
        """Undo any adaptation, so that the next stream starts from the state as it is then."""
        if self._is_started:
            self.reset()
        self._is_started, self._snapshot = False, None

    def build_state(self, sample: Tensor, stream: Stream) -> None:
        """Create the state that depends on the input, of which `sample` has two images."""

    @torch.inference_mode(False)
    def reset(self) -> None:
        """Restore parameters, buffers and optimisers to their state before the first batch."""
        snapshot = self._ensure_snapshot()
        self.load_state_dict(snapshot.state)
        for name, buffer in snapshot.unsaved_buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(owner), attribute, buffer.clone())
        self.zero_grad()
        for optimiser, groups in zip(self.optimisers, snapshot.hyperparameters, strict=False):
            for group, hyperparameters in zip(optimiser.param_groups, groups, strict=False):
                group.update(hyperparameters)
        for optimiser in self.optimisers:
            optimiser.state.clear()

    def _ensure_snapshot(self) -> _Snapshot:
        if self._snapshot is None:
            state = deepcopy(self.state_dict())
            buffers = {
                name: buffer.clone() for name, buffer in self.named_buffers() if name not in state
            }
            hyperparameters = [
                [
                    {key: value for key, value in group.items() if key != "params"}
                    for group in optimiser.param_groups
                ]
                for optimiser in self.optimisers
            ]
            self._snapshot = _Snapshot(state, buffers, hyperparameters)
        return self._snapshot

    def forward(self, images: Tensor) -> Tensor:
        """Return the (batch, classes) logits of one batch. A study's is in [0, 1]."""
        raise NotImplementedError

    def predict_batches(self, images: Tensor, batch_size: int) -> Tensor:
        """Return the logits of `images`, predicted in consecutive batches of `batch_size`."""
        return torch.cat([self.forward(batch).detach() for batch in images.split(batch_size)])

    def get_min_batch_size(self, images: Tensor) -> int:
        """Return 2 if a batch of one image would give a constant output, and 1 otherwise."""
        return 1

    def prepare(self, batches: Iterable[Tensor]) -> None:
        """Learn from clean images, once, if the registry entry requests it."""

    def accumulate_statistics(self, batches: Iterable[Tensor], image_count: int) -> None:
        """Accumulate statistics over a set that exceeds one batch, before it is predicted."""
        raise NotImplementedError

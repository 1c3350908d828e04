"""A job's process settings, applied for the duration of one library call."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from weatherproof.runtime.machine import prepare_process


@contextmanager
def configure_process_temporarily() -> Iterator[None]:
    """Call `prepare_process`, and restore the settings that affect the caller's arithmetic."""
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        for name in ("deterministic", "allow_tf32"):
            stack.callback(setattr, cudnn, name, getattr(cudnn, name))
        stack.callback(torch.set_flush_denormal, not torch.tensor(1e-39).mul(1).item())
        prepare_process()
        yield

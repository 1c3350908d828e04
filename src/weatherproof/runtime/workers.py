"""Worker processes that read images ahead, and that outlive a signal to the whole job."""

import atexit
import mmap
import os
import signal
from functools import cache, partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

MAX_WORKER_COUNT = 8


def choose_worker_count() -> int:
    return min(MAX_WORKER_COUNT, len(os.sched_getaffinity(0)))


def make_loader(batches: Dataset[Any], worker_count: int, **options: Any) -> DataLoader[Any]:
    """Return a loader of the items of `batches`. `options` are further arguments of `DataLoader`.

    It leaves the global RNG unchanged. With `worker_count` 0 it reads in this process.
    """
    return DataLoader(
        batches,
        batch_size=None,
        num_workers=worker_count,
        multiprocessing_context="fork" if worker_count else None,
        worker_init_fn=partial(_ignore_signals, _get_exit_flag(os.getpid())),
        generator=torch.Generator(),
        **options,
    )


@cache
def _get_exit_flag(pid: int) -> mmap.mmap:
    """Return a shared byte that becomes 1 when the process `pid`, which calls this, exits."""
    flag = mmap.mmap(-1, 1)
    atexit.register(flag.write_byte, 1)  # runs before multiprocessing's, which terminates and joins
    return flag


def _ignore_signals(exit_flag: mmap.mmap, worker_index: int) -> None:
    """Ctrl-C and Slurm signal every process of a job, which then finishes its step and saves.

    So a worker obeys SIGTERM only once its parent is exiting.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if exit_flag[0] else None)

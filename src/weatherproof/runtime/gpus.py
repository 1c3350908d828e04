"""File locks that share a workstation's GPUs among jobs, and are released at process exit."""

import logging
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock, Timeout

from weatherproof.runtime.files import get_node_local_directory

SLOT_BYTES = 6 * 2**30  # a job's maximum code cache, its working memory and the CUDA context

log = logging.getLogger(__name__)


def acquire_slot(
    lock_directory: Path, gpus: Sequence[tuple[str, int]]
) -> tuple[int, BaseFileLock] | None:
    """Lock a free slot on one of the (name, bytes) `gpus`. Return (GPU index, lock) or None.

    Slots are assigned round-robin, which balances the load.
    """
    slots = sorted(
        (slot_index, index, name)
        for index, (name, memory) in enumerate(gpus)
        for slot_index in range(max(1, memory // SLOT_BYTES))
    )
    for slot_index, index, name in slots:
        with suppress(Timeout):
            return index, FileLock(lock_directory / f"{name}-{slot_index}.lock").acquire(
                blocking=False
            ).lock
    return None


@cache  # keeps the lock until the process ends
def reserve_slot() -> tuple[int, BaseFileLock]:
    """Wait until a GPU has memory for this process."""
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    gpus = [(str(device.uuid), device.total_memory) for device in devices]
    if not (slot := acquire_slot(get_node_local_directory(), gpus)):
        log.info("waiting for free GPU memory")
    while not slot:
        time.sleep(0.5)
        slot = acquire_slot(get_node_local_directory(), gpus)
    return slot


def lock_gpu(device: str) -> AbstractContextManager[object]:
    """Return a lock that lets one job at a time train on `device`.

    Concurrent jobs finish no sooner, and each would include the others' time in its cost.
    """
    if device == "cpu":
        return nullcontext()
    # By UUID, because on a cluster's node every job's GPU has index 0.
    return FileLock(
        get_node_local_directory() / f"{torch.cuda.get_device_properties(device).uuid}-turn.lock"
    )

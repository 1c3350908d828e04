"""File locks that are released when their holder exits, even without `flock` support."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

LEASE_SECONDS = 120  # a holder that has not renewed its lease for this long is dead
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

log = logging.getLogger(__name__)


@contextmanager
def hold_lock(file: Path, wait: bool = True) -> Iterator[None]:
    """Hold the lock `file`. Raise `TimeoutError` if another process has it and `wait` is false."""
    lock: filelock.BaseFileLock = filelock.FileLock(file, fallback_to_soft=False)
    try:
        _acquire_lock(lock, wait)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        lock = filelock.SoftFileLease(f"{file}.lease", lease_duration=LEASE_SECONDS)
        _acquire_lock(lock, wait)
    try:
        yield
    finally:
        lock.release()


def _acquire_lock(lock: filelock.BaseFileLock, wait: bool) -> None:
    try:
        lock.acquire(blocking=False)
    except TimeoutError:
        if not wait:
            raise
        log.info("waiting for another process, which holds %s", lock.lock_file)
        lock.acquire()

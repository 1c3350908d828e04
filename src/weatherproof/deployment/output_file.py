"""Keeping a killed command from leaving a partial file in a user's directory."""

import fcntl
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Make an unhandled SIGTERM raise `SystemExit`, so that temporary files are removed."""
    with ExitStack() as stack:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield


@contextmanager
def claim_output(path: Path) -> Iterator[None]:
    """Delete the temporary files that SIGKILL left beside `path`. Write `path` inside the block.

    Writers share a lock on the directory, so no live one's file is deleted. Where the directory
    cannot be locked, as on NFS, nothing is deleted.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(path.parent, os.O_RDONLY))
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for file in path.parent.glob(f".partial-{'[0-9a-f]' * 8}{path.suffix}"):
                    file.unlink()
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield

"""Propagating a signal that only Snakemake received to its jobs, as Ctrl-C does."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil


def stop_jobs_on_signals(module: str, is_on_cluster: bool, on_signal: Callable[[], None]) -> None:
    """Jobs are the descendants that run `python -m module`. Snakemake waits while they save.

    On SIGTERM, Snakemake starts no more jobs. It cancels a cluster's only on SIGINT.
    """
    previous_handlers: dict[int, Any] = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)
    }
    if is_on_cluster:
        previous_handlers[signal.SIGTERM] = signal.default_int_handler

    def handle_signal(number: int, frame: Any) -> None:
        on_signal()
        threading.Thread(target=_terminate_jobs, args=[module], daemon=True).start()
        previous_handlers[number](number, frame)

    for number in (number for number, handler in previous_handlers.items() if callable(handler)):
        signal.signal(number, handle_signal)


def _terminate_jobs(module: str) -> None:
    terminated: set[psutil.Process] = set()
    while True:  # a job may be starting concurrently
        for process in set(psutil.Process().children(recursive=True)) - terminated:
            with suppress(psutil.Error):
                if module in process.cmdline():
                    process.terminate()
                    terminated.add(process)
        time.sleep(0.2)

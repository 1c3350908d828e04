"""Forwarding jobs' warnings and errors from any node to the terminal of the main Snakemake.

Each message is a file in $WEATHERPROOF_MESSAGES, because appending to one file is unsafe on NFS.
"""

import logging
import os
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from weatherproof.errors import UserError
from weatherproof.runtime.files import read_json, write_json

DIRECTORY_VARIABLE = "WEATHERPROOF_MESSAGES"


class LogMessage(NamedTuple):
    log: str  # the path of the job's log file
    text: str
    is_error: bool = False
    traceback: str = ""


class RelayHandler(logging.StreamHandler):
    """Falls back to stderr if no Snakemake is listening or the disk is full."""

    def __init__(self, log: Path) -> None:
        super().__init__()
        self.log, self.directory = str(log), os.environ.get(DIRECTORY_VARIABLE)

    def emit(self, record: logging.LogRecord) -> None:
        if not self.directory or not os.path.isdir(self.directory):
            super().emit(record)
        # An unexplained wait for a lock would look like a hang.
        elif record.levelno >= logging.WARNING or record.module == "locks":
            message = LogMessage(self.log, record.getMessage(), record.levelno >= logging.ERROR)
            if record.exc_info:
                message = message._replace(traceback=traceback.format_exc())
            try:
                write_json(Path(self.directory, f"{time.time_ns()}-{os.getpid()}.json"), message)
            except (UserError, OSError):
                super().emit(record)


def receive_messages(directory: Path) -> Iterator[LogMessage]:
    """Yield and delete the messages in `directory`, oldest first."""
    for file in sorted(directory.glob("[!.]*.json")):
        yield LogMessage(*read_json(file))
        file.unlink()

"""Changing a logger's level temporarily."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def set_log_level(name: str, level: int) -> Iterator[None]:
    """Give the logger called `name` this `level` within the block."""
    logger = logging.getLogger(name)
    previous_level = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(previous_level)

"""Release 0.2 hard-linked weights between studies, so an edit to one copy changed them all."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from weatherproof.runtime.files import copy_file


def replace_hard_links(outputs: Iterable[Path]) -> None:
    """Replace each hard-linked weights file among `outputs` with a copy."""
    for output in outputs:
        with suppress(FileNotFoundError):  # it was pruned meanwhile
            if output.suffix == ".safetensors" and output.stat().st_nlink > 1:
                copy_file(output, output)

"""Tensors on disk: safetensors, with a JSON description in the header."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from weatherproof.errors import UserError
from weatherproof.runtime.files import write_atomically

FORMAT = 1


class CorruptFileError(UserError):
    """A file is truncated or has another format."""


def write_tensors(path: Path, tensors: Mapping[str, Tensor], description: dict[str, Any]) -> None:
    """Write `tensors` and the JSON `description` to `path` atomically."""
    # Copies, because safetensors rejects tied weights.
    copies = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
    header = json.dumps({"format": FORMAT, **description}, sort_keys=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(copies, {"weatherproof": header}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the description that `write_tensors` stored at `path`."""
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})["weatherproof"])
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        is_newer = description["format"] > FORMAT
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise CorruptFileError(f"{path} is not a weatherproof weights file: {error}") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if is_newer:
        raise UserError(f"{path} was written by a newer weatherproof. Upgrade to read it.")
    return tensors, description

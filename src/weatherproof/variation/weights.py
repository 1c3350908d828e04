"""Saving and loading variation models. `models/weights.py` validates the files."""

from collections.abc import Collection
from pathlib import Path

from pydantic import BaseModel

from weatherproof.models.weights import read_model_file, rebuild_model
from weatherproof.registry.entries import VariationModel
from weatherproof.runtime.tensors import write_tensors
from weatherproof.schema.spec import Spec
from weatherproof.variation.base import Variation


class VariationHeader(BaseModel):
    variation: Spec


def save_variation(path: Path, model: Variation, spec: Spec) -> None:
    write_tensors(path, model.state_dict(), VariationHeader(variation=spec).model_dump())


def load_variation(folder: str | Path, allow: str | Collection[str] = ()) -> Variation:
    """Load a directory of `results/<study>/variations/`, or its weights file, frozen."""
    tensors, header = read_model_file(Path(folder), VariationHeader, "variation")
    model: Variation = rebuild_model(folder, VariationModel, header.variation, tensors, allow)
    model.freeze()
    return model

"""Reading and writing weights files, whose header describes how to rebuild the network.

A file may be untrusted. It can name only a built-in component, with options that the config would
accept, and it must hold every weight of the network that it describes.
"""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor, nn

from weatherproof.errors import UserError
from weatherproof.formatting import format_list
from weatherproof.registry import build_component, find_entry
from weatherproof.registry.entries import Classifier, Component
from weatherproof.runtime.initialisation import ZeroInitialisation
from weatherproof.runtime.tensors import read_tensors, write_tensors
from weatherproof.schema.fields import OmitIfNone, Section, Seed, is_on_hub
from weatherproof.schema.framing import Framing
from weatherproof.schema.spec import Spec

WEIGHTS_FILE = "weights.safetensors"

Byte = Annotated[int, Field(ge=0, le=255)]


class ClassifierHeader(BaseModel):
    classifier: Spec
    classes: list[str]
    size: Annotated[int, Field(ge=16, le=1024)]
    seed: Seed
    crop: OmitIfNone[Annotated[float, Field(ge=0.5, le=2)]] = None
    interpolation: OmitIfNone[Literal["nearest", "bilinear", "bicubic", "lanczos"]] = None
    pad: OmitIfNone[bool] = None
    crop_mode: OmitIfNone[Literal["center", "squash", "border"]] = None
    fill: OmitIfNone[tuple[Byte, Byte, Byte]] = None
    bit_depth: OmitIfNone[Annotated[int, Field(ge=8, le=15)]] = None
    temperature: OmitIfNone[Annotated[float, Field(ge=0.01, le=100)]] = None
    reference: OmitIfNone[str] = None


class TimmOptions(Section):
    input_size: Annotated[int, Field(ge=16, le=1024)] | None = None
    pools_patches: bool = False


@dataclass(frozen=True)
class TrainedClassifier:
    """`network` maps (batch, 3, size, size) images in [0, 1] to logits over `classes`.

    The calibrated probabilities are `softmax(logits / temperature)`. `reference` summarises the
    images that the model was made for; see `evaluation/reference.py`.
    """

    network: nn.Module
    classes: Sequence[str]
    framing: Framing
    seed: int
    temperature: float = 1
    reference: str | None = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return self.framing.size

    def save(self, path: Path, spec: Spec) -> None:
        header = ClassifierHeader(
            classifier=spec,
            classes=[*self.classes],
            seed=self.seed,
            temperature=None if self.temperature == 1 else self.temperature,
            reference=self.reference,
            **self.framing._asdict(),
        )
        write_tensors(path, self.network.state_dict(), header.model_dump())


def load_classifier(run: str | Path, allow: str | Collection[str] = ()) -> TrainedClassifier:
    """Load `results/<study>/best/`, a job of `runs/` or `sites/`, or a file, in eval mode.

    `allow` names the custom classes, as `package.module:Name`, that may be imported for it.
    """
    tensors, header = read_model_file(Path(run), ClassifierHeader, "classifier")
    shape = {"classes": len(header.classes), "size": header.size}
    network = rebuild_model(run, Classifier, header.classifier, tensors, allow, **shape)
    framing = Framing(*(getattr(header, name) for name in Framing._fields))
    metadata = header.seed, header.temperature or 1, header.reference
    return TrainedClassifier(network.eval(), header.classes, framing, *metadata)


def read_model_file(
    path: Path, header_type: type[BaseModel], kind: str
) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors and validated header of a weights file, or of the directory with one."""
    tensors, description = read_tensors(_find_weights_file(path))
    try:
        return tensors, header_type.model_validate(description)
    except ValidationError as error:
        raise UserError(
            f"{path} does not hold a {kind} model: {_format_first_error(error)}"
        ) from error


def _find_weights_file(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.suffix.lower() == ".onnx":
        raise UserError(
            f"{path} is an export, which onnxruntime runs. Name the model that it was made from, "
            "such as results/site/best."
        )
    if not path.is_dir():
        return path
    if (path / WEIGHTS_FILE).exists():
        return path / WEIGHTS_FILE
    patterns = ("*", "best/*", "runs/*", "pretrained/*")
    candidates = (path.glob(f"{pattern}/{WEIGHTS_FILE}") for pattern in patterns)
    if not (files := next(filter(None, map(sorted, candidates)), None)):
        raise UserError(f"{path} holds no {WEIGHTS_FILE}. Has its study finished?")
    directories = format_list(file.parent for file in files)
    raise UserError(f"{path} is not one model. Name one of its subdirectories: {directories}")


def rebuild_model(
    path: str | Path,
    kind: type[Component],
    spec: Spec,
    tensors: dict[str, Tensor],
    allow: str | Collection[str],
    **shape: int,
) -> Any:
    """Build `spec` and load `tensors`. A class that is not built in must be named in `allow`."""
    if entry := find_entry(kind, spec.name):
        try:
            schema = TimmOptions if is_on_hub(spec.name) else entry.section
            options = dict(schema(**spec.options)) if schema else {}
            spec = Spec(name=spec.name, options={key: options[key] for key in spec.options})
            with torch.device("meta"):  # allocates no memory
                expected = build_component(kind, spec, **shape).state_dict()
        except (ValidationError, TypeError, KeyError, RuntimeError) as error:
            raise UserError(
                f"{path} has invalid options for {spec.name}: {_format_first_error(error)}"
            ) from error
        if {key: tensor.shape for key, tensor in expected.items()} != {
            key: tensor.shape for key, tensor in tensors.items()
        }:
            raise UserError(f"{path} lacks the weights of the {spec.name} it describes.")
    elif spec.name not in ([allow] if isinstance(allow, str) else allow):
        raise UserError(
            f"{path} needs {spec.name!r}, which is not built in. Loading it would run that code. "
            f"If you trust it, pass allow=[{spec.name!r}], or --allow on the command line."
        )
    # Only for timm: fitting a variation model depends on the numbers that its judge draws here.
    with ZeroInitialisation() if is_on_hub(spec.name) else nullcontext():
        model = build_component(kind, spec, **shape)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(f"{path} does not fit {spec.name} as it is now: {error}") from error
    return model


def _format_first_error(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    details = error.errors()[0]
    return f"{'.'.join(map(str, details['loc']))}: {details['msg']}."

"""Loading a user's `weights`, in the forms that training scripts save. No code in them is run."""

import logging
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from weatherproof.errors import UserError
from weatherproof.formatting import format_list
from weatherproof.models.modes import freeze_temporarily
from weatherproof.models.pretrained import Timm, get_output_layer_names
from weatherproof.registry import build_component
from weatherproof.registry.entries import Classifier
from weatherproof.runtime.tensors import CorruptFileError, read_tensors
from weatherproof.schema.fields import is_on_hub
from weatherproof.schema.spec import Spec
from weatherproof.schema.weights import WeightsSource

IMAGENET_CLASS_COUNT = 1000
MAX_ERROR_LENGTH = 500

State = dict[str, Tensor]

log = logging.getLogger(__name__)


def load_user_network(
    spec: Spec, size: int, source: WeightsSource | None, dataset_classes: Sequence[str]
) -> tuple[nn.Module, list[str]]:
    """Build a network with as many outputs as its weights have, and name those outputs.

    Args:
        spec: The network. Without a `source`, its class loads its own weights.
        size: The side of the images, in pixels.
        source: The checkpoint that the setting `weights` names.
        dataset_classes: The dataset's class names, in the order of its labels.

    Returns:
        The network, and the class name of each of its logits.
    """
    class_count = IMAGENET_CLASS_COUNT if _are_wordnet_ids(dataset_classes) else None
    class_count = class_count or len(dataset_classes)
    if source is None:
        network, header = _build_network(spec, class_count, size), dict[str, Any]()
    else:
        tensors, header = _read_checkpoint(source.path, spec)
        try:
            if is_on_hub(spec.name):
                network = _load_timm(spec, size, tensors, source, header)
            else:
                network = _load_module(spec, size, tensors, source, class_count)
        except (RuntimeError, KeyError, ValueError) as error:  # timm's filters raise all three
            raise UserError(
                f"weights: {source.path} is no state dict of {spec.name}: "
                f"{str(error)[:MAX_ERROR_LENGTH]}"
            ) from error
    classes = header.get("classes") or _name_outputs(_count_outputs(network, size), dataset_classes)
    return network, classes


def select_state(tensors: State, expected_keys: Collection[str], source: WeightsSource) -> State:
    """Return the tensors under the key prefix that has all `expected_keys`, without that prefix.

    Wrappers add such a prefix: `module.`, `state_dict.model.`. If several prefixes hold different
    weights, `source.prefix` must choose. Otherwise the entry `state_dict` is the conventional one.
    """
    required = [key for key in expected_keys if not key.endswith("num_batches_tracked")]
    if not required:
        return tensors
    prefixes = {key.removesuffix(required[0]) for key in tensors if key.endswith(required[0])}
    states = {
        prefix: {
            key.removeprefix(prefix): tensor
            for key, tensor in tensors.items()
            if key.startswith(prefix)
        }
        for prefix in sorted(prefixes)
        if prefix[-1:] in ("", ".") and all(prefix + key in tensors for key in required)
    }
    if not states:
        missing = [key for key in required if not any(name.endswith(key) for name in tensors)]
        raise UserError(
            f"weights: {source.path} is no state dict of this network. It lacks the keys "
            f"{format_list(missing or required)}, and has "
            f"{format_list(tensors) if tensors else 'no tensor'}."
        )
    choices = format_list(f"{source.path}#{prefix.rstrip('.')}" for prefix in states)
    requested_prefix = f"{source.prefix}." if source.prefix else "state_dict."
    matching_prefixes = [prefix for prefix in states if prefix.startswith(requested_prefix)]
    if source.prefix and not matching_prefixes:
        raise UserError(f"weights: no state dict has the prefix {source.prefix!r}. Use {choices}.")
    first, *others = (states[prefix] for prefix in matching_prefixes or states)
    if any(not torch.equal(first[key], other[key]) for other in others for key in required):
        raise UserError(f"weights: {source.path} holds several state dicts. Name one: {choices}.")
    if len(states) > 1:
        log.info("loading the prefix %r of %s", (matching_prefixes or [*states])[0], choices)
    return first


def _build_network(spec: Spec, class_count: int, size: int) -> Any:
    return build_component(Classifier, spec, classes=class_count, size=size)


def _load_timm(
    spec: Spec, size: int, tensors: State, source: WeightsSource, header: dict[str, Any]
) -> nn.Module:
    with torch.device("meta"):
        headless = _build_network(spec, 0, size).body
    state = select_state(tensors, headless.state_dict(), source)
    biases = (state.get(f"{name}.bias", ()) for name in get_output_layer_names(headless))
    network: Timm = _build_network(spec, max(map(len, biases), default=0), size)
    if header.get("classifier", {}).get("options", {}).get("pools_patches"):
        # timm's filter accepts only timm's own head, which is half as wide.
        network.load_body(state | network.body.head.state_dict(prefix="head."))
        network.add_patch_pooling()
        network.body.head.load_state_dict({key: state[f"head.{key}"] for key in ("weight", "bias")})
    else:
        network.load_body(state)
    return network


def _load_module(
    spec: Spec, size: int, tensors: State, source: WeightsSource, class_count: int
) -> nn.Module:
    network: nn.Module = _build_network(spec, class_count, size)
    state = select_state(tensors, expected := network.state_dict(), source)
    stored_counts = {
        actual_length
        for key in expected.keys() & state.keys()
        for length, actual_length in zip(expected[key].shape, state[key].shape, strict=False)
        if length == class_count != actual_length
    }
    if len(stored_counts) == 1:
        network = _build_network(spec, stored_counts.pop(), size)
    network.load_state_dict(state)
    return network


@torch.no_grad()
def _count_outputs(network: nn.Module, size: int) -> int:
    if isinstance(network, Timm):
        return int(network.body.num_classes)
    with freeze_temporarily(network):
        return int(network(torch.zeros(2, 3, size, size)).shape[1])


def _are_wordnet_ids(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"n\d{8}", name) for name in names)


def _name_outputs(output_count: int, dataset_classes: Sequence[str]) -> list[str]:
    """Outputs that match neither the dataset nor ImageNet get names that no dataset has."""
    if output_count == len(dataset_classes):
        if list(dataset_classes) != sorted(dataset_classes):
            log.warning(
                "the logits are taken to be in the order %s. torchvision's ImageFolder sorts these "
                "classes as %s; if the weights were trained so, rename the class directories.",
                format_list(dataset_classes, 12),
                format_list(sorted(dataset_classes), 12),
            )
        return list(dataset_classes)
    if _are_wordnet_ids(dataset_classes):
        from timm.data import ImageNetInfo, infer_imagenet_subset

        if subset := infer_imagenet_subset({"num_classes": output_count}):
            return list(ImageNetInfo(subset).label_names())
    return [f"output {index} of {output_count}" for index in range(output_count)]


def _read_checkpoint(path: Path, spec: Spec) -> tuple[State, dict[str, Any]]:
    """Return all tensors under dotted keys and, for a model that a study stored, its header."""
    if path.suffix == ".safetensors":
        with suppress(CorruptFileError):  # it has no header of ours
            tensors, header = read_tensors(path)
            name = header.get("classifier", {}).get("name", spec.name)
            if is_on_hub(name) and name != spec.name:  # tags differ in their normalisation
                raise UserError(f"weights: {path} holds {name}, not {spec.name}.")
            return tensors, header
    try:
        content = load_file(path) if path.suffix == ".safetensors" else _unpickle_tensors(path)
        return dict(_flatten_tensors(content)), {}
    except pickle.UnpicklingError as error:
        raise UserError(
            f"weights: {path} is no state dict that loads without running code. Save one with "
            "torch.save(network.state_dict(), FILE)."
        ) from error
    except Exception as error:  # each format fails in its own way
        raise UserError(
            f"weights: {path} is no state dict in safetensors or from torch.save: "
            f"{str(error)[:MAX_ERROR_LENGTH]}"
        ) from error


class _Placeholder:
    """Is unpickled in place of each class or function that `weights_only=True` refuses."""

    def __new__(cls, *arguments: Any) -> Any:
        # torch sets the items of a dict subclass only on a standard mapping.
        return super().__new__(cls) if arguments else OrderedDict()

    def __setstate__(self, state: Any) -> None:
        """Discard the state."""


def _unpickle_tensors(path: Path) -> Any:
    """Checkpoints also hold argparse namespaces and NumPy scalars. Those are never constructed."""
    serialization = torch.serialization
    names = serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    with serialization.safe_globals([(_Placeholder, name) for name in names]):
        return torch.load(path, "cpu", weights_only=True)


def _flatten_tensors(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """torch.compile inserts `_orig_mod` at the level of each module that it wraps."""
    if isinstance(value, Tensor):
        yield ".".join(key for key in keys if key != "_orig_mod"), value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten_tensors(item, (*keys, *str(key).split(".")))

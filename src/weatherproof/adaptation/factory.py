"""Building any adapter by name, with the defaults and the validation of the config."""

import inspect
from typing import Any

from pydantic import ValidationError
from torch import nn

from weatherproof.adaptation.base import Adapter, parse_batch_size
from weatherproof.adaptation.defaults import IMAGENET_BATCH_SIZE
from weatherproof.adaptation.unadapted import Unadapted
from weatherproof.errors import UserError
from weatherproof.models.memory_format import use_channels_last
from weatherproof.models.outputs import count_classes
from weatherproof.registry import get_built_in_entries, get_entry
from weatherproof.registry.entries import Adaptation
from weatherproof.schema.fields import is_custom, suggest_nearest
from weatherproof.schema.jobs import Stream


def adapt(network: nn.Module, method: str | type[Adapter], /, **options: Any) -> Adapter:
    """Return an adapter: a module that predicts each batch that it is called on, and adapts to it.

    It works on its own copy of `network`, also under `torch.no_grad()` or inference mode.

    Args:
        network: Any classifier. The adapter takes the same input, normalised or not.
        method: A name from `evaluation.adaptations`, such as `tent`, or a subclass of `Adapter`.
        options: The keys of that method's section of the config, or the arguments of the class.
            With `batch_size`, a larger input is split into batches of that size. A class that
            takes `classes` gets the number of outputs of the network's head, unless that is given.

    Raises:
        UserError: For an unknown name or option, or a network that lacks the adapted layers.
    """
    if not isinstance(network, nn.Module) or isinstance(network, Adapter):
        raise UserError(f"network must be an unadapted nn.Module, not {type(network).__name__}.")
    entry, adapter_class = _resolve_method(method)
    name = entry.name if entry else adapter_class.__name__
    signature = inspect.signature(adapter_class)
    if entry and entry.section:
        options = _validate_options(entry, signature, options)
    batch_size = parse_batch_size(options.pop("batch_size", "auto"))
    stream = Stream(batch_size=batch_size or IMAGENET_BATCH_SIZE)
    if entry:
        fixed_size = entry.batch_size(batch_size or IMAGENET_BATCH_SIZE)
        if batch_size not in (None, fixed_size):
            raise UserError(f"{name} has a fixed batch size. Use batchnorm to set batch_size.")
        if fixed_size != stream.batch_size:
            batch_size = fixed_size
        stream = Stream(batch_size=fixed_size, shuffle=entry.shuffle)
    if "classes" in signature.parameters and "classes" not in options:
        options["classes"] = count_classes(network)
    try:
        signature.bind(network, **options)
    except TypeError as error:
        raise UserError(f"The options do not fit {name}: {error}.") from None
    adapter = adapter_class(network, **options)
    use_channels_last(adapter.network)
    adapter.max_batch_size, adapter.default_stream = batch_size, stream
    return adapter


class _UnadaptedCopy(Unadapted):
    def __init__(self, network: nn.Module) -> None:
        Adapter.__init__(self, network)
        self.chunk_size = None


def _resolve_method(method: Any) -> tuple[Adaptation | None, Any]:
    """Return the method's entry, if it has one, and its class."""
    entries = get_built_in_entries(Adaptation)
    if isinstance(method, type) and issubclass(method, Adapter):
        target = f"{method.__module__}:{method.__qualname__}"
        return next((entry for entry in entries.values() if entry.target == target), None), method
    if not isinstance(method, str):
        raise UserError(f"method must be a name or a subclass of Adapter, not {method!r:.80}.")
    name = method if is_custom(method) else method.lower().replace("_", "-")
    if name == "none":
        return None, _UnadaptedCopy
    if not (name in entries or is_custom(name)):
        raise UserError(f"{method!r} is no adapter. {suggest_nearest(name, ['none', *entries])}")
    entry = get_entry(Adaptation, name)
    return entry, entry.load()


def _validate_options(
    entry: Adaptation, signature: inspect.Signature, options: dict[str, Any]
) -> dict[str, Any]:
    """Return `options` with the defaults of the entry's section."""
    assert entry.section
    keys = list(entry.options(entry.section()))
    internal = {key: options[key] for key in options.keys() & signature.parameters.keys() - {*keys}}
    for key in sorted(options.keys() - {*keys, *internal}):
        raise UserError(f"{entry.name} has no option {key!r}. {suggest_nearest(key, keys)}")
    try:
        section = entry.section(**{key: options[key] for key in keys if key in options})
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = str(error["loc"][0])
        raise UserError(f"{entry.name}: {key}={options[key]!r}. {error['msg']}.") from None
    return entry.options(section) | internal

"""Validating the method and the keyword arguments of `fit` as the config would."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

from weatherproof.errors import UserError
from weatherproof.methods.base import Method
from weatherproof.registry import get_built_in_entries, get_entry
from weatherproof.registry.entries import TrainingMethod
from weatherproof.schema.fields import Name, is_custom, suggest_nearest
from weatherproof.schema.settings import Compute, RequestedRecipe
from weatherproof.schema.spec import Spec

MethodArgument = str | Spec | Callable[..., Method]
COMPUTE_KEYS = ("device", "precision", "compile", "cuda_graphs", "checkpoint_minutes")


class Request(NamedTuple):
    entry: TrainingMethod
    method_class: type[Method]
    options: dict[str, Any]  # the arguments of `method_class`, after its toolkit
    recipe: RequestedRecipe
    compute: Compute

    @property
    def needs_unit_range(self) -> bool:
        """A subclass may add code that assumes [0, 1], so the declaration is not inherited."""
        return not vars(self.method_class).get("accepts_any_range")


def parse_request(method: MethodArgument, settings: dict[str, Any]) -> Request:
    """Assign each of `settings` to the recipe, to `compute` or to the method."""
    options = dict(settings)
    recipe = {key: options.pop(key) for key in RequestedRecipe.model_fields if key in options}
    compute = {key: options.pop(key) for key in COMPUTE_KEYS if key in options}
    if "augment" in recipe and not isinstance(recipe["augment"], str):
        recipe["augment"] = list(recipe["augment"] or [])
    if str(compute.get("device")).startswith("cuda:"):
        raise UserError("Pass device='cuda', and select the GPU with CUDA_VISIBLE_DEVICES.")
    bound_options: dict[str, Any] = {}
    if isinstance(method, partial):
        bound_options = method.keywords
        method = method.func
    if isinstance(method, Spec):
        entry, bound_options = get_entry(TrainingMethod, method.name), method.options
    elif isinstance(method, str):
        entry = _find_entry(method)
    elif isinstance(method, type) and issubclass(method, Method):
        entry = TrainingMethod.from_class(f"{method.__module__}:{method.__qualname__}", method)
    else:
        raise UserError(
            f"method must be a name or a subclass of weatherproof.Method, not {method!r:.80}."
        )
    method_class = method if isinstance(method, type) else entry.load()
    if isinstance(method, str) and not is_custom(method):
        options = _resolve_built_in_options(entry, options)
    elif isinstance(method, Spec):  # the config has validated it
        options = bound_options | options
    else:
        options = bound_options | options
        _check_custom_options(method_class, options, (recipe | compute).keys() - bound_options)
    return Request(
        entry,
        method_class,
        options,
        _validate(RequestedRecipe, recipe),
        _validate(Compute, compute),
    )


def _find_entry(name: str) -> TrainingMethod:
    name = TypeAdapter(Name).validate_python(name)
    entries = get_built_in_entries(TrainingMethod)
    names = [key for key, x in entries.items() if not x.is_probe and x.trains_on != "nothing"]
    if name in names or is_custom(name):
        return get_entry(TrainingMethod, name)
    if name in entries:
        raise UserError(f"method: {name} trains no network, so it is available only in a study.")
    raise UserError(f"method: {name!r} is not valid. {suggest_nearest(name, names)}")


def _resolve_built_in_options(entry: TrainingMethod, options: dict[str, Any]) -> dict[str, Any]:
    if entry.section is None:
        _check_keys(options, [], entry.name)
        return {}
    defaults = entry.section()
    used_keys = [
        key
        for key in entry.section.model_fields
        if entry.options(defaults.model_copy(update={key: object()})) != entry.options(defaults)
    ]
    _check_keys(options, used_keys, entry.name)
    return entry.options(_validate(entry.section, options))


def _check_custom_options(
    method_class: type[Method], options: dict[str, Any], reserved_keys: set[str]
) -> None:
    name, signature = method_class.__name__, inspect.signature(method_class.__init__)
    parameters = list(signature.parameters.values())[2:]  # after self and the toolkit
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        _check_keys(options, [parameter.name for parameter in parameters], name)
    if ambiguous := [parameter.name for parameter in parameters if parameter.name in reserved_keys]:
        raise UserError(
            f"{ambiguous[0]} is a setting of fit and an argument of {name}. Give the method's as "
            f"method=functools.partial({name}, {ambiguous[0]}=...)."
        )
    try:
        signature.bind(None, None, **options)
    except TypeError as error:
        raise UserError(f"Cannot construct {name}(tools, ...): {error}.") from error


def _check_keys(options: dict[str, Any], method_keys: list[str], method_name: str) -> None:
    if key := next((key for key in options if key not in method_keys), None):
        valid_keys = [*method_keys, *RequestedRecipe.model_fields, *COMPUTE_KEYS]
        hint = "Did you mean rate?" if key in ("lr", "learning_rate") else ""
        raise UserError(
            f"{key}: no such setting of fit or of {method_name}. "
            f"{hint or suggest_nearest(key, valid_keys)}"
        )


def _validate[Model: BaseModel](model: type[Model], values: dict[str, Any]) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        key, message = details["loc"][0], details["msg"].removeprefix("Value error, ")
        raise UserError(f"{key}={values.get(str(key))!r}: {message.rstrip('.')}.") from error

"""Resolve a config's names to components. No other module branches on a component's name."""

from dataclasses import replace
from typing import Any

from weatherproof.registry.built_in import COMPONENTS
from weatherproof.registry.entries import Component
from weatherproof.schema.fields import is_on_hub
from weatherproof.schema.spec import Spec


def get_built_in_entries[Entry: Component](kind: type[Entry]) -> dict[str, Entry]:
    """Return the built-in entries of type `kind`, by name."""
    return {entry.name: entry for entry in COMPONENTS if isinstance(entry, kind)}


def find_entry[Entry: Component](kind: type[Entry], name: str) -> Entry | None:
    """Return the built-in entry called `name`, or None. All timm networks share one."""
    if is_on_hub(name) and (family := get_built_in_entries(kind).get("timm/NAME")):
        return replace(family, name=name)
    return get_built_in_entries(kind).get(name)


def get_entry[Entry: Component](kind: type[Entry], name: str) -> Entry:
    """Return the entry for `name`: a built-in name, or a user's `package.module:Name`."""
    return find_entry(kind, name) or kind.from_import_path(name)


def build_component(kind: type[Component], spec: Spec, *arguments: Any, **keywords: Any) -> Any:
    """Instantiate `spec`, passing `arguments` and `keywords` along with its options."""
    name_arguments = [spec.name] if is_on_hub(spec.name) else []
    return get_entry(kind, spec.name).load()(
        *name_arguments, *arguments, **keywords, **spec.options
    )

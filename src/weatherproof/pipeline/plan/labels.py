"""The display names of a study's components: the config's `labels`, or else short defaults."""

from collections.abc import Iterable, Iterator

from pydantic import TypeAdapter

from weatherproof.config.settings import Config
from weatherproof.errors import UserError
from weatherproof.registry import find_entry
from weatherproof.registry.entries import TrainingMethod
from weatherproof.schema.fields import Name, suggest_nearest


class Labels:
    """`labels[kind][name]` is a display name. Those of one kind are distinct.

    Args:
        config: The study's config, with any methods that planning added.
        settings: The keys of the swept settings.
    """

    def __init__(self, config: Config, settings: Iterable[str]) -> None:
        trained = [name for joined in config.train_corruptions or () for name in joined.split("+")]
        self._names: dict[str, list[str]] = {
            "method": config.methods,
            "classifier": config.classifiers,
            "variation": config.variations,
            "adaptation": ["none", *config.evaluation.adapted],
            "stream": [name for name in config.evaluation.streams if name != "reset"],
            "corruption": list(dict.fromkeys([*config.corruptions, *trained])),
            "setting": list(settings),
        }
        self.overrides: dict[str, str] = {}  # the config's labels, by normalised name
        for key, label in config.labels.items():
            name = key if key in self._names["setting"] else TypeAdapter(Name).validate_python(key)
            if name in self.overrides or not label.strip():
                problem = "has two labels" if label.strip() else "has an empty label"
                raise UserError(f"labels: {name} {problem}.")
            self.overrides[name] = " ".join(label.split())
        self._labels = {kind: self._assign_labels(kind) for kind in self._names}

    def __getitem__(self, kind: str) -> dict[str, str]:
        return self._labels[kind]

    def list_warnings(self) -> Iterator[str]:
        """Yield a message for each unused label. It is no error: `--config` cannot remove a key."""
        names = dict.fromkeys(name for names in self._names.values() for name in names)
        for name in (name for name in self.overrides if name not in names):
            yield f"labels: this study has no {name}. {suggest_nearest(name, names)}"

    def _assign_labels(self, kind: str) -> dict[str, str]:
        """Give each name its shortest candidate that no other name of `kind` has."""
        candidates = {
            name: [self.overrides[name]] if name in self.overrides else _list_defaults(kind, name)
            for name in self._names[kind]
        }
        labels: dict[str, str] = {}
        for name, options in candidates.items():
            taken = {text for other in candidates.keys() - {name} for text in candidates[other]}
            label = next((text for text in options if text not in taken), options[-1])
            if other := next((other for other in labels if labels[other] == label), None):
                raise UserError(f"labels: {other} and {name} would both be shown as {label!r}.")
            labels[name] = label
        return labels


def _list_defaults(kind: str, name: str) -> list[str]:
    """List display names for `name`, shortest first. `module:Class` is shortened to `Class`."""
    if kind == "method" and (entry := find_entry(TrainingMethod, name)):
        return [entry.label]
    argument = [name.rpartition(".")[2]] if kind == "setting" else []
    return [*argument, name.rpartition(":")[2].removeprefix("timm/"), name]

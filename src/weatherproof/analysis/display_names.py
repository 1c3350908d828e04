"""Conversion between the config's names, which CSV files keep, and their display names.

The table `labels` lists the pairs that differ. `variant` and `recipe` are always display names.
"""

from collections import defaultdict

import pandas as pd

from weatherproof.analysis.row_filters import Tables
from weatherproof.analysis.sweeps import get_swept_settings

# As papers spell them. Each is also a valid name in the config, which ignores case.
TYPESET_ADAPTERS = ["None", "BatchNorm", "Tent", "EATA", "SAR", "ROID"]
TYPESET_ADAPTERS += ["ZeroSiam", "SPA", "NEO", "CMF", "LAME"]


class DisplayNames:
    """The adaptation `none` keeps its name in every table, since rows are selected by it."""

    def __init__(self, tables: Tables) -> None:
        self._labels: dict[str, dict[str, str]] = defaultdict(dict)
        for row in tables["labels"].itertuples() if "labels" in tables else ():
            self._labels[row.kind][row.name] = row.display_name
        self.unadapted = self._labels["adaptation"].pop("none", "none")

    def get_label(self, kind: str, name: str) -> str:
        return self._labels[kind].get(name, name)

    def get_name(self, kind: str, label: str) -> str:
        """Return the config's name for the display name `label`."""
        return next((name for name, text in self._labels[kind].items() if text == label), label)

    def label_corruptions(self, text: str, separator: str = " ") -> str:
        """Replace the corruptions' names among the words of `text`."""
        return separator.join(self.get_label("corruption", word) for word in text.split(separator))

    def typeset_corruption(self, label: str) -> str:
        """Return `label` for a paper: gaussian-noise, if it has no label, is Gaussian noise."""
        if label in self._labels["corruption"].values():
            return label
        return label.replace("-", " ").capitalize().replace("Jpeg", "JPEG")

    def typeset_adapter(self, label: str) -> str:
        """Return `label` for a paper: `eata (continual)` is `EATA (continual)`."""
        if label == "none" and self.unadapted != "none":
            return self.unadapted
        stem = label.partition(" (")[0]
        if stem not in self._labels["adaptation"].values():
            for name in TYPESET_ADAPTERS:
                if name.lower() == stem.partition("-")[0]:
                    return name + label[len(name) :]
        return label

    def restore_adaptations(self, tables: Tables) -> Tables:
        """Return `tables` with the config's names in the derived tables' column `adaptation`."""
        names = {label: name for name, label in self._labels["adaptation"].items()}
        return tables | {
            name: table.assign(adaptation=table.adaptation.map(lambda x: names.get(x, x)))
            for name, table in tables.items()
            if "adaptation" in table and "label" not in table
        }

    def apply(self, tables: Tables) -> Tables:
        """Return `tables`, as their CSV files have them, with display names."""
        return {name: self._label_table(name, table) for name, table in tables.items()}

    def _label_table(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        converters = {
            "adaptation": lambda value: self.get_label("adaptation", value),
            "classifier": lambda value: self.get_label("classifier", value),
            "corruption": lambda value: self.get_label("corruption", value),
            "train_corruption": lambda value: self.label_corruptions(value, "+"),
            "question": self.label_corruptions,
        }
        table = table.assign(
            **{key: table[key].map(convert) for key, convert in converters.items() if key in table}
        )
        if name == "transfer":
            return table.rename(
                columns=lambda x: self.label_corruptions(x) if x.startswith("on ") else x
            )
        # The trailing space keeps a setting such as `seed` apart from the table's own columns.
        settings = get_swept_settings(table) if name == "sweep" else []
        return table.rename(columns={key: f"{self.get_label('setting', key)} " for key in settings})

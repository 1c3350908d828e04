"""Where a pretrained network's weights are read from."""

from pathlib import Path
from typing import NamedTuple

HUB_FILE = "model.safetensors"
STORED_FILE = "weights.safetensors"


class WeightsSource(NamedTuple):
    """A value of the setting `weights`: `PATH`, or `PATH#PREFIX` for one of several state dicts."""

    name: str  # of the file, as the user wrote it
    prefix: str = ""

    @classmethod
    def parse(cls, value: str) -> "WeightsSource":
        """A directory, such as results/site/best, stands for the model that it holds."""
        name, prefix = value, ""
        if "#" in value and not Path(value).expanduser().exists():
            name, _, prefix = value.rpartition("#")
        is_directory = Path(name).expanduser().is_dir()
        return cls(str(Path(name, STORED_FILE)) if is_directory else name, prefix)

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser()

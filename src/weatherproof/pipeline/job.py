"""A job and its content-addressed directory."""

import logging
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from weatherproof.data.settings import DatasetConfig
from weatherproof.pipeline.integrity import CHECKSUM_FILE, is_intact
from weatherproof.pipeline.stages import STAGES
from weatherproof.runtime.files import read_json, rename_to_backup, write_json
from weatherproof.runtime.provenance import collect_provenance
from weatherproof.schema.fields import Section, is_custom
from weatherproof.schema.framing import Framing
from weatherproof.schema.settings import Compute
from weatherproof.schema.spec import Spec

RETRAINING_PREFIX = "retraining of "  # of a key in `Job.lineage`; see store/retraining.py

log = logging.getLogger(__name__)


class Cost(NamedTuple):
    """A job's amount of work, and the planner's estimate of its speed and memory."""

    units: float  # images, or a variation model's iterations
    unit_seconds: float  # on one core
    megabytes: float

    @property
    def seconds(self) -> float:
        return self.units * self.unit_seconds


class Code(Section):
    """What a job runs besides its script and that script's imports."""

    components: dict[str, str] = {}  # from a component's id to its class
    files: list[str] = []  # that a user's class reads


@dataclass(frozen=True)
class Job[S: Section]:
    """Stored in results/<study>/<stage>/<name>-<hash>/job.json, except for that path itself."""

    directory: Path
    settings: S
    inputs: dict[str, list[str]]  # for each role, the addresses of other jobs
    code: Code
    # How that code differs from format 1's; see pipeline/store/fingerprint.py.
    changes: dict[str, str]
    lineage: dict[str, str]  # the same, with those of all the jobs upstream
    recipe: str  # the hash of everything but the code, here and upstream
    # The rest does not change the result.
    cost: Cost
    compute: Compute
    data: dict[str, str] = field(default_factory=dict)  # the identities of its upstream images
    source: tuple[Spec, DatasetConfig] | None = None  # where a data job finds its files
    framing: Framing | None = None  # for a model to record, if its images' address leaves it out
    curve_data: str | None = None  # the address of the validation images scored after each epoch

    @staticmethod
    def load(directory: Path) -> "Job[Any]":
        fields = {**read_json(directory / "job.json"), "directory": directory}
        return get_type_adapter(directory.parent.name).validate_python(fields)

    def save(self) -> None:
        """Write `job.json`, which the job reads instead of the config."""
        fields = get_type_adapter(self.stage).dump_python(self, mode="json", exclude={"directory"})
        # The holder of the directory's lock deletes temporary files there, so use the parent.
        write_json(self.directory / "job.json", fields, temporary_directory=self.directory.parent)

    @property
    def stage(self) -> str:
        return self.directory.parent.name

    @property
    def study_directory(self) -> Path:
        return self.directory.parents[1]

    @property
    def name(self) -> str:
        return self.directory.name.rpartition("-")[0]

    @property
    def address(self) -> str:
        return f"{self.stage}/{self.directory.name}"

    @property
    def output(self) -> Path:
        return get_output_path(self.directory)

    @property
    def input_addresses(self) -> list[str]:
        return [address for addresses in self.inputs.values() for address in addresses]

    @property
    def custom_classes(self) -> list[str]:
        """The import paths of the user-defined classes that this job runs."""
        names = (component.partition("/")[2] for component in self.code.components)
        return list(filter(is_custom, names))

    def write_record(self, **metadata: Any) -> None:
        """Write `record.json` with `metadata` and provenance. Call it before writing the output."""
        specification = {"settings": self.settings.model_dump(mode="json"), "inputs": self.inputs}
        origin = {"changes": self.lineage, "data": self.data, **collect_provenance()}
        write_json(self.directory / "record.json", {**specification, **origin, **metadata})

    def read_record(self, address: str) -> dict[str, Any]:
        """Read the `record.json` of the job at `address`."""
        record: dict[str, Any] = read_json(self.study_directory / address / "record.json")
        return record

    def list_input_paths(self, role: str) -> list[Path]:
        """Return the output paths of the upstream jobs in `role`."""
        return [
            get_output_path(self.study_directory / address) for address in self.inputs.get(role, [])
        ]

    def get_input_path(self, role: str) -> Path:
        """Return the output path of the only upstream job in `role`."""
        (path,) = self.list_input_paths(role)
        return path


def get_output_path(directory: Path) -> Path:
    return directory / STAGES[directory.parent.name].output


def is_finished(directory: Path) -> bool:
    """Whether `directory` holds a result. A damaged or edited file does not count."""
    return all(map(is_intact, {get_output_path(directory), directory / "record.json"}))


def discard_damaged_result(directory: Path) -> None:
    """Rename an unfinished job's output, if it has one, and delete that output's checksum."""
    if (output := get_output_path(directory)).exists():
        backup = rename_to_backup(output, "damaged")
        log.warning("%s is damaged or was edited. Renamed it to %s", output, backup.name)
    (directory / CHECKSUM_FILE).unlink(missing_ok=True)


@cache
def get_type_adapter(stage: str) -> TypeAdapter[Job[Any]]:
    generic: Any = Job
    return TypeAdapter(generic[STAGES[stage].settings])

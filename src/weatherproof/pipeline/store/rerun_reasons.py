"""Explaining why a job runs although a job of the same name was finished before."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from weatherproof.pipeline.job import Job, get_output_path, is_finished
from weatherproof.pipeline.store import fingerprint
from weatherproof.pipeline.store.reports import format_setting
from weatherproof.runtime.files import read_optional_json

_READ_DIFFERENTLY = "this release reads some of the dataset's images differently"
_SPLIT_DIFFERENTLY = "this release splits the dataset's images differently"
# For the settings that the planner derives, and that the config does not name.
SETTING_REASONS = {
    "identity": "the dataset's files or labels have changed",
    "converted": _READ_DIFFERENTLY,
    "colour_managed": "this release applies the images' ICC colour profiles",
    "crop_mode": "this release frames the images by the network's own crop mode",
    "fill": "this release frames the images by the network's own crop mode",
    "paired": _SPLIT_DIFFERENTLY,
    "unique_names": _SPLIT_DIFFERENTLY,
    "weights": "the pretrained checkpoint has changed",
    "sets_train_mode": "this release trains a network that arrives in eval mode in train mode",
    "fits_complex_head": "this release initialises this network's head differently",
    "trains_method": "this release also trains the method's own parameters",
}


class RerunExplainer:
    """Compares planned jobs with the `record.json` of the earlier results in their study."""

    def __init__(self, jobs: Mapping[str, Job[Any]]) -> None:
        self.jobs = jobs
        self._read_record = cache(lambda directory: read_optional_json(directory / "record.json"))
        self._dump_settings = cache(lambda address: jobs[address].settings.model_dump(mode="json"))
        self._compare_jobs = cache(lambda *pair: frozenset(self._iterate_differences(*pair)))
        self._list_unused = cache(self._list_unused_results)

    def list_reasons(self, job: Job[Any]) -> list[str]:
        """Return clauses that complete "because", against the most similar earlier result."""
        if job.output.exists() and not is_finished(job.directory):
            return ["the stored result is damaged or was edited"]
        candidates = []
        for directory in self._list_unused(job.directory.parent)[job.name]:
            changes = {*self._read_record(directory).get("changes", {}).items()}
            code_reasons = {
                fingerprint.explain_change(item) for item, _ in changes ^ {*job.lineage.items()}
            }
            setting_reasons = self._compare_jobs(directory, job.address)
            reasons = sorted(code_reasons | setting_reasons)
            candidates.append(((len(setting_reasons), len(reasons)), reasons))
        if not candidates:
            return []
        _, reasons = min(candidates, key=lambda candidate: candidate[0])
        return reasons or ["it was computed by code that matches no release"]

    def _list_unused_results(self, stage_directory: Path) -> dict[str, list[Path]]:
        """Group the stage's results that the plan does not use by job name, newest first."""
        outputs = filter(Path.exists, map(get_output_path, stage_directory.glob("*/")))
        directories = defaultdict(list)
        for output in sorted(outputs, key=lambda path: -path.stat().st_mtime):
            address = f"{stage_directory.name}/{output.parent.name}"
            if address not in self.jobs and self._read_record(output.parent):
                directories[_strip_hash(output.parent.name)].append(output.parent)
        return directories

    def _iterate_differences(self, directory: Path, address: str) -> Iterator[str]:
        """Yield how the settings of the result in `directory`, and those upstream, differ."""
        job, record = self.jobs[address], self._read_record(directory)
        if not record:
            yield f"its input {job.name} has changed"
            return
        yield from _compare_settings(record["settings"], self._dump_settings(address))
        old_inputs = {_strip_hash(old): old for group in record["inputs"].values() for old in group}
        for new_input in job.input_addresses:
            old_input = old_inputs.get(_strip_hash(new_input))
            if old_input is None:
                yield f"it has the new input {self.jobs[new_input].name}"
            elif old_input != new_input:
                yield from self._compare_jobs(job.study_directory / old_input, new_input)


def _compare_settings(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        has_new_files = old.get("identity") != new.get("identity")
        for name in old | new:
            if has_new_files and SETTING_REASONS.get(name) == _SPLIT_DIFFERENTLY:
                continue  # the planner derives it from the files and labels
            yield from _compare_settings(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        change = f"{key} has changed from {format_setting(old)} to {format_setting(new)}"
        yield SETTING_REASONS.get(key, change.replace(".options.", ".", 1))


def _strip_hash(address: str) -> str:
    return address.rpartition("-")[0]

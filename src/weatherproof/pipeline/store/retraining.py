"""Training a finished model again on request, without overwriting it.

A retraining adds a token to the model's lineage. The model and all that depends on it thus get new
addresses, and no stored result or other study is affected. The study records each token as a file,
`.retrainings/<stage>/<original directory>/<token>`, and uses the newest that has finished.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from weatherproof.errors import UserError
from weatherproof.formatting import format_list
from weatherproof.pipeline.job import RETRAINING_PREFIX, Job, is_finished
from weatherproof.pipeline.stages import STAGES
from weatherproof.runtime.files import write_text
from weatherproof.runtime.syntax import hash_value
from weatherproof.schema.fields import Section, suggest_nearest


class Retrainings:
    """A study's retrainings. `requested` has the `Job.recipe` of the models to train again now."""

    def __init__(self, study: Path, requested: Collection[str]) -> None:
        self._directory, self._requested = study / ".retrainings", requested
        self._files: dict[Path, list[Path]] = defaultdict(list)  # by parent, newest first
        self._selected_files: set[Path] = set()
        for file in sorted(self._directory.glob("*/*/[!.]*"), reverse=True):
            self._files[file.parent].append(file)

    def select_version[S: Section](self, original: Job[S]) -> Job[S]:
        """Return `original`, or the retraining that replaces it in the plan."""
        files = self._files[parent := self._directory / original.address]
        is_requested = original.recipe in self._requested
        if is_requested and (not files or _is_complete(files[0])):  # otherwise that one resumes
            files.insert(0, parent / str(time.time_ns()))
        for file in files:
            if is_finished((job := _add_token(original, file.name)).directory) or is_requested:
                self._selected_files.add(file)
                return job
        return original

    def save(self) -> None:
        for file in self._selected_files:
            if not file.exists():
                write_text(file, "")

    def mark_complete(self) -> None:
        """Record that a run has succeeded, so that the next request starts a new retraining."""
        for file in self._selected_files:
            if not _is_complete(file):
                write_text(file, "complete")


def _is_complete(file: Path) -> bool:
    return file.exists() and bool(file.read_bytes())


def _add_token[S: Section](job: Job[S], token: str) -> Job[S]:
    lineage = job.lineage | {f"{RETRAINING_PREFIX}{job.name}": token}
    directory = job.directory.with_name(f"{job.name}-{hash_value([job.recipe, lineage])}")
    return replace(job, directory=directory, lineage=lineage)


def find_models(jobs: Iterable[Job[Any]], names: Iterable[str]) -> list[Job[Any]]:
    """Return the model among `jobs` for each of `names`: a job's name, or its directory."""
    models = [job for job in jobs if STAGES[job.stage].role == "model"]
    selected = []
    for name in names:
        matches = [job for job in models if Path(name).name in (job.name, job.directory.name)]
        if not matches:
            hint = suggest_nearest(Path(name).name, dict.fromkeys(job.name for job in models))
            raise UserError(
                f"retrain: this config trains no model {name!r}. {hint if models else ''}".strip()
            )
        if len(matches) > 1:
            directories = format_list(str(job.directory) for job in matches)
            raise UserError(f"retrain: {name} is ambiguous. Give one directory: {directories}.")
        selected += matches
    return selected

"""Copying one config's tables, figures and page to their fixed paths.

A page job writes them under `public/` in its own directory. A manifest lists the copies, so that
only published files that the user has not edited are ever replaced or removed.
"""

import logging
import shutil
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from weatherproof.errors import UserError
from weatherproof.pipeline.job import Job
from weatherproof.pipeline.migrations import format1
from weatherproof.pipeline.store import reports
from weatherproof.runtime.files import (
    copy_file,
    hash_file,
    link_or_copy,
    read_optional_json,
    rename_to_backup,
    write_atomically,
    write_json,
)
from weatherproof.runtime.locks import hold_lock

PUBLISHED_DIRECTORIES = ("tables", "figures", "best")

log = logging.getLogger(__name__)


def get_public_directory(job: Job[Any], role: str | None = None) -> Path:
    """Return the directory of the files that a page job, or its input in `role`, publishes."""
    return (job.directory if role is None else job.get_input_path(role).parent) / "public"


def include_input_files(job: Job[Any], role: str) -> None:
    """Link the public files of the input in `role` into `job`'s, so that they outlive it."""
    for file in _list_files(get_public_directory(job, role)):
        link_or_copy(
            file, get_public_directory(job) / file.relative_to(get_public_directory(job, role))
        )


def list_published_files(job: Job[Any]) -> list[Path]:
    """Return the job's files at their fixed paths, or [] unless all are published and exist."""
    address, files = read_optional_json(_get_manifest_path(job)) or (None, {})
    paths = [job.study_directory / name for name in files]
    return paths if address == job.address and all(map(Path.exists, paths)) else []


def find_published_report(report: Job[Any]) -> Path | None:
    """Return the directory of the report that is currently published, from any config."""
    address, _ = read_optional_json(_get_manifest_path(report)) or (None, None)
    directory = report.study_directory / str(address)
    return directory if reports.get_page_path(directory).exists() else None


def publish_page(job: Job[Any]) -> None:
    """Copy a page job's public files to their fixed paths.

    The HTML page is removed first and restored last, so it never accompanies another job's tables.
    """
    files = sorted(_list_files(get_public_directory(job)), key=lambda file: file.suffix == ".html")
    sources = {str(file.relative_to(get_public_directory(job))): file for file in files}
    new_digests = {name: [hash_file(file)] for name, file in sources.items()}
    with hold_lock(job.study_directory / ".publish.lock"):
        for directory in {(job.study_directory / name).parent for name in sources} - {
            job.study_directory
        }:
            for partial_file in directory.glob(".partial-*"):
                partial_file.unlink()
        old_digests = _read_published_digests(job)
        all_digests = {
            name: [*old_digests.get(name, []), *new_digests.get(name, [])]
            for name in old_digests | new_digests
        }
        with ExitStack() as renames:  # all renames happen when this block exits
            for name in reversed(sources):
                shutil.copyfile(
                    sources[name],
                    renames.enter_context(write_atomically(job.study_directory / name, sync=False)),
                )
            write_json(_get_manifest_path(job), [None, all_digests])
            for name in sorted(all_digests, key=lambda name: not name.endswith(".html")):
                _unpublish_file(
                    job.study_directory / name, all_digests[name], is_replaced=name in new_digests
                )
        write_json(_get_manifest_path(job), [job.address, new_digests])
        for directory in sorted(
            {parent for name in old_digests for parent in Path(name).parents[:-1]}, reverse=True
        ):
            with suppress(OSError):  # it is not empty
                (job.study_directory / directory).rmdir()
    if any(
        name.startswith("best/") and old_digests[name] != new_digests.get(name)
        for name in old_digests
    ):
        for file in set(_list_files(job.study_directory / "best")) - {
            job.study_directory / name for name in new_digests
        }:
            log.warning("%s is yours, and is older than the model now in best/.", file)


def publish_file(report: Job[Any], name: str) -> None:
    """Restore the published file `name`, which Snakemake deletes before the job that outputs it."""
    source = get_public_directory(report) / name
    if not source.is_file():
        directory = get_public_directory(report) / Path(name).parts[0]
        names = sorted(
            str(file.relative_to(get_public_directory(report))) for file in _list_files(directory)
        )
        raise UserError(
            f"This config does not produce {report.study_directory / name}. In {directory.name}/ "
            f"it produces: {', '.join(names) or 'nothing'}."
        )
    with hold_lock(report.study_directory / ".publish.lock"):
        if is_current := find_published_report(report) == report.directory:
            copy_file(source, report.study_directory / name)
    if not is_current:  # another invocation has published its own report meanwhile
        publish_page(report)


def list_user_files(report: Job[Any]) -> list[str]:
    """Name the files in PUBLISHED_DIRECTORIES that no report put there, relative to the study."""
    files = (
        file
        for name in PUBLISHED_DIRECTORIES
        for file in _list_files(report.study_directory / name)
    )
    names = {str(file.relative_to(report.study_directory)) for file in files}
    return sorted(names - _read_published_digests(report).keys()) if names else []


def back_up_edited_files(report: Job[Any], paths: Collection[Path]) -> None:
    """Rename those of the published `paths` that the user has edited, as `publish_page` would."""
    digests = _read_published_digests(report) if paths else {}
    for path in paths:
        expected_digests = digests.get(str(path.relative_to(report.study_directory)), [])
        if path.suffix != ".html" and path.exists() and hash_file(path) not in expected_digests:
            _unpublish_file(path, expected_digests, is_replaced=True)


def _list_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("[!.]*") if path.is_file()]


def _unpublish_file(path: Path, digests: list[str], is_replaced: bool) -> None:
    if path.exists() and (hash_file(path) in digests or path.suffix == ".html"):
        path.unlink()
    elif path.exists() and is_replaced:
        log.warning(
            "%s was created or edited by you. Renamed it to %s",
            path,
            rename_to_backup(path, "yours").name,
        )


def _get_manifest_path(job: Job[Any]) -> Path:
    """The manifest is [the published job's address, or null while publishing; digests by file]."""
    return job.study_directory / (".preview.json" if job.stage == "previews" else ".report.json")


def _read_published_digests(job: Job[Any]) -> dict[str, list[str]]:
    """Return the digests that each published file may have, by path relative to the study."""
    if manifest := read_optional_json(_get_manifest_path(job)):
        return dict(manifest[1])
    # Without a manifest, a file counts as published if a stored report has an identical one.
    digests: dict[str, list[str]] = {}
    if job.stage != "previews":
        files = [
            (job.study_directory, file)
            for file in format1.list_published_files(job.study_directory)
        ]
        for directory in reports.list_reports(job.study_directory):
            root = reports.get_page_path(directory).parent
            files += [(root, file) for file in _list_files(root)]
        for root, file in files:
            digests.setdefault(str(file.relative_to(root)), []).append(hash_file(file))
    return digests

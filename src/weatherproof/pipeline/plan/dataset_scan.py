"""Scanning a dataset's contents at planning time."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from weatherproof.config.settings import Config
from weatherproof.data.sources.listing import SetInfo, UnusedDirectories
from weatherproof.data.sources.source import Source, get_md5
from weatherproof.errors import UserError
from weatherproof.formatting import format_list
from weatherproof.layout import DATASET_SCAN_FILE
from weatherproof.pipeline.store.fingerprint import compute_fingerprints
from weatherproof.runtime.files import get_cached, read_optional_json, write_json
from weatherproof.schema.conditions import Condition

ScanCache = dict[str, Any]  # per plan, so that a sweep scans each file once


@dataclass(frozen=True)
class Inventory:
    contents: dict[Condition, SetInfo | None]  # None where the dataset lacks the condition
    unused: UnusedDirectories
    notes: list[str]  # warnings for the user
    missing_root: Path | None = None  # the unmounted path, if this is from a snapshot

    @property
    def is_published(self) -> bool:
        """Whether these are the published archives, identified by checksum."""
        available = {condition: info for condition, info in self.contents.items() if info}
        decisive = [
            info for condition, info in available.items() if condition.corruption
        ] or available.values()
        return all(info.identity.startswith("published") for info in decisive)

    def list_warnings(self, loaded: Collection[Condition]) -> Iterator[str]:
        """Yield the notes, after the outermost directories that no `loaded` condition uses."""
        directories = {
            c: info.directory for c, info in self.contents.items() if info and info.directory
        }
        used, unused = [directories[c] for c in loaded if c in directories], set()
        for directory in {*self.unused, *directories.values()} - {*used}:
            prefixes = accumulate(re.findall("[^/]+/?", directory))
            unused.add(
                next(
                    (
                        prefix
                        for prefix in prefixes
                        if not any(path.startswith(prefix) for path in used)
                    ),
                    directory,
                )
            )
        if unused:
            yield f"The images under {format_list(sorted(unused), 20)} are not used."
        yield from self.notes

    def save_snapshot(self, config: Config) -> None:
        """Save a snapshot in the study's directory, to plan while the dataset is not mounted."""
        if config.source.roots and not self.missing_root:
            snapshots = _read_snapshots(config)
            previous = snapshots.get(_make_key(config), {}).get("contents", {})
            contents = previous | {
                str(condition): info for condition, info in self.contents.items()
            }
            snapshots[_make_key(config)] = {
                "contents": contents,
                "unused": self.unused,
                "notes": self.notes,
            }
            write_json(config.directory / DATASET_SCAN_FILE, snapshots)


def get_inventory(config: Config, conditions: list[Condition], scans: ScanCache) -> Inventory:
    """Describe `conditions` from a scan, the published counts, or a saved snapshot."""
    source, dataset = config.source, config.dataset
    contents: dict[Condition, SetInfo | None] = dict.fromkeys(conditions)
    conditions = [c for c in conditions if source.is_user_defined or c.can_be_published]
    # An unmounted mount point is an empty directory.
    missing_root = next(
        (root for root in source.roots if not (root.is_file() or any(root.glob("*")))), None
    )
    if missing_root:
        scan = _read_snapshots(config).get(_make_key(config), {})
        if any(str(condition) not in scan.get("contents", ()) for condition in conditions):
            key = "path" if missing_root == source.path else "clean"
            state = "is empty" if missing_root.exists() else "does not exist"
            raise UserError(f"dataset.{key}: {missing_root} {state}.")
    elif (
        dataset.path and dataset.checksum and (checksum := get_md5(source.path)) != dataset.checksum
    ):
        raise UserError(f"{source.path} has the checksum {checksum}, not {dataset.checksum}.")
    elif source.roots:
        scan = _get_cached_scan(source, sorted(conditions), scans)
    else:
        scan = {"contents": {}, "unused": {}}
    for condition in conditions:
        stored = scan["contents"].get(str(condition))
        is_downloaded = not dataset.path and (condition.corruption or not dataset.clean)
        contents[condition] = (
            source.get_expected_info(condition) if is_downloaded else stored and SetInfo(*stored)
        )
    unused = {
        directory: fields and Condition(*fields) for directory, fields in scan["unused"].items()
    }
    return Inventory(contents, unused, scan.get("notes", []), missing_root)


def _get_cached_scan(source: Source, conditions: list[Condition], scans: ScanCache) -> Any:
    def scan_source() -> dict[str, Any]:
        index = source.scan_dataset(set(conditions))
        return index._asdict() | {"contents": {str(c): info for c, info in index.contents.items()}}

    code = compute_fingerprints("data", [("reader", type(source).__module__)])
    dataset = source.dataset.model_dump(
        exclude={"path", "clean", "url", "checksum", "size", "fit", "subset"}
    )
    cache_key = [source.roots, dataset, conditions, sorted(code.items())]
    if (key := repr(cache_key)) not in scans:
        scans[key] = get_cached(cache_key, source.list_watched_paths(conditions), scan_source)
    return scans[key]


def _read_snapshots(config: Config) -> dict[str, Any]:
    return dict(read_optional_json(config.directory / DATASET_SCAN_FILE) or {})


def _make_key(config: Config) -> str:
    """The key is stored in existing studies, so its wording must not change."""
    dataset = config.dataset
    paths = " and ".join(str(Path(path)) for path in (dataset.path, dataset.clean) if path)
    paths += f" with a test share of {dataset.test}" * (dataset.test != "auto")
    return f"{dataset.kind} at {paths}" + " with its unreal half" * dataset.unreal

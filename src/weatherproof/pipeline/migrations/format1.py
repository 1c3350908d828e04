"""Locating the results that format 1 stored, so that they are reused in place.

Format 1 hashed all of a job's code into its address. `format1.json` lists each module of that
release with its hash and its imports, from which those addresses are recomputed.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from weatherproof.pipeline.job import RETRAINING_PREFIX, Job
from weatherproof.pipeline.stages import STAGES
from weatherproof.runtime.files import read_json, read_optional_json, write_json
from weatherproof.runtime.locks import hold_lock
from weatherproof.runtime.syntax import (
    hash_value,
    is_user_module,
    iterate_imports,
    locate_module,
    normalise_ast,
    parse_file,
)

ALIASES_FILE = ".format1.json"  # in results/


class AliasTable:
    """Maps format 1 addresses to current ones.

    A format 1 address misses some edits, so it is recomputed only until its first use. From then
    on it is an alias of that one current address.
    """

    def __init__(self, results_directory: Path) -> None:
        self._path = results_directory / ALIASES_FILE
        self._aliases: dict[str, str] = read_optional_json(self._path) or {}
        self._new_aliases: dict[str, str] = {}
        self._jobs: dict[str, tuple[Job[Any], list[str]]] = {}  # by address and by alias
        self._resolve_address = cache(self._compute_resolved_address)
        self._is_format1 = cache(_is_format1)

    def find_aliases(self, job: Job[Any], directories: Iterable[Path]) -> list[str]:
        """Return the format 1 addresses of `job` among `directories`, which have its stage and
        name. Call it for each job after that job's inputs."""
        if STAGES[job.stage].role == "page":  # every release makes these again
            return []
        others = [
            (f"{job.stage}/{directory.name}", directory)
            for directory in directories
            if directory.name != job.directory.name and directory.is_dir()
        ]
        aliases = [address for address, _ in others if self._aliases.get(address) == job.address]
        unresolved = [
            address
            for address, directory in others
            if address not in self._aliases and self._is_format1(directory)
        ]
        if unresolved and (address := self._compute_address(job)) and address in unresolved:
            self._new_aliases[address] = job.address
            aliases.append(address)
        self._jobs |= dict.fromkeys([job.address, *aliases], (job, aliases))
        return aliases

    def save(self) -> None:
        """Store the new aliases. Those that a concurrent run has stored take precedence."""
        if self._new_aliases:
            with hold_lock(self._path.with_suffix(".lock")):
                write_json(self._path, self._new_aliases | (read_optional_json(self._path) or {}))

    def _compute_address(self, job: Job[Any]) -> str | None:
        inputs = {role: [*map(self._resolve_address, group)] for role, group in job.inputs.items()}
        address = compute_address(job, inputs)
        return address if self._aliases.get(address or "", job.address) == job.address else None

    def _compute_resolved_address(self, current_address: str) -> str | None:
        job, aliases = self._jobs[current_address]
        return aliases[0] if aliases else self._compute_address(job)


def compute_address(job: Job[Any], inputs: dict[str, list[str | None]]) -> str | None:
    """Return the job's format 1 address, given those of its `inputs`, or None if it has none."""
    prefixes = ("weatherproof.", "stages/", "revision ")
    has_new_input = any(None in addresses for addresses in inputs.values())
    is_retrained = any(item.startswith(RETRAINING_PREFIX) for item in job.lineage)
    if has_new_input or is_retrained or f"stages/{job.stage}" not in _read_table()["modules"]:
        return None
    if any(
        item.startswith(prefixes) or item in _read_table()["components"] for item in job.changes
    ):
        return None
    modules = (
        _read_table()["components"].get(component_id, target.partition(":")[0])
        for component_id, target in job.code.components.items()
    )
    code = _hash_code(job.stage, tuple(sorted(modules)))
    settings = job.settings.model_dump(mode="json", exclude={"squash"})  # it always squashed
    return f"{job.stage}/{job.name}-{hash_value([settings, inputs, code])}"


def list_published_files(study: Path) -> list[Path]:
    """List the tables and figures that format 1 wrote. It kept no list of them."""
    patterns = _read_table()["published"].split() if any(study.glob("summaries/*/current")) else []
    return [file for pattern in patterns for file in study.glob(pattern)]


def _is_format1(directory: Path) -> bool:
    """Whether a result directory's name is not the current hash of its own `job.json`."""
    job = read_optional_json(directory / "job.json") or {}
    return not directory.name.endswith(hash_value([job.get("recipe"), job.get("lineage")]))


@cache
def _read_table() -> Any:
    return read_json(Path(__file__).with_suffix(".json"))


@cache
def _hash_code(stage: str, modules: tuple[str, ...]) -> str:
    packages = {module.partition(".")[0] for module in modules} - {"weatherproof"}
    pending, hashes = [f"stages/{stage}", *modules], dict[str, str]()
    while pending:
        module = pending.pop()
        if module in hashes:
            continue
        if module in _read_table()["modules"]:
            hashes[module], *imported = _read_table()["modules"][module].split()
            pending += imported
        elif is_user_module(module, packages) and (path := locate_module(module)):
            hashes[module] = hash_value(normalise_ast(parse_file(path), messages=True))
            pending += iterate_imports(path)
    return hash_value(sorted(hashes.values()))

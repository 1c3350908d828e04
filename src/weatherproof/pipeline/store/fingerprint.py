"""The part of a job's address that identifies its code.

A release ships the fingerprint of each of its modules and components, in `fingerprints.json`. Code
that still has that fingerprint counts only by its declared revisions, so a release can be
reorganised freely. Edited code, and a user's own, counts by its fingerprint. Of the modules that
plan and store jobs, only the definitions that a job's code uses count: see `definitions.py`.
"""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from weatherproof.layout import PACKAGE, WORKFLOW
from weatherproof.pipeline.job import RETRAINING_PREFIX, Code
from weatherproof.pipeline.stages import STAGES
from weatherproof.pipeline.store import definitions
from weatherproof.pipeline.store.revisions import REVISIONS
from weatherproof.registry import COMPONENTS
from weatherproof.runtime import syntax
from weatherproof.runtime.files import get_cached, hash_file, read_json
from weatherproof.runtime.syntax import (
    hash_value,
    iterate_imports,
    locate_module,
    normalise_ast,
    parse_file,
)

SHIPPED_FINGERPRINTS_FILE = Path(__file__).with_name("fingerprints.json")


def get_code_changes(stage: str, code: Code) -> dict[str, str]:
    """Return each difference between a job's code and format 1's, with a hash of its state."""
    code_changes = _compute_code_changes(stage, tuple(sorted(code.components.items())))
    return code_changes | {f"the file {path}": _hash_contents(path) for path in code.files}


def explain_change(item: str) -> str:
    """Describe a difference in one entry of a job's code changes."""
    if item.startswith(RETRAINING_PREFIX):
        return f"you requested the {item}"
    prefix, _, number = item.partition(" ")
    if prefix == "revision" and int(number) <= len(REVISIONS):
        return REVISIONS[int(number) - 1].reason
    return f"{item} has changed"


def compute_fingerprints(stage: str, components: Iterable[tuple[str, str]] = ()) -> dict[str, str]:
    """Return fingerprints, by name, of a stage's script, the (id, target) pairs `components`, and
    the library and user modules that they import."""
    states = dict(components)
    modules = [target.partition(":")[0] for target in states.values()]
    packages = {"weatherproof", *(module.partition(".")[0] for module in modules)}
    script = WORKFLOW / "scripts" / f"{STAGES[stage].script}.py"
    states[f"stages/{stage}"], imported, references = _analyse_file(script)
    pending, used = [*modules, *imported], set(references)
    while pending:
        module = pending.pop()
        if (
            module not in states
            and _is_followed(module, packages)
            and (path := locate_module(module))
        ):
            states[module], imported, references = _analyse_file(path)
            used.update(references if module.startswith("weatherproof.") else ())
            pending += [*imported, module.rpartition(".")[0] or module]  # and its __init__.py
    flags = {
        f"weatherproof.registry:{entry.id}": hash_value(definitions.list_flags(entry))
        for entry in COMPONENTS
        if entry.id in states
    }
    return states | flags | definitions.fingerprint_definitions(used)


@cache
def _compute_code_changes(stage: str, components: tuple[tuple[str, str], ...]) -> dict[str, str]:
    states = compute_fingerprints(stage, components)
    if STAGES[stage].role == "page":  # these take seconds, so they follow any edit or release
        directory = PACKAGE / ("analysis" if stage == "summaries" else "report")
        files = (file for file in directory.glob("*.*") if file.suffix != ".py")
        return states | {file.name: hash_file(file) for file in files if file.is_file()}
    shipped = read_json(SHIPPED_FINGERPRINTS_FILE)
    edited = {item: state for item, state in states.items() if shipped.get(item) != state}
    return edited | {
        f"revision {number}": ""
        for number, revision in enumerate(REVISIONS, 1)
        if not states.keys().isdisjoint(revision.scope)
    }


@cache
def _analyse_file(path: Path) -> tuple[str, list[str], list[str]]:
    """Return a file's fingerprint, its imports, and the names that it uses of unhashed modules."""

    def analyse() -> list[object]:
        references = syntax.list_references(path, [parse_file(path)])
        unhashed = list(filter(definitions.is_unhashed, references))
        return [hash_value(normalise_ast(parse_file(path))), [*iterate_imports(path)], unhashed]

    fingerprint, imported, references = definitions.get_cached_analysis(path, analyse)
    return fingerprint, imported, references


def _is_followed(module: str, packages: set[str]) -> bool:
    package = module.partition(".")[0]
    if package == "weatherproof":
        return module != package and not definitions.is_unhashed(module)
    return syntax.is_user_module(module, packages)


@cache
def _hash_contents(name: str) -> str:
    """Hash a file or a directory, cached until a size or a timestamp changes."""
    path = Path(os.path.expanduser(name)).absolute()
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    return str(
        get_cached(
            "contents",
            files,
            lambda: hash_value([(str(file.relative_to(path)), hash_file(file)) for file in files]),
        )
    )

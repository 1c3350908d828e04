"""Fingerprints of single definitions in the modules that are not hashed whole.

Those modules plan, store and describe results, and most of what they decide reaches a job through
its settings. The rest is hashed here: a constant that a job imports, such as `PRIORS`, a property
of its settings, and the flags of its components' registry entries.
"""

import ast
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from weatherproof.registry.entries import Component
from weatherproof.runtime import syntax
from weatherproof.runtime.files import get_cached, hash_file

# A job's address covers the constants, functions and methods that its code uses of these.
DECLARATIONS = (
    *("schema.fields", "schema.jobs", "schema.settings", "schema.spec", "schema.weights"),
    *("registry", "data.settings", "models.architectures", "config"),
    *("pipeline.stages", "pipeline.plan"),
)
# Of these it covers only constants, since their functions and classes compute no result.
INFRASTRUCTURE = (
    *("errors", "formatting", "layout", "runtime.files", "runtime.gpus", "runtime.locks"),
    *("runtime.progress", "runtime.provenance", "runtime.syntax", "pipeline.integrity"),
    *("pipeline.job", "pipeline.migrations.format1", "pipeline.migrations.format2"),
    *("pipeline.store", "pipeline.log_relay", "pipeline.runner", "pipeline.snakemake"),
)
# Jobs construct these classes themselves. The planner resolves all other classes' defaults.
JOB_SETTINGS = ("schema.jobs", "pipeline.stages")
# A job's own entries count by their targets and flags, so that adding an entry retrains nothing.
# RESULTS is only a location.
UNHASHED_NAMES = ("COMPONENTS", "RESULTS")


def is_unhashed(name: str) -> bool:
    """Whether the dotted `name` is, or is in, a library module that is not hashed whole."""
    return _is_in_modules(name, DECLARATIONS + INFRASTRUCTURE)


def list_flags(entry: Component) -> list[str]:
    """List the fields of a registry entry that are True, which a job may branch on."""
    return sorted(name for name, value in vars(entry).items() if value is True)


def fingerprint_definitions(references: Iterable[str]) -> dict[str, str]:
    """Return a fingerprint, under `module:NAME`, of each definition that the dotted names
    `references` lead to, directly or through other definitions in unhashed modules."""
    fingerprints: dict[str, str] = {}
    pending, visited = list(references), set()
    while pending:
        if (reference := pending.pop()) in visited:
            continue
        visited.add(reference)
        module, name = _split_reference(reference)
        if definition := name not in UNHASHED_NAMES and _read_module(module).get(name):
            fingerprint, used = definition
            fingerprints |= {f"{module}:{name}": fingerprint} if fingerprint else {}
            pending += used
    return fingerprints


def get_cached_analysis(path: Path, analyse: Callable[[], Any]) -> Any:
    """Return the JSON result of `analyse`, which reads the file `path`. The cache is keyed by
    content, so a copy or a new checkout of the library is not parsed again."""
    key = [analyse.__qualname__, syntax.list_packages(path), path.name, hash_file(path)]
    return get_cached([*key, _hash_analysers()], [], analyse)


@cache
def _hash_analysers() -> list[str]:
    store_files = map(Path(__file__).with_name, ("definitions.py", "fingerprint.py"))
    return list(map(hash_file, [Path(syntax.__file__), *store_files]))


def _is_in_modules(name: str, modules: Iterable[str]) -> bool:
    return f"{name}.".startswith(tuple(f"weatherproof.{module}." for module in modules))


@cache
def _split_reference(reference: str) -> tuple[str, str]:
    """Split `package.module.NAME.attribute` into `package.module` and `NAME`."""
    module, name = reference, ""
    # A case-insensitive file system would find `registry.Entries` too, so match the case.
    while not (module.islower() and syntax.locate_module(module)):
        module, _, name = module.rpartition(".")
    return module, name


@cache
def _read_module(module: str) -> dict[str, tuple[str | None, list[str]]]:
    """Return, for each name in `module`, its fingerprint and the references that it makes."""
    path = syntax.locate_module(module)
    assert path
    return dict(get_cached_analysis(path, lambda: _analyse_module(module, path)))


def _analyse_module(module: str, path: Path) -> dict[str, tuple[str | None, list[str]]]:
    reexported = filter(is_unhashed, syntax.iterate_imports(path))
    names: dict[str, tuple[str | None, list[str]]] = {
        name.rpartition(".")[2]: (None, [name]) for name in reexported
    }
    for name, statements in syntax.list_definitions(path).items():
        nodes = [node for statement in statements for node in _select_nodes(module, statement)]
        references = syntax.list_references(path, nodes)
        used = [module + x if x.startswith(".") else x for x in references]
        hashed = [node for node in nodes if isinstance(node, ast.stmt)]
        fingerprint = syntax.hash_value(syntax.normalise_ast(hashed)) if hashed else None
        names[name] = fingerprint, list(filter(is_unhashed, used))
    return names


def _select_nodes(module: str, statement: ast.stmt) -> list[ast.AST]:
    """Return the parts of a top-level statement that can change a result."""
    if not isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return [statement]
    if not _is_in_modules(module, DECLARATIONS):
        return []
    if isinstance(statement, ast.FunctionDef):
        return [statement]
    methods = [node for node in statement.body if isinstance(node, ast.FunctionDef)]
    # A field whose default is None is left out, so that adding an optional setting moves nothing.
    defaults = [
        node
        for node in statement.body
        if isinstance(node, ast.AnnAssign) and node.value and ast.unparse(node.value) != "None"
    ]
    return [*statement.bases, *methods, *defaults * _is_in_modules(module, JOB_SETTINGS)]

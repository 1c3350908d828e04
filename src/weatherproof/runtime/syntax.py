"""Static analysis of a Python file: its normalised syntax tree, imports and definitions."""

import ast
import hashlib
import importlib.util
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from weatherproof.layout import PACKAGE

_LOG_LEVELS = ("debug", "info", "warning", "warn", "error", "exception", "critical")
_IGNORED_FIELDS = ("returns", "msg", "type_comment")  # an annotation, an assertion's message
_HASHED_IF_ZERO = ("level", "is_async", "simple", "value")  # all of 3.11's that can be 0 or False


def hash_value(value: Any) -> str:
    """Hash plain data. 1 and 1.0 are the same."""

    def parse_number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    canonical = json.dumps(json.loads(json.dumps(value), parse_float=parse_number), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()[:12]


def normalise_ast(node: Any, messages: bool = False) -> Any:
    """Reduce a syntax tree to what can change a result: no comments, layout or docstrings and,
    unless `messages`, none of the text that is logged or raised.

    The result is the same under every Python version: see `_get_portable_fields`.
    """
    if isinstance(node, list):
        return [normalise_ast(item, messages) for item in node if not _is_no_op(item, messages)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = _get_portable_fields(node)
    if not messages:
        fields = {name: value for name, value in fields.items() if name not in _IGNORED_FIELDS}
        if isinstance(node, ast.arg):
            fields.pop("annotation", None)
        elif isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
            fields["exc"] = node.exc.func
        elif isinstance(node, ast.Expr) and _is_message(node.value):
            fields["value"] = _list_side_effects(node.value)
    normalised = {name: normalise_ast(value, messages) for name, value in fields.items()}
    non_empty = {name: value for name, value in normalised.items() if value not in (None, [])}
    return [type(node).__name__, non_empty]


def _get_portable_fields(node: ast.AST) -> dict[str, Any]:
    """Return a node's fields as Python 3.11 parses them, since stored addresses began there.

    A field that a later version adds is empty or 0 (3.15's `is_lazy`) in code that does not use it.
    """
    fields = {
        name: value for name, value in ast.iter_fields(node) if value or name in _HASHED_IF_ZERO
    }
    if isinstance(node, ast.FormattedValue) and isinstance(node.format_spec, ast.Constant):
        fields["format_spec"] = ast.JoinedStr([node.format_spec])
    elif isinstance(node, ast.JoinedStr):  # 3.12 splits literal text, and adds empty strings
        fields["values"] = []
        for is_text, group in groupby(node.values, lambda value: isinstance(value, ast.Constant)):
            parts: list[Any] = list(group)
            if not is_text:
                fields["values"] += parts
            elif text := "".join(part.value for part in parts):
                fields["values"].append(ast.Constant(text))
    return fields


def _is_no_op(node: Any, messages: bool) -> bool:
    if not isinstance(node, ast.Expr):
        return False
    is_pure_message = (
        not messages and _is_message(node.value) and not _list_side_effects(node.value)
    )
    return isinstance(node.value, ast.Constant) or is_pure_message


def _is_message(node: ast.expr) -> bool:
    if not isinstance(node, ast.Call):
        return False
    receiver, _, name = ast.unparse(node.func).lower().rpartition(".")
    is_logger = receiver.endswith(("log", "logger", "warnings")) or receiver.startswith("logging")
    return (is_logger and name in _LOG_LEVELS) or (not receiver and name == "print")


def _list_side_effects(message: ast.expr) -> list[ast.AST]:
    """List the calls and assignments in a message's arguments, which may have side effects."""
    descendants = list(ast.walk(message))[1:]
    return [node for node in descendants if isinstance(node, ast.Call | ast.NamedExpr)]


@cache
def parse_file(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes())


def iterate_imports(path: Path) -> Iterator[str]:
    """Yield every name that may be a module which the file imports."""
    return (name for name, _ in _list_imports(path))


def list_references(path: Path, nodes: Sequence[ast.AST]) -> list[str]:
    """List the dotted names, such as `package.module.NAME`, that `nodes` use through the imports
    of the file `path`. Any other name is given with a leading dot, as `.NAME`."""
    imported = {alias: name for name, alias in _list_imports(path)} | {PACKAGE.name: PACKAGE.name}
    references = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        attributes = ""
        while isinstance(node, ast.Attribute):
            attributes = f".{node.attr}{attributes}"
            node = node.value
        if isinstance(node, ast.Name):
            references.add(imported.get(node.id, f".{node.id}") + attributes)
    return sorted(references)


def list_definitions(path: Path) -> dict[str, list[ast.stmt]]:
    """Return the file's top-level statements under each name that they define or modify."""
    definitions: dict[str, list[ast.stmt]] = defaultdict(list)
    for statement in parse_file(path).body:
        if isinstance(statement, ast.ClassDef | ast.FunctionDef):
            definitions[statement.name].append(statement)
            continue
        for node in ast.walk(statement):
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
            if is_stored or (isinstance(statement, ast.Expr) and isinstance(node, ast.Call)):
                definitions[re.split(r"\W", ast.unparse(node))[0]].append(statement)
    return definitions


def list_packages(path: Path) -> list[str]:
    """List the packages that contain the file `path`, outermost first."""
    packages = [parent.name for parent in path.parents if (parent / "__init__.py").exists()]
    return packages[::-1] or [path.parent.name]


def _list_imports(path: Path) -> Iterator[tuple[str, str | None]]:
    """Yield each imported dotted name, with the local name that stands for it, if one does."""
    for node in ast.walk(parse_file(path)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, alias.asname) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list_packages(path) if node.level else []
            parents = base[: len(base) - node.level + 1]
            module = ".".join(filter(None, [*parents, node.module]))
            yield module, None
            for alias in node.names:
                yield f"{module}.{alias.name}", alias.asname or alias.name


def is_user_module(module: str, packages: Collection[str]) -> bool:
    """Whether `module` is in one of the top-level `packages` or in the study directory."""
    package = module.partition(".")[0]
    return package in packages or get_package_root(package).parent == Path.cwd()


def list_user_files(module: str) -> list[Path]:
    """List the source files of a user's `module` and of the user's modules that it imports."""
    packages, pending, paths = {module.partition(".")[0]}, [module], dict[str, Path]()
    while pending:
        name = pending.pop()
        if name not in paths and is_user_module(name, packages) and (path := locate_module(name)):
            paths[name] = path
            pending += [*iterate_imports(path), name.rpartition(".")[0] or name]
    return sorted(paths.values())


@cache
def locate_module(module: str) -> Path | None:
    """Return the source file of `module` without importing it, or None."""
    package, *submodules = module.split(".")
    path = get_package_root(package).joinpath(*submodules)
    return next(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))), None)


@cache
def get_package_root(package: str) -> Path:
    """Return a top-level package's path, or the path it would have in the study directory."""
    if package == "weatherproof":
        return PACKAGE
    spec = importlib.util.find_spec(package) if package != "__main__" else None
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    return Path(spec.origin).with_suffix("") if spec and spec.origin else Path.cwd() / package

"""Atomic file writes, file hashes, and a cache that file changes invalidate."""

import getpass
import hashlib
import json
import os
import shutil
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from weatherproof.errors import UserError


@contextmanager
def write_atomically(
    path: Path, sync: bool = True, temporary_directory: Path | None = None
) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds.

    `sync` flushes it to disk first. `temporary_directory` defaults to `path.parent`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    name = f".partial-{uuid.uuid4().hex[:8]}{path.suffix}"
    temporary_path = (temporary_directory or path.parent) / name
    try:
        yield temporary_path
        if sync:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. "
            f"Check permissions and free space in {path.parent}, then run the same command again."
        ) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str, temporary_directory: Path | None = None) -> None:
    with write_atomically(path, temporary_directory=temporary_directory) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any, temporary_directory: Path | None = None) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n", temporary_directory)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_optional_json(path: Path) -> Any:
    """Read a JSON file. Return None if it is missing or invalid."""
    with suppress(FileNotFoundError, ValueError):
        return read_json(path)
    return None


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        hasher = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return hasher.hexdigest()


def copy_file(source: Path, path: Path) -> None:
    """Copy atomically, with the modification time. `path` may be `source`, to break a hard link."""
    with write_atomically(path) as temporary_path:
        shutil.copyfile(source, temporary_path)
        modified_ns = source.stat().st_mtime_ns
        os.utime(temporary_path, ns=(modified_ns, modified_ns))


def link_or_copy(source: Path, path: Path) -> None:
    """Hard-link an immutable file, which saves disk space, or copy it if linking fails.

    Weights are always copied: users edit them in place, which would change every link.
    """
    if source.suffix == ".safetensors":
        copy_file(source, path)
        return
    with write_atomically(path, sync=False) as temporary_path:
        try:
            os.link(source, temporary_path)
        except OSError:
            shutil.copyfile(source, temporary_path)


def rename_to_backup(path: Path, label: str) -> Path:
    """Rename `path` to `<stem>.<label>-<random><suffix>`, and return the new path."""
    return path.rename(path.with_stem(f"{path.stem}.{label}-{uuid.uuid4().hex[:6]}"))


def get_cache_directory() -> Path:
    """Return the per-user cache directory, which all studies share."""
    return user_cache_path("weatherproof")


def hash_file_stats(paths: Iterable[str | Path]) -> str:
    """Hash the names, sizes, mtimes and ctimes of `paths`, without reading them."""
    hasher = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}") from error
        hasher.update(
            ascii((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
        )
    return hasher.hexdigest()[:16]


def get_cached(
    cache_key: object, dependency_paths: Iterable[str | Path], compute: Callable[[], Any]
) -> Any:
    """Return `compute()` after a JSON round trip, cached on disk under `cache_key`.

    The entry is invalidated when the size or a timestamp of one of `dependency_paths` changes.
    """
    file_stats = hash_file_stats(dependency_paths)
    key = hashlib.sha256(f"{cache_key!a} {file_stats}".encode()).hexdigest()[:24]
    path = get_cache_directory() / "notes" / f"{key}.json"
    with suppress(OSError, ValueError):
        return read_json(path)
    text = json.dumps(compute())
    with suppress(OSError, UserError), write_atomically(path, sync=False) as temporary_path:
        temporary_path.write_text(text)
    return json.loads(text)


def get_node_local_directory() -> Path:
    """Return a private directory on this node. The home directory may be shared over NFS."""
    directory = Path(
        tempfile.gettempdir(), f"weatherproof-{getpass.getuser()}-{socket.gethostname()}"
    )
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise UserError(f"{directory} belongs to another user. Set TMPDIR to one that you own.")
    return directory

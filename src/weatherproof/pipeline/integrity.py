"""Checking that a stored result still has the bytes that its job wrote."""

import zipfile
import zlib
from pathlib import Path

from safetensors import SafetensorError, safe_open

from weatherproof.runtime.files import (
    get_cached,
    hash_file,
    read_json,
    read_optional_json,
    write_json,
)

CHECKSUM_FILE = "checksum.json"  # beside the output. Releases up to 0.2 wrote none
MIN_CACHED_BYTES = 2**16  # a smaller file is hashed as fast as a cache entry is read


def write_checksum(output: Path) -> None:
    """Record the SHA-256 of a job's binary output. A JSON output is checked by parsing it."""
    if output.suffix != ".json":
        write_json(output.with_name(CHECKSUM_FILE), {"sha256": hash_file(output)})
        is_intact(output)  # fills the cache while the file is in memory


def is_intact(path: Path) -> bool:
    """Whether `path` exists, and was neither truncated, zeroed nor edited.

    A large file is read again only after its size, mtime or ctime has changed.
    """
    try:
        if path.suffix == ".json":
            read_json(path)
            return True
        size, checksum = path.stat().st_size, read_optional_json(path.with_name(CHECKSUM_FILE))
        if size < MIN_CACHED_BYTES:
            return _verify_contents(path, checksum)
        key = ("is intact", checksum)
        return bool(get_cached(key, [path.absolute()], lambda: _verify_contents(path, checksum)))
    except (FileNotFoundError, ValueError):
        return False


def _verify_contents(path: Path, checksum: dict[str, str] | None) -> bool:
    """Without a checksum, check an npz's own CRCs, or a safetensors file's header and length."""
    if checksum:
        return hash_file(path) == checksum["sha256"]
    try:
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return bool(archive.namelist()) and archive.testzip() is None
        safe_open(path, "np")
    except (zipfile.BadZipFile, zlib.error, EOFError, SafetensorError):
        return False
    return True

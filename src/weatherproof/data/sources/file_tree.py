"""Listing and reading in place the files of a directory, a tar, or nested zips."""

import io
import lzma
import os
import posixpath
import re
import shutil
import stat
import tarfile
import tempfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from weatherproof.data.pixels import get_member_offset
from weatherproof.errors import UserError
from weatherproof.layout import RESULTS
from weatherproof.runtime.files import hash_file_stats, write_atomically
from weatherproof.runtime.locks import hold_lock

DOWNLOADS = Path("downloads")
PACKS = DOWNLOADS / "packs"  # random-access copies of tars
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_LINK_DEPTH = 8
_CORRUPT_ARCHIVE_ERRORS = (EOFError, tarfile.TarError, zlib.error, lzma.LZMAError)
PathFilter = Callable[[str], bool]  # whether to enter the directory or zip at a path


class Member(NamedTuple):
    """A file. `path` treats zips as directories, and ends in `/` for a directory."""

    path: str
    origin: str | tuple[zipfile.ZipFile, zipfile.ZipInfo] | tuple[tarfile.TarFile, tarfile.TarInfo]

    @property
    def crc(self) -> int | None:
        """The CRC-32 from a zip's index, or None for other files."""
        return None if isinstance(self.origin, str) else getattr(self.origin[1], "CRC", None)

    @property
    def on_disk(self) -> str:
        """The path of the file, or of the tar that contains it."""
        return self.origin if isinstance(self.origin, str) else str(vars(self.origin[0])["name"])

    def open(self) -> IO[bytes]:
        with _wrap_read_errors(self.path):
            match self.origin:
                case zipfile.ZipFile() as archive, zipfile.ZipInfo() as entry:
                    if not _is_symlink(entry):
                        return archive.open(entry)
                    raise OSError(
                        "it is a link out of the archive. Pack it without zip --symlinks."
                    )
                case tarfile.TarFile() as tar, tarfile.TarInfo() as info:
                    if info.isfile() and (file := tar.extractfile(info)):
                        return file
                    raise OSError(
                        "it is a link. Pack it with tar --dereference --hard-dereference."
                    )
            return Path(self.on_disk).open("rb")

    def read(self) -> bytes:
        in_tar = isinstance(self.origin[0], tarfile.TarFile)
        with (
            self.open() as file,
            _wrap_tar_errors(self.on_disk) if in_tar else _wrap_read_errors(self.path),
        ):
            return file.read()


def walk_directory(root: Path, path_filter: PathFilter) -> Iterator[Member]:
    """List the files and directories under `root`, without opening archives."""
    if root.is_file():
        yield Member(root.name, str(root))
        return
    excluded_paths = {
        os.path.realpath(path) for path in (RESULTS, PACKS)
    }  # in case `root` contains the study
    ancestors: dict[str, list[str]] = {str(root): []}
    for directory, directories, files in os.walk(
        root, followlinks=True, onerror=_raise_listing_error
    ):
        real_path, chain = os.path.realpath(directory), ancestors.pop(directory)
        if real_path in chain:
            raise UserError(f"{directory} is a link to one of its ancestors. Remove the link.")
        if chain and real_path in excluded_paths:
            directories.clear()
            continue
        prefix = f"{Path(directory).relative_to(root.parent).as_posix()}/"
        directories[:] = sorted(
            name for name in directories if not is_ignored_path(name) and path_filter(prefix + name)
        )
        ancestors |= {os.path.join(directory, name): [*chain, real_path] for name in directories}
        yield Member(normalise_unicode(prefix), directory)
        for file in sorted(files):
            if not is_ignored_path(file):
                yield Member(normalise_unicode(prefix + file), os.path.join(directory, file))


def list_members(
    root: Path, path_filter: PathFilter, cache_directory: Path = PACKS
) -> Iterator[Member]:
    """List every file, opening `root` if it is an archive, and zips that `path_filter` accepts.

    A compressed tar is decompressed into `cache_directory`.
    """
    is_archive = root.is_file()
    if is_archive and root.name.lower().endswith(TAR_SUFFIXES):
        tar_path = _decompress_tar(root, cache_directory)
        archive_members = _resolve_members(list_tar_members(tar_path, root.name))
        yield from (
            member._replace(path=f"{root.name}/{member.path}") for member in archive_members
        )
        return
    for member in walk_directory(root, path_filter):
        if is_archive or (_is_zip(member.path) and path_filter(member.path)):
            yield from _list_zip_members(member.open(), member.path, path_filter)
        else:
            yield member


def list_tar_members(path: Path, name: str = "") -> Iterator[Member]:
    """List a tar's files. In a compressed tar, only sequential reads are fast."""
    with _wrap_tar_errors(name or path):
        tar = tarfile.open(path)  # noqa: SIM115 - lives as long as its members
        while info := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # bounds memory
            if not (info.isdir() or is_ignored_path(member_path := _normalise_name(info.name))):
                yield Member(member_path, (tar, info))
        if tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE:  # `next` ignores truncation
            raise EOFError


def _decompress_tar(path: Path, cache_directory: Path) -> Path:
    """Return an uncompressed copy, since seeking backwards restarts decompression."""
    with _wrap_tar_errors(path), tarfile.open(path) as tar:
        if isinstance(tar.fileobj, io.BufferedReader):
            return path
        copy = cache_directory / f"{path.name}-{hash_file_stats([path])}.tar"
        with hold_lock(copy.with_suffix(".lock")):
            if not copy.exists():
                with write_atomically(copy) as temporary_path, temporary_path.open("wb") as output:
                    output.writelines(_read_blocks(tar.fileobj, path))
    return copy


def _read_blocks(file: Any, name: Path) -> Iterator[bytes]:
    """Read separately from writing, to distinguish a corrupt archive from a full disk."""
    with _wrap_tar_errors(name):
        file.seek(0)
        yield from iter(lambda: file.read(2**20), b"")


@contextmanager
def _wrap_read_errors(name: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, zipfile.BadZipFile, *_CORRUPT_ARCHIVE_ERRORS) as error:
        cause = getattr(error, "strerror", None) or error  # which would repeat the name
        raise UserError(f"Cannot read {name}: {cause}") from error


@contextmanager
def _wrap_tar_errors(name: str | Path) -> Iterator[None]:
    with _wrap_read_errors(name):
        try:
            yield
        except _CORRUPT_ARCHIVE_ERRORS as error:
            raise UserError(f"{name} is not a tar, or is truncated.") from error


def get_natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """A key that sorts frame2 before frame10, so that neighbouring frames stay together."""
    return [
        int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))
    ], name


def _list_zip_members(file: IO[bytes], path: str, path_filter: PathFilter) -> Iterator[Member]:
    try:
        archive = zipfile.ZipFile(file, metadata_encoding="utf-8")
    except zipfile.BadZipFile as error:
        raise UserError(
            f"{path} is not a zip, or is truncated. Extract other archive formats than zip and tar."
        ) from error
    except UnicodeDecodeError as error:
        raise UserError(f"The names in {path} are not UTF-8. Unpack it first.") from error
    entries = (
        Member(name, (archive, info))
        for info in archive.infolist()
        if not is_ignored_path(name := _normalise_name(info.filename.replace("\\", "/")))
    )
    for name, origin in _resolve_members(entries):
        if not _is_zip(name):
            yield Member(f"{path}/{name}", origin)
        elif path_filter(f"{path}/{name}") and isinstance(entry := origin[1], zipfile.ZipInfo):
            yield from _list_zip_members(
                _open_inner_zip(file, archive, entry), f"{path}/{name}", path_filter
            )


def _normalise_name(name: str) -> str:
    """Return the path that a member extracts to: relative, without `.`, `..` or `//`."""
    if name.startswith((".", "/")) or "/." in name or "//" in name:
        is_directory = name.endswith(("/", "/."))
        name = (posixpath.normpath(f"/{name}") + "/" * is_directory).lstrip("/")
    return normalise_unicode(name)


def _resolve_members(entries: Iterable[Member]) -> Iterator[Member]:
    """List an archive as it extracts: a later member replaces an earlier one of the same name, and
    a link stands for its target. A link out of the archive remains, and fails when it is read."""
    by_name: dict[str, Member] = {}
    symlinks: dict[str, str] = {}
    for member in entries:
        name, info = member.path, member.origin[1]
        if isinstance(info, tarfile.TarInfo) and info.islnk():
            member = by_name.get(_normalise_name(info.linkname), member)
        by_name[name] = member
        symlinks.pop(name, None)
        if target := _read_symlink(member):
            symlinks[name] = posixpath.normpath(posixpath.join(posixpath.dirname(name), target))
    for name, target in symlinks.items():
        for _ in range(MAX_LINK_DEPTH):
            target = symlinks.get(target, target)
        if target in by_name:
            by_name[name] = by_name[target]
        elif descendants := [path for path in by_name if path.startswith(f"{target}/")]:
            del by_name[name]
            by_name |= {name + path.removeprefix(target): by_name[path] for path in descendants}
    return (
        item if item.path == name else Member(name, item.origin) for name, item in by_name.items()
    )


def _read_symlink(member: Member) -> str | None:
    """Return the target of an archive's member, if it is a symbolic link."""
    match member.origin:
        case _, tarfile.TarInfo() as info if info.issym():
            return normalise_unicode(info.linkname)
        case zipfile.ZipFile() as archive, zipfile.ZipInfo() as entry if _is_symlink(entry):
            with _wrap_read_errors(member.path):
                return normalise_unicode(os.fsdecode(archive.read(entry)))
    return None


def _is_symlink(entry: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(entry.external_attr >> 16)


def _open_inner_zip(file: IO[bytes], archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    """Open an inner zip with constant-time seeks; `ZipFile.open` rereads from the start."""
    if info.compress_type != zipfile.ZIP_STORED:
        copy = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as its members
        shutil.copyfileobj(archive.open(info), copy)
        return copy
    return io.BufferedReader(_FileSlice(file, get_member_offset(file, info), info.file_size))


class _FileSlice(io.RawIOBase):
    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self.file, self.start, self.length, self.position = file, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.length)[whence])
        return self.position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self.file.seek(self.start + self.position)
        content = self.file.read(max(0, min(len(buffer), self.length - self.position)))
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)


def _is_zip(path: str) -> bool:
    return path[-4:].lower() == ".zip"


def is_ignored_path(path: str) -> bool:
    return path.startswith(".") or "/." in path or "__MACOSX" in path or "@eaDir" in path


def normalise_unicode(path: str) -> str:
    """Normalise to NFC, since macOS decomposes accents, and escape bytes that are not UTF-8."""
    text = path.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)


def _raise_listing_error(error: OSError) -> None:
    raise UserError(f"Cannot list {error.filename}: {error.strerror}")

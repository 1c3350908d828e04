"""The images that a command is given: files, directories, archives and tables."""

import logging
import posixpath
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from weatherproof.data.decoding import decode_image, is_image
from weatherproof.data.pixels import LazyImages
from weatherproof.data.sources.file_tree import (
    TAR_SUFFIXES,
    Member,
    get_natural_sort_key,
    list_members,
)
from weatherproof.data.sources.path_resolver import PathResolver
from weatherproof.data.sources.table import read_file_column
from weatherproof.errors import UserError
from weatherproof.evaluation.reading import MAX_WORKER_COUNT
from weatherproof.formatting import format_list
from weatherproof.runtime.spreadsheet import unescape_formula
from weatherproof.schema.framing import Framing

type Paths = str | PathLike[str] | Iterable[str | PathLike[str]]

log = logging.getLogger(__name__)


class ImageFiles(LazyImages):
    """Decodes files on a thread pool. An unreadable file is black, and its error is recorded."""

    def __init__(self, files: Sequence[Member], framing: Framing) -> None:
        super().__init__(len(files), (framing.size, framing.size, 3), self._decode_file)
        self.files, self.framing, self.errors = files, framing, dict[int, str]()
        self._read_lock = threading.Lock()  # the members of a tar share one file position

    def __getitem__(self, indices: Any) -> np.ndarray:
        with ThreadPoolExecutor(min(MAX_WORKER_COUNT, torch.get_num_threads())) as pool:
            return np.stack(list(pool.map(self.read, self.rows[indices].tolist())))

    def _decode_file(self, row: int) -> np.ndarray:
        try:
            with self._read_lock:
                content = self.files[row].read()
            return decode_image(content, self.files[row].path, self.framing)
        except UserError as error:
            self.errors[row] = f"{str(error).removesuffix('.')}."
            return np.zeros(self.image_shape, np.uint8)


def list_image_files(paths: Paths) -> list[Member]:
    """List the images of `paths`. Each one's `path` begins as the user wrote it."""
    files: list[Member] = []
    for path in list_paths(paths):
        if is_table(path):
            if not (names := read_file_column(Member(str(path), str(path)))):
                raise UserError(f"{path} lists no images.")
            files += resolve_table_files(path, names)
        elif path.is_dir() or path.name.lower().endswith((".zip", *TAR_SUFFIXES)):
            members = list_contents(path)
            if skipped := [member.path for member in members if not is_image(member.path)]:
                log.warning("Skipped files without an image suffix: %s", format_list(skipped, 5))
            files += select_images(path, members)
        else:
            files.append(Member(str(path), str(path)))
    if not files:
        raise UserError("No images were given.")
    return files


def list_paths(paths: Paths) -> list[Path]:
    """Return `paths`, each of which must exist."""
    is_single = isinstance(paths, str | PathLike) or not isinstance(paths, Iterable)
    existing = []
    for path in [paths] if is_single else paths:  # type: ignore[union-attr]
        if not isinstance(path, str | PathLike):
            raise UserError(
                "Expected the paths of images, directories, archives or tables, but got "
                f"{type(path).__name__}. For a torch dataset, use predict_dataset."
            )
        if not Path(path).exists():
            raise UserError(f"{path} does not exist.")
        existing.append(Path(path))
    return existing


def is_table(path: Path) -> bool:
    return path.suffix.lower() == ".csv" and path.is_file()


def list_tree(path: Path) -> list[Member]:
    """List a directory or an archive, with paths that begin at its name. Archives in a directory
    are not opened. The decompressed copy of a tar is unlinked, and lives as long as its members."""
    with tempfile.TemporaryDirectory() as directory:
        return [*list_members(path, lambda name: name[-4:].lower() != ".zip", Path(directory))]


def list_contents(path: Path) -> list[Member]:
    """List the files of `list_tree`, with paths that begin with `path`."""
    return [
        member._replace(path=get_full_path(member, path))
        for member in list_tree(path)
        if not member.path.endswith("/")
    ]


def get_full_path(member: Member, root: Path) -> str:
    return member.origin if isinstance(member.origin, str) else str(root.parent / member.path)


def select_images(path: Path, members: Iterable[Member]) -> list[Member]:
    """Return the images among `members`, in a dataset's order, so that adaptation sees the same
    batches as in a study."""
    if not (images := [member for member in members if is_image(member.path)]):
        raise UserError(f"{path} holds no images.")
    return sorted(
        images,
        key=lambda image: list(map(get_natural_sort_key, image.path.rpartition(".")[0].split("/"))),
    )


def resolve_table_files(table: Path, names: Sequence[str]) -> Iterator[Member]:
    """Yield the image of each of a table's file `names`. They are relative to the table or to the
    working directory or, failing that, match an image below the table as they would in a study."""

    @cache
    def get_resolver() -> PathResolver:
        images = [member for member in list_contents(table.parent) if is_image(member.path)]
        return PathResolver(images, lambda _: True)

    missing = []
    for name in map(unescape_formula, names):
        candidates = (str(directory / name) for directory in (table.parent, Path()))
        if file := next(filter(posixpath.isfile, candidates), None):
            yield Member(file, file)
        elif member := get_resolver()(Member(str(table), str(table)), name, ""):
            yield member
        else:
            missing.append(name)
    if missing:
        raise UserError(f"{table} lists images that do not exist: {format_list(missing, 3)}.")

"""Resolving the file column of a label table to the dataset's images."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import PureWindowsPath
from urllib.parse import unquote

from weatherproof.data.sources.file_tree import Member, normalise_unicode
from weatherproof.errors import UserError

_URL = re.compile(r"(?:/data/local-files/\?d=|\w{2,}://)([^?]*).*")
_LABEL_STUDIO_UPLOAD = re.compile(r"/data/upload/(?:\d+/)?(?:[0-9a-f]{8}-)?(.+)")


class PathResolver:
    """Resolves a row's path relative to its table or, failing that, as a path suffix."""

    def __init__(self, images: Sequence[Member], is_clean: Callable[[Member], bool]) -> None:
        self.is_clean = is_clean
        self.by_path = {image.path: image for image in images}
        self.by_suffix: dict[str, list[Member]] = defaultdict(list)
        for image in images:
            for suffix in _list_path_suffixes(image.path.lower()):
                self.by_suffix[suffix].append(image)
                self.by_suffix[stem := suffix.rpartition(".")[0]].append(image)
            if stem.isdecimal():  # a spreadsheet drops a number's leading zeros
                self.by_suffix[f"/{int(stem)}"].append(image)

    def __call__(self, table: Member, file: str, directory: str) -> Member | None:
        """Return the image that `file` names. A suffix matches in `directory`, clean sets first."""
        spellings = [file]
        if url := _URL.fullmatch(file):
            spellings.append(f"/{normalise_unicode(unquote(url[1]))}")
        if upload := _LABEL_STUDIO_UPLOAD.fullmatch(file):  # it prefixes the original name
            spellings.append(normalise_unicode(unquote(upload[1])))
        return next(
            filter(None, (self._find_image(table, spelling, directory) for spelling in spellings)),
            None,
        )

    def _find_image(self, table: Member, file: str, directory: str) -> Member | None:
        path = posixpath.normpath(file.replace("\\", "/"))
        table_directory = posixpath.dirname(table.path)
        for start in (table_directory, directory):
            if image := self.by_path.get(posixpath.normpath(f"{start}/{path}")):
                return image
        # An absolute path from another machine matches only by its trailing components.
        for suffix in (
            _list_path_suffixes(path) if PureWindowsPath(path).anchor else [path, f"/{path}"]
        ):
            matches = [
                image
                for image in self.by_suffix.get(suffix.lower(), ())
                if image.path.startswith(directory)
            ]
            matches = [*filter(self.is_clean, matches)] or matches
            if len(matches) > 1:
                raise UserError(
                    f"{table.path}: {file} may be {matches[0].path} or {matches[1].path}."
                )
            if matches:
                return matches[0]
        return None


def _list_path_suffixes(path: str) -> Iterator[str]:
    parts = path.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))

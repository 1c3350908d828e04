"""ImageNet-C (Hendrycks and Dietterich 2019): its tars, gzipped or not, or their directories.

An image is `<corruption>/<severity>/<WordNet id>/<name>.JPEG`, at any depth. There are 3.75
million, so they are identified by name and file size instead of by content.
"""

import hashlib
import io
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from weatherproof.data.decoding import is_image, open_image
from weatherproof.data.image_set import EncodedImages, ImageSet
from weatherproof.data.sources.file_tree import (
    DOWNLOADS,
    PACKS,
    TAR_SUFFIXES,
    is_ignored_path,
    list_tar_members,
    walk_directory,
)
from weatherproof.data.sources.folder import FolderSource
from weatherproof.data.sources.listing import SetInfo
from weatherproof.data.sources.source import Archive, DatasetIndex, Source
from weatherproof.formatting import format_list
from weatherproof.runtime.files import get_cached, hash_file_stats, read_json, write_json
from weatherproof.runtime.locks import hold_lock
from weatherproof.schema.conditions import IMAGENET_C, TEST, Condition
from weatherproof.schema.framing import Framing
from weatherproof.schema.jobs import DataSettings

BASE_URL = "https://zenodo.org/records/2235448/files"
TAR_FILES = {
    "noise.tar": (22_565_673_785, "e80562d7f6c3f8834afb1ecf27252745", IMAGENET_C[:3]),
    "blur.tar": (7_112_704_951, "2d8e81fdd8e07fef67b9334fa635e45c", IMAGENET_C[3:7]),
    "weather.tar": (12_797_438_995, "33ffea4db4d93fe4a428c40a6ce0c25d", IMAGENET_C[7:11]),
    "digital.tar": (7_757_510_705, "89157860d7b10d5797849337ca2e5c03", IMAGENET_C[11:15]),
    "extra.tar": (15_789_490_144, "d492dfba5fc162d8ec2c3cd8ee672984", IMAGENET_C[15:]),
}
CLEAN_FRAMING = Framing(224, 0.875)  # ImageNet-C's preprocessing before corruption
Sizes = dict[str, int]  # of one condition's files, by `<WordNet id>/<file>`


class ImageNetC(Source):
    archives = tuple(
        Archive(
            f"{BASE_URL}/{name}?download=1",
            md5,
            DOWNLOADS / "imagenet-c" / name,
            range(size, size + 1),
            corruptions,
        )
        for name, (size, md5, corruptions) in TAR_FILES.items()
    )
    corruptions, synthetic_splits, benchmark_size, has_training_images = IMAGENET_C, (), 224, False
    scaled_by_alexnet = True

    def get_expected_info(self, condition: Condition) -> SetInfo | None:
        matching_archives = (
            archive
            for archive in self.archives
            if condition.corruption in (archive.corruptions or ())
        )
        return next(
            (SetInfo(f"published, MD5 {archive.md5}", 50_000) for archive in matching_archives),
            None,
        )

    def list_watched_paths(self, conditions: Collection[Condition]) -> Iterator[str | Path]:
        for path in self._list_locations():
            yield from [path, *sorted(path.glob("*/"))]
        if self.dataset.clean:
            yield from self._make_clean_source().list_watched_paths([TEST])

    def scan_dataset(self, conditions: Collection[Condition]) -> DatasetIndex:
        set_infos = {
            condition: contents
            for condition, (contents, _) in self._locate_sets(conditions).items()
        }
        clean = (
            self._make_clean_source().scan_dataset([TEST])
            if self.dataset.clean
            else DatasetIndex({})
        )
        notes, expected_size = [*clean.notes], f"{self.benchmark_size}x{self.benchmark_size}"
        if sizes := sorted({info.image_size for info in set_infos.values()} - {"", expected_size}):
            notes.append(
                f"The corrupted images are {format_list(sizes)} pixels, where ImageNet-C's are "
                f"{expected_size}. They are not resized, so scores on them and their mCE are not "
                "comparable with published ImageNet-C results."
            )
        return DatasetIndex(set_infos | clean.contents, clean.unused, notes)

    def make_settings(
        self, condition: Condition, contents: SetInfo, framing: Framing
    ) -> DataSettings:
        return super().make_settings(condition, contents, CLEAN_FRAMING)

    def read(self, settings: DataSettings) -> ImageSet:
        if (condition := settings.condition) == TEST:
            return self._make_clean_source().read(settings)
        if self.dataset.path:
            contents, path = self._locate_sets([condition]).get(
                condition, (SetInfo("", 0), self.path)
            )
            self.require_unchanged(settings, contents.identity)
        else:
            path = self.list_downloads([condition])[0].file
        if path.is_dir():
            files = sorted(_read_file_sizes(path))
            images = EncodedImages(files, lambda row: (path / files[row]).read_bytes())
        else:
            pack = _repack_tar(path) / f"{condition}.pack"
            spans = read_json(pack.with_suffix(".json"))
            files = sorted(spans)
            images = EncodedImages.from_pack(files, pack, np.array([spans[file] for file in files]))
        classes, labels = np.unique([file.partition("/")[0] for file in files], return_inverse=True)
        return ImageSet(
            images, labels, np.array([file.rpartition(".")[0] for file in files]), classes
        )

    def _make_clean_source(self) -> FolderSource:
        return FolderSource(
            self.dataset.model_copy(update={"path": self.dataset.clean, "clean": None})
        )

    def _list_locations(self) -> Iterator[Path]:
        """Yield each tar, and each directory that contains one condition."""

        def should_enter(path: str) -> bool:
            return not re.search(r"(/[1-5]/[^/]+|/n\d{8})$", path)

        for member in walk_directory(self.path, should_enter) if self.dataset.path else ():
            is_tar = member.path.lower().endswith(TAR_SUFFIXES) or self.path.is_file()
            if is_tar or _parse_condition(member.path.split("/")[:-1]):
                yield Path(str(member.origin))

    def _locate_sets(
        self, conditions: Collection[Condition]
    ) -> dict[Condition, tuple[SetInfo, Path]]:
        """Locate each condition. Of a tar and its extracted copy, take the more complete."""
        candidates: dict[Any, list[tuple[Any, Path]]] = defaultdict(list)
        for path in self._list_locations():
            if path.is_dir():
                if (directory_condition := _parse_condition(path.parts)) in conditions and (
                    sizes := _read_file_sizes(path)
                ):
                    first = path / min(sizes)
                    image_size = _read_image_size(first.read_bytes(), str(first))
                    candidates[directory_condition].append(
                        (_make_set_info(sizes, image_size), path)
                    )
                continue
            archive = next(
                (archive for archive in self.archives if archive.matches_file(path)), None
            )
            scanned = (
                {}
                if archive
                else get_cached("imagenet-c", [__file__, path], partial(_scan_tar, path))
            )
            for condition in conditions:
                if archive and condition.corruption in (archive.corruptions or ()):
                    candidates[condition].append((self.get_expected_info(condition), path))
                elif str(condition) in scanned:
                    candidates[condition].append((SetInfo(*scanned[str(condition)]), path))
        return {
            c: max(
                options, key=lambda candidate: (candidate[0].image_count, candidate[0].is_expected)
            )
            for c, options in candidates.items()
        }


def _parse_condition(directories: Collection[str]) -> Condition | None:
    corruption, severity = ["", "", *directories][-2:]
    corruption = corruption.lower().replace("_", "-")
    is_known = corruption in IMAGENET_C and severity in tuple("12345")
    return Condition("test", corruption, int(severity)) if is_known else None


def _is_image(name: str) -> bool:
    return is_image(name) and not is_ignored_path(name)


def _read_file_sizes(path: Path) -> Sizes:
    files = (
        (directory.name, file)
        for directory in path.glob("[!.]*/")
        for file in os.scandir(directory)
    )
    return {
        f"{label}/{file.name}": file.stat().st_size for label, file in files if _is_image(file.name)
    }


def _make_set_info(sizes: Sizes, image_size: str) -> SetInfo:
    identity = hashlib.sha256(repr(sorted(sizes.items())).encode()).hexdigest()[:32]
    return SetInfo(identity, len(sizes), image_size=image_size)


def _read_image_size(content: bytes, name: str) -> str:
    """One image represents its condition, since reading rejects images of another size."""
    with open_image(io.BytesIO(content), name) as image:
        return f"{image.width}x{image.height}"


def _iterate_images(tar: Path) -> Iterator[tuple[Condition, str, bytes]]:
    for member in list_tar_members(tar):
        parts = member.path.split("/")
        if is_image(member.path) and (condition := _parse_condition(parts[:-2])):
            yield condition, "/".join(parts[-2:]), member.read()


def _scan_tar(tar: Path) -> dict[str, SetInfo]:
    sizes: dict[Condition, Sizes] = defaultdict(dict)
    image_sizes: dict[Condition, str] = {}
    for condition, name, content in _iterate_images(tar):
        sizes[condition][name] = len(content)
        if condition not in image_sizes:
            image_sizes[condition] = _read_image_size(content, f"{tar.name}: {name}")
    return {str(c): _make_set_info(file_sizes, image_sizes[c]) for c, file_sizes in sizes.items()}


def _repack_tar(tar: Path) -> Path:
    """Write one pack per condition in a single pass: a gzipped tar has no random access."""
    directory = PACKS / f"{tar.name}-{hash_file_stats([tar])}"
    with hold_lock(directory / ".lock"):
        if not (directory / "whole").exists():
            packs, spans = {}, defaultdict[Condition, dict[str, tuple[int, int]]](dict)
            with ExitStack() as stack:
                for condition, name, content in _iterate_images(tar):
                    if condition not in packs:
                        packs[condition] = stack.enter_context(
                            (directory / f"{condition}.pack").open("wb")
                        )
                    spans[condition][name] = (
                        packs[condition].tell(),
                        packs[condition].write(content),
                    )
            for condition, set_spans in spans.items():
                write_json(directory / f"{condition}.json", set_spans)
            (directory / "whole").touch()
    return directory

"""The base class of dataset readers."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from weatherproof.data.bit_depth import FULL_DEPTH, infer_bit_depth
from weatherproof.data.image_set import ImageSet
from weatherproof.data.settings import DatasetConfig
from weatherproof.data.sources.file_tree import DOWNLOADS, PathFilter, walk_directory
from weatherproof.data.sources.listing import (
    Listing,
    SetInfo,
    UnusedDirectories,
    is_checksum,
    make_changed_error,
)
from weatherproof.errors import UserError
from weatherproof.runtime.files import get_cached, hash_file
from weatherproof.schema.conditions import SPLITS, SYNTHETIC_CORRUPTIONS, Condition
from weatherproof.schema.framing import Framing
from weatherproof.schema.jobs import DataSettings


class Archive(NamedTuple):
    url: str
    md5: str
    file: Path
    sizes: range = range(0)  # plausible file sizes; other files are not hashed
    corruptions: tuple[str, ...] | None = None  # None is all; "" is the clean images

    def matches_file(self, path: Path) -> bool:
        return path.stat().st_size in self.sizes and get_md5(path) == self.md5


class DatasetIndex(NamedTuple):
    contents: dict[Condition, SetInfo]
    unused: UnusedDirectories = {}
    notes: Sequence[str] = ()


def get_md5(path: Path) -> str:
    return str(get_cached("md5", [path], lambda: hash_file(path, "md5")))


def make_absolute_path(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


class Source:
    """A dataset reader. By default it decodes the files that `list_images` returns."""

    archives: ClassVar[tuple[Archive, ...]] = ()  # as published
    corruptions: ClassVar[Collection[str] | None] = SYNTHETIC_CORRUPTIONS  # None: any name
    # where missing corruptions are synthesised
    synthetic_splits: ClassVar[tuple[str, ...]] = SPLITS
    fit: ClassVar[str] = "squash"  # under `auto`, for a network with no framing of its own
    synthetic: ClassVar[bool] = False
    # Set for a benchmark of corrupted test images: they have this size, the clean images are
    # distributed separately, and a partial copy is accepted.
    benchmark_size: ClassVar[int | None] = None
    has_training_images: ClassVar[bool] = True  # whether it can have a training split
    scaled_by_alexnet: ClassVar[bool] = False  # whether mCE is normalised by AlexNet's errors
    has_reference_results: ClassVar[bool] = False  # whether the reference results apply to it

    def __init__(self, dataset: DatasetConfig) -> None:
        self.dataset, self.path = dataset, make_absolute_path(dataset.path or DOWNLOADS)
        self.roots = [make_absolute_path(path) for path in (dataset.path, dataset.clean) if path]

    @property
    def is_user_defined(self) -> bool:
        """Whether the user defines its set names and splits."""
        return self.corruptions is None

    def list_config_errors(self) -> Iterator[str]:
        """Yield a message for each `dataset` setting that is invalid for this reader."""
        dataset, size = self.dataset, self.benchmark_size
        path, url, checksum = dataset.path, dataset.url, dataset.checksum
        if path is None and not self.archives:
            yield f"dataset.path: is needed when dataset.kind is {dataset.kind}."
        elif path and "://" in path:
            yield "dataset.path: must be a local file or directory. Download it first."
        elif path and url:
            yield "dataset.url: nothing is downloaded while dataset.path is set. Give one of them."
        elif url and not url.startswith(("http://", "https://")):
            yield "dataset.url: must start with https:// or http://. A file goes in dataset.path."
        elif checksum and (self.path.is_dir() if path else not url or len(self.archives) > 1):
            yield "dataset.checksum: needs dataset.path or dataset.url to be one archive."
        if dataset.clean and not size:
            yield f"dataset.clean: {dataset.kind} has its clean images under dataset.path."
        for key in ("size", "fit"):
            if size and getattr(dataset, key) not in ("auto", size):
                yield f"dataset.{key}: {dataset.kind} is not resized. Set it to auto."
        for key in ("file_column", "label_column", "missing_labels", "bit_depth"):
            if getattr(dataset, key) is not None and not (self.is_user_defined or dataset.clean):
                yield f"dataset.{key}: applies only to your own images, not to {dataset.kind}."
        if dataset.test != "auto" and not self.is_user_defined:
            yield f"dataset.test: {dataset.kind} has test images of its own. Set it to auto."

    def list_downloads(self, conditions: Collection[Condition]) -> list[Archive]:
        """List the archives to fetch. `dataset.url` names one archive or their directory."""
        url, checksum, archives = self.dataset.url, self.dataset.checksum, []
        names = {c.corruption for c in conditions if c.corruption or not self.dataset.clean}
        for archive in () if self.dataset.path else self.archives:
            if url and (url.endswith("/") or len(self.archives) > 1):
                archive = archive._replace(url=f"{url.rstrip('/')}/{archive.file.name}")
            elif url:
                archive = archive._replace(url=url)
            if checksum and checksum != archive.md5:
                archive = archive._replace(
                    md5=checksum, file=DOWNLOADS / checksum / archive.file.name
                )
            if archive.corruptions is None or names & {*archive.corruptions}:
                archives.append(archive)
        return archives

    def get_expected_info(self, condition: Condition) -> SetInfo | None:
        """Return the published archive's summary for `condition`, without reading files."""
        raise NotImplementedError

    def list_watched_paths(self, conditions: Collection[Condition]) -> Iterator[str | Path]:
        """Yield the paths whose sizes and modification times invalidate a cached scan."""
        for root in self.roots:
            yield from (
                str(file.origin) for file in walk_directory(root, self.get_path_filter(conditions))
            )

    def scan_dataset(self, conditions: Collection[Condition]) -> DatasetIndex:
        """Scan the local copy for `conditions`."""
        if self.path.is_file() and any(
            archive.matches_file(self.path) for archive in self.archives
        ):
            return DatasetIndex(
                {c: info for c in conditions if (info := self.get_expected_info(c))}
            )
        listing = self.list_images(conditions)
        set_infos = {condition: listing.get_set_info(condition) for condition in listing.samples}
        # A model has one framing.
        square = all(contents.is_square for contents in set_infos.values())
        evidence = {str(c): listing.get_depth_evidence(c) for c in set_infos}
        notes, depth = [*listing.notes], self.dataset.bit_depth or infer_bit_depth(evidence)
        if depth < FULL_DEPTH and not self.dataset.bit_depth:
            notes.append(
                f"The 16-bit images use only {depth} bits, so {2**depth - 1} is read as white. "
                "dataset.bit_depth overrides this."
            )
        is_reduced = depth < FULL_DEPTH and listing.inspects_headers
        set_infos = {
            c: contents._replace(is_square=square, bit_depth=depth if is_reduced else None)
            for c, contents in set_infos.items()
        }
        return DatasetIndex(set_infos, listing.unused, notes)

    def get_path_filter(self, conditions: Collection[Condition]) -> PathFilter:
        return lambda path: True

    def list_images(self, conditions: Collection[Condition]) -> Listing:
        raise NotImplementedError

    def list_job_images(self, settings: DataSettings) -> Listing:
        return self.list_images({settings.condition})

    def make_settings(
        self, condition: Condition, contents: SetInfo, framing: Framing
    ) -> DataSettings:
        """Return only the settings that affect the pixels, so that addresses stay stable."""
        # Cropping a square image is a no-op, so the default crop is omitted from its address.
        framing = framing._replace(bit_depth=contents.bit_depth)
        default_framing = Framing(framing.size, bit_depth=contents.bit_depth)
        crop_is_noop = contents.is_square and self.fit == "crop"
        squash = (crop_is_noop and framing == default_framing) or None
        if (
            crop_is_noop
            and self.dataset.fit == "auto"
            and framing == default_framing._replace(crop=1)
        ):
            framing = default_framing
        return DataSettings(
            source=self.dataset.kind,
            condition=condition,
            identity=contents.identity,
            unreal=self.dataset.unreal,
            squash=squash,
            test=contents.test_fraction,
            converted=None if contents.needs_no_conversion else True,
            colour_managed=contents.has_icc_profiles or None,
            **framing._asdict(),
        )

    def read(self, settings: DataSettings) -> ImageSet:
        condition, listing = settings.condition, self.list_job_images(settings)
        if not listing.samples.get(condition):
            raise UserError(f"{self.path} has no images for {condition}.")
        if not is_checksum(settings.identity):
            self.require_unchanged(settings, listing.get_set_info(condition).identity)
        return replace(listing.read(condition, settings.framing), paired=settings.paired)

    def require_unchanged(self, settings: DataSettings, identity: str) -> None:
        if settings.identity != identity:
            raise make_changed_error(self.path)

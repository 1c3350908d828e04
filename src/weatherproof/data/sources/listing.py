"""The labelled files of each condition of a dataset."""

import hashlib
import io
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from weatherproof.data import bit_depth, colour, decoding
from weatherproof.data.bit_depth import FULL_DEPTH, DepthEvidence, is_deep_colour, is_deep_grey
from weatherproof.data.colour import get_srgb_transform
from weatherproof.data.decoding import (
    decode_image,
    estimate_decoding_megabytes,
    needs_no_conversion,
    open_image,
    read_bit_depth,
)
from weatherproof.data.image_set import UNLABELLED, ImageSet
from weatherproof.data.pixels import LazyImages
from weatherproof.data.sources.file_tree import Member
from weatherproof.errors import UserError
from weatherproof.runtime.files import get_cached
from weatherproof.schema.conditions import Condition
from weatherproof.schema.framing import Framing

# Image directories that the study does not use, each with the condition that its name denotes.
UnusedDirectories = Mapping[str, Condition | None]


class Sample(NamedTuple):
    label: int
    name: str
    file: Member
    short_name: str | None = None  # if `name` had to be qualified; the identity hashes this one


class SetInfo(NamedTuple):
    """A summary of one condition's images. It is stored by position: append new fields."""

    identity: str
    image_count: int
    is_labelled: bool = True  # all images have labels
    is_square: bool = True
    needs_no_conversion: bool = True  # see `needs_no_conversion`
    # the test fraction, if splitting off a test set affects this set
    test_fraction: float | None = None
    directory: str = ""  # directory or table, for messages
    labelled_count: int = 0
    paired: bool | None = None  # see `ImageSet.paired`
    has_repeated_names: bool = False
    label_source: str = ""  # the table and column, unless directories give the labels
    has_icc_profiles: bool = False  # other than sRGB
    bit_depth: int | None = None  # see `Framing.bit_depth`; the same for all sets of a dataset
    decoding_megabytes: int = 0  # for its largest image
    image_size: str = ""  # such as 224x224, for files that are not resized

    @property
    def is_expected(self) -> bool:
        """Whether the image count is the published one instead of a measured one."""
        return is_checksum(self.identity)


class FileScan(NamedTuple):
    crcs: list[int]
    square: bool
    plain: bool
    has_icc_profiles: bool
    decoding_megabytes: int
    bit_depth: int
    has_8_bit_images: bool


@dataclass(frozen=True)
class Listing:
    classes: Sequence[str]
    samples: dict[Condition, list[Sample]]
    unused: UnusedDirectories = field(default_factory=dict)
    notes: Sequence[str] = ()  # warnings for the user
    inspects_headers: bool = False  # set if files may have any size and format
    directories: Mapping[Condition, str] = field(default_factory=dict)
    test_fractions: Mapping[Condition, float] = field(default_factory=dict)
    paired: Mapping[Condition, bool] = field(default_factory=dict)
    label_sources: Mapping[Condition, str] = field(default_factory=dict)

    def get_set_info(self, condition: Condition) -> SetInfo:
        """Summarise a set. Its identity is the same for archived and extracted files."""
        samples, scan = self.samples[condition], self._get_scan(condition)
        digest = hashlib.sha256(repr(list(self.classes)).encode())
        for sample, crc in zip(samples, scan.crcs, strict=True):
            digest.update(repr((sample.label, sample.short_name or sample.name, crc)).encode())
        labelled_count = sum(sample.label != UNLABELLED for sample in samples)
        return SetInfo(
            identity=digest.hexdigest()[:32],
            image_count=len(samples),
            is_labelled=labelled_count == len(samples),
            is_square=scan.square,
            needs_no_conversion=scan.plain,
            test_fraction=self.test_fractions.get(condition),
            directory=self.directories.get(condition, ""),
            labelled_count=labelled_count,
            paired=self.paired.get(condition),
            has_repeated_names=any(sample.short_name for sample in samples),
            label_source=self.label_sources.get(condition, ""),
            has_icc_profiles=scan.has_icc_profiles,
            decoding_megabytes=scan.decoding_megabytes,
        )

    def get_depth_evidence(self, condition: Condition) -> DepthEvidence:
        if not self.inspects_headers:
            return DepthEvidence()
        scan = self._get_scan(condition)
        return DepthEvidence(scan.bit_depth, scan.has_8_bit_images)

    def read(self, condition: Condition, framing: Framing) -> ImageSet:
        """Return a lazy set. Decoding verifies each file against the CRC in the identity."""
        samples, crcs = self.samples[condition], self._get_scan(condition).crcs

        def read_image(row: int) -> np.ndarray:
            file = samples[row].file
            if zlib.crc32(content := file.read()) != crcs[row]:
                raise make_changed_error(file.path)
            return decode_image(content, file.path, framing)

        images = LazyImages(len(samples), (framing.size, framing.size, 3), read_image)
        labels = np.array([sample.label for sample in samples])
        names = np.array([sample.name for sample in samples])
        return ImageSet(images, labels, names, np.array(self.classes))

    def _get_scan(self, condition: Condition) -> FileScan:
        """Scan a set's files. Jobs reuse the result that planning cached, unless a file changed."""
        files = [sample.file for sample in self.samples[condition]]
        disk_paths = dict.fromkeys(file.on_disk for file in files if file.crc is None)
        if not (disk_paths or self.inspects_headers):
            return self._scan_files(files)
        cache_key = [(file.path, file.crc) for file in files]
        paths = [__file__, decoding.__file__, colour.__file__, bit_depth.__file__, *disk_paths]
        return FileScan(*get_cached(cache_key, paths, lambda: self._scan_files(files)))

    def _scan_files(self, files: list[Member]) -> FileScan:
        crcs, square, plain = [], True, True
        has_profiles, megabytes, depth, has_8_bit_images = False, 0, 0, False
        for file in files:
            content = file.read() if file.crc is None else b""
            crcs.append(file.crc or zlib.crc32(content))
            if self.inspects_headers:
                stream = io.BytesIO(content) if file.crc is None else file.open()
                with stream, open_image(stream, file.path) as image:
                    square &= image.width == image.height
                    plain &= needs_no_conversion(image)
                    has_profiles |= get_srgb_transform(image) is not None
                    megabytes = max(megabytes, estimate_decoding_megabytes(image))
                    is_deep = is_deep_grey(image) or is_deep_colour(image)
                has_8_bit_images |= not is_deep
                if is_deep and depth < FULL_DEPTH:
                    depth = max(depth, read_bit_depth(content or file.read(), file.path))
        return FileScan(crcs, square, plain, has_profiles, megabytes, depth, has_8_bit_images)


def is_checksum(identity: str | None) -> bool:
    """Whether `identity` is an archive's checksum instead of a hash of the images."""
    return str(identity).startswith(("published", "mirror"))


def make_changed_error(path: object) -> UserError:
    return UserError(f"{path} has changed since this job was planned. Run snakemake again.")

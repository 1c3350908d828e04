"""CURE-TSR (Temel et al. 2017): the published zip, its inner zips, or extracted directories."""

import re
from collections import defaultdict
from collections.abc import Collection

from weatherproof.data.sources.file_tree import DOWNLOADS, PathFilter, list_members
from weatherproof.data.sources.listing import Listing, Sample, SetInfo
from weatherproof.data.sources.source import Archive, Source
from weatherproof.errors import UserError
from weatherproof.schema.conditions import CURE_TSR, Condition

URL = "https://zenodo.org/records/3903066/files/CURE-TSR.zip?download=1"
MD5 = "49c2f9b24e5e186cac6df136a14d28e0"
# Per condition. The unreal test count is inferred from the archive's total, and only sizes jobs.
REAL_COUNTS, UNREAL_COUNTS = {"train": 7292, "test": 3334}, {"train": 19610, "test": 8200}
CLASSES = (
    *("speed limit", "goods vehicles", "no overtaking", "no stopping", "no parking", "stop"),
    *("bicycle", "hump", "no left", "no right", "priority to", "no entry", "yield", "parking"),
)

_PART_PATTERN = re.compile(r"(?<![a-z])(real|unreal)[_ -](train|test)", re.IGNORECASE)
_FILE_PATTERN = re.compile(
    r"(0[12])_(0[1-9]|1[0-4])_(0\d|1[0-2])_0([0-5])_(\d+)\.bmp", re.IGNORECASE
)
_CHALLENGE_DIRECTORIES = {name.replace("-", ""): name for name in CURE_TSR}


class CureTsr(Source):
    archives = (Archive(URL, MD5, DOWNLOADS / "CURE-TSR.zip", range(4_700_000_000, 5_300_000_000)),)
    corruptions, synthetic_splits, has_reference_results = CURE_TSR, (), True

    def get_expected_info(self, condition: Condition) -> SetInfo:
        unreal = self.dataset.unreal and condition.corruption != "haze"
        count = REAL_COUNTS[condition.split] + unreal * UNREAL_COUNTS[condition.split]
        md5 = self.dataset.checksum or self.archives[0].md5
        return SetInfo(
            f"{'published' if md5 == self.archives[0].md5 else 'mirror'}, MD5 {md5}", count
        )

    def get_path_filter(self, conditions: Collection[Condition]) -> PathFilter:
        """Skip the zips and directories whose names match none of `conditions`."""
        splits = {condition.split for condition in conditions}
        challenges = {condition[1:] for condition in conditions}

        def should_enter(path: str) -> bool:
            name = path.rpartition("/")[2].lower()
            if part := _PART_PATTERN.match(name):
                return part[2] in splits and (self.dataset.unreal or part[1] == "real")
            challenge, _, severity = name.removesuffix(".zip").rpartition("-")
            if challenge in _CHALLENGE_DIRECTORIES and severity.isdecimal():
                return (_CHALLENGE_DIRECTORIES[challenge], int(severity)) in challenges
            return True

        return should_enter

    def list_images(self, conditions: Collection[Condition]) -> Listing:
        root = self.path if self.dataset.path else self.list_downloads(conditions)[0].file
        # Keyed by name, to deduplicate a zip and its extracted copy.
        samples_by_condition: dict[Condition, dict[str, Sample]] = defaultdict(dict)
        for member in list_members(root, self.get_path_filter(conditions)):
            directory, _, file = member.path.rpartition("/")
            if not (match := _FILE_PATTERN.fullmatch(file)):
                continue
            sequence, sign, challenge, severity, index = match.groups()
            corruption = ("", *CURE_TSR)[int(challenge)]
            parts, is_real = _PART_PATTERN.findall(directory), sequence == "01"
            if not (parts and (is_real or self.dataset.unreal)):
                continue
            condition = Condition(parts[-1][1].lower(), corruption, int(severity))
            if condition in conditions:
                name = f"{sequence}_{sign}_{index}"
                samples_by_condition[condition].setdefault(
                    name, Sample(int(sign) - 1, name, member)
                )
        if not samples_by_condition:
            raise UserError(
                f"dataset.path: {root} has no CURE-TSR images under Real_Train or Real_Test. "
                "For class directories under train/ and test/, set dataset.kind to folder."
            )
        return Listing(
            CLASSES,
            {key: sorted(samples.values()) for key, samples in samples_by_condition.items()},
        )

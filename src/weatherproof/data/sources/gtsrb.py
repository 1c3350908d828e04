"""GTSRB (Stallkamp et al. 2011), in torchvision's layout. It has no corruptions."""

import shutil
from collections.abc import Collection
from pathlib import Path

from weatherproof.data.sources.file_tree import DOWNLOADS, Member, PathFilter
from weatherproof.data.sources.listing import Listing, Sample, SetInfo
from weatherproof.data.sources.source import Archive, Source
from weatherproof.errors import UserError
from weatherproof.runtime.locks import hold_lock
from weatherproof.schema.conditions import Condition

CLASSES = tuple(f"{number:02}" for number in range(43))
BASE_URL = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/"
MD5 = {
    "GTSRB-Training_fixed.zip": "513f3c79a4c5141765e10e952eaa2478",
    "GTSRB_Final_Test_Images.zip": "c7e4e6327067d32654124b0fe9e82185",
    "GTSRB_Final_Test_GT.zip": "fe31e9c9270bbcd7b84b7f21a9d9d9e5",
}


class Gtsrb(Source):
    archives = tuple(
        Archive(BASE_URL + name, MD5[name], DOWNLOADS / "gtsrb" / name) for name in MD5
    )

    def get_expected_info(self, condition: Condition) -> SetInfo | None:
        count = {"train": 26640, "test": 12630}[condition.split]
        return None if condition.corruption else SetInfo("published", count)

    def get_path_filter(self, conditions: Collection[Condition]) -> PathFilter:
        return lambda path: "gtsrb" in path.lower()

    def list_images(self, conditions: Collection[Condition]) -> Listing:
        from torchvision.datasets import GTSRB

        root = self.path
        if self.dataset.path is None:
            self._extract_archives()
        elif not (root / "gtsrb").is_dir() and root.name == "gtsrb":
            root = root.parent
        samples = {}
        for condition in (c for c in conditions if not c.corruption):
            try:
                labelled_files = GTSRB(root, condition.split)._samples
            except (OSError, RuntimeError) as error:
                raise UserError(
                    f"{root} does not contain torchvision's gtsrb/ directory ({error}). "
                    "For class directories under train/ and test/, set dataset.kind to folder."
                ) from error
            samples[condition] = sorted(
                Sample(label, f"{CLASSES[label]}/{Path(file).stem}", Member(file, file))
                for file, label in labelled_files
            )
        return Listing(CLASSES, samples)

    def _extract_archives(self) -> None:
        with hold_lock(self.path / "gtsrb.lock"):
            if not (marker := self.path / "gtsrb" / "unpacked").exists():
                for archive in self.archives:
                    shutil.unpack_archive(archive.file, archive.file.parent)
                marker.touch()

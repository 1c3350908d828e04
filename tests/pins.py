"""The result directory names of every shipped study, pinned in fixtures/pins/: `make pins`.

A name that moves makes users compute that result again. Update the pins only when a declared
revision or a changed study file is the cause. Pages are left out, since they follow any edit.
"""

import json
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from pathlib import Path

import numpy as np
import yaml
from jobs import plan_study

from release import compute_release_fingerprints
from support import ROOT, write_files
from weatherproof.config.checkpoints import HubCheckpoint, pin_checkpoint
from weatherproof.config.loading import merge_configs
from weatherproof.layout import RESULTS
from weatherproof.pipeline.stages import STAGES
from weatherproof.pipeline.store.fingerprint import SHIPPED_FINGERPRINTS_FILE

PINS = ROOT / "tests/fixtures/pins"
STUDY_FILES = [ROOT / "config.yaml", *sorted(ROOT.glob("studies/*.yaml"))]
# These replace Hugging Face lookups. Any other network gets a checksum of zeros.
CHECKSUMS = {
    "timm/resnet50.tv_in1k": "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
    "timm/convnext_tiny.fb_in22k_ft_in1k": (
        "77b619e187de71bce58721689da0c009e84cc20677293d7d43105307e34d868a"
    ),
}


def write_placeholder_dataset(settings):
    """Write a fixed dataset for a study of the user's own images. PPM needs no encoder."""
    directories = ["n01443537", "n02504458"]
    if settings["methods"] != ["pretrained"]:
        sites = [f"train-{name}" for name in settings["corruptions"]]
        directories = ["train/a", "train/b", *sites]
    rng, header = np.random.RandomState(0), b"P6 40 32 255\n"
    names = [f"{directory}/{index}.ppm" for directory in directories for index in range(30)]
    files = {name: header + rng.bytes(40 * 32 * 3) for name in names}
    write_files(Path(settings["dataset"]["path"]), files)


def list_result_names(study_file, directory):
    """Plan `study_file` offline in the empty `directory`, and return its jobs' addresses."""
    defaults, overrides = (yaml.safe_load(x.read_text()) for x in (STUDY_FILES[0], study_file))
    settings = merge_configs(defaults, overrides)
    with chdir(directory):
        if settings["dataset"]["kind"] == "folder":
            write_placeholder_dataset(settings)
        for name in (name for name in settings["classifiers"] if name.startswith("timm/")):
            checkpoint = HubCheckpoint(CHECKSUMS.get(name, "0" * 64), None)
            pin_checkpoint(RESULTS / settings["study"], name, checkpoint)
        jobs = plan_study(settings).index.jobs
    return sorted(address for address, job in jobs.items() if STAGES[job.stage].role != "page")


def get_pin_file(study_file):
    return PINS / f"{study_file.stem}.txt"


def main():
    if json.loads(SHIPPED_FINGERPRINTS_FILE.read_text()) != compute_release_fingerprints():
        sys.exit("Run `make release` first: edited code is part of every name.")
    for path in set(PINS.glob("*.txt")) - set(map(get_pin_file, STUDY_FILES)):
        path.unlink()
    for study_file in STUDY_FILES:
        with tempfile.TemporaryDirectory() as directory:
            names, path = list_result_names(study_file, directory), get_pin_file(study_file)
        removed = set(path.read_text().split() if path.exists() else []) - set(names)
        for stage, count in sorted(Counter(name.split("/")[0] for name in removed).items()):
            print(f"{study_file.name}: {count} of the results under {stage}/ are no longer used")
        path.write_text("".join(f"{name}\n" for name in names))


if __name__ == "__main__":
    main()

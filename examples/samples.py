"""Extract the GTSRB sample or the Office sample from its public release. See docs/datasets.md.

python examples/samples.py gtsrb DIRECTORY gtsrb-sample.zip
python examples/samples.py office domain_adaptation_images.tar.gz office-sample.zip
"""

import argparse
import hashlib
import io
import re
import sys
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from weatherproof.data.decoding import decode_image
from weatherproof.data.settings import DatasetConfig
from weatherproof.data.sources.file_tree import Member, list_members
from weatherproof.data.sources.table import read_table
from weatherproof.errors import UserError
from weatherproof.runtime.files import write_atomically
from weatherproof.schema.framing import Framing

Files = Iterator[tuple[str, bytes]]
OFFICE_CLASSES = (  # those that Office-31 shares with Caltech-256
    *("back_pack", "bike", "calculator", "headphones", "keyboard", "laptop_computer"),
    *("monitor", "mouse", "mug", "projector"),
)


def select_gtsrb(release: list[Member]) -> Files:
    """Every fifth frame of each training track and every fourth test image, at 32x32."""
    tables = (file for file in release if file.path.endswith("/GT-final_test.csv"))
    labels = {
        row.file: int(row.label)
        for table in tables
        for row in read_table(table, DatasetConfig()).rows
    }
    for file in release:
        if match := re.search(r"Final_Training/Images/(\d+)/(\d+_(\d+))\.ppm$", file.path):
            if int(match[3]) % 5 == 4:
                yield (
                    f"train/{int(match[1]):02}/{match[2]}.png",
                    _encode_image(file, Framing(32), "PNG"),
                )
        elif match := re.search(r"Final_Test/Images/((\d+)\.ppm)$", file.path):
            if match[1] not in labels:
                raise UserError(f"{file.path} has no label. Add GTSRB_Final_Test_GT.zip.")
            if int(match[2]) % 4 == 0:
                yield (
                    f"test/{labels[match[1]]:02}/{match[2]}.png",
                    _encode_image(file, Framing(32), "PNG"),
                )


def select_office(release: list[Member]) -> Files:
    """Every eighth Amazon image is for validation. Webcam images alternate: unlabelled, test."""
    for file in release:
        match = re.search(r"(amazon|webcam)/(?:images/)?(\w+)/frame_(\d+)\.jpg$", file.path)
        if not (match and match[2] in OFFICE_CLASSES):
            continue
        name, number = f"{match[2].replace('back_', 'back')}/frame_{match[3]}", int(match[3])
        if match[1] == "amazon":
            path = f"{'train' if number % 8 else 'val'}/{name}"
        elif number % 2:  # hash the name, so that neither it nor the file order leaks the class
            path = f"train-webcam/{hashlib.sha256(name.encode()).hexdigest()[:12]}"
        else:
            path = f"test-webcam/{name}"
        yield f"{path}.jpg", _encode_image(file, Framing(144, crop=1), "JPEG", quality=85)


SAMPLES = {
    "gtsrb": (select_gtsrb, {"train": 7841, "test": 3158}),
    "office": (select_office, {"train": 843, "val": 115, "train-webcam": 151, "test-webcam": 144}),
}


def write_sample(name: str, release: Path, sample: Path) -> None:
    """Write the sample `name` of the dataset at `release` to the new zip `sample`."""
    if sample.exists():
        raise UserError(f"{sample} exists already.")
    select_files, expected = SAMPLES[name]
    # Keyed by name, to deduplicate a zip and its extracted copy.
    files = dict(select_files(list(list_members(release, lambda _: True))))
    counts = Counter(path.partition("/")[0] for path in files)
    if missing := [set_name for set_name in expected if not counts[set_name]]:
        raise UserError(f"{release} has no images for {', '.join(missing)}. See docs/datasets.md.")
    with (
        write_atomically(sample) as temporary_path,
        zipfile.ZipFile(temporary_path, "w") as archive,
    ):
        for path in sorted(files):
            archive.writestr(f"{name}-sample/{path}", files[path])
    for set_name, count in expected.items():
        mismatch = f", where the measured sample has {count:,}" * (counts[set_name] != count)
        print(f"{set_name}: {counts[set_name]:,} images{mismatch}")


def _encode_image(file: Member, framing: Framing, image_format: str, **options: int) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(decode_image(file.read(), file.path, framing)).save(
        stream, image_format, **options
    )
    return stream.getvalue()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("name", choices=SAMPLES)
    parser.add_argument("release", type=Path, help="its archive, or a directory of zips or files")
    parser.add_argument("sample", type=Path, help="the zip to write")
    try:
        write_sample(**vars(parser.parse_args()))
    except UserError as error:
        sys.exit(str(error))

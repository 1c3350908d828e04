"""The paths of the package and of the files in a study directory."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the checkout's Snakefile, workflow, profiles and configs in `template`.
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parents[1]
WORKFLOW = TEMPLATE / "workflow"

RESULTS = Path("results")
DATASET_SCAN_FILE = "dataset.json"  # in results/<study>/: the result of the last dataset scan

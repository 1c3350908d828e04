"""Update what a release ships about its own code: `make release`.

Nothing is written if a golden run's output has changed without a revision that covers its job.
"""

import json
import sys
import tempfile
from pathlib import Path

from weatherproof.pipeline.plan.conditions import BUILTIN_BACKEND, IMAGECORRUPTIONS_BACKEND
from weatherproof.pipeline.stages import STAGES
from weatherproof.pipeline.store.fingerprint import SHIPPED_FINGERPRINTS_FILE, compute_fingerprints
from weatherproof.registry import COMPONENTS
from weatherproof.runtime.files import write_json


def compute_release_fingerprints():
    components = [
        (x.id, x.target) for x in (*COMPONENTS, BUILTIN_BACKEND, IMAGECORRUPTIONS_BACKEND)
    ]
    states = {}
    for stage in (name for name, stage in STAGES.items() if stage.role != "page"):
        states |= compute_fingerprints(stage, components)
    return dict(sorted(states.items()))


def ship_fingerprints():
    write_json(SHIPPED_FINGERPRINTS_FILE, compute_release_fingerprints())


def record_golden_runs(cases, path):
    """Write the sketches of `cases` to `path`. Exit instead if a job's known sketch differs."""
    import golden  # imports torch, which ship_fingerprints does not need

    expected, actual = json.loads(path.read_text()), {}
    with tempfile.TemporaryDirectory() as name, golden.enter_study_directory(Path(name)):
        for case in cases:
            actual |= golden.run_case(case)
    if changed := golden.find_changed_jobs(actual, expected):
        message = (
            "These outputs changed without a revision. Add one to pipeline/store/revisions.py:"
        )
        sys.exit("\n  ".join([message, *changed]))
    sketches = {key: actual[key] | expected.get(key, {}) for key in sorted(actual)}
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(x)}" for key, x in sketches.items())
    path.write_text(f"{{\n{lines}\n}}\n")


def main():
    import golden
    import torch

    torch.set_num_threads(1)
    record_golden_runs(golden.CASES, golden.GOLDEN)
    ship_fingerprints()


if __name__ == "__main__":
    main()

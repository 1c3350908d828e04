"""The checks that let an upgrade reuse finished models: see golden.py and release.py."""

import json
from itertools import combinations

import golden
import pytest

from release import compute_release_fingerprints, record_golden_runs
from weatherproof.pipeline.stages import STAGES
from weatherproof.pipeline.store.fingerprint import SHIPPED_FINGERPRINTS_FILE
from weatherproof.pipeline.store.revisions import REVISIONS

EXPECTED = json.loads(golden.GOLDEN.read_text())
MIN_SEPARATION = 5  # tolerances between the outputs of two components


@pytest.fixture(scope="module")
def golden_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("golden")


@pytest.fixture
def golden_study(golden_directory):
    with golden.enter_study_directory(golden_directory):
        yield


def get_last_sketch(sketches, stage):
    return [(key, x) for key, x in sketches.items() if key.startswith(f"{stage}/")][-1]


def test_the_shipped_fingerprints_are_those_of_the_code():
    assert json.loads(SHIPPED_FINGERPRINTS_FILE.read_text()) == compute_release_fingerprints(), (
        "run `make release`"
    )


def test_every_revision_scope_exists():
    assert {item for revision in REVISIONS for item in revision.scope} <= {
        *compute_release_fingerprints()
    }


@pytest.mark.parametrize("case", golden.CASES)
def test_arithmetic_changes_only_with_a_revision(case, golden_study):
    if case == "datasets/imagecorruptions":
        pytest.importorskip("imagecorruptions")
    actual = golden.run_case(case)
    assert golden.find_changed_jobs(actual, EXPECTED) == [], "add to pipeline/store/revisions.py"
    assert actual.keys() <= EXPECTED.keys(), "run `make release`"


def test_golden_runs_cover_every_stage():
    stages = {name for name, stage in STAGES.items() if stage.role != "page"}
    assert {key.partition("/")[0] for key in EXPECTED} == stages, "add to golden.CASE_SETTINGS"


@pytest.mark.parametrize(("kind", "stage"), [("methods", "runs"), ("adaptations", "evaluations")])
def test_golden_runs_distinguish_every_pair_of_components(kind, stage, golden_study):
    sketches = {}
    for case in (case for case in golden.CASES if case.startswith(f"{kind}/")):
        outputs = golden.run_case(case)
        if any(key.startswith(f"{stage}/") for key in outputs):
            sketches[case] = get_last_sketch(outputs, stage)
    assert len(sketches) >= 8
    for (first, (key, actual)), (second, (_, expected)) in combinations(sketches.items(), 2):
        assert golden.measure_error(key, actual, expected) > MIN_SEPARATION, (first, second)


@pytest.mark.parametrize(
    ("case", "stage", "overrides"),
    [
        ("methods/mat", "runs", {"search": {"step_size": 1e-9}}),
        ("methods/mrat", "runs", {"search": {"step_size": 1e-9}}),
        ("adaptations/eata", "evaluations", {"eata": {"rate": 1e-9}}),
        ("adaptations/sar", "evaluations", {"sar": {"rate": 1e-9}}),
    ],
)
def test_golden_runs_detect_a_missing_step(case, stage, overrides, golden_study):
    key, expected = get_last_sketch(golden.run_case(case), stage)
    _, actual = get_last_sketch(golden.run_case(case, **overrides), stage)
    assert golden.measure_error(key, actual, expected) > MIN_SEPARATION


def test_release_records_new_jobs_and_refuses_changed_outputs(tmp_path):
    path = tmp_path / "golden.json"
    path.write_text('{"runs/removed-0": {}}')
    record_golden_runs(["methods/vanilla"], path)
    sketches = json.loads(path.read_text())
    assert "runs/removed-0" not in sketches
    key, sketch = get_last_sketch(sketches, "runs")
    sketch["weight"][1] += 0.01 * sketch["weight"][0]
    path.write_text(json.dumps(sketches))
    with pytest.raises(SystemExit, match=f"without a revision.*\n  {key}$"):
        record_golden_runs(["methods/vanilla"], path)
    assert json.loads(path.read_text()) == sketches

"""Running one job in the foreground, and training one model again."""

import pdb
import sys
import traceback
from pathlib import Path

import pytest
from jobs import enter_study, run_jobs

from support import create_tiny_config
from weatherproof import cli
from weatherproof.errors import UserError
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.snakemake.launch import plan_retraining
from weatherproof.runtime.locks import hold_lock

# Its result depends on a file that is not part of its address.
METHOD = """
from pathlib import Path
from weatherproof import Method

class Own(Method):
    def counterpart(self, batch):
        return batch.images * float(Path("scale").read_text())
"""
SETTINGS = {"methods": ["vanilla", "own:Own"], "evaluation": {"severities": [5]}}
NAME = "own-Own-cnn-seed0"


def make_plan(retrained=(), **changes):
    return plan_retraining(create_tiny_config(**SETTINGS | changes), list(retrained))


def run_predictions(plan):
    """Return the jobs that ran."""
    pending = plan.index.list_pending(plan.list_stage_jobs("predictions"))
    run_jobs(plan, pending)
    plan.index.retrainings.mark_complete()
    return pending


def get_model(plan):
    return plan.list_stage_jobs("runs")[1]


def snapshot_files():
    return {path: path.read_bytes() for path in Path("results").rglob("*") if path.is_file()}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "own.py").write_text(METHOD)
    (tmp_path / "scale").write_text("1")
    with enter_study(tmp_path):
        run_predictions(plan := make_plan())
        yield get_model(plan)


def test_retraining_replaces_one_model_in_one_study_and_overwrites_nothing(model):
    run_predictions(make_plan(study="other"))
    files = snapshot_files()
    Path("scale").write_text("not a number")
    with pytest.raises(ValueError, match="not a number"):
        run_predictions(failed := make_plan([NAME]))
    assert (get_model(make_plan()), run_predictions(make_plan())) == (model, [])

    Path("scale").write_text("0.5")
    plan = make_plan([str(model.directory)])
    run_jobs(plan, [retrained := get_model(plan)])  # as if interrupted before the predictions
    assert retrained.directory == get_model(failed).directory != model.directory
    assert retrained.output.read_bytes() != model.output.read_bytes()
    assert [job.inputs["run"] for job in run_predictions(make_plan([NAME]))] == [
        [retrained.address]
    ]
    assert files.items() <= snapshot_files().items()
    assert get_model(make_plan()).address == retrained.address
    assert get_model(make_plan(study="other")).address == model.address
    assert get_model(make_plan([NAME])).address not in (model.address, retrained.address)
    retrained.output.unlink()
    assert (get_model(make_plan()), run_predictions(make_plan())) == (model, [])


def test_retraining_rejects_unknown_and_ambiguous_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="Did you mean vanilla-cnn-seed0"):
        plan_retraining(create_tiny_config(), "vanila-cnn-seed0")
    config = create_tiny_config(sweep={"training.epochs": [1, 2]})
    with pytest.raises(UserError, match="ambiguous") as error:
        plan_retraining(config, "vanilla-cnn-seed0")
    assert all(job.address in str(error.value) for job in Plan(config).list_stage_jobs("runs"))


def test_debugging_runs_edited_code_of_a_locked_job_and_stores_nothing(model, monkeypatch):
    del sys.modules["own"]
    Path("own.py").write_text(METHOD.replace("return", "breakpoint(); return"))
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(sys._getframe(1).f_lineno))
    monkeypatch.setattr(pdb, "post_mortem", lambda frames: stops.append(frames))
    with hold_lock(model.directory / ".lock"):
        files = snapshot_files()
        cli.main(["debug", str(model.output)])
        assert stops == [7] * 8  # at each of 2 epochs x 4 batches
        Path("scale").write_text("not a number")
        with pytest.raises(SystemExit, match="1"):
            cli.main(["debug", str(model.directory)])
        assert traceback.extract_tb(stops[-1])[-1].name == "counterpart"
        assert snapshot_files() == files
    with pytest.raises(SystemExit, match="has no checkpoint"):
        cli.main(["debug", "--resume", str(model.directory)])
    model.get_input_path("clean").unlink()
    with pytest.raises(SystemExit, match="needs the unfinished results train-"):
        cli.main(["debug", str(model.directory)])
    with pytest.raises(SystemExit, match="is not a job's directory"):
        cli.main(["debug", "results/tiny"])

"""A run's terminal output, its ETA, and the files published with a report."""

import logging
from unittest.mock import Mock

import pytest

from support import Study, create_tiny_config, write_files
from weatherproof.pipeline.log_relay import LogMessage
from weatherproof.pipeline.plan import estimate
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.snakemake.eta import compute_makespan, estimate_eta
from weatherproof.pipeline.snakemake.internals import JobFailure
from weatherproof.pipeline.snakemake.resources import Cluster, Workstation
from weatherproof.pipeline.snakemake.terminal import Terminal
from weatherproof.pipeline.store import reports
from weatherproof.pipeline.store.publishing import get_public_directory, publish_page
from weatherproof.runtime.files import write_json
from weatherproof.runtime.progress import JobTiming

FAULTY_METHODS = b"""
import logging, os
from weatherproof import Method

class Mistaken(Method):
    def counterpart(self, batch):
        logging.getLogger("weatherproof.own").warning("nothing fits")
        logging.getLogger("weatherproof.own").info("chatter")
        return batch.pictures

class Stopped(Method):
    def counterpart(self, batch):
        breakpoint()

class Killed(Method):
    def counterpart(self, batch):
        os.kill(os.getpid(), 9)
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda **changes: Plan(create_tiny_config(**changes))


def test_failed_run_prints_warnings_errors_and_next_step(tmp_path):
    methods = ["own:Mistaken", "own:Killed", "own:Stopped"]
    study = Study(write_files(tmp_path, {"own.py": FAULTY_METHODS}), methods=methods)
    output = study.run("--until", "train_classifier", expect_success=False)
    assert output.count("own-Mistaken-cnn-seed0: nothing fits") == 1
    assert "return batch.pictures" in output
    assert "own-Killed-cnn-seed0 failed. Its log is results/tiny/runs/own-Killed" in output
    assert "lack of memory" in output
    assert "foreground.\nTo debug it: weatherproof debug results/tiny/runs/own-Stopped" in output
    assert not any(text in output for text in ("chatter", "jobid", "WorkflowError"))
    assert output.endswith("run the same command again. What has finished is kept.\n")


def test_eta_is_calibrated_on_similar_jobs(plan):
    plan = plan(seeds=[0, 1, 2, 3], training={"epochs": 50_000})
    machine, runs = Workstation(plan, 1, False), plan.list_stage_jobs("runs")
    planned_seconds = machine.estimate_seconds(runs[0])
    assert estimate_eta(runs, runs, machine) == (0, pytest.approx(4 * planned_seconds))
    JobTiming(1000).write(runs[0].directory)
    JobTiming(1000, left=250).write(runs[1].directory)
    assert not 500 < planned_seconds < 2000
    assert estimate_eta(runs, runs[1:], machine) == pytest.approx((1750 / 4000, 2250), rel=0.01)


def test_makespan_is_critical_path_or_total_load(plan):
    plan = plan(seeds=[0, 1, 2, 3])
    jobs = plan.list_stage_jobs("runs", "predictions")
    seconds = {job.address: 100 if job.stage == "runs" else 10 for job in jobs}
    assert compute_makespan(jobs, seconds, Workstation(plan, 2, False)) == 220
    assert compute_makespan(jobs, seconds, Cluster(allocations=50)) == 110


def test_the_estimate_counts_self_trainings_unlabelled_images(plan, monkeypatch):
    """It trains on two batches, of three passes each, and labels the site's with one more."""
    monkeypatch.setattr(estimate, "measure_steady_seconds", lambda step, **_: (step(), 1.0)[1])
    plan = plan(methods=["vanilla", "self-training", "mda", "mda-self-training"], variations="auto")
    estimator = estimate.Estimator(plan)
    work = [estimator.estimate_seconds(job) for job in plan.list_stage_jobs("runs")]
    assert work == pytest.approx([2 * 56 / 16 * x for x in (1, 7 / 3, 1, 10 / 6)])
    (fit,) = plan.list_stage_jobs("variations")
    # It is measured.
    assert estimator.estimate_seconds(fit) != fit.cost.seconds
    assert all(estimator.estimate_seconds(job) > 0 for job in plan.list_pending_jobs())


def write_report(plan, **files):
    files = {name.replace("_", "/") + ".bin": content for name, content in files.items()}
    write_files(get_public_directory(plan.report), {"report.html": b"page", **files})
    plan.report.write_record()
    return plan.report


@pytest.mark.parametrize("loses_manifest", [False, True])
def test_best_directory_always_matches_the_published_report(
    plan, loses_manifest, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("weatherproof"), "propagate", True)
    first = write_report(plan(), **{"best_fog.v2_weights": b"1"})
    second, third = write_report(plan(seeds=[1]), best_weights=b"2"), write_report(plan(seeds=[2]))
    best = first.study_directory / "best"
    publish_page(first)
    (best / "mine.onnx").touch()
    if loses_manifest:
        (first.study_directory / ".report.json").unlink()
    publish_page(second)
    assert sorted(file.name for file in best.rglob("*")) == ["mine.onnx", "weights.bin"]
    assert "mine.onnx is yours" in caplog.text
    (best / "mine.onnx").unlink()
    publish_page(third)
    assert not best.exists()
    publish_page(first)
    assert (best / "fog.v2/weights.bin").read_bytes() == b"1"


@pytest.mark.parametrize(
    ("previous_settings", "expected"),
    [
        ({}, "from other code or data"),
        ({"seeds": [0, 1], "search": {"steps": 5}}, "with seeds=[0, 1], search.steps=5"),
        ({"evaluation": {"temperature": False, "transfer": True}}, "with evaluation.transfer=true"),
        ({"sweep": {"training.epochs": [1, 2]}}, "with sweep={training.epochs: [1, 2]}"),
    ],
)
def test_report_description_names_differing_settings(plan, previous_settings, expected):
    shared = {"dataset": {"validation": 0.25}}
    directory = write_report(plan(**previous_settings, **shared)).directory
    assert reports.describe_differences(directory, plan(**shared).report) == expected


def test_cluster_job_is_not_retried_after_a_repeated_error(plan, tmp_path):
    terminal = Terminal(Mock(), plan(), tmp_path / "messages")

    def is_retried(text):
        if text:
            write_json(
                terminal.message_directory / "1.json", LogMessage("runs/a-1/log-1.txt", text, True)
            )
        return terminal._handle_failure(
            JobFailure(["runs/a-1/log-1.txt"], "TIMEOUT", may_retry=True)
        )

    causes = ["Stopped after step 5", "Stopped after step 9", None, None, "No GPU", "No GPU"]
    assert list(map(is_retried, causes)) == [True] * 5 + [False]


def test_classifiers_wait_for_a_short_fit_and_not_for_a_long_training(plan):
    checks = plan(methods=["vanilla", "mda"], variations=["auto", "munit"]).preflight_jobs
    assert [job.name for job in checks["runs"]] == ["auto-snow-5-seed0"]


def test_gpu_evaluation_requests_more_cores_for_decoding(plan):
    tent = {"evaluation": {"adaptations": "tent"}, "classifiers": "cnn-bn"}
    jobs = plan(compute={"device": "cuda", "threads": "auto"}, **tent).list_stage_jobs(
        "runs", "evaluations"
    )
    assert [Cluster().get_thread_count(job) for job in jobs] == [2, 4]

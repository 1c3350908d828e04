"""Ordinary commands on a finished study lose no result."""

import os
import pty
import re
import shutil
import signal

import pytest

from support import (
    SIGNS,
    Study,
    create_dataset_files,
    edit_temporarily,
    encode_image,
    kill_process_group,
    wait_until,
    write_files,
)

PAGE_RULES = {"tabulate", "plot", "write_report", "publish_report", "all"}
MORE_EPOCHS = {"training": {"epochs": 3}}


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    write_files(directory / "images", create_dataset_files())
    study = Study(
        directory, dataset={"kind": "folder", "path": "images"}, methods=["vanilla", "mda"]
    )
    study.output = study.run()
    return study


@pytest.fixture
def study(finished_study, tmp_path):
    """A copy, whose models must all be untouched at the end."""
    study = finished_study.copy_to(tmp_path)
    study.expected_models, study.metrics = study.snapshot_models(), study.read_scores()
    yield study
    assert study.expected_models.items() <= study.snapshot_models().items()


def test_run_prints_job_summary_and_report_path(finished_study):
    lines = finished_study.output.splitlines()
    assert re.search(
        r"Study tiny: 1 variation model, 2 classifiers and \d+ other", finished_study.output
    )
    assert re.search(r"Roughly \d+ \w+ on \d+ core", finished_study.output)
    assert "Report: results/tiny/report.html" in lines[-2:]
    assert len(lines) < 25
    (log,) = finished_study.directory.glob(".snakemake/log/*")
    assert "rule train_classifier:" in log.read_text()


def test_replaced_report_is_named_and_survives_prune(study):
    page, changes = (study.results / "report.html").read_bytes(), {"evaluation": {"ece_bins": 5}}
    output = study.run("-p", **changes)
    assert "weatherproof.pipeline.runner tables.py" in output
    backup_match = re.search(
        r"replaces the report with evaluation.ece_bins=15. It is kept at (\S+);", output
    )
    listing = study.run("reports", "prune", "--cores", "1", **changes)
    assert "Deleted 2 results" in listing
    assert f"with evaluation.ece_bins=15\n    {backup_match[1]}" in listing
    assert (study.directory / backup_match[1]).read_bytes() == page


def test_deleted_data_is_prepared_again_only_when_needed(study):
    shutil.rmtree(study.results / "data")
    assert "Nothing to be done" in study.run()
    assert set(study.list_planned_jobs(evaluation={"ece_bins": 5})) == PAGE_RULES
    study.run("--until", "train_classifier", methods=["at"])
    assert [path.name[:6] for path in study.results.glob("data/*")] == ["train-"]


def test_report_is_republished_without_its_upstream_results(study):
    figures = sorted(study.results.glob("figures/*"))
    for directory in ("plots", "summaries", "figures"):
        shutil.rmtree(study.results / directory)
    study.run()
    assert sorted(study.results.glob("figures/*")) == figures


def test_truncated_metadata_files_are_rewritten(study):
    for name in (".report.json", "dataset.json"):
        (study.results / name).write_text("[")
    study.run()
    assert study.list_planned_jobs() == {}


def test_forcing_and_deleting_outputs_leave_the_results(study):
    logs = set(study.results.glob("*/*/log-*"))
    assert study.list_planned_jobs("--forcerun", "train_classifier") == {}
    assert set(study.list_planned_jobs("--forceall")) == {"publish_report", "all"}
    assert "Forcing recomputes no finished result" in study.run("--forceall")
    assert set(study.results.glob("*/*/log-*")) == logs
    marker = next(study.results.glob("runs/*/done-*")).relative_to(study.directory)
    assert "retrain=NAME" in study.run("-n", "--force", marker, expect_success=False)
    study.run("--delete-all-output")
    assert not (study.results / "report.html").exists()
    assert set(study.list_planned_jobs()) == {"publish_report", "all"}


def test_retraining_a_variation_model_redoes_its_dependants(study):
    options = ["--config", "retrain=overlay-snow-5-seed0"]
    planned = study.list_planned_jobs(*options)
    assert list(planned["train_classifier"]) == ["mda-cnn-overlay-snow-5-seed0"]
    log_count = len(list(study.results.glob("*/*/log-*")))
    assert "because you requested the retraining of overlay-snow-5-seed0" in study.run(*options)
    job_count = sum(planned[rule].total() for rule in planned.keys() - {"publish_report", "all"})
    assert len(list(study.results.glob("*/*/log-*"))) == log_count + job_count
    scores = study.read_scores()
    columns = scores.columns.drop(["run", "model"])
    assert scores[columns].equals(study.metrics[columns])
    assert set(scores.method[scores.run != study.metrics.run]) == {"mda"}
    assert study.list_pending() == {}


def test_truncated_model_is_retrained_and_reevaluated(study):
    (weights,) = study.results.glob("runs/vanilla-*/weights.safetensors")
    del study.expected_models[weights]
    weights.write_bytes(weights.read_bytes()[:-9])  # as after an interrupted copy
    assert set(study.list_planned_jobs()) == {"train_classifier", "predict", *PAGE_RULES}
    (logits,) = study.results.glob("predictions/vanilla-*/logits.npz")
    previous_mtime = logits.stat().st_mtime_ns
    study.run()
    assert logits.stat().st_mtime_ns > previous_mtime
    assert study.read_scores().equals(study.metrics)
    assert any(weights.parent.glob("weights.damaged-*"))


def test_prune_deletes_no_model_without_confirmation(study):
    write_files(study.directory, {"images/train/a/new.png": encode_image(SIGNS.images[0])})
    for output in (study.run("prune"), study.run("prune", "--config", "confirm=4-results-0000")):
        assert "Trained models among these: 4. Their training took" in output
        assert "Nothing was deleted" in output
    with edit_temporarily(
        study.directory / "src/weatherproof/data/decoding.py", lambda code: code + b"A = 1"
    ):
        assert "Nothing was deleted" in study.run("prune")
    assert any(study.results.glob("data/*/images.npz"))


def test_prune_accepts_matching_confirmation_token(study):
    fewer_methods = {"methods": ["vanilla"]}
    token = re.search(r"confirm=\S+", study.run("prune", **fewer_methods))[0]
    assert "Nothing was deleted" in study.run("prune", "--config", token, **MORE_EPOCHS)
    study.run("prune", "--config", token, **fewer_methods)
    study.expected_models = {
        path: item for path, item in study.expected_models.items() if "vanilla" in path.parent.name
    }
    assert study.snapshot_models() == study.expected_models


@pytest.mark.parametrize(("answer", "run_count"), [("yes", 0), ("", 2)])
def test_prune_prompts_on_a_terminal(answer, run_count, study):
    master_descriptor, slave_descriptor = pty.openpty()
    os.write(master_descriptor, f"{answer}\n".encode())
    assert "Type yes" in study.run("prune", stdin=slave_descriptor, **MORE_EPOCHS)
    assert len(list(study.results.glob("runs/*"))) == run_count
    study.expected_models = {
        path: item for path, item in study.expected_models.items() if "runs" not in path.parts
    }


def test_job_finished_by_concurrent_invocation_is_not_rerun(study):
    second_settings = {"methods": ["vanilla"], "seeds": [1]}
    study.is_forked = False  # importing torch leaves time to pause it
    paused_process = study.start(file="a.yaml", evaluation={"ece_bins": 9999}, **second_settings)
    study.is_forked = True
    assert any("Device:" in line for line in paused_process.stdout)
    os.killpg(paused_process.pid, signal.SIGSTOP)  # it has planned the job, and not yet run it
    study.run(**second_settings)
    study.expected_models = study.snapshot_models()
    os.killpg(paused_process.pid, signal.SIGCONT)
    paused_process.communicate()
    assert paused_process.returncode == 0
    assert any(
        "already finished" in item.read_text() for item in study.results.glob("runs/*/log-*")
    )
    assert "ece_bins: 9999" in (study.results / "report.html").read_text()
    other_metrics = study.read_table("metrics")
    assert set(study.list_planned_jobs(**second_settings)) == {"publish_report", "all"}
    study.run(f"results/{study.results.name}/report.html", **second_settings)
    assert "ece_bins: 15" in (study.results / "report.html").read_text()
    assert not study.read_table("metrics").ece.equals(other_metrics.ece)


def test_publishing_preserves_user_files(study):
    user_files = {
        "figures/mine.png": b"a",
        "figures/draft/b.pdf": b"b",
        "tables/transfer.csv": b"c",
    }
    write_files(study.results, {**user_files, "figures/reliability.pdf": b"annotated"})
    study.run(methods=["vanilla"])
    assert all(
        (study.results / name).read_bytes() == content for name, content in user_files.items()
    )
    assert [item.read_bytes() for item in study.results.glob("figures/*.yours-*")] == [b"annotated"]
    assert not (study.results / "tables/table3-mrr.csv").exists()


@pytest.mark.parametrize(
    ("stage", "signal_number"), [("plots", signal.SIGINT), ("summaries", signal.SIGKILL)]
)
def test_interruption_leaves_previous_report_intact(stage, signal_number, study):
    published_files = {
        path: path.read_bytes() for path in study.results.glob("[tfr][aie][bgp]*/*.*")
    }
    published_files[study.results / "report.html"] = (study.results / "report.html").read_bytes()
    process = study.start(methods=["vanilla"])
    suffix = {"plots": ".png", "summaries": ".csv"}[stage]
    old_count = sum(path.suffix == suffix for path in published_files)
    pattern = f"{stage}/*/public/*/*.[cp][sn][vg]"
    wait_until(lambda: len(list(study.results.glob(pattern))) > old_count)
    os.killpg(process.pid, signal_number)
    process.wait()
    kill_process_group(process)
    assert all(path.read_bytes() == content for path, content in published_files.items())
    study.run(methods=["vanilla"])
    assert set(study.read_table("metrics").method) == {"vanilla"}


@pytest.mark.parametrize("mount_point", [False, True])
def test_finished_study_needs_no_dataset(mount_point, study):
    for directory in (
        "images",
        "results/tiny/data",
        "results/tiny/tables",
        "results/tiny/summaries",
    ):
        shutil.rmtree(study.directory / directory)
    if mount_point:
        (study.directory / "images").mkdir()
    assert "runs: 2 of 2 finished" in study.run("progress")
    assert "images is missing" in study.run(evaluation={"ece_bins": 5})
    assert study.read_table("metrics").accuracy.equals(study.metrics.accuracy)
    assert "is needed for" in study.run("-n", expect_success=False, **MORE_EPOCHS)
    assert "dataset.path:" in study.run("-n", expect_success=False, corruptions=["rain"])
    assert "does not exist" in study.run("-n", expect_success=False, dataset={"path": "imagez"})

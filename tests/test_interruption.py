"""Interrupting the real workflow with signals, and resuming it."""

import os
import shutil
import signal

import psutil
import pytest

from support import ROOT, Study, wait_until

STEPS = 60


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    compute = {"checkpoint_minutes": 0.005}
    directory = tmp_path_factory.mktemp("interrupted")
    study = Study(
        directory, methods=["slow:Slow"], training={"epochs": STEPS // 4}, compute=compute
    )
    shutil.copy(ROOT / "tests/slow.py", directory)
    study.run_in_process("runs")
    (study.weights,) = study.results.glob("runs/*/weights.safetensors")
    study.expected_weights = study.weights.read_bytes()
    return study


def start_training(study):
    shutil.rmtree(study.weights.parent)
    (study.directory / "steps").write_text("")
    (study.directory / "slowly").touch()
    process = study.start("--until", "train_classifier")
    wait_until(lambda: count_steps(study) > 3)
    return process


def count_steps(study):
    return (study.directory / "steps").stat().st_size


def test_ctrl_c_loses_no_step(study):
    process = start_training(study)
    os.killpg(process.pid, signal.SIGINT)
    assert "The same command resumes" in process.communicate()[0]
    (study.directory / "slowly").unlink()
    study.run("--until", "train_classifier")
    assert count_steps(study) == STEPS
    assert study.weights.read_bytes() == study.expected_weights


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_to_snakemake_alone_checkpoints_and_stops_training(signal_number, study):
    process = start_training(study)
    process.send_signal(signal_number)
    assert "The same command resumes" in process.communicate(timeout=60)[0]
    assert process.returncode != 0
    (study.directory / "slowly").unlink()
    study.run_in_process("runs")
    assert count_steps(study) == STEPS
    assert study.weights.read_bytes() == study.expected_weights


def test_sigkill_loses_only_steps_since_the_checkpoint(study):
    process = start_training(study)
    for target in [process, *psutil.Process(process.pid).children(recursive=True)]:
        target.kill()
    process.communicate()
    (study.directory / "slowly").unlink()
    study.run("--until", "train_classifier")
    assert STEPS <= count_steps(study) <= STEPS + 2
    assert study.weights.read_bytes() == study.expected_weights


def test_orphaned_job_is_awaited_and_not_duplicated(study):
    first = start_training(study)
    first.kill()
    second = study.start("--until", "train_classifier")
    assert any("waiting for another" in line for line in second.stdout)
    (study.directory / "slowly").unlink()
    second.communicate()
    first.communicate()
    assert second.returncode == 0
    assert count_steps(study) == STEPS
    assert study.weights.read_bytes() == study.expected_weights


def test_queued_jobs_ignore_a_config_edit_and_refuse_a_code_edit(study):
    process = study.start("--cores", "1", "--until", "train_classifier", seeds=[1, 2])
    wait_until(lambda: len(list(study.results.glob("runs/*/job.json"))) == 3)
    (study.directory / "study.yaml").write_text("training: {epochs: 1}")
    wait_until(lambda: len(list(study.results.glob("runs/*/engine.json"))) == 2)
    with (study.directory / "slow.py").open("a") as source_file:
        source_file.write("NEW = 1\n")
    assert "The code changed after this job was planned" in process.communicate()[0]
    records = [path.read_text() for path in study.results.glob("runs/*/record.json")]
    assert len(records) == 2
    assert all(f'"epoch": {STEPS // 4}' in record for record in records)

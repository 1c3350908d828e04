"""Runs where `sinfo` succeeds. On a real cluster, give pytest a --basetemp that the nodes share."""

import shutil
import subprocess
import time

import pytest

from support import ROOT, Study, wait_until


def has_slurm():
    return (
        bool(shutil.which("sinfo"))
        and not subprocess.run(
            ["timeout", "3", "sinfo"], capture_output=True, check=False
        ).returncode
    )


@pytest.mark.skipif(not has_slurm(), reason="needs Slurm")
def test_cluster_metrics_match_local_despite_timeout_and_config_edit(tmp_path):
    settings = {
        "methods": ["slow:Slow", "mda"],
        "training": {"epochs": 100},
        "compute": {"max_minutes": 1, "device": "cpu", "precision": "float32"},
    }
    local, cluster = (Study(tmp_path / name, **settings) for name in ("local", "the cluster"))
    for study in (local, cluster):
        shutil.copy(ROOT / "tests/slow.py", study.directory)
    (cluster.directory / "slowly").touch()
    process = cluster.start("--profile", "slurm", "--quiet", "rules")
    wait_until((cluster.directory / "steps").exists, 3600)
    (cluster.directory / "study.yaml").write_text("training: {epochs: 1, nonsense: 2}")
    (log,) = cluster.results.glob("runs/slow-*/log-*.txt")
    local.run("--cores", "1")
    wait_until(log.with_name("checkpoint.safetensors").exists, 300)  # saved at the time limit
    (cluster.directory / "slowly").unlink()
    output = process.communicate()[0]
    assert process.returncode == 0, output
    logs = cluster.directory.glob(".snakemake/slurm_logs/**/*.log")
    assert any("DUE TO TIME LIMIT" in path.read_text() for path in logs)
    assert "resuming after step" in log.read_text()
    assert cluster.read_scores().equals(local.read_scores())


@pytest.mark.skipif(not has_slurm(), reason="needs Slurm")
def test_cancelled_then_requeued_job_finishes(tmp_path):
    study = Study(tmp_path, methods=["slow:Slow"], training={"epochs": 150})
    shutil.copy(ROOT / "tests/slow.py", tmp_path)
    (tmp_path / "slowly").touch()
    (tmp_path / "steps").touch()
    process = study.start("--profile", "slurm", "--quiet", "rules")
    for command in (["scancel"], ["scontrol", "requeue"]):
        step_count = (tmp_path / "steps").stat().st_size
        wait_until(
            lambda step_count=step_count: (tmp_path / "steps").stat().st_size > step_count + 6, 3600
        )
        job_id = max(int(log.stem) for log in tmp_path.glob(".snakemake/slurm_logs/**/*.log"))
        subprocess.run([*command, str(job_id)], check=True)
        time.sleep(5)
    (tmp_path / "slowly").unlink()
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert (tmp_path / "steps").stat().st_size == 600

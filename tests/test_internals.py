"""What the pipeline relies on in Snakemake and its Slurm plugin, against fake Slurm commands.

tests/test_store.py covers the rest: rerun triggers, forcing and the hooks around the DAG.
"""

import json
import re
import threading
from inspect import getsource
from types import SimpleNamespace

import pytest
from snakemake.scheduling.job_scheduler import JobScheduler

from support import Study, create_fake_executables
from weatherproof.errors import UserError
from weatherproof.pipeline.snakemake import compatibility, slurm
from weatherproof.pipeline.snakemake.internals import SnakemakeAdapter

NO_ACCOUNTING = "echo 'Slurm accounting storage is disabled' >&2; exit 1"
# A job runs immediately, unless the file `next_state` has a line, which becomes its final state.
SBATCH = """
id=$(($(cat submitted 2>/dev/null | wc -l) + 1)); echo "$*" >> submitted
next_state=$(head -n 1 next_state); sed -i 1d next_state
for word; do case $word in --wrap=*) command=${word#--wrap=};; esac; done
[ -n "$next_state" ] || {
    SLURM_JOB_ID=$id sh -c "$command" >> jobs.log 2>&1 && next_state=COMPLETED; }
[ "$next_state" = missing ] || echo "$id|${next_state:-FAILED}" >> states
echo $id"""
SRUN = """
[ "$SLURM_CONF" = /odd/slurm.conf ] || exit 1
echo "$*" >> steps; while [ "${1#-}" != "$1" ]; do shift; done; exec "$@"
"""
# Every job is in a hidden partition.
SQUEUE = """
[ -s outage ] && sed -i 1d outage && exit 1
case "$* " in *" --all "*) cat states;; esac"""


@pytest.fixture
def study(tmp_path):
    study = Study(tmp_path, compute={"threads": "auto"})
    study.environment["SLURM_CONF"] = "/odd/slurm.conf"
    study.environment["PATH"] = create_fake_executables(
        tmp_path / "bin",
        **dict.fromkeys(["sacct", "sacctmgr", "sshare"], NO_ACCOUNTING),
        sinfo="echo 'main*'",
        scontrol="echo 'MinJobAge = 300 sec'",
        scancel="true",
        sbatch=SBATCH,
        srun=SRUN,
        squeue=SQUEUE,
    )
    for name in ("next_state", "states"):
        (tmp_path / name).touch()
    profile = tmp_path / "slurm/config.yaml"
    text = profile.read_text().replace("# slurm_account", "slurm_account")
    profile.write_text(
        text.replace("latency-wait: 60", "latency-wait: 1").replace(": 10\n", ": 3\n")
    )
    for name, old, new in [("MAX_UNKNOWN_POLLS", 3, 2), ("MAX_POLL_SECONDS", 30, 1)]:
        source_file = tmp_path / "src/weatherproof/pipeline/snakemake/slurm.py"
        source_file.write_text(
            source_file.read_text().replace(f"{name} = {old}", f"{name} = {new}")
        )
    return study


def list_submissions(study):
    return (study.directory / "submitted").read_text().splitlines()


def test_scheduler_timers_are_deduplicated(monkeypatch):
    assert "self._open_jobs.release()" in getsource(JobScheduler._schedule_reevalutation)
    timers, scheduler = [], SimpleNamespace(_open_jobs=threading.Semaphore(0))
    monkeypatch.setattr(threading.Timer, "start", lambda timer: timers.append(timer))
    SnakemakeAdapter(SimpleNamespace(scheduler=scheduler)).deduplicate_scheduler_timers()
    for _ in range(2):
        for _ in range(5):
            scheduler._schedule_reevalutation(1)
        timers[-1].function()
    assert len(timers) == 2
    assert [scheduler._open_jobs.acquire(blocking=False) for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize(
    ("check", "target"),
    [
        (compatibility.check_snakemake, "snakemake.scheduling.job_scheduler.JobScheduler.schedule"),
        (
            compatibility.check_slurm_plugin,
            "snakemake_executor_plugin_slurm.Executor.get_account_arg",
        ),
    ],
)
def test_release_that_bypasses_a_patch_is_rejected(check, target, monkeypatch):
    check()
    monkeypatch.setattr(target, lambda self: None)
    with pytest.raises(UserError, match=r"does not use \w+.*pip install 'snakemake"):
        check()
    monkeypatch.delattr(target)
    monkeypatch.delattr("snakemake.workflow.Workflow.execute")
    monkeypatch.delattr("snakemake_executor_plugin_slurm.submit_string.get_submit_command")
    with pytest.raises(UserError, match="does not exist"):
        check()


@pytest.mark.parametrize(
    ("resources", "expected_options"),
    [
        ([{}], [""]),
        ([{}, {"clusters": "gpu"}, {"cluster": "gpu"}], ["", " --clusters=gpu"]),
        ([{"slurm_extra": "'--exclusive -M a,b'"}], [" --clusters=a,b"]),
        ([{"slurm_extra": "--mail-user=A-Meier"}], [""]),
    ],
)
def test_squeue_covers_hidden_partitions_and_other_clusters(resources, expected_options):
    jobs = [SimpleNamespace(job=SimpleNamespace(resources=requested)) for requested in resources]
    expected = [f"squeue -h --all{option}" for option in expected_options]
    assert slurm.list_status_commands("squeue -h", jobs) == expected
    assert slurm.list_status_commands("sacct -X", jobs) == ["sacct -X"]


def test_job_survives_preemption_disappearance_and_squeue_outage(study):
    (study.directory / "next_state").write_text("PREEMPTED\nmissing\nOUT_OF_MEMORY\n")
    (study.directory / "outage").write_text("down\n" * 6)
    output = study.run("--profile", "slurm", "--until", "train_classifier")
    assert all(text in output for text in ("status query", "1 is PREEMPTED", "2 is missing"))
    assert "vanilla-cnn-seed0: did not finish. Retrying" in output
    assert len(study.snapshot_models()) == 1
    requests_mb = [int(re.search(r"--mem (\d+)", call)[1]) for call in list_submissions(study)]
    assert [request / requests_mb[0] for request in requests_mb] == [1, 1, 1, 2]
    assert all(
        " -A my-account " in call and "--cores 'all'" in call for call in list_submissions(study)
    )
    assert "--cpus-per-task=4" in (study.directory / "steps").read_text()  # not the node's count


def test_group_requests_one_core_and_respects_max_minutes(study):
    settings = {"seeds": [0], "corruptions": ["snow", "rain", "haze"]}
    study.run_in_process("runs", **settings)
    (study.directory / "next_state").write_text("FAILED\n" * 9)
    study.run(
        "--profile",
        "slurm",
        "--retries",
        "1",
        expect_success=False,
        compute={"max_minutes": 7},
        **settings,
    )
    time_limits = [int(re.search(r" -t (\d+)", call)[1]) for call in list_submissions(study)]
    assert sorted(time_limits) == [3, 3, 6, 6]
    assert all("--cpus-per-task=1 " in call for call in list_submissions(study))


def test_only_jobs_that_request_a_gpu_expect_one(study):
    (study.directory / "next_state").write_text("FAILED\n")
    changes = {"methods": ["mda"], "compute": {"device": "cuda"}, "dataset": {"size": 16}}
    study.run(
        "--profile",
        "slurm",
        "--retries",
        "0",
        "--until",
        "train_judge",
        expect_success=False,
        **changes,
    )
    (job,) = study.results.glob("judges/*/job.json")
    assert json.loads(job.read_text())["compute"]["device"] == "cpu"
    assert "--gpus" not in list_submissions(study)[0]
    dry_run_output = study.run("-n", "--profile", "slurm", **changes | {"dataset": {"size": 512}})
    assert "gpu=1" in dry_run_output  # and the login node's memory is no limit

import errno
import fcntl
import os
import re
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

from support import (
    SIGNS,
    Study,
    create_fake_executables,
    create_tiny_config,
    needs_compiler,
    write_files,
)
from weatherproof.config.loading import load_config
from weatherproof.errors import UserError
from weatherproof.evaluation.inference import predict_logits
from weatherproof.models.cnn import Cnn
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.snakemake.resources import Cluster, Workstation
from weatherproof.runtime import limits, locks, machine, nvidia
from weatherproof.runtime.cuda_graph import are_capturable
from weatherproof.runtime.gpus import acquire_slot
from weatherproof.schema.settings import Compute

COMPUTE = create_tiny_config().compute
NVIDIA_SMI_SCRIPT = "case $1 in *driver*) echo {};; *compute_cap*) echo {};; *) echo Tesla;; esac"

requires_no_gpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="needs a machine without a GPU"
)


@pytest.mark.parametrize(("has_bfloat16", "precision"), [(True, "bfloat16"), (False, "float32")])
def test_precision_follows_the_hardware(has_bfloat16, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    assert machine.choose_engine(COMPUTE).precision == precision


def test_only_long_jobs_compile_and_only_with_a_compiler(monkeypatch):
    assert not machine.choose_engine(COMPUTE, 10).compiled
    assert machine.choose_engine(COMPUTE, 3600).compiled == machine.has_compiler()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not machine.choose_engine(COMPUTE, 3600).compiled


def test_resumed_run_keeps_its_engine(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "has_fast_bfloat16", lambda _: True)
    first_engine = machine.run_with_resumable_engine(lambda engine: engine, tmp_path, COMPUTE, 10)
    (tmp_path / "checkpoint.safetensors").touch()
    monkeypatch.setattr(machine, "has_fast_bfloat16", lambda _: False)
    assert (
        machine.run_with_resumable_engine(lambda engine: engine, tmp_path, COMPUTE, 3600)
        == first_engine
    )


@needs_compiler
def test_compiler_without_cpp20_falls_back_to_eager(tmp_path):
    study = Study(tmp_path)
    source_file = tmp_path / "src/weatherproof/runtime/machine.py"
    code, threshold = source_file.read_text(), "CPU_COMPILE_THRESHOLD_SECONDS = "
    assert f"{threshold}120" in code
    source_file.write_text(code.replace(f"{threshold}120", f"{threshold}0"))
    failure_command = (
        "echo \"g++: error: unrecognized command line option '-std=c++20'\" >&2; exit 1"
    )
    create_fake_executables(
        tmp_path / "bin", gcc9=f'case "$*" in *-std=*) {failure_command};; esac; exec g++ "$@"'
    )
    study.environment |= {"CXX": str(tmp_path / "bin/gcc9"), "TMPDIR": str(tmp_path / "bin")}
    study.environment.pop("TORCHINDUCTOR_CACHE_DIR", None)
    assert "-std=c++20'), so this job runs uncompiled" in study.run("--until", "train_classifier")
    assert any(tmp_path.glob("bin/weatherproof-*/compiled"))  # and not in the home directory
    assert len(study.snapshot_models()) == 1


def test_explicit_compile_raises_on_compiler_error():
    def fail_compilation(engine):
        raise RuntimeError("g++: error: too old")

    with pytest.raises(UserError, match=r"too old\. Set compute\.compile to auto"):
        machine.run_with_eager_fallback(
            fail_compilation, machine.Engine(compiled=True), Compute(compile=True)
        )


def test_inference_keeps_tf32_disabled():
    machine.prepare_process()
    network, observed_flags = Cnn(3, 32, 2, 4), []
    cudnn = torch.backends.cudnn
    network.register_forward_hook(
        lambda *_: observed_flags.append((cudnn.deterministic, cudnn.allow_tf32))
    )
    predict_logits(network, SIGNS.images)
    assert observed_flags == [(True, False)]
    assert not torch.backends.cuda.matmul.allow_tf32


@requires_no_gpu
def test_unusable_gpu_is_rejected_before_any_job(tmp_path):
    study = Study(tmp_path, compute={"device": "auto"})
    study.environment["PATH"] = create_fake_executables(
        tmp_path / "bin", **{"nvidia-smi": NVIDIA_SMI_SCRIPT.format(535.1, 8.0)}
    )
    output = study.run(expect_success=False)
    assert all(
        text in output
        for text in ("driver is 535.1", "pip install", "/cu126", "compute.device to cpu")
    )
    assert not study.results.exists()
    assert "Device: the CPU." in study.run("--until", "prepare", compute={"device": "cpu"})


@requires_no_gpu
@pytest.mark.parametrize(
    ("variables", "is_error_expected"),
    [
        ({"SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": "0"}, True),
        ({"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "1"}, True),
        ({"SLURM_JOB_ID": "1"}, False),
        ({"CUDA_VISIBLE_DEVICES": ""}, False),
        ({}, True),
    ],
)
def test_unusable_gpu_raises_only_if_allocated_to_the_job(
    variables, is_error_expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(nvidia, "DEVICE_FILES", write_files(tmp_path, {"nvidia0": b""}))
    monkeypatch.setattr(os, "environ", {"PATH": "", **variables})
    if is_error_expected:
        with pytest.raises(UserError, match="There is an NVIDIA GPU here"):
            machine.choose_engine(Compute())
    else:
        assert machine.choose_engine(Compute()).device == "cpu"


@pytest.mark.parametrize(
    ("driver", "capability", "torch_version", "required_driver"),
    [
        ("535.1", "8.0", "2.14", None),
        ("580.6", "7.0", "2.14", None),
        ("470.2", "6.0", "2.14", "525"),
        ("580.6", "7.5", "2.16", None),
        ("570.1", "12.0", "2.16", "580"),
    ],
)
def test_advised_torch_build_suits_the_gpu(
    driver, capability, torch_version, required_driver, monkeypatch
):
    monkeypatch.setattr(
        nvidia, "_query_nvidia_smi", {"driver_version": driver, "compute_cap": capability}.get
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    message = nvidia.get_cuda_error()
    assert f"'torch=={torch_version}.*' 'torchvision==0.29.*'" in message
    assert ("/cu126" in message) == (torch_version == "2.14")
    assert (message.partition("Install version ")[2][:3] or None) == required_driver


@pytest.mark.parametrize(
    ("capability", "is_usable"), [((7, 0), False), ((8, 9), True), ((13, 0), True)]
)
def test_gpu_without_kernels_is_named(capability, is_usable, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PATH",
        create_fake_executables(tmp_path, **{"nvidia-smi": NVIDIA_SMI_SCRIPT.format(580.6, 7.0)}),
    )
    return_values = {"is_available": True, "device_count": 1, "get_device_capability": capability}
    return_values |= {"get_device_name": "V100", "get_arch_list": ["sm_75", "sm_86", "compute_120"]}
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    error = nvidia.get_cuda_error()
    assert error is None if is_usable else "no kernels for the V100" in error and "/cu126" in error


@pytest.mark.parametrize(
    "files",
    [
        {
            "membership": b"0::/slurm/job/step",
            "slurm/job/memory.max": b"3000000000",
            "slurm/job/step/memory.max": b"max",
            "slurm/cpu.max": b"50000 100000",
            "slurm/job/cpu.max": b"max 100000",
        },
        {
            "membership": b"4:memory:/user/1\n3:cpu,cpuacct:/user/1\n0::/",
            "memory/user/memory.limit_in_bytes": b"3000000000",
            "memory/user/1/memory.limit_in_bytes": b"9223372036854771712",
            "cpu,cpuacct/user/1/cpu.cfs_quota_us": b"100000",
            "cpu,cpuacct/user/1/cpu.cfs_period_us": b"100000",
            "cpu,cpuacct/cpu.cfs_quota_us": b"-1",
            "cpu,cpuacct/cpu.cfs_period_us": b"100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_limits_come_from_any_enclosing_cgroup(files, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CGROUP_ROOT", write_files(tmp_path, files))
    monkeypatch.setattr(limits, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    assert (limits.count_usable_cores(), limits.get_memory_limit_mb()) == (1, 3000)


def test_job_exceeding_memory_is_rejected_at_planning(tmp_path):
    study = Study(tmp_path, dataset={"size": 224}, cnn={"width": 32, "hidden": 128})
    study.environment["SLURM_MEM_PER_NODE"] = "3000"
    assert "dataset.size: at 224 pixels" in study.run("-n", expect_success=False)
    assert "train_classifier" in study.list_planned_jobs("--resources", "mem_mb=99000")
    assert "runs: 0 of 1" in study.run("progress")


def test_declared_memory_covers_what_the_reference_classifier_uses(tmp_path):
    settings = {"dataset": {"size": 128}, "drawn": {"train": 128}, "methods": ["mda"]}
    script = f"""
import torch
from support import *
from weatherproof.runtime.machine import prepare_process
prepare_process()
(job,) = Plan(create_tiny_config(**{settings})).list_stage_jobs("judges")
trainer = Trainer(job.settings, Engine(), draw_signs("train", 128, 128, 0))
for _ in range(3): trainer.step(torch.arange(64))
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]  # ru_maxrss is inherited
print(int(peak) / 1000 / job.cost.megabytes)
"""
    command = [sys.executable, "-c", f"from weatherproof.pipeline.plan.study import Plan\n{script}"]
    used_fraction = float(subprocess.check_output(command, cwd=os.path.dirname(__file__)))
    assert 0.3 < used_fraction < 1


def test_lease_expires_only_for_a_dead_holder(tmp_path, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.3)
    with locks.hold_lock(tmp_path / "lock"):
        lease = (tmp_path / "lock.lease").read_text()
        time.sleep(0.6)
        with pytest.raises(TimeoutError), locks.hold_lock(tmp_path / "lock", wait=False):
            pass
    (tmp_path / "lock.lease").write_text(lease.replace(os.uname().nodename, "dead-node"))
    with locks.hold_lock(tmp_path / "lock"):
        assert "dead-node" not in (tmp_path / "lock.lease").read_text()


def test_jobs_spread_over_the_gpus_as_far_as_memory_allows(tmp_path):
    gpus = [("a", 16 * 2**30), ("b", 16 * 2**30), ("c", 4 * 2**30)]
    slots = [acquire_slot(tmp_path, gpus) for _ in range(5)]
    assert acquire_slot(tmp_path, gpus) is None
    assert [gpu for gpu, _ in slots] == [0, 1, 2, 0, 1]
    slots[2][1].release()
    assert acquire_slot(tmp_path, gpus)[0] == 2


def test_slots_on_different_gpus_are_independent(tmp_path):
    slots = [acquire_slot(tmp_path, [(name, 2**30)]) for name in "ab"]
    assert [gpu for gpu, _ in slots] == [0, 0]


def test_capturable_flag_is_not_inherited():
    class Derived(Cnn):
        pass

    built_in, derived = Cnn(3, 8, 2, 2), Derived(3, 8, 2, 2)
    assert are_capturable(built_in)
    assert not are_capturable(built_in, derived)
    derived.capturable = True
    assert are_capturable(built_in, derived)


@pytest.mark.parametrize(
    ("jobs_in_memory", "threads", "concurrency"),
    [(0.9, 8, 1), (1.9, 8, 1), (2.1, 4, 2), (3.1, 2, 3), (9, 1, 8)],
)
def test_memory_bound_jobs_divide_all_cores(jobs_in_memory, threads, concurrency):
    plan = Plan(load_config({"evaluation": {"adaptations": ["tent"]}, "classifiers": ["resnet"]}))
    job = max(plan.list_stage_jobs("evaluations"), key=lambda job: job.cost.megabytes)
    machine = Workstation(plan, 8, False, round(jobs_in_memory * job.cost.megabytes))
    assert {machine.get_thread_count(job) for job in plan.list_stage_jobs("evaluations")} == {
        threads
    }
    assert machine.get_resource_fraction(job) == 1 / concurrency


def test_one_large_job_does_not_raise_the_stage_thread_count():
    plan = Plan(load_config({}))
    large_job = plan.list_stage_jobs("runs")[0]
    plan.index.jobs[large_job.address] = replace(
        large_job, cost=large_job.cost._replace(megabytes=30_000)
    )
    assert Workstation(plan, 8, False, 32_000).get_thread_count(large_job) == 1


@pytest.mark.parametrize(
    ("settings", "cores", "threads"),
    [
        ({"variations": ["overlay"], "overlay": {"iterations": 200}}, 2, 1),
        ({"variations": ["overlay"], "overlay": {"iterations": 200}}, 4, 3),
        ({"variations": ["munit"]}, 2, 2),  # the judge ends long before it
        ({"variations": ["chain"]}, 2, 2),  # it waits for the judge
    ],
)
def test_variation_model_leaves_a_core_for_a_concurrent_judge(settings, cores, threads):
    plan = Plan(load_config({"corruptions": ["snow"], "train_severities": [5], **settings}))
    (job,) = plan.list_stage_jobs("variations")
    assert Workstation(plan, cores, False, 64_000).get_thread_count(job) == threads


def test_requests_suit_the_method_and_the_machine():
    plan, cluster = Plan(load_config({})), Cluster()
    jobs = {job.name: job for job in plan.list_stage_jobs("runs", "variations", "predictions")}
    vanilla, mat = jobs["vanilla-cnn-seed0"], jobs["mat-cnn-munit-snow-5-seed0"]
    threads = Workstation(plan, 8, has_gpu=False, memory_mb=64_000).get_thread_count
    assert (threads(mat), threads(jobs["munit-snow-5-seed0"])) == (1, 2)
    assert cluster.get_memory_mb(vanilla) < cluster.get_memory_mb(mat)
    assert (
        cluster.get_time_limit_minutes(vanilla, 1) < cluster.get_time_limit_minutes(vanilla, 2) < 60
    )
    assert cluster.get_time_limit_minutes(mat, 1) < cluster.get_time_limit_minutes(mat, 9) == 720
    assert (
        cluster.get_gpu_count(mat),
        cluster.get_gpu_count(jobs["vanilla-cnn-seed0-on-snow"]),
    ) == (1, 0)


def test_longer_training_jobs_have_a_higher_priority(tmp_path):
    output = Study(tmp_path, methods=["mda", "vanilla", "mrat"], seeds=[0]).run("-n")
    priorities = {
        name: float(value)
        for name, value in re.findall(
            r"output: \S+/runs/([a-z]+)-.*\n(?: .*\n)*? +priority: (.*)", output
        )
    }
    assert 0 < priorities["vanilla"] < priorities["mda"] < priorities["mrat"] < 1

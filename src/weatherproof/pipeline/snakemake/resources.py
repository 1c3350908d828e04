"""The resources that a job requests on a workstation or a cluster."""

import math
from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from weatherproof.formatting import format_count
from weatherproof.pipeline.job import Job
from weatherproof.pipeline.plan.costs import estimate_startup_seconds
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.stages import STAGES
from weatherproof.runtime import limits
from weatherproof.runtime.files import read_optional_json, write_json

MAX_THREADS = 4  # beyond this, a batch of 64 small images gains little
GPU_PROCESS_MB = 2500
GPU_SPEED = 20  # relative to one core
CORE_SPEED = 0.6  # of a typical core under load, relative to the fast idle core of the cost model
FORK_SECONDS = 0.5  # to start a local job from a fork server
MACHINE_FILE = ".machine.json"  # in results/<study>/: the machine of the last run


@dataclass(frozen=True)
class Cluster:
    group_sizes: dict[str, int] = field(default_factory=dict)  # by stage: jobs in one allocation
    allocations: int = 1  # concurrent
    out_of_memory_counts: Counter[str] = field(default_factory=Counter)  # by job address

    def __str__(self) -> str:
        return "on the cluster, not counting its queue"

    def estimate_seconds(self, job: Job[Any]) -> float:
        """Return the planner's estimate of the job's duration."""
        return _estimate_seconds(
            job, GPU_SPEED if self.get_gpu_count(job) else CORE_SPEED * self.get_thread_count(job)
        )

    def get_resource_fraction(self, job: Job[Any]) -> float:
        """Return the fraction of the machine that the job occupies."""
        return 1 / self.allocations

    def get_thread_count(self, job: Job[Any]) -> int:
        is_gpu_bound = self.get_gpu_count(job) and not STAGES[job.stage].decodes_images
        return _resolve_thread_count(job, 2 if is_gpu_bound else MAX_THREADS)

    def get_gpu_count(self, job: Job[Any]) -> int:
        """All training jobs get the same hardware, so that their costs are comparable."""
        return int(STAGES[job.stage].uses_gpu and job.compute.device != "cpu")

    def get_memory_mb(self, job: Job[Any]) -> int:
        """Add a margin, since a cluster kills a job that exceeds it. Each kill doubles it."""
        first_request = round(1.5 * job.cost.megabytes + GPU_PROCESS_MB * self.get_gpu_count(job))
        return first_request << self.out_of_memory_counts[job.address]

    def get_time_limit_minutes(self, job: Job[Any], attempt: int = 1) -> int:
        """Add a margin, and double the limit on each attempt. A job that times out resumes."""
        seconds = job.cost.seconds / (GPU_SPEED if self.get_gpu_count(job) else 1)
        startup_minutes = 10 if STAGES[job.stage].uses_gpu else 2  # grouped jobs' margins add up
        minutes = math.ceil((startup_minutes + 1.5 * seconds / 60) * 2 ** (attempt - 1))
        return min(minutes, job.compute.max_minutes // self.group_sizes.get(job.stage, 1))


class Workstation:
    def __init__(self, plan: Plan, cores: int, has_gpu: bool, memory_mb: int | None = None) -> None:
        """`memory_mb` defaults to a fraction of total memory, not of free memory, so that a resumed
        job keeps its thread count."""
        self.cores, self.has_gpu = cores, has_gpu
        self.memory_mb = memory_mb or int(limits.MEMORY_FRACTION * limits.get_memory_limit_mb())
        self.job_counts = Counter(job.stage for job in plan.index.jobs.values())
        self.default_thread_counts = {
            stage: self._choose_thread_count(
                plan.list_stage_jobs(stage), _list_concurrent_jobs(plan, stage)
            )
            for stage in self.job_counts
        }

    def __str__(self) -> str:
        return f"on {format_count(self.cores, 'core')}{' and the GPU' * self.has_gpu}"

    def estimate_seconds(self, job: Job[Any]) -> float:
        """A GPU job's duration includes waiting for the concurrent jobs that share its GPU."""
        if self.has_gpu and STAGES[job.stage].uses_gpu:
            speed = GPU_SPEED * max(self.get_resource_fraction(job), 1 / self.job_counts[job.stage])
        else:
            speed = CORE_SPEED * self.get_thread_count(job)
        return self.estimate_startup_seconds(job) + job.cost.seconds / speed

    def estimate_startup_seconds(self, job: Job[Any]) -> float:
        """A fork saves a job's imports, but not CUDA's start-up."""
        uses_gpu = self.has_gpu and STAGES[job.stage].uses_gpu
        return estimate_startup_seconds(job) if uses_gpu else FORK_SECONDS

    def get_resource_fraction(self, job: Job[Any]) -> float:
        return min(1, max(self.get_thread_count(job) / self.cores, self._get_memory_fraction(job)))

    def get_thread_count(self, job: Job[Any]) -> int:
        """All jobs of a stage get the same count, so that their durations are comparable."""
        return _resolve_thread_count(job, self.default_thread_counts[job.stage])

    def get_gpu_count(self, job: Job[Any]) -> int:
        """Request none from Snakemake: local jobs reserve GPUs through lock files."""
        return 0

    def get_memory_mb(self, job: Job[Any]) -> int:
        return round(job.cost.megabytes + GPU_PROCESS_MB * self.has_gpu)

    def get_time_limit_minutes(self, job: Job[Any], attempt: int = 1) -> int:
        return Cluster().get_time_limit_minutes(job, attempt)

    def _choose_thread_count(self, jobs: list[Job[Any]], concurrent_jobs: list[Job[Any]]) -> int:
        """Prefer single-threaded jobs, which have no parallel overhead. If memory limits the
        concurrency for most of the work, divide all cores among the jobs that fit."""
        durations = [_estimate_seconds(job, CORE_SPEED) for job in jobs]
        other_seconds = sum(_estimate_seconds(job, CORE_SPEED) for job in concurrent_jobs)
        occupied_cores = round(self.cores * other_seconds / (other_seconds + sum(durations)))
        cores = self.cores - min(len(concurrent_jobs), occupied_cores)
        concurrency = round(1 / fmean(list(map(self._get_memory_fraction, jobs)), durations))
        return max(1, min(MAX_THREADS, cores // len(jobs)), self.cores // concurrency)

    def _get_memory_fraction(self, job: Job[Any]) -> float:
        return 1 / max(1, self.memory_mb // self.get_memory_mb(job))


Machine = Cluster | Workstation


def save_machine(machine: Machine, plan: Plan) -> None:
    """Store `machine` for `snakemake progress`, which lacks the running study's options."""
    keys = ["allocations"] if isinstance(machine, Cluster) else ["cores", "has_gpu", "memory_mb"]
    write_json(plan.config.directory / MACHINE_FILE, {key: getattr(machine, key) for key in keys})


def load_machine(plan: Plan, cores: int) -> Machine:
    """Return the machine of the study's last run, or else a workstation with `cores` cores."""
    fields = read_optional_json(plan.config.directory / MACHINE_FILE) or {
        "cores": cores,
        "has_gpu": False,
    }
    return Cluster(**fields) if "allocations" in fields else Workstation(plan, **fields)


def _list_concurrent_jobs(plan: Plan, stage: str) -> list[Job[Any]]:
    """List the single-threaded jobs that start beside those of `stage`, at the same priority."""
    if stage != "variations" or any("judge" in job.inputs for job in plan.list_stage_jobs(stage)):
        return []
    return plan.list_stage_jobs("judges")


def _estimate_seconds(job: Job[Any], speed: float) -> float:
    return estimate_startup_seconds(job) + job.cost.seconds / speed


def _resolve_thread_count(job: Job[Any], default_count: int) -> int:
    requested = job.compute.threads
    if not STAGES[job.stage].uses_gpu:
        return 1
    return default_count if requested == "auto" else requested

"""A study's remaining time: the planner's estimates, calibrated by measured job durations."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from weatherproof.pipeline.job import Job
from weatherproof.pipeline.snakemake.resources import Machine
from weatherproof.runtime.progress import JobTiming, format_duration

PRIOR_SECONDS = 10  # the weight of the planner's estimate, in seconds of measured work


class Eta(NamedTuple):
    completed_fraction: float  # of the study's work, by time
    remaining_seconds: float  # excluding downloads and a cluster's queue

    def __str__(self) -> str:
        remaining_time = format_duration(self.remaining_seconds, 0)
        return f"{min(self.completed_fraction, 0.99):.0%} done, about {remaining_time} left"


def estimate_eta(jobs: Iterable[Job[Any]], pending: Sequence[Job[Any]], machine: Machine) -> Eta:
    """Estimate progress from all of a study's `jobs`, and `pending` in topological order."""
    timed_jobs = {
        job.address: (job, timing) for job in jobs if (timing := JobTiming.read(job.directory))
    }
    measured_seconds: dict[object, float] = defaultdict(float)
    planned_seconds: dict[object, float] = defaultdict(float)
    for job, timing in timed_jobs.values():
        for group in _list_groups(job):
            measured_seconds[group] += timing.seconds
            planned_seconds[group] += machine.estimate_seconds(job)

    def predict_seconds(job: Job[Any]) -> float:
        ratio = 1.0
        for group in _list_groups(job):
            ratio = (measured_seconds[group] + PRIOR_SECONDS * ratio) / (
                planned_seconds[group] + PRIOR_SECONDS
            )
        return ratio * machine.estimate_seconds(job)

    remaining = {job.address: predict_seconds(job) for job in pending}
    # A finished job's timing has left == 0, and persists if its result is deleted.
    for address, (_, timing) in timed_jobs.items():
        if address in remaining and timing.left:
            remaining[address] = timing.left
    completed_work = sum(
        max(0, timing.seconds - remaining.get(address, 0)) * machine.get_resource_fraction(job)
        for address, (job, timing) in timed_jobs.items()
    )
    remaining_work = sum(
        remaining[job.address] * machine.get_resource_fraction(job) for job in pending
    )
    completed_fraction = completed_work / (completed_work + remaining_work) if pending else 1
    return Eta(completed_fraction, compute_makespan(pending, remaining, machine))


def compute_makespan(
    jobs: Sequence[Job[Any]], seconds: dict[str, float], machine: Machine
) -> float:
    """Return the larger of the total load on `machine` and the critical path, in seconds."""
    end_times: dict[str, float] = {}
    for job in jobs:
        start = max((end_times.get(address, 0) for address in job.input_addresses), default=0)
        end_times[job.address] = start + seconds[job.address]
    load = sum(seconds[job.address] * machine.get_resource_fraction(job) for job in jobs)
    return max([load, *end_times.values()])


def _list_groups(job: Job[Any]) -> list[object]:
    """Broadest first, so that a group without measurements inherits its parent's calibration."""
    return [None, job.stage, (job.stage, *sorted(job.code.components))]

"""Checks and notices that precede the pending jobs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from weatherproof.errors import UserError
from weatherproof.formatting import format_list
from weatherproof.pipeline.job import Job
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.snakemake.resources import Cluster, Machine
from weatherproof.pipeline.stages import STAGES
from weatherproof.pipeline.store.rerun_reasons import RerunExplainer
from weatherproof.runtime import nvidia

Jobs = list[Job[Any]]
MAX_LISTED_JOBS = 30


def check_dataset(plan: Plan, pending: Jobs) -> None:
    """Raise `UserError` if a pending job reads a dataset that is missing."""
    job_names = [job.name for job in pending if job.source]
    if (path := plan.inventory.missing_root) and job_names:
        raise UserError(
            f"dataset: {path} is missing, and is needed for {format_list(job_names, 10)}."
        )


def check_memory(limit_mb: int, plan: Plan, pending: Jobs) -> None:
    """Raise `UserError` if a pending job needs more than `limit_mb` of memory."""
    largest = max(pending, key=lambda job: job.cost.megabytes, default=None)
    if largest and largest.cost.megabytes > limit_mb:
        raise UserError(
            f"dataset.size: at {plan.size} pixels, {largest.name} needs about "
            f"{largest.cost.megabytes:,.0f} MB, and this machine allows {limit_mb:,} MB. "
            "Lower dataset.size or a batch_size. To try anyway, pass --resources mem_mb=N."
        )


def iterate_notices(plan: Plan, pending: Jobs) -> Iterator[str]:
    """Yield what the job list does not show: dataset details, reuse and reasons for reruns."""
    if pending:
        yield from plan.conditions.describe_sets()
    yield from plan.list_remarks()
    if path := plan.inventory.missing_root:
        yield f"{path} is missing. Using the stored index of its contents."
    reuse_counts = Counter(path.parents[1].name for path in plan.index.reused.values() if pending)
    for study, count in reuse_counts.items():
        yield f"Reusing {count} finished results of the study {study}."
    yield from _explain_reruns(plan, pending)


def _explain_reruns(plan: Plan, pending: Jobs) -> Iterator[str]:
    """Cover training, and the long evaluations of models that are not trained again."""
    explainer, names_by_cause = RerunExplainer(plan.index.jobs), defaultdict(list)
    trained = {job.address for job in pending if STAGES[job.stage].role == "model"}
    for job in pending:
        is_evaluation = job.stage == "evaluations" and trained.isdisjoint(job.inputs.get("run", []))
        if (is_evaluation or job.address in trained) and (reasons := explainer.list_reasons(job)):
            verb = "Evaluated" if is_evaluation else "Trained"
            names_by_cause[f"{verb} again, because {', and '.join(reasons)}"].append(job.name)
    for cause, names in names_by_cause.items():
        yield f"{cause}: {format_list(sorted(names), MAX_LISTED_JOBS)}."


def describe_device(plan: Plan, pending: Jobs, machine: Machine, uses_conda: bool) -> str:
    """Name the device. If long jobs are pending, raise `UserError` for an unusable GPU."""
    requested_device = plan.config.compute.device
    if isinstance(machine, Cluster):
        return "the cluster's CPUs" if requested_device == "cpu" else "a GPU for each long job"
    if not any(STAGES[job.stage].uses_gpu or job.stage == "judges" for job in pending):
        return "a GPU for inference, if torch can use it" if machine.has_gpu else "the CPU"
    if uses_conda and (machine.has_gpu or requested_device == "cuda"):
        return "a GPU, which each job checks in its own environment"
    return nvidia.get_gpu_names() if nvidia.require_gpu(requested_device) else "the CPU"

"""Print how long the rest of the study will take on this machine."""

import os
from collections import defaultdict

import torch

from weatherproof.pipeline.plan.costs import START_SECONDS, estimate_startup_seconds
from weatherproof.pipeline.plan.estimate import Estimator
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.snakemake.fork_client import DIRECTORY_VARIABLE
from weatherproof.pipeline.snakemake.resources import Workstation
from weatherproof.pipeline.stages import STAGES, Invocation
from weatherproof.runtime.nvidia import require_gpu
from weatherproof.runtime.progress import format_duration


def main(invocation: Invocation) -> None:
    plan, has_gpu = Plan(invocation.config), require_gpu(invocation.config.compute.device)
    estimator = Estimator(plan)
    machine = Workstation(plan, invocation.cores, has_gpu, invocation.memory_mb)
    forks_jobs = DIRECTORY_VARIABLE in os.environ  # not under conda or on a cluster
    estimate_startup = machine.estimate_startup_seconds if forks_jobs else estimate_startup_seconds
    stages: dict[str, list[tuple[float, float]]] = defaultdict(list)
    print("Timing a few steps of each job type. Compiled kernels are cached for the real run.")
    for job in plan.list_pending_jobs():
        torch.set_num_threads(machine.get_thread_count(job))
        concurrency = 1 / machine.get_resource_fraction(job)
        if has_gpu and STAGES[job.stage].uses_gpu:  # one job trains on each GPU at a time
            concurrency = min(concurrency, torch.cuda.device_count())
        stage = f"runs: {job.settings.method.name}" if job.stage == "runs" else job.stage
        stages[stage].append((estimate_startup(job) + estimator.estimate_seconds(job), concurrency))
    print(f"{'stage':<24}{'jobs':>6}{'longest':>12}{'total':>14}")
    total_seconds = 0.0
    for stage, timings in sorted(stages.items()):
        stage_seconds = sum(seconds / concurrency for seconds, concurrency in timings)
        total_seconds += stage_seconds
        longest = format_duration(max(timings)[0])
        print(f"{stage:<24}{len(timings):>6}{longest:>12}{format_duration(stage_seconds):>14}")
    longest_seconds = max((max(timings)[0] for timings in stages.values()), default=0)
    import_seconds = START_SECONDS["model"] if forks_jobs and stages else 0  # in the fork server
    total_duration = format_duration(import_seconds + max(total_seconds, longest_seconds))
    print(f"{'total, without downloads':<42}{total_duration:>14}")

"""Print the study's progress and remaining time."""

import time

from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.snakemake.eta import estimate_eta
from weatherproof.pipeline.snakemake.resources import load_machine
from weatherproof.pipeline.stages import STAGES, Invocation
from weatherproof.runtime.progress import PROGRESS_FILE, JobTiming, format_duration


def main(invocation: Invocation) -> None:
    plan = Plan(invocation.config)
    pending, machine = plan.list_pending_jobs(), load_machine(plan, invocation.cores)
    for stage in STAGES:
        finished_count = sum(
            job.address in plan.index.finished for job in plan.list_stage_jobs(stage)
        )
        stage_pending = [job for job in pending if job.stage == stage]
        if finished_count or stage_pending:
            print(f"{stage}: {finished_count} of {finished_count + len(stage_pending)} finished")
        for job in stage_pending:
            if (timing := JobTiming.read(job.directory)) and timing.left:
                age = format_duration(time.time() - (job.directory / PROGRESS_FILE).stat().st_mtime)
                print(f"  {job.name}: {timing.line}, as of {age} ago")
    if pending:
        print(f"By time: {estimate_eta(plan.index.jobs.values(), pending, machine)} {machine}.")
    else:
        print("The study is finished.")

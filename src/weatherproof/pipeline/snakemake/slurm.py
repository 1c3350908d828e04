"""Patches for the cases in which Snakemake's Slurm plugin (2.8) fails or hangs.

Like `internals`, this relies on private APIs, and tests/test_internals.py checks it.
"""

import os
import re
import shlex
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError

from weatherproof.pipeline.snakemake.compatibility import check_slurm_plugin
from weatherproof.pipeline.snakemake.internals import list_members

# Read on import, since the plugin clears SLURM_* when Snakemake itself runs in an allocation.
SLURM_CONF = os.environ.get("SLURM_CONF")
MAX_POLL_SECONDS = 30
MAX_UNKNOWN_POLLS = 3  # a job is briefly PREEMPTED while it is requeued, and accounting may lag
# A job's state, or its log if only a step was killed or Slurm enforces memory without cgroups.
OUT_OF_MEMORY = re.compile(r"OUT_OF_MEMORY|oom[-_]kill|[Ee]xceeded (job |step )?memory limit")
CLUSTER_OPTION = re.compile(r"""(?:^|[\s'"])(?:-M|--clusters?)[=\s]*([\w.,-]+)""")


def patch_slurm_executor(
    executor: Any, temporary_directory: Path, on_out_of_memory: Callable[[list[Path]], None]
) -> None:
    """Patch a Slurm executor. `on_out_of_memory` gets the outputs of a job killed for memory."""
    if type(executor).__module__ == "snakemake_executor_plugin_slurm":
        check_slurm_plugin()
        _detect_out_of_memory(executor, on_out_of_memory)
        _preserve_slurm_conf(temporary_directory)
        _accept_unverifiable_accounts()
        _patch_status_polling(executor)


def _preserve_slurm_conf(temporary_directory: Path) -> None:
    """In the allocation, the plugin clears SLURM_CONF before it calls `srun`."""
    if SLURM_CONF and (srun := shutil.which("srun")):
        wrapper = temporary_directory.absolute() / "srun"
        command = ["env", f"SLURM_CONF={SLURM_CONF}", srun]
        wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        wrapper.chmod(0o755)
        os.environ.update(SLURM_CONF=SLURM_CONF, PATH=f"{wrapper.parent}:{os.environ['PATH']}")


def _accept_unverifiable_accounts() -> None:
    """Without accounting nothing can confirm an account. `sbatch` will refuse a wrong one."""
    import snakemake_executor_plugin_slurm as plugin

    validate = plugin.validate_account

    def validate_if_possible(account: str, logger: Any) -> Any:
        try:
            return validate(account, logger)
        except (WorkflowError, OSError) as error:
            if "appears to be invalid" in str(error):
                raise
            return account

    plugin.validate_account = validate_if_possible


def _detect_out_of_memory(executor: Any, notify: Callable[[list[Path]], None]) -> None:
    report_error = executor.report_job_error

    def notify_and_report(submitted: Any, msg: str | None = None, **options: Any) -> None:
        text = msg or ""
        for log_file in filter(None, options.get("aux_logs") or []):
            with suppress(OSError):
                text += Path(log_file).read_text(errors="replace")
        if OUT_OF_MEMORY.search(text):
            notify([Path(file) for job in list_members(submitted.job) for file in job.output])
        report_error(submitted, msg=msg, **options)

    executor.report_job_error = notify_and_report


def list_status_commands(command: str, jobs: list[Any]) -> list[str]:
    """Widen the plugin's `squeue` to hidden partitions, with one call for each cluster of `jobs`.

    `--clusters=all` needs an accounting database, and fails if any one cluster is down.
    """
    if not command.startswith("squeue"):  # sacct covers all partitions and clusters
        return [command]
    clusters = map(_get_clusters, jobs)
    options = {f" --clusters={shlex.quote(names)}" if names else "" for names in clusters}
    return [f"{command} --all{option}" for option in sorted(options)]


def _get_clusters(submitted: Any) -> str | None:
    """Return the clusters that `sbatch` was given for a job, or None for the local one."""
    resources = submitted.job.resources
    extra_option = CLUSTER_OPTION.search(resources.get("slurm_extra") or "")
    candidates = [
        extra_option[1] if extra_option else None,
        *map(resources.get, ("cluster", "clusters", "slurm_cluster")),
        os.environ.get("SBATCH_CLUSTERS"),
    ]
    return next(filter(None, candidates), None)


def _patch_status_polling(executor: Any) -> None:
    import snakemake_executor_plugin_slurm as plugin

    # A user's defaults for squeue, such as SQUEUE_PARTITION, would filter jobs out too.
    for variable in [name for name in os.environ if name.startswith("SQUEUE_")]:
        del os.environ[variable]
    check_active_jobs, query_job_status = executor.check_active_jobs, plugin.query_job_status
    active_jobs: list[Any] = []
    unknown_poll_counts: Counter[str] = Counter()

    async def check_with_capped_interval(jobs: list[Any]) -> AsyncIterator[Any]:
        active_jobs[:] = jobs
        async for job in check_active_jobs(jobs):
            yield job
        interval = min(executor.next_seconds_between_status_checks, MAX_POLL_SECONDS)
        executor.next_seconds_between_status_checks = interval

    async def query_and_resolve_states(command: str, logger: Any) -> tuple[dict[str, str], float]:
        states, seconds = dict[str, str](), 0.0
        for status_command in list_status_commands(command, active_jobs):
            cluster_states, query_seconds = await query_job_status(status_command, logger)
            if cluster_states is None:  # the plugin would forget every job
                logger.warning(f"Slurm status query `{status_command}` failed. Retrying shortly.")
                return {}, 0.0
            states, seconds = states | cluster_states, seconds + query_seconds
        states = {job: state.partition(" ")[0] for job, state in states.items()}  # CANCELLED by 0
        for job in (submitted.external_jobid for submitted in active_jobs):
            lookup_ids = plugin._status_lookup_ids(job)
            state = next((states[key] for key in lookup_ids if key in states), "missing")
            is_unknown = state in ("PREEMPTED", "missing")
            unknown_poll_counts[job] = unknown_poll_counts[job] + 1 if is_unknown else 0
            if unknown_poll_counts[job] >= MAX_UNKNOWN_POLLS:
                logger.warning(f"Slurm job {job} is {state}. Resubmitting it unless it finished.")
                # For UNKNOWN, Snakemake checks whether the job's output exists.
                states[job] = "UNKNOWN" if state == "missing" else "FAILED"
        return states, seconds

    executor.check_active_jobs = check_with_capped_interval
    plugin.query_job_status = query_and_resolve_states

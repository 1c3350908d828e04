"""Checking that the undocumented parts which `internals` and `slurm` patch are still in use.

Assigning to an attribute that a new release no longer reads raises nothing, so each entry names
the function that must read it.
"""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from types import CodeType
from typing import Any

import snakemake.api  # noqa: F401 (snakemake.workflow cannot be imported before it)

from weatherproof.errors import UserError

_SCHEDULER = "snakemake.scheduling.job_scheduler:JobScheduler"
_PLUGIN = "snakemake_executor_plugin_slurm"

# For each function, the attributes, globals and strings that its code must refer to.
SNAKEMAKE_REFERENCES = {
    "snakemake.workflow:Workflow.execute": ("_build_dag", "_onstart", "WORKFLOW_STARTED"),
    "snakemake.dag:DAG.update_needrun": (
        *("forcefiles", "params_changed", "input_changed", "code_changed"),
        "software_stack_changed",
    ),
    "snakemake.dag:DAG._update_group_components": ("group_components",),
    "snakemake.executors.local:Executor._callback": ("report_job_error",),
    f"{_SCHEDULER}.schedule": ("_schedule_reevalutation", "_open_jobs", "_local_executor"),
    f"{_SCHEDULER}.run": ("_executor",),
    f"{_SCHEDULER}._handle_error": ("attempt", "restart_times"),
}
SLURM_REFERENCES = {
    f"{_PLUGIN}:Executor.check_active_jobs": (
        *("query_job_status", "_status_lookup_ids", "next_seconds_between_status_checks"),
        *("report_job_error", "aux_logs", "UNKNOWN", "FAILED", "PREEMPTED", "OUT_OF_MEMORY"),
    ),
    f"{_PLUGIN}:Executor._wait_for_jobs": ("check_active_jobs",),
    f"{_PLUGIN}:Executor.get_account_arg": ("validate_account",),
    f"{_PLUGIN}.submit_string:get_submit_command": ("cluster", "clusters", "slurm_cluster"),
}


def check_snakemake() -> None:
    check_references("snakemake", "9.27", SNAKEMAKE_REFERENCES)


def check_slurm_plugin() -> None:
    check_references("snakemake-executor-plugin-slurm", "2.8", SLURM_REFERENCES)


def check_references(
    distribution: str, tested_version: str, references: Mapping[str, tuple[str, ...]]
) -> None:
    """Raise `UserError` unless each function in `references` exists and uses its names."""
    problems = []
    for path, expected_names in references.items():
        try:
            names = set(_iterate_names(inspect.unwrap(pkgutil.resolve_name(path)).__code__))
        except (ImportError, AttributeError):
            problems.append(f"{path} does not exist")
        else:
            problems += [
                f"{path} does not use {name}" for name in expected_names if name not in names
            ]
    if problems:
        raise UserError(
            f"weatherproof cannot patch {distribution} {version(distribution)}: "
            f"{'; '.join(problems)}. No job was started. "
            f"Run: pip install '{distribution}=={tested_version}.*'"
        )


def _iterate_names(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType):
        yield from _iterate_names((value.co_names, value.co_consts))
    elif isinstance(value, tuple | frozenset):
        for item in value:
            yield from _iterate_names(item)

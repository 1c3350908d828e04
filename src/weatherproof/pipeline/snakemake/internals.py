"""Every use of Snakemake's private API. tests/test_internals.py checks each one."""

import logging
import threading
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from snakemake.logging import logger
from snakemake.persistence import NO_PARAMS_CHANGE
from snakemake.settings.enums import Quietness
from snakemake_interface_logger_plugins.common import LogEvent

from weatherproof.layout import WORKFLOW

PLAIN_INFO = logging.INFO + 1  # a log level that Snakemake prints without colour
# What each of Snakemake's rerun triggers returns for a job that has not changed.
UNCHANGED_RESULTS = {
    "params_changed": NO_PARAMS_CHANGE,
    **dict.fromkeys(["input_changed", "code_changed", "software_stack_changed"], ()),
}


class JobFailure(NamedTuple):
    logs: list[str]  # one for each job of the allocation
    cause: str | None  # the cluster executor's error message
    may_retry: bool
    user_rule: str | None = None  # the rule's name, unless it is built in


def list_members(job: Any) -> list[Any]:
    """Return the Snakemake jobs that share `job`'s allocation."""
    return list(job.jobs) if job.is_group() else [job]


class SnakemakeAdapter:
    """Wraps a Snakefile's `workflow`."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self._has_started = self._is_suppressed = False

    def add_dag_hooks(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        """Call `before` and `after` around the construction of the DAG.

        The executor is unknown while the Snakefile is parsed. `onstart` is too late to set
        resources, and never runs in a dry run.
        """
        build_dag = self._workflow._build_dag

        def build_dag_with_hooks() -> None:
            before()
            build_dag()
            self._workflow.dag.cleanup()  # drops what --until leaves out
            after()

        self._workflow._build_dag = build_dag_with_hooks

    def get_config_sources(self) -> tuple[list[Path], list[str]]:
        """Return the config files and the `--config` arguments, lowest precedence first."""
        settings = self._workflow.config_settings
        overrides = [Path(file).absolute() for file in settings.configfiles]
        files = (Path(file).absolute() for file in self._workflow.configfiles)
        defaults = [file for file in files if file not in overrides]
        return [*defaults, *overrides], settings.config_args or []

    def is_executing(self) -> bool:
        """True in a dry run too, but not for `--report`, `--dag` and the like."""
        return self._workflow.executor_plugin is not None

    def is_on_cluster(self) -> bool:
        """A dry run hides the executor. Only a cluster's needs `jobs` to be set."""
        workflow = self._workflow
        return bool(
            workflow.resource_settings.nodes if workflow.dryrun else workflow.non_local_exec
        )

    def uses_conda(self) -> bool:
        methods = self._workflow.deployment_settings.deployment_method
        return any(method.name == "CONDA" for method in methods)

    def is_forcing(self) -> bool:
        """Whether a run or a dry run has `--forceall` or `--forcerun`."""
        settings = self._workflow.dag_settings
        return self.is_executing() and bool(settings.forceall or settings.forcerun)

    def force_outputs(self, files: list[str]) -> None:
        """Regenerate `files` if they are requested, even if they exist."""
        self._workflow.dag.forcefiles.update(files)

    def set_lowest_precedence(self, name: str) -> None:
        """Prefer any other rule to this one for an output that both can produce."""
        for rule in self._workflow.rules:
            self._workflow.ruleorder(rule.name, name)

    def is_built_in(self, rule_name: str) -> bool:
        return Path(self._workflow.get_rule(rule_name).snakefile).is_relative_to(WORKFLOW)

    def disable_rerun_triggers(self) -> None:
        """A built-in job's address already covers its inputs, settings and code. A user's rule
        keeps Snakemake's triggers."""
        persistence, is_built_in = self._workflow.persistence, cache(self.is_built_in)

        def detect_change(detect: Any, unchanged: Any, job: Any, **options: Any) -> Any:
            return unchanged if is_built_in(job.rule.name) else detect(job, **options)

        for name, unchanged in UNCHANGED_RESULTS.items():
            detect = getattr(persistence, name)
            setattr(persistence, name, partial(detect_change, detect, unchanged))

    def get_limit(self, resource: str) -> int | None:
        resources = self._workflow.global_resources
        return resources[resource].value if resource in resources else None

    def set_limit(self, resource: str, value: int) -> None:
        self._workflow.register_resource(resource, value)

    def clear_inherited_cores(self) -> None:
        """Prevent `cores: all` from passing the login node's core count to cluster jobs."""
        self._workflow.resource_settings.cores = None

    def limit_group_size(self, rule: str, max_size: int) -> int:
        """Let at most `max_size` jobs of `rule` share an allocation. Return the resulting size."""
        groups = self._workflow.group_settings
        if (group := groups.overwrite_groups.get(rule)) not in groups.group_components:
            return 1
        size: int = max(1, min(max_size, groups.group_components[group]))
        groups.group_components = {**groups.group_components, group: size}
        return size

    def list_outputs(self) -> list[Path]:
        """Return the outputs of all jobs in the DAG."""
        return [Path(file) for job in self._workflow.dag.jobs for file in job.output]

    def list_pending_outputs(self, rule_names: Collection[str]) -> list[Path]:
        """Return the outputs of these rules' jobs that will run."""
        jobs = (job for job in self._workflow.dag.needrun_jobs() if job.rule.name in rule_names)
        return [Path(file) for job in jobs for file in job.output]

    def get_rule_names(self) -> set[str]:
        return {job.rule.name for job in self._workflow.dag.jobs}

    def is_idle(self) -> bool:
        """Whether a real run has nothing to do. It then calls no `onstart` or `onsuccess`."""
        return not self._workflow.dryrun and not len(self._workflow.dag)

    def get_executor(self) -> Any:
        return self._workflow.scheduler._executor

    def deduplicate_scheduler_timers(self) -> None:
        """Allow one pending scheduler timer at a time.

        Each scheduler iteration starts a timer for the next, and each finished job adds an
        iteration. Otherwise the scheduler's CPU usage grows with the number of finished jobs.
        """
        scheduler, timer_lock = self._workflow.scheduler, threading.Lock()

        def wake_scheduler() -> None:
            timer_lock.release()
            scheduler._open_jobs.release()

        def set_timer(delay: float) -> None:
            if timer_lock.acquire(blocking=False):
                timer = threading.Timer(delay, wake_scheduler)
                timer.daemon = True
                timer.start()

        scheduler._schedule_reevalutation = set_timer

    def log_info(self, line: str, is_progress: bool = False) -> None:
        logger.log(
            PLAIN_INFO, line, extra={"quietness": Quietness.PROGRESS} if is_progress else None
        )

    def log_warning(self, line: str) -> None:
        logger.warning(line)

    def filter_default_log(self) -> bool:
        """Hide Snakemake's per-job log unless an option requests it. Return whether it is
        hidden."""
        settings = self._workflow.output_settings
        handlers = [item for item in logger.handlers if item.name == "DefaultStreamHandler"]
        flags = ("dryrun", "verbose", "printshellcmds", "debug_dag", "show_failed_logs")
        is_detailed = any(getattr(settings, flag) for flag in flags)
        if not handlers or is_detailed or Quietness.ALL in (settings.quiet or ()):
            return False
        handlers[0].filters.insert(0, self._filter_record)
        return True

    def suppress_remaining_log(self) -> None:
        """Hide all further warnings and errors, so that the run's summary is printed last."""
        self._is_suppressed = True

    def add_failure_handler(self, handle_failure: Callable[[JobFailure], bool]) -> None:
        """`handle_failure` returns whether to retry the job, provided that attempts remain."""

        def wrap_reporter(report_error: Callable[..., None]) -> Callable[..., None]:
            def handle_and_report(submitted: Any, msg: str | None = None, **options: Any) -> None:
                job = submitted.job
                logs = [str(log) for member in list_members(job) for log in member.log]
                rule_name = list_members(job)[0].rule.name
                user_rule = None if self.is_built_in(rule_name) else rule_name
                if not handle_failure(
                    JobFailure(logs, msg, job.restart_times >= job.attempt, user_rule)
                ):
                    job.attempt = max(job.attempt, job.restart_times + 1)
                report_error(submitted, msg=msg, **options)

            return handle_and_report

        for executor in {self.get_executor(), self._workflow.scheduler._local_executor} - {None}:
            executor.report_job_error = wrap_reporter(executor.report_job_error)

    def _filter_record(self, record: logging.LogRecord) -> bool:
        # A logger plugin would receive the same records. Those matched by text have no event type
        # of their own, and the plugin registry does not find editable installations.
        event, text = getattr(record, "event", None), str(record.msg)
        self._has_started |= event == LogEvent.WORKFLOW_STARTED  # not --lint or --summary
        if not self._has_started:
            return "unrestricted shared filesystem" not in text
        if record.levelno <= logging.INFO:
            return record.module == "conda"  # creating an environment takes minutes
        if event == LogEvent.JOB_ERROR and not self.is_built_in(vars(record)["rule_name"]):
            return True
        is_job_error = event in (LogEvent.JOB_ERROR, LogEvent.GROUP_ERROR)
        is_duplicate = "CalledProcessError" in text or text.startswith("Exiting because a job")
        return not (self._is_suppressed or is_job_error or is_duplicate)

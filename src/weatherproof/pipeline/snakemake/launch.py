"""One Snakemake invocation: the values that its rules need, and its start and finish handlers.

Snakemake deletes a job's declared outputs before it runs the job, and again if it fails. So no rule
declares a result. It declares an empty marker file, `done-<launch>`, named after this invocation.
Only the store decides whether a result exists, so invocations never conflict over marker files.
"""

import atexit
import gc
import re
import shlex
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from snakemake.logging import logger

from weatherproof.config.loading import load_config
from weatherproof.config.settings import Config
from weatherproof.errors import UserError
from weatherproof.formatting import format_list
from weatherproof.layout import PACKAGE
from weatherproof.pipeline.job import Job
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.snakemake import preflight, slurm
from weatherproof.pipeline.snakemake.compatibility import check_snakemake
from weatherproof.pipeline.snakemake.internals import SnakemakeAdapter
from weatherproof.pipeline.snakemake.preloading import start_fork_servers
from weatherproof.pipeline.snakemake.resources import (
    MAX_THREADS,
    Cluster,
    Machine,
    Workstation,
    save_machine,
)
from weatherproof.pipeline.snakemake.signals import stop_jobs_on_signals
from weatherproof.pipeline.snakemake.terminal import Terminal
from weatherproof.pipeline.stages import STAGES, Invocation
from weatherproof.pipeline.store.publishing import (
    PUBLISHED_DIRECTORIES,
    back_up_edited_files,
    list_published_files,
    list_user_files,
    publish_page,
)
from weatherproof.pipeline.store.retraining import find_models
from weatherproof.runtime import limits, nvidia
from weatherproof.runtime.files import write_json

RUNNER = "weatherproof.pipeline.runner"
FORK_CLIENT = "weatherproof.pipeline.snakemake.fork_client"
PUBLISHING_RULES = ("publish_report", "publish_file")
FORCING_NOTICE = (
    "Forcing recomputes no finished result. To train a model again, pass --config retrain=NAME."
)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        sys.exit(str(error))


class ClusterLaunch:
    """Snakemake inside a cluster allocation. It reads each job's `job.json`, never the config."""

    entry_modules = RUNNER

    def __init__(self, workflow: Any) -> None:
        gc.freeze()  # otherwise every collection, and the exit, traverses Snakemake's objects
        self.snakemake = SnakemakeAdapter(workflow)
        self.machine: Machine = Cluster()

    def get_job(self, directory: Path) -> Job[Any]:
        job = Job.load(directory)
        # Not the whole node's.
        self.snakemake.set_limit("_cores", self.machine.get_thread_count(job))
        return job

    def get_inputs(self, job: Job[Any]) -> dict[str, list[str]]:
        return {}

    def get_command(self, script: str) -> str:
        """Return the shell command for `script`. A conda environment has only the dependencies."""
        conda = self.snakemake.uses_conda()
        python = "PYTHONPATH=.snakemake/library python" if conda else shlex.quote(sys.executable)
        modules = RUNNER if conda else self.entry_modules
        return f"{python} -P -m {modules} {script}"


class Launch(ClusterLaunch):
    """The main Snakemake process, which plans the study and submits its jobs."""

    entry_modules = f"{FORK_CLIENT} {RUNNER}"

    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        with exit_on_user_error():
            check_snakemake()
        super().__init__(workflow)
        files, arguments = self.snakemake.get_config_sources()
        # Accept these only from --config: in a config file they would apply to every run.
        settings, keys = dict(config), {argument.partition("=")[0] for argument in arguments}
        self.confirm = str(settings.pop("confirm")) if "confirm" in keys else None
        retrained = settings.pop("retrain") if "retrain" in keys else []
        with exit_on_user_error():
            self.plan = plan_retraining(load_config(settings, files, arguments), retrained)
        self.index, self.name = self.plan.index, uuid.uuid4().hex[:8]
        self.temporary_directory = Path(".snakemake/weatherproof", self.name)
        self.invocation = self.temporary_directory / "invocation.json"
        self.pending: list[Job[Any]] = []
        self.outdated_pages: list[str] = []
        self.terminal = Terminal(self.snakemake, self.plan, self.temporary_directory / "messages")
        self.snakemake.add_dag_hooks(self._allocate_resources, self._run_preflight_checks)

    def get_job(self, directory: Path) -> Job[Any]:
        return self.index.jobs[f"{directory.parent.name}/{directory.name}"]

    def get_inputs(self, job: Job[Any]) -> dict[str, list[str]]:
        """Return the marker files that `job` waits for, by input role."""
        is_pending = job.address not in self.index.finished
        if job.source and is_pending:
            archives = self.plan.config.source.list_downloads([job.settings.condition])
            is_missing = not all(archive.file.exists() for archive in archives)
            marker = str(self.temporary_directory / "downloaded")
            return {"archives": [marker] if is_missing else []}
        upstream = {
            role: [self.index.jobs[address] for address in addresses]
            for role, addresses in job.inputs.items()
        }
        upstream["checks"] = [
            *self.plan.preflight_jobs.get(job.stage, []),
            *([self.index.jobs[job.curve_data]] if job.curve_data else []),
        ]
        return {role: self.list_markers(jobs, is_pending) for role, jobs in upstream.items()}

    def list_markers(self, jobs: list[Job[Any]], is_pending: bool = True) -> list[str]:
        """Return the marker files of `jobs`, omitting unfinished jobs unless `is_pending`.

        A finished job's old marker only keeps it visible to `--dag` and `--report`. A run that
        forces jobs omits it, as Snakemake would list and start a job that has nothing to compute.
        """
        markers, is_forcing = [], self.snakemake.is_forcing()
        for job in jobs:
            if job.address in self.index.finished:
                markers += sorted(job.directory.glob("done-*"))[: 0 if is_forcing else 1]
            elif is_pending:
                markers.append(job.directory / f"done-{self.name}")
        return list(map(str, markers))

    def check_published_page(self, page: Job[Any], path: str) -> list[Path]:
        """Return a page's published files if they are current. Otherwise mark `path` outdated."""
        files = (
            []
            if self.index.list_pending(self.plan.list_required_jobs(page))
            else list_published_files(page)
        )
        self.outdated_pages += [] if files else [path]
        return files

    def get_published_pattern(self) -> str:
        """Return a regex for the report's files, relative to the study. It excludes the user's own
        files, which Snakemake would delete before a job that has them as output."""
        names = list_user_files(self.plan.report)
        exclusions = "".join(f"(?!{re.escape(name)}$)" for name in names)
        return f"{exclusions}(?:{'|'.join(PUBLISHED_DIRECTORIES)})/.+"

    def start(self) -> None:
        """The `onstart` handler: save the pending jobs, then set up the executor and terminal."""
        atexit.register(shutil.rmtree, self.temporary_directory, ignore_errors=True)
        config, rules, device = self.plan.config, self.snakemake.get_rule_names(), None
        with exit_on_user_error():
            conditions = [job.settings.condition for job in self.pending if job.source]
            invocation = Invocation(
                config=config,
                cores=self.cores,
                memory_mb=self.requested_memory_mb,
                confirm=self.confirm,
                conditions=conditions,
            )
            write_json(self.invocation, invocation.model_dump(mode="json"))
            if self.pending or any(rule.startswith("publish") for rule in rules):
                device = preflight.describe_device(
                    self.plan, self.pending, self.machine, self.snakemake.uses_conda()
                )
                self.index.commit_jobs([self._assign_device(job) for job in self.pending])
                self.plan.inventory.save_snapshot(config)
                save_machine(self.machine, self.plan)
                published_files = self.snakemake.list_pending_outputs(PUBLISHING_RULES)
                back_up_edited_files(self.plan.report, published_files)
        if self.snakemake.uses_conda():
            _link_library(Path(".snakemake/library"))
        self.snakemake.deduplicate_scheduler_timers()
        with exit_on_user_error():
            slurm.patch_slurm_executor(
                self.snakemake.get_executor(), self.temporary_directory, self._double_memory
            )
        is_on_cluster = isinstance(self.machine, Cluster)
        stop_jobs_on_signals(RUNNER, is_on_cluster, self.terminal.mark_interrupted)
        self.terminal.start(self.pending, self.machine, device)
        if isinstance(self.machine, Workstation) and not self.snakemake.uses_conda():
            jobs = [
                (job, min(self.machine.get_thread_count(job), self.cores)) for job in self.pending
            ]
            start_fork_servers(jobs, self.temporary_directory / "servers")

    def finish(self) -> None:
        """The `onsuccess` handler. After `--until tabulate`, it publishes only the tables."""
        rules = self.snakemake.get_rule_names()
        is_tables_only = "tabulate" in rules and "publish_report" not in rules
        if is_tables_only and not list_published_files(self.plan.report):
            publish_page(self.plan.tables)
        self.index.retrainings.mark_complete()
        self.terminal.report_success(bool(self.pending))

    def _allocate_resources(self) -> None:
        snakemake = self.snakemake
        snakemake.disable_rerun_triggers()
        snakemake.set_lowest_precedence("publish_file")  # a user's rule may write to tables/ too
        if snakemake.is_executing():
            snakemake.force_outputs(self.outdated_pages)
        self.cores = min(snakemake.get_limit("_cores") or sys.maxsize, limits.count_usable_cores())
        self.requested_memory_mb = snakemake.get_limit("mem_mb")
        if not snakemake.is_on_cluster():
            has_gpu = self.plan.config.compute.device != "cpu" and nvidia.is_gpu_expected()
            self.machine = Workstation(self.plan, self.cores, has_gpu, self.requested_memory_mb)
            snakemake.set_limit("_cores", self.cores)
            snakemake.set_limit("mem_mb", self.requested_memory_mb or limits.get_memory_budget_mb())
            return
        # The plugin runs a group's jobs sequentially, so their summed time must fit max_minutes.
        group_sizes, max_minutes = {}, self.plan.config.compute.max_minutes
        for stage in (name for name in STAGES if STAGES[name].is_grouped):
            time_limits = map(Cluster().get_time_limit_minutes, self.plan.list_stage_jobs(stage))
            max_size = max_minutes // max(time_limits, default=1)
            group_sizes[stage] = snakemake.limit_group_size(STAGES[stage].script, max_size)
        self.machine = Cluster(group_sizes, snakemake.get_limit("_nodes") or 1)
        snakemake.set_limit("turns", 1)
        snakemake.set_limit(
            "_cores",
            max(MAX_THREADS, *map(self.machine.get_thread_count, self.index.jobs.values())),
        )
        snakemake.clear_inherited_cores()

    def _run_preflight_checks(self) -> None:
        """Reject a plan that cannot run, and print notices about the pending jobs."""
        self.pending = self._find_jobs(self.snakemake.list_outputs())
        if not self.snakemake.is_executing():
            return
        with exit_on_user_error():
            self._reject_marker_targets()
            preflight.check_dataset(self.plan, self.pending)
            if isinstance(self.machine, Workstation):
                limit_mb = max(limits.get_memory_limit_mb(), self.requested_memory_mb or 0)
                preflight.check_memory(limit_mb, self.plan, self.pending)
        for notice in preflight.iterate_notices(self.plan, self.pending):
            logger.warning(notice)
        if self.snakemake.is_forcing():
            logger.warning(FORCING_NOTICE)
        if self.snakemake.is_idle():
            self.index.retrainings.mark_complete()
            self.terminal.report_idle()

    def _reject_marker_targets(self) -> None:
        """Raise `UserError` if Snakemake would run a job for another invocation's marker file."""
        for file in self.snakemake.list_pending_outputs(self.snakemake.get_rule_names()):
            is_marker = file.match("results/*/*/*/done-*") and file.parents[1].name in STAGES
            if is_marker and file.name != f"done-{self.name}":
                raise UserError(f"{file} is a marker file, not a target. {FORCING_NOTICE}")

    def _find_jobs(self, outputs: Iterable[Path]) -> list[Job[Any]]:
        """Return the jobs whose marker files for this invocation are among `outputs`."""
        return [self.get_job(file.parent) for file in outputs if file.name == f"done-{self.name}"]

    def _double_memory(self, outputs: list[Path]) -> None:
        if isinstance(self.machine, Cluster) and (jobs := self._find_jobs(outputs)):
            self.machine.out_of_memory_counts.update(job.address for job in jobs)
            logger.warning(
                f"{format_list(job.name for job in jobs)}: Slurm killed it for exceeding its "
                f"memory. The next attempt requests {max(map(self.machine.get_memory_mb, jobs)):,} "
                "MB, unless the profile sets mem_mb for its rule."
            )

    def _assign_device(self, job: Job[Any]) -> Job[Any]:
        """On a cluster, set `compute.device` to cpu for a job that requests no GPU."""
        if isinstance(self.machine, Cluster) and not self.machine.get_gpu_count(job):
            return replace(job, compute=job.compute.model_copy(update={"device": "cpu"}))
        return job


def plan_retraining(config: Config, retrained: Any) -> Plan:
    """Plan `config`, with the models that `--config retrain=` names trained again."""
    plan = Plan(config)
    names = map(str, retrained) if isinstance(retrained, list) else str(retrained).split(",")
    models = find_models(plan.index.jobs.values(), map(str.strip, names))
    recipes = {job.recipe for job in models if job.address in plan.index.finished}
    return Plan(config, recipes) if recipes else plan


def _link_library(directory: Path) -> None:
    """Create `directory` with only a link to this package, for a conda environment's PYTHONPATH."""
    link = directory / PACKAGE.name
    if link.resolve() != PACKAGE:
        directory.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(PACKAGE)

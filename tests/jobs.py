"""Plan and run a study's jobs in this process, without Snakemake and without new imports."""

import importlib
import sys
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest import mock

from weatherproof.config.loading import load_config
from weatherproof.pipeline import runner
from weatherproof.pipeline.migrations import format1
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.store import fingerprint
from weatherproof.runtime import syntax


def plan_study(settings):
    """Plan the config `settings`, with `results/` in the working directory."""
    return Plan(load_config(settings))


def run_jobs(plan, targets):
    """Run the unfinished jobs among `targets`, and the unfinished jobs that they depend on."""
    jobs = plan.index.list_pending(targets)
    plan.index.commit_jobs(jobs)
    for job in jobs:
        runner.run_job(job)


@contextmanager
def enter_study(directory):
    """Work in `directory` as a new process would: the user's modules and files are read afresh.

    The library is the imported one, so an edit to a copy of it needs a real Snakemake.
    """
    known_modules = set(sys.modules)
    clear_code_caches()
    try:
        with chdir(directory), mock.patch.object(sys, "path", [*sys.path]):
            yield
    finally:
        clear_code_caches()
        for name in set(sys.modules) - known_modules:
            top_level = Path(directory, name.partition(".")[0])
            if top_level.is_dir() or top_level.with_suffix(".py").exists():
                del sys.modules[name]


def clear_code_caches():
    importlib.invalidate_caches()
    for module in (fingerprint, format1, syntax):
        for function in vars(module).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()

"""Runs a script of workflow/scripts/, with its log.

python -m weatherproof.pipeline.runner SCRIPT SUBJECT LOG [ARGUMENT ...]

SUBJECT is a job's directory, or the file of an `Invocation`.
"""

import atexit
import gc
import io
import logging
import os
import runpy
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from weatherproof.errors import UserError
from weatherproof.layout import WORKFLOW
from weatherproof.pipeline.integrity import write_checksum
from weatherproof.pipeline.job import Job, discard_damaged_result, get_type_adapter, is_finished
from weatherproof.pipeline.log_relay import RelayHandler
from weatherproof.pipeline.stages import STAGES, Invocation
from weatherproof.pipeline.store.fingerprint import compute_fingerprints, get_code_changes
from weatherproof.runtime.files import read_json
from weatherproof.runtime.locks import hold_lock
from weatherproof.runtime.progress import JobTiming

CHECKPOINT_PATTERN = "checkpoint*.safetensors"

log = logging.getLogger("weatherproof")


@contextmanager
def capture_log(file: Path, title: str) -> Iterator[None]:
    """Log to `file` and to the terminal. On an exception, log it to both and exit."""
    file.parent.mkdir(parents=True, exist_ok=True)
    relay_handler, file_handler = RelayHandler(file), logging.FileHandler(file, encoding="utf-8")
    relay_handler.setFormatter(
        logging.Formatter("%(title)s: %(message)s", defaults={"title": title})
    )
    file_handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.handlers, log.level, log.propagate = [relay_handler, file_handler], logging.INFO, False
    try:
        yield
    except (UserError, OSError) as error:
        log.error("%s", error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        log.exception("%s: %s", type(error).__name__, error)
        sys.exit(1)


def load_script(script: str) -> Callable[..., None]:
    """Return the `main` function of a file in workflow/scripts/."""
    main: Callable[..., None] = runpy.run_path(str(WORKFLOW / "scripts" / script))["main"]
    if "torch" in sys.modules:
        from weatherproof.runtime.machine import prepare_process

        prepare_process()
    return main


def preload_script(script: str) -> None:
    """Do the part of a job's start-up that is the same for every job of `script`."""
    load_script(script)
    for name, stage in STAGES.items():
        if f"{stage.script}.py" == script:
            get_type_adapter(name)
            compute_fingerprints(name)  # caches those of the library's modules and the script


def run_job(job: Job[Any]) -> None:
    """Compute a job's result unless it exists by now.

    Every result is computed here under a lock, so concurrent invocations and orphaned jobs never
    compute one twice.
    """
    with hold_lock(job.directory / ".lock"):
        if is_finished(job.directory):
            log.info("already finished")
            return
        if get_code_changes(job.stage, job.code) != job.changes:
            raise UserError("The code changed after this job was planned. Run snakemake again.")
        discard_damaged_result(job.directory)
        _remove_files(job, ".partial-*")
        start_time = time.monotonic() - time.process_time()  # with imports, without waits
        is_resumed = any(job.directory.glob(CHECKPOINT_PATTERN))
        load_script(f"{STAGES[job.stage].script}.py")(job)
        write_checksum(job.output)
        _remove_files(job, CHECKPOINT_PATTERN)
        if not is_resumed:
            JobTiming(time.monotonic() - start_time).write(job.directory)


def _remove_files(job: Job[Any], pattern: str) -> None:
    for file in list(job.directory.glob(pattern)):
        file.unlink()


def run_script(script: str, subject: str, log_file: str, *arguments: str) -> None:
    path = Path(subject)
    is_job_script = path.is_dir() and script == f"{STAGES[path.parent.name].script}.py"
    with capture_log(
        Path(log_file), path.name.rpartition("-")[0] if is_job_script else Path(script).stem
    ):
        if is_job_script:
            run_job(Job.load(path))
        else:
            argument = Job.load(path) if path.is_dir() else Invocation(**read_json(path))
            load_script(script)(argument, *arguments)


def exit_without_teardown(exit_code: int) -> NoReturn:
    """Join threads, run exit handlers and flush files, but free no module.

    Tearing down torch is slow, and Triton then prints a report of leaked objects.
    """
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    buffered_types = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    open_files = [item for item in gc.get_objects() if type(item) in buffered_types]
    for file in [*open_files, sys.stdout, sys.stderr]:
        with suppress(OSError, ValueError):
            file.flush()
    os._exit(exit_code)


def reject_breakpoint(*arguments: Any, **keywords: Any) -> NoReturn:
    """Concurrent jobs share one terminal, or have none, so pdb would hang or read stray input."""
    raise UserError("It reached breakpoint(), which needs a job in the foreground.")


def main(*arguments: str) -> NoReturn:
    gc.set_threshold(200_000)  # collecting during torch's import costs a fifth of its time
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not os.environ.get("PYTHONBREAKPOINT"):  # it may select a remote debugger, or none
        sys.breakpointhook = reject_breakpoint
    try:
        run_script(*arguments)
    except SystemExit as request:
        if isinstance(request.code, int):
            exit_without_teardown(request.code)
        raise
    exit_without_teardown(0)


if __name__ == "__main__":
    main(*sys.argv[1:])

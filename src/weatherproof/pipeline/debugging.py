"""Running one stored job in this process, where `breakpoint()` works and an error opens pdb."""

import bdb
import logging
import pdb
import shutil
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

from weatherproof.errors import UserError
from weatherproof.formatting import format_list
from weatherproof.pipeline.job import Job, is_finished
from weatherproof.pipeline.runner import CHECKPOINT_PATTERN, load_script, log
from weatherproof.pipeline.stages import STAGES


def run_in_foreground(path: Path, resume: bool = False) -> None:
    """Run the job at `path` with its stored settings and inputs, and with the current code.

    The job runs eagerly in a temporary directory, so it needs no lock and changes no result. With
    `resume`, it starts from a copy of the job's checkpoint. On an error, exit after pdb does.
    """
    job = _load_job(path)
    checkpoints = list(job.directory.glob(CHECKPOINT_PATTERN)) if resume else []
    if resume and not checkpoints:
        raise UserError(f"{job.directory} has no checkpoint. Omit --resume to start at step 0.")
    compute = job.compute.model_copy(update={"compile": False, "cuda_graphs": False})
    log.setLevel(logging.INFO)
    # A job finds its stage and its inputs relative to its directory.
    with tempfile.TemporaryDirectory(prefix=".debug-", dir=job.directory.parent) as directory:
        for file in checkpoints:
            shutil.copy(file, directory)
        try:
            run_script = load_script(f"{STAGES[job.stage].script}.py")
            run_script(replace(job, directory=Path(directory), compute=compute))
        except bdb.BdbQuit:
            sys.exit(1)
        except Exception as error:
            traceback.print_exc()
            pdb.post_mortem(_get_root_cause(error).__traceback__)
            sys.exit(1)
    log.info("%s ran without an error. Its result was not stored.", job.name)


def _load_job(path: Path) -> Job[Any]:
    directory = (path.parent if path.is_file() else path).resolve()
    if directory.parent.name not in STAGES or not (directory / "job.json").exists():
        raise UserError(f"{path} is not a job's directory, such as results/<study>/runs/<name>.")
    try:
        job = Job.load(directory)
    except ValueError as error:
        raise UserError(f"{path}: job.json is damaged, or is from an earlier release.") from error
    inputs = (job.study_directory / address for address in job.input_addresses)
    # A page reads only some of its inputs, so the others may have been deleted.
    missing = [directory.name for directory in inputs if not is_finished(directory)]
    if missing and STAGES[job.stage].role != "page":
        raise UserError(
            f"{job.name} needs the unfinished results {format_list(missing)}. Run snakemake first."
        )
    return job


def _get_root_cause(error: BaseException) -> BaseException:
    """A `UserError` may wrap the exception that the user's class raised."""
    while isinstance(error, UserError) and error.__cause__ and error.__cause__.__traceback__:
        error = error.__cause__
    return error

"""`weatherproof debug`."""

import argparse
from pathlib import Path

from weatherproof.cli.arguments import Commands


def debug_job(options: argparse.Namespace) -> None:
    from weatherproof.pipeline.debugging import run_in_foreground

    run_in_foreground(options.job, options.resume)


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("debug", help="run one job under the debugger, and store nothing")
    job_help = "a job's directory, such as results/<study>/runs/<name>, or a file in it"
    parser.add_argument("job", metavar="JOB", type=Path, help=job_help)
    parser.add_argument("--resume", action="store_true", help="start from the job's checkpoint")
    parser.set_defaults(action=debug_job)

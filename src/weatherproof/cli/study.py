"""`weatherproof init`."""

import argparse
import shutil
from pathlib import Path

from weatherproof.cli.arguments import Commands
from weatherproof.errors import UserError
from weatherproof.layout import TEMPLATE

STUDY_FILES = ("Snakefile", "config.yaml", "studies", "slurm", "profiles", "examples")


def init_study(options: argparse.Namespace) -> None:
    """Copy the files that a user edits. The rules stay in the package, and upgrade with it."""
    directory = options.directory
    if existing := [name for name in STUDY_FILES if (directory / name).exists()]:
        raise UserError(f"{directory} already has {', '.join(existing)}. Nothing was changed.")
    directory.mkdir(parents=True, exist_ok=True)
    for name in STUDY_FILES:
        if (source := TEMPLATE / name).is_dir():
            shutil.copytree(source, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copyfile(source, directory / name)
    print(f"Created the study directory {directory.absolute()}")
    print("There, try: snakemake --cores 2 --configfile studies/demo.yaml")
    print("For a model of your own photographs, start from studies/site.yaml.")


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("init", help="make a study directory")
    parser.add_argument("directory", metavar="DIR", type=Path)
    parser.set_defaults(action=init_study)

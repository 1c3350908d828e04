"""The arguments that several commands share. Commands import torch only when they run."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weatherproof.models.weights import TrainedClassifier

type Commands = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_model_command(
    commands: Commands, name: str, action: Callable[[argparse.Namespace], None], summary: str
) -> argparse.ArgumentParser:
    """Add a command whose first argument is a model, which `load_model` loads."""
    parser = commands.add_parser(name, help=summary, description=summary)
    model_help = "results/<study>/best, a directory of runs/ or sites/ there, or a weights file"
    parser.add_argument("model", metavar="MODEL", type=Path, help=model_help)
    allow_help = "a class of your own, package.module:Name, that may be imported"
    parser.add_argument("--allow", metavar="CLASS", action="append", default=[], help=allow_help)
    parser.set_defaults(action=action)
    return parser


def add_images_argument(parser: argparse.ArgumentParser) -> None:
    images_help = "image files, directories, archives, or tables with a column `file`"
    parser.add_argument("images", metavar="IMAGES", type=Path, nargs="+", help=images_help)


def load_model(options: argparse.Namespace) -> "TrainedClassifier":
    from weatherproof.deployment.model import resolve_model
    from weatherproof.runtime.machine import prepare_process

    prepare_process()
    return resolve_model(options.model, options.allow)

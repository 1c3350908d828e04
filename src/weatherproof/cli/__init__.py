"""Create a study directory, or use a finished model."""

import argparse
import io
import logging
import os
import sys

from weatherproof import __version__
from weatherproof.cli import debug, export, inference, study
from weatherproof.errors import UserError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="weatherproof", description=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (study, debug, inference, export):
        module.add_commands(commands)
    return parser


def main(arguments: list[str] | None = None) -> None:
    options = build_parser().parse_args(arguments)
    log, handler = logging.getLogger("weatherproof"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("weatherproof: %(message)s"))
    log.addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be UTF-8
        sys.stdout.reconfigure(errors="surrogateescape")
    try:
        options.action(options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the final flush would raise too
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, OSError) as error:
        sys.exit(f"weatherproof: {error}")
    finally:
        log.removeHandler(handler)

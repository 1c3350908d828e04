"""`weatherproof predict`, `evaluate`, `monitor` and `suggest`."""

import argparse
import csv
import json
import logging
import re
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import weatherproof
from weatherproof.cli.arguments import Commands, add_images_argument, add_model_command, load_model
from weatherproof.errors import UserError
from weatherproof.runtime.spreadsheet import escape_formula

log = logging.getLogger(__name__)


def predict_labels(options: argparse.Namespace) -> None:
    adaptation = {"batch_size": options.batch_size, "prior": options.prior}
    adaptation = {name: value for name, value in adaptation.items() if value is not None}
    if adaptation and not options.adapt:
        log.warning("--batch-size and --prior do nothing without --adapt.")
    predictions = weatherproof.predict(
        load_model(options), options.images, options.min_confidence, options.adapt, **adaptation
    )
    row_count = error_count = 0
    for file, label, confidence in predictions:
        if not row_count:
            _print_row(["file", "class", "confidence"])
        _print_row([file, label or "", "" if confidence is None else f"{confidence:.2f}"])
        row_count, error_count = row_count + 1, error_count + (confidence is None)
    if error_count:
        raise UserError(
            f"{error_count:,} of {row_count:,} files could not be read. Their rows have no class."
        )


def evaluate_model(options: argparse.Namespace) -> None:
    layout = {name: getattr(options, name) for name in ("split", "file_column", "label_column")}
    model = load_model(options)
    try:
        result = weatherproof.evaluate(model, options.labelled, options.target_error, **layout)
    except UserError as error:  # the table reader names a study's settings
        message = re.sub(r"dataset\.(file|label)_column", r"--\1-column", str(error))
        raise UserError(message) from error
    _print_result(result, options.json)


def monitor_images(options: argparse.Namespace) -> None:
    result = weatherproof.monitor(load_model(options), options.images, options.reference)
    _print_result(result, options.json)


def suggest_images(options: argparse.Namespace) -> None:
    model = load_model(options)
    suggestions = weatherproof.suggest(model, options.images, options.count, options.sheet)
    _print_row(["file", "label", "predicted", "confidence"])
    for file, predicted, confidence in suggestions:
        _print_row([file, "", predicted, f"{confidence:.2f}"])
    print(f"The contact sheet is {options.sheet}", file=sys.stderr)


def _print_row(cells: Iterable[str]) -> None:
    csv.writer(sys.stdout, lineterminator="\n").writerow(map(escape_formula, cells))
    sys.stdout.flush()


def _print_result(result: Any, as_json: bool) -> None:
    print(json.dumps(asdict(result), indent=1) if as_json else result)


def percentage(text: str) -> float:  # argparse puts this name in its error message
    return float(text.removesuffix("%"))


def add_commands(commands: Commands) -> None:
    parser = add_model_command(commands, "predict", predict_labels, "label images, and print a CSV")
    add_images_argument(parser)
    threshold_help = "leave the class empty below this confidence, such as 90 or 0.9"
    parser.add_argument(
        "--min-confidence", metavar="P", type=percentage, default=0, help=threshold_help
    )
    parser.add_argument("--adapt", action="store_true", help="adapt batch norm to these images")
    parser.add_argument("--batch-size", type=int, help="adaptation batch size, n (256)")
    parser.add_argument("--prior", type=float, help="weight of the training data, N (16)")

    parser = add_model_command(commands, "evaluate", evaluate_model, "score on labelled images")
    labelled_help = "a directory or archive of class directories, or a label table"
    parser.add_argument("labelled", metavar="LABELLED", type=Path, help=labelled_help)
    error_help = "give the confidence threshold for this error rate, in percent (5)"
    parser.add_argument("--target-error", metavar="E", type=percentage, default=5, help=error_help)
    parser.add_argument("--split", metavar="SET", help="one set of a dataset, such as test-fog")
    parser.add_argument("--file-column", metavar="NAME", help="the table's column of files")
    parser.add_argument("--label-column", metavar="NAME", help="the table's column of labels")
    parser.add_argument("--json", action="store_true", help="print JSON")

    summary = "detect distribution shift and estimate accuracy, without labels"
    parser = add_model_command(commands, "monitor", monitor_images, summary)
    add_images_argument(parser)
    reference_help = "compare with these images, in place of those that the model was made for"
    parser.add_argument(
        "--reference", metavar="DIR", type=Path, action="append", help=reference_help
    )
    parser.add_argument("--json", action="store_true", help="print JSON")

    summary = "print a CSV of the images that are most worth labelling"
    parser = add_model_command(commands, "suggest", suggest_images, summary)
    add_images_argument(parser)
    parser.add_argument("--count", metavar="N", type=int, default=30, help="how many (30)")
    sheet_help = "the contact sheet to write (suggestions.html)"
    parser.add_argument(
        "--sheet", metavar="FILE.html", type=Path, default="suggestions.html", help=sheet_help
    )

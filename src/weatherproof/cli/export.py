"""`weatherproof export` and `weatherproof distil`."""

import argparse
import logging
from importlib.util import find_spec
from pathlib import Path

import weatherproof
from weatherproof.cli.arguments import Commands, add_images_argument, add_model_command, load_model
from weatherproof.errors import UserError
from weatherproof.runtime.log_level import set_log_level

EXPORT_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


def export_model(options: argparse.Namespace) -> None:
    if missing := [name for name in EXPORT_PACKAGES if not find_spec(name)]:
        raise UserError(
            f"Exporting needs {missing[0]}. Run: pip install {' '.join(EXPORT_PACKAGES)}"
        )
    settings = {"plain": options.plain, "allow": options.allow}
    settings |= {"int8": options.int8 is not None, "images": options.int8 or None}
    with set_log_level("weatherproof", logging.INFO):
        print(weatherproof.export(options.model, options.file, **settings))


def distil_model(options: argparse.Namespace) -> None:
    settings = {name: getattr(options, name) for name in ("student", "size", "epochs")}
    settings = {name: value for name, value in settings.items() if value is not None}
    with set_log_level("weatherproof", logging.INFO):
        print(weatherproof.distil(load_model(options), options.images, options.output, **settings))


def add_commands(commands: Commands) -> None:
    parser = add_model_command(commands, "export", export_model, "write a model as one ONNX file")
    parser.add_argument("file", metavar="FILE.onnx", type=Path)
    int8_help = "quantise, calibrated and checked on IMAGES; with none, only the stored weights"
    parser.add_argument(
        "--int8", metavar="IMAGES", type=Path, nargs="*", action="extend", help=int8_help
    )
    plain_help = "take one float NCHW image and return only logits, for OpenCV and other runtimes"
    parser.add_argument("--plain", action="store_true", help=plain_help)

    summary = "train a small network to imitate a model, on unlabelled images"
    parser = add_model_command(commands, "distil", distil_model, summary)
    add_images_argument(parser)
    output_help = "the directory to write the student to"
    parser.add_argument("--output", metavar="DIR", type=Path, required=True, help=output_help)
    student_help = "a pretrained network (timm/edgenext_small.usi_in1k)"
    parser.add_argument("--student", metavar="timm/NAME", help=student_help)
    size_help = "the side of its images (the teacher's, within 64 to 160)"
    parser.add_argument("--size", metavar="PIXELS", type=int, help=size_help)
    parser.add_argument("--epochs", metavar="N", type=int, help="passes over the images (4)")

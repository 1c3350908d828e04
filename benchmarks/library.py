"""CPU time of `fit` in a script against the pipeline's jobs, and the cost of training curves.

python -m benchmarks.library DATASET

DATASET holds train/CLASS/ and test/CLASS/. Imports are excluded, and the cases are interleaved.
"""

import logging
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch
from torchvision.datasets import ImageFolder

import weatherproof
from weatherproof.config.loading import load_config
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.models.cnn import Cnn
from weatherproof.pipeline import runner
from weatherproof.pipeline.plan.study import Plan
from weatherproof.training import monitoring

NETWORK, SIZE, REPEAT_COUNT = "mobilenetv4_conv_small.e2400_r224_in1k", 96, 2
COMPUTE: dict[str, Any] = {"device": "cpu", "compile": False}


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def compare_with_pipeline(dataset: Path) -> None:
    config = {
        "dataset": {"kind": "folder", "path": str(dataset), "size": SIZE, "validation": 0},
        "classifiers": [f"timm/{NETWORK}"],
        "methods": ["vanilla"],
        "seeds": [0],
        "corruptions": ["snow"],
        "compute": COMPUTE,
    }
    networks = {}

    def run_script() -> None:
        torch.manual_seed(0)
        class_count = len(list((dataset / "train").iterdir()))
        network = timm.create_model(NETWORK, pretrained=True, num_classes=class_count)
        arguments = timm.data.resolve_model_data_config(network) | {"input_size": SIZE}
        images = ImageFolder(dataset / "train", timm.data.create_transform(**arguments))
        networks["script"] = weatherproof.fit(network, images, **COMPUTE).network

    for _ in range(REPEAT_COUNT):
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            plan = Plan(load_config(config))
            jobs = plan.index.list_pending(plan.list_stage_jobs("runs"))
            plan.index.commit_jobs(jobs)
            seconds = {x.stage: measure_cpu_seconds(partial(runner.run_job, x)) for x in jobs}
            stored = weatherproof.load_classifier(jobs[-1].output).network
            expected = stored.get_submodule("body").state_dict()
        seconds |= {"pipeline": sum(seconds.values()), "script": measure_cpu_seconds(run_script)}
        actual = networks["script"].state_dict()
        is_equal = all(torch.equal(actual[name], expected[name]) for name in expected)
        print({name: round(value, 1) for name, value in seconds.items()}, "equal:", is_equal)


def measure_curves() -> None:
    """Time the calls that record curves within a run of the paper's classifier."""
    train, validation = draw_signs("train", 1800, 32, 0), draw_signs("test", 200, 32, 0)
    seconds = dict.fromkeys(["record_step", "flush", "measure_accuracy"], 0.0)

    def add_timer(owner: object, name: str) -> None:
        function = getattr(owner, name)

        def call_timed(*arguments: object) -> object:
            start_time = time.process_time()
            result = function(*arguments)
            seconds[name] += time.process_time() - start_time
            return result

        mock.patch.object(owner, name, call_timed).start()

    for name in seconds:
        add_timer(monitoring if name == "measure_accuracy" else monitoring.Monitor, name)
    with tempfile.TemporaryDirectory() as directory:
        options = {"validation": validation, "epochs": 3, "output_directory": directory, **COMPUTE}
        total = measure_cpu_seconds(
            lambda: weatherproof.fit(Cnn(14, 32, 32, 128), train, **options)
        )
    print(f"{total:.1f} s:", {name: f"{value / total:.2%}" for name, value in seconds.items()})


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    compare_with_pipeline(Path(sys.argv[1]).resolve())
    measure_curves()

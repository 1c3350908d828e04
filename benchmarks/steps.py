"""Time a steady training step of every method, at the paper's sizes, against the plain baseline,
and then the jobs on pretrained networks.

PYTHONPATH=src python -m benchmarks.steps [--threads N] [WORK ...]
"""

import argparse
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks import fine_tuning, photographs, pretrained
from benchmarks.plain import PlainMunitTrainer, PlainTrainer
from weatherproof.config.loading import load_config
from weatherproof.config.settings import Config
from weatherproof.data.sources.cure_tsr import REAL_COUNTS
from weatherproof.data.tensors import DeviceImages
from weatherproof.pipeline.plan import costs, models
from weatherproof.pipeline.plan.estimate import make_random_images, measure_steady_seconds
from weatherproof.pipeline.plan.variations import make_variation_settings
from weatherproof.registry import build_component, get_entry
from weatherproof.registry.entries import TrainingMethod, VariationModel
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.machine import choose_engine, prepare_process
from weatherproof.runtime.provenance import collect_provenance
from weatherproof.training.step import Trainer
from weatherproof.variation.loop import build_training_step

Step = Callable[[], Any]

METHODS = ("vanilla", "augmix", "at", "mda", "mrt", "mat", "mdat", "mrat")
OVERLAY_WORKLOADS = ("mda-overlay", "mat-fast-overlay", "mat-overlay")
WORKLOADS = (*METHODS, "mat-fast", *OVERLAY_WORKLOADS, "munit")
IMAGE_COUNT = REAL_COUNTS["train"]
SAMPLE_COUNT = 256


class FlopCounter(TorchDispatchMode):
    """Counts with torch's formulas; its own counter cannot follow `autograd.grad`."""

    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if formula := flop_registry.get(op.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def build_tuned_step(workload: str, config: Config, counting: bool = False) -> tuple[Step, Engine]:
    """Build the training step of a job of the paper's study, on random images."""
    torch.compiler.reset()  # as in a new process; torch stops compiling after eight optimisers
    eager = {"compile": False, "cuda_graphs": False}
    compute = config.compute.model_copy(update=eager if counting else {})
    images = make_random_images(SAMPLE_COUNT, 32)
    name = "overlay" if workload in OVERLAY_WORKLOADS else "munit"
    spec = make_variation_settings(config, name, 0).variation
    if workload == "munit":
        engine = choose_engine(compute.model_copy(update={"compile": False}))
        learner = build_component(VariationModel, spec).learner()
        return build_training_step(
            learner, engine, *[DeviceImages(images, engine.device)] * 2
        ), engine
    method = workload.removesuffix("-overlay")
    settings = models.get_run_settings(config, "cnn", method, 0)
    variation_spec = spec if get_entry(TrainingMethod, method).trains_on == "variation" else None
    seconds = costs.estimate_training_cost(settings, variation_spec, IMAGE_COUNT, 32).seconds
    engine = choose_engine(compute, seconds)
    trainer = Trainer(
        settings,
        engine,
        images,
        build_component(VariationModel, variation_spec) if variation_spec else None,
    )
    return lambda: trainer.step(torch.randperm(SAMPLE_COUNT, device=engine.device)[:64]), engine


def time_plain_step(workload: str, device: str) -> float:
    if workload == "munit":
        return measure_steady_seconds(PlainMunitTrainer(device).step, 4, warm_up=1)
    return _time_plain_method(workload.removesuffix("-overlay").removesuffix("-fast"), device)


@cache
def _time_plain_method(method: str, device: str) -> float:
    trainer = PlainTrainer(device)
    trainer.step("mda")  # warms every layer up, in a fraction of a search's time
    return measure_steady_seconds(partial(trainer.step, method), 2, warm_up=0, repeats=2)


def measure_convolution_rate(engine: Engine) -> float:
    """GFLOP/s on the convolution that the decoder spends most of its time in."""
    maps, kernel = (
        torch.randn(shape, dtype=engine.dtype, device=engine.device).permute(0, 3, 1, 2)
        for shape in ((64, 8, 8, 256), (256, 3, 3, 256))
    )
    seconds = measure_steady_seconds(lambda: [F.conv2d(maps, kernel, padding=1) for _ in range(10)])
    return 10 * 2 * maps.numel() * 256 * 9 / seconds / 1e9


def time_encoding(engine: Engine) -> float:
    spec = make_variation_settings(Config(), "munit", 0).variation
    model = build_component(VariationModel, spec).to(engine.device)
    model.freeze(engine.dtype)
    images = torch.rand(64, 3, 32, 32, device=engine.device)
    with torch.no_grad(), engine.autocast():
        return measure_steady_seconds(lambda: model.encode(images)) * IMAGE_COUNT / 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    all_workloads = [*WORKLOADS, *pretrained.NETWORKS, "fine-tuning", "photographs"]
    parser.add_argument("work", nargs="*", default=all_workloads, help=", ".join(all_workloads))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--images", type=int, default=pretrained.IMAGE_COUNT, help="per network")
    parser.add_argument("--compile", default="auto", help="auto, true or false")
    parser.add_argument("--cuda-graphs", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    if unknown := set(arguments.work) - set(all_workloads):
        parser.error(f"unknown work: {', '.join(unknown)}")
    torch.set_num_threads(arguments.threads)
    config = load_config(
        {"compute": {"compile": arguments.compile, "cuda_graphs": arguments.cuda_graphs}}
    )
    if workloads := [name for name in arguments.work if name in WORKLOADS]:
        print_report(workloads, config)
    if networks := [name for name in arguments.work if name in pretrained.NETWORKS]:
        pretrained.print_report(networks, arguments.threads, arguments.images)
    if "fine-tuning" in arguments.work:
        fine_tuning.print_report(arguments.threads)
    if "photographs" in arguments.work:
        photographs.print_report()


def print_report(workloads: list[str], config: Config) -> None:
    device = choose_engine(config.compute).device
    print("Timing the baseline, which takes a few minutes on a CPU.", flush=True)
    baseline = {workload: time_plain_step(workload, device) for workload in workloads}
    prepare_process()  # only now: the published code leaves the allocator as it is
    engine = choose_engine(config.compute)
    rate = measure_convolution_rate(engine)
    environment = collect_provenance()["hardware"] | {
        "torch": torch.__version__,
        "precision": engine.precision,
    }
    print("; ".join(f"{name}: {value}" for name, value in environment.items()))
    print(f"Convolution rate: {rate:.0f} GFLOP/s")
    encoding_seconds = time_encoding(engine)
    print(f"Caching the codes of {IMAGE_COUNT:,} images, once per run: {encoding_seconds:.1f} s\n")
    print("| Work | Plain (ms) | Tuned (ms) | Ratio | GFLOP/s | Of the rate | First step (s) |")
    print("| --- |" + " ---: |" * 6)
    for workload in workloads:
        step, _ = build_tuned_step(workload, config, counting=True)
        with FlopCounter() as counter:
            step()
        step, engine = build_tuned_step(workload, config)
        start_time = time.perf_counter()
        step()
        first_step_seconds = time.perf_counter() - start_time
        tuned, plain = measure_steady_seconds(step, 3, warm_up=0), baseline[workload]
        achieved = counter.total / tuned / 1e9
        print(
            f"| {workload} | {1000 * plain:,.1f} | {1000 * tuned:,.2f} | {plain / tuned:.1f}x "
            f"| {achieved:.0f} | {achieved / rate:.0%} | {first_step_seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

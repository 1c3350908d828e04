"""Measure the speeds that `costs` only approximates, on this machine and with random images."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from weatherproof.data.image_set import ImageSet
from weatherproof.data.tensors import DeviceImages, convert_to_tensor
from weatherproof.evaluation.inference import predict_logits
from weatherproof.evaluation.model import Model
from weatherproof.models.thumbnail import ThumbnailResNet
from weatherproof.pipeline.job import Job
from weatherproof.pipeline.plan.costs import count_training_passes
from weatherproof.pipeline.plan.study import Plan
from weatherproof.registry import build_component, find_entry, get_entry
from weatherproof.registry.entries import Adaptation, Classifier, TrainingMethod, VariationModel
from weatherproof.runtime.cuda_graph import WARM_UP_CALLS
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.machine import choose_engine, run_with_eager_fallback
from weatherproof.schema.jobs import (
    PredictionSettings,
    PriorSettings,
    RunSettings,
    Stream,
    VariationSettings,
)
from weatherproof.schema.spec import Spec
from weatherproof.training.step import Trainer
from weatherproof.variation.fitted.context import FitContext
from weatherproof.variation.loop import build_training_step

TIMED_EFFORT = 0.02  # of a fit
TIMED_BATCHNORM = Spec(name="batchnorm", options={"prior": 16})


def make_random_images(count: int, size: int) -> ImageSet:
    """Return `count` random `size` x `size` images in 14 classes."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (count, size, size, 3), np.uint8)
    return ImageSet(pixels, rng.integers(0, 14, count), np.arange(count), np.arange(14))


def measure_steady_seconds(
    step: Callable[[], Any], min_seconds: float = 1.0, warm_up: int = 2, repeats: int = 3
) -> float:
    """Return the median time of `repeats` calls, or of as many as fill `min_seconds` seconds."""
    durations: list[float] = []
    if torch.cuda.is_initialized():
        warm_up += WARM_UP_CALLS + 1  # until a graph is captured
    while len(durations) < warm_up + repeats or sum(durations[warm_up:]) < min_seconds:
        started = time.perf_counter()
        step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - started)
    return statistics.median(durations[warm_up:])


class Estimator:
    """Times one unit of each distinct kind of work once."""

    def __init__(self, plan: Plan) -> None:
        self.jobs, self.compute = plan.index.jobs, plan.config.compute
        self.measured: dict[str, float] = {}

    def estimate_seconds(self, job: Job[Any]) -> float:
        """Return the estimated duration of `job`, excluding its start-up."""
        inputs = (self.jobs[address] for addresses in job.inputs.values() for address in addresses)
        size = next((data.settings.size for data in inputs if data.stage == "data"), None)
        if isinstance(settings := job.settings, VariationSettings):
            if proxy := (entry := get_entry(VariationModel, settings.variation.name)).timing_proxy:
                pass_ratio = entry.passes(1) / get_entry(VariationModel, proxy).passes(1)
                effort = pass_ratio * settings.variation.options["effort"]
                unit_seconds = effort * self._measure_once(self._time_fit, size, proxy)
            else:
                unit_seconds = self._measure_once(self._time_iteration, size, settings.variation)
        elif isinstance(settings, RunSettings):
            models = [
                self.jobs[address].settings.variation for address in job.inputs.get("variation", [])
            ]
            timed, factor = _get_timing_proxy(settings)
            engine = choose_engine(self.compute, job.cost.seconds)
            unit_seconds = factor * self._measure_once(
                self._time_training, size, timed, engine, *models
            )
        elif job.stage == "features":
            network = self.jobs[job.inputs["pretrained"][0]].settings.classifier
            unit_seconds = self._measure_once(
                self._time_inference, size, network, None, 64, "float32"
            )
        elif "run" in job.inputs and job.stage != "readouts":
            model = job
            while "run" in model.inputs:  # through a copy with a site's statistics
                model = self.jobs[model.inputs["run"][0]]
            network, (adaptation, batch_size) = model.settings.classifier, _get_adaptation(settings)
            adaptation = TIMED_BATCHNORM if job.stage == "sites" else adaptation
            unit_seconds = self._measure_once(
                self._time_inference,
                size,
                network,
                adaptation,
                batch_size or 64,
                settings.precision,
            )
        else:
            unit_seconds = job.cost.unit_seconds
        return job.cost.units * unit_seconds

    def _measure_once(self, measure: Callable[..., float], *arguments: Any) -> float:
        if (key := repr(arguments)) not in self.measured:
            self.measured[key] = measure(*arguments)
        return self.measured[key]

    def _time_iteration(self, size: int, spec: Spec) -> float:
        engine = choose_engine(self.compute)
        if (learner := build_component(VariationModel, spec).learner()) is None:
            return 0.0
        images = DeviceImages(make_random_images(64, size), engine.device)
        return measure_steady_seconds(build_training_step(learner, engine, images, images))

    def _time_fit(self, size: int, name: str) -> float:
        """Return the seconds of a fit at effort=1."""
        engine = choose_engine(self.compute)
        images = DeviceImages(make_random_images(64, size), engine.device)
        evidence = FitContext(images, images, ThumbnailResNet(14, size), engine)
        model = build_component(VariationModel, Spec(name=name, options={"effort": TIMED_EFFORT}))
        fit = partial(model.to(engine.device).fit, evidence)
        return measure_steady_seconds(fit, warm_up=1, repeats=1) / TIMED_EFFORT

    def _time_training(
        self, size: int, settings: RunSettings, preferred_engine: Engine, spec: Spec | None = None
    ) -> float:
        def measure_step(engine: Engine) -> float:
            variation = build_component(VariationModel, spec) if spec else None
            trainer = Trainer(settings, engine, images, variation, images)
            indices = torch.arange(len(images), device=engine.device)
            return measure_steady_seconds(lambda: trainer.step(indices), warm_up=1) / len(images)

        torch.compiler.reset()  # as in a new job; torch stops compiling after eight optimisers
        images = make_random_images(settings.training.batch_size, size)
        return run_with_eager_fallback(measure_step, preferred_engine, self.compute)

    def _time_inference(
        self, size: int, spec: Spec, adaptation: Spec | None, batch_size: int, precision: str | None
    ) -> float:
        image_count = min(256, max(batch_size, 16))
        network = build_component(Classifier, spec, classes=14, size=size).eval()
        images = make_random_images(image_count, size)
        classes = list(map(str, range(network(convert_to_tensor(images.images[:2])).shape[1])))
        model = Model(network, classes, 0, precision, self.compute)
        entry = get_entry(Adaptation, adaptation.name) if adaptation else None
        passes = entry.passes if entry and entry.section else 1
        if entry and entry.needs == "affine_norm":
            # With random weights most adapters skip their updates, so time a multiple of Tent.
            adaptation = Spec(name="tent", options={"optimiser": "sgd", "rate": 1e-6})
            passes /= get_entry(Adaptation, "tent").passes
        adapter, stream = model.build_adapter(adaptation, images), Stream(batch_size=batch_size)
        predict = partial(predict_logits, adapter, images.images, stream, 0, model.engine)
        return passes * measure_steady_seconds(predict, warm_up=1, repeats=1) / image_count


def _get_timing_proxy(settings: RunSettings) -> tuple[RunSettings, float]:
    """Return the settings to time instead of a run, and the ratio of their per-image times."""
    method, factor = settings.method, 1 - settings.validation
    if (entry := find_entry(TrainingMethod, method.name)) and entry.timing_proxy:
        proxy = get_entry(TrainingMethod, entry.timing_proxy)
        method = Spec(name=proxy.name, options=method.options)
        factor *= count_training_passes(entry) / count_training_passes(proxy)
    training = settings.training.model_copy(update={"epochs": 1})
    return settings.model_copy(update={"seed": 0, "method": method, "training": training}), factor


def _get_adaptation(settings: PredictionSettings | PriorSettings) -> tuple[Spec | None, int | None]:
    """Return a job's adaptation and batch size. The prior N does not affect the time."""
    if not isinstance(settings, PredictionSettings):
        return getattr(settings, "adaptation", TIMED_BATCHNORM), settings.batch_size
    spec, batch_size = settings.adaptation, settings.stream.batch_size if settings.stream else None
    if spec and spec.options.get("prior") == "auto":
        spec = Spec(name=spec.name, options=TIMED_BATCHNORM.options)
    return spec, batch_size

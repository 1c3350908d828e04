"""`fit`: training any network on any dataset with any method. The pipeline calls it too."""

import logging
import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.methods.base import Method
from weatherproof.models.pretrained import Timm
from weatherproof.runtime.checkpoint import CHECKPOINT_FILE
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.files import read_optional_json, write_json
from weatherproof.runtime.gpus import lock_gpu
from weatherproof.runtime.locks import hold_lock
from weatherproof.runtime.log_level import set_log_level
from weatherproof.runtime.machine import (
    choose_engine,
    run_with_eager_fallback,
    run_with_resumable_engine,
)
from weatherproof.runtime.process import configure_process_temporarily
from weatherproof.schema.fields import is_custom
from weatherproof.schema.jobs import RunSettings
from weatherproof.schema.spec import Spec
from weatherproof.training import inspection
from weatherproof.training.arguments import MethodArgument, Request, parse_request
from weatherproof.training.datasets import TrainingData
from weatherproof.training.input_range import NormalisedNetwork, is_in_unit_range, sample_images
from weatherproof.training.layer_layout import LayerLayout
from weatherproof.training.loop import train_classifier
from weatherproof.training.step import InitialNetwork, Trainer
from weatherproof.variation.base import Variation

SETTINGS_FILE = "settings.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitResult:
    network: nn.Module  # the caller's, in eval mode
    method: Method
    # A row for each epoch: `epoch`, `steps`, `seconds`, `loss`, `learning_rate`, the means of the
    # method's scalars as `method/NAME`, and `validation_accuracy` in percent.
    history: list[dict[str, float]]
    passes: dict[str, float]  # through the classifier and the variation model, per batch
    engine: Engine


@torch.inference_mode(False)  # which also enables gradients
def fit(
    network: nn.Module,
    dataset: Any,
    method: MethodArgument = "vanilla",
    *,
    target: Any = None,
    variation: Variation | None = None,
    validation: Any = None,
    seed: int | None = None,
    pretrained: bool | None = None,
    head: nn.Module | Sequence[nn.Module] | None = None,
    normalisation: tuple[Any, Any] | None = None,
    workers: int | None = None,
    output_directory: str | os.PathLike[str] | None = None,
    job_seconds: float | None = None,
    **settings: Any,
) -> FitResult:
    """Train `network` in place, and leave it in eval mode on the device that it came on.

    Args:
        network: Maps a batch of the dataset's images to (batch, classes) logits.
        dataset: A torch dataset of (image, label). uint8 and PIL images are scaled to [0, 1], and
            float images reach the network unchanged.
        method: A name of the config's `methods`, a subclass of `Method`, or a `partial` of one.
        target: The target domain's images, for a method that uses them. Only `oracle` sees labels.
        variation: The variation model of a model-based method, as `load_variation` returns it.
        validation: A labelled dataset, whose accuracy is recorded after each epoch.
        seed: Seeds torch. With None the caller's seed applies: `torch.manual_seed(seed)` before the
            network is built gives the pipeline's result for that seed.
        pretrained: Whether the defaults are those of fine-tuning. None infers it from the weights.
        head: The new layers of a pretrained network, which learn at the full rate. None selects its
            output layers, unless they already predict the labels.
        normalisation: The (mean, std) that the datasets are normalised with, for a method that
            needs images in [0, 1]. None reads them from the dataset's `Normalize` transform.
        workers: The number of processes that read the dataset. None is up to 8 on a GPU, else 0.
        output_directory: Receives TensorBoard events, and a checkpoint from which the same call
            resumes after an interruption. With None nothing is written.
        job_seconds: For the pipeline: the planner's estimate of the duration. It marks
            `output_directory` as a job's, whose lock and final checkpoint the runner manages.
        **settings: Keys of the config's section `training`, such as `epochs` and `rate`; `device`,
            `precision`, `compile`, `cuda_graphs`, `checkpoint_minutes`; and the method's options.
    """
    request = parse_request(method, settings)
    _check_models(network, variation, request)
    if isinstance(head, nn.Module):
        head = list(head) if isinstance(head, nn.ModuleList) else [head]
    if head and not {*head} <= {*network.modules()}:
        raise UserError("head must list layers of network.")
    if pretrained is None:
        pretrained = head is not None or inspection.is_pretrained(network)
    if not pretrained and (head is not None or request.recipe.backbone_rate != "auto"):
        raise UserError("head and backbone_rate apply to fine-tuning. Pass pretrained=True.")
    data = TrainingData.from_datasets(
        request, pretrained, dataset, target, validation, normalisation
    )
    if isinstance(network, Timm) and (data.normalisation or not is_in_unit_range(data.clean)):
        raise UserError("This network normalises its input. Remove Normalize from the dataset.")
    model = NormalisedNetwork(network, data.normalisation) if data.normalisation else network
    if seed is not None:
        torch.manual_seed(seed)
    original_device = next(network.parameters(), torch.empty(0)).device
    model.to(original_device).train()
    is_job, is_timm = job_seconds is not None, False
    if job_seconds is None:
        sample = sample_images(data.clean)
        images = convert_to_tensor(sample.images, original_device)
        data = data.with_class_count(inspection.compute_logits(model, images[:2]).shape[1])
        if pretrained and head is None:
            labels = torch.from_numpy(sample.labels).to(original_device)
            head = inspection.find_new_head(model, images, labels)
        is_timm = inspection.is_timm_network(network)
        job_seconds = _estimate_seconds(model, variation, request, data, images[:2])
    initial = InitialNetwork(model, nn.ModuleList(head) if pretrained else None, is_timm)
    run_settings = RunSettings(
        classifier=Spec(name=type(network).__name__, options={}),
        method=Spec(name=request.entry.name, options=_describe_options(request.options)),
        training=data.recipe,
        seed=torch.initial_seed(),
        precision=request.compute.precision,
        validation=0,
    )
    directory = None if output_directory is None else Path(output_directory)
    restore_steps: list[Callable[[], None]] = []

    def train_with_engine(engine: Engine) -> FitResult:
        for restore in restore_steps:  # compiling has failed, and this is the eager attempt
            restore()
        if engine.compiled:
            restore_steps.append(_snapshot_state(model))
        layout = LayerLayout.from_network(model)
        try:
            trainer = Trainer(
                run_settings,
                engine,
                data.clean,
                deepcopy(variation),  # training freezes it, and may convert its weights
                data.target,
                initial,
                partial(request.method_class, **request.options),
            )
            layout, minutes = trainer.plain_layers, request.compute.checkpoint_minutes
            with lock_gpu(engine.device) if is_job else nullcontext():
                outcome = train_classifier(
                    trainer, run_settings, directory, minutes, data.validation, workers
                )
        finally:
            layout.restore()
        return FitResult(network, trainer.method, engine=engine, **outcome)

    with ExitStack() as stack:
        if not is_job:
            stack.enter_context(_configure_process())
            stack.callback(_restore_network, network, original_device)
            if directory:
                stack.enter_context(_claim_directory(directory, run_settings, data))
            origin = "fine-tuning" if pretrained else "training from scratch"
            log.info("%s with %s: %s", origin, request.entry.label, data.recipe)
        if directory:
            return run_with_resumable_engine(
                train_with_engine, directory, request.compute, job_seconds
            )
        engine = choose_engine(request.compute, job_seconds)
        return run_with_eager_fallback(train_with_engine, engine, request.compute)


def _check_models(network: Any, variation: Any, request: Request) -> None:
    if not isinstance(network, nn.Module):
        raise UserError(f"network must be a torch.nn.Module, not {network!r:.80}.")
    is_frozen = not any(parameter.requires_grad for parameter in network.parameters())
    if is_frozen and not is_custom(request.entry.name):  # a user's method may have parameters
        raise UserError("network has no parameter with requires_grad=True.")
    if hasattr(network, "pretrained_cfg") and getattr(network, "num_classes", None) == 0:
        raise UserError("This timm network has no head. Create it with num_classes=N.")
    name, needs_variation = request.entry.label, request.entry.trains_on == "variation"
    if needs_variation and not isinstance(variation, Variation):
        raise UserError(
            f"{name} needs variation=, a weatherproof.Variation such as load_variation(path) "
            f"returns. Got {variation!r:.80}."
        )
    if variation is not None and not needs_variation:
        raise UserError(f"{name} does not use variation=. A model-based method, such as mda, does.")


def _estimate_seconds(
    network: nn.Module,
    variation: Variation | None,
    request: Request,
    data: TrainingData,
    images: Tensor,
) -> float:
    """Return the duration on one core, which decides whether `compile: auto` compiles."""
    if request.compute.compile != "auto":
        return 0
    search_passes = request.entry.search_passes(request.options)
    pass_count = 3 * request.entry.batches + search_passes
    seconds = pass_count * inspection.estimate_pass_seconds(network, images)
    if variation is not None:
        model = deepcopy(variation).to(images.device)
        seconds += (1 + search_passes) * inspection.estimate_pass_seconds(model, images)
    return seconds * len(data.clean) * data.recipe.epochs


def _describe_options(options: dict[str, Any]) -> dict[str, Any]:
    """Replace each value that JSON cannot hold, such as a teacher network, by its type's name."""
    return {
        key: value if isinstance(value, int | float | str | None) else type(value).__name__
        for key, value in options.items()
    }


def _snapshot_state(network: nn.Module) -> Callable[[], None]:
    """Return a function that restores the weights of `network` and the RNGs."""
    rng_state = torch.get_rng_state()
    state = {
        name: tensor.to("cpu", copy=True)
        for name, tensor in network.state_dict().items()
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
    }

    def restore_state() -> None:
        network.train().load_state_dict(state, strict=False)
        torch.manual_seed(torch.initial_seed())  # a GPU's
        torch.set_rng_state(rng_state)

    return restore_state


def _restore_network(network: nn.Module, device: torch.device) -> None:
    network.zero_grad()
    network.eval().to(device)
    for parameter in network.parameters():  # safetensors rejects channels-last weights
        parameter.data = parameter.data.contiguous()


@contextmanager
def _configure_process() -> Iterator[None]:
    """Apply the settings of a job's process temporarily, and show progress if logging is unset."""
    logger = logging.getLogger("weatherproof")
    with configure_process_temporarily(), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if not logger.hasHandlers() and logger.level == logging.NOTSET:
            logger.addHandler(handler := logging.StreamHandler())
            stack.callback(logger.removeHandler, handler)
            stack.enter_context(set_log_level(logger.name, logging.INFO))
        yield


@contextmanager
def _claim_directory(directory: Path, settings: RunSettings, data: TrainingData) -> Iterator[None]:
    """Lock `directory`, refuse another run's checkpoint, and delete this run's once it is done."""
    requested = settings.model_dump(mode="json") | {"dataset": data.compute_fingerprint()}
    checkpoint_path = directory / CHECKPOINT_FILE
    directory.mkdir(parents=True, exist_ok=True)
    with hold_lock(directory / ".lock"):
        stored = read_optional_json(directory / SETTINGS_FILE) or {}
        if checkpoint_path.exists() and stored != requested:
            keys = [key for key in requested if stored.get(key) != requested[key]]
            raise UserError(
                f"{checkpoint_path} is from an interrupted run that differs in: {', '.join(keys)}. "
                f"To resume, repeat the settings in {SETTINGS_FILE} there, with its seed. To "
                "restart, delete the checkpoint or choose another output_directory."
            )
        write_json(directory / SETTINGS_FILE, requested)
        yield
        checkpoint_path.unlink()

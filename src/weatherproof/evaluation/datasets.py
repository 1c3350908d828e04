"""Running a network or an adapter on a user's torch dataset, as a study's jobs do."""

from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import nn

from weatherproof.adaptation.base import Adapter, parse_batch_size
from weatherproof.adaptation.defaults import MAX_FISHER_IMAGES
from weatherproof.data.image_set import UNLABELLED, concatenate_sets
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.data.torch_dataset import wrap_dataset
from weatherproof.errors import UserError
from weatherproof.evaluation import optimisation
from weatherproof.evaluation.inference import (
    CHUNK_SIZE,
    get_device,
    predict_logits,
    split_into_batches,
)
from weatherproof.evaluation.reading import prefetch_batches
from weatherproof.models.memory_format import use_channels_last
from weatherproof.models.outputs import LogitsOnly
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.process import configure_process_temporarily
from weatherproof.runtime.winograd.layers import convert_if_supported
from weatherproof.schema.fields import suggest_nearest
from weatherproof.schema.jobs import Stream

STREAMS = ("reset", "continual", "mixed", "sorted")


def predict_dataset(
    model: nn.Module,
    dataset: Any,
    batch_size: int | None = None,
    *,
    stream: str = "reset",
    seed: int = 0,
    precision: str = "float32",
    compile: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (count, classes) logits and the (count,) labels, in the order of `dataset`.

    It runs on the device of `model`. An image without a label has the label -1.

    Args:
        model: A network, which is run in eval mode and left unchanged, or an adapter. That is
            reset first, and keeps the state that it has after the last batch.
        dataset: A map-style torch dataset (see `wrap_dataset`), or a dict of several, whose results
            are concatenated.
        batch_size: The images that are adapted together. None is the adapter's own, or else 64.
        stream: `reset` shuffles each dataset, and `sorted` orders it by class; both reset the
            adapter before each. `continual` does not, and `mixed` shuffles them all together.
        seed: For the order of the stream, and for the adapter's random numbers.
        precision: `float32` or `bfloat16`.
        compile: As `compute.compile`. It pays on a CPU, for a job of over ten minutes.
    """
    _check_choice("stream", stream, STREAMS)
    _check_choice("precision", precision, ("float32", "bfloat16"))
    parts = dataset.values() if isinstance(dataset, Mapping) and dataset else [dataset]
    sets = [wrap_dataset(part) for part in parts]
    if len(shapes := {part.images.shape[1:] for part in sets}) > 1:
        raise UserError(f"The datasets' images must have one shape, not {sorted(shapes)}.")
    combined = concatenate_sets(sets) if len(sets) > 1 else sets[0]
    if stream == "sorted" and UNLABELLED in combined.labels:
        raise UserError("stream='sorted' orders the images by class, so each needs a label.")
    default = model.default_stream if isinstance(model, Adapter) else Adapter.default_stream
    schedule = Stream(
        batch_size=parse_batch_size(batch_size) or default.batch_size,
        shuffle=default.shuffle and stream != "sorted",
        across=stream if stream in ("continual", "mixed") else None,  # type: ignore[arg-type]
    )
    engine = Engine(get_device(model), precision, compile)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(configure_process_temporarily())
        if isinstance(model, Adapter):
            convert_if_supported(adapter := model, engine)
        else:
            network = LogitsOnly(use_channels_last(deepcopy(model))).eval()
            sample = convert_to_tensor(combined.images[:3], engine.device)
            adapter = optimisation.optimise_for_inference(network, sample, engine)
        # A snapshot of converted weights would outlast the conversion.
        if precision == "bfloat16" and not adapter.takes_snapshot:
            if adapter.stateless:
                adapter.requires_grad_(False)
            stack.enter_context(optimisation.convert_temporarily(adapter))
        label_sets = [part.labels for part in sets]
        logits = predict_logits(adapter, combined.images, schedule, seed, engine, label_sets)
    return logits, combined.labels


def prepare_adapter(
    adapter: Adapter,
    dataset: Any,
    batch_size: int | None = None,
    *,
    seed: int = 0,
    max_image_count: int | None = MAX_FISHER_IMAGES,
    precision: str = "float32",
) -> Adapter:
    """Give `adapter` the unlabelled images that it needs before a stream, and return it.

    Args:
        adapter: `eata`, which estimates its Fisher information from clean images;
            `batchnorm-site`, which freezes the statistics of all of the target domain's; or a
            user's adapter that implements `prepare`.
        dataset: A map-style torch dataset.
        batch_size: None is the adapter's own, or else 64.
        seed: For the sample of at most `max_image_count` images, and their order.
        max_image_count: None is no limit.
        precision: `float32` or `bfloat16`.
    """
    images = wrap_dataset(dataset, reads_labels=False).images
    order = np.random.default_rng(seed).permutation(len(images))
    engine = Engine(get_device(adapter), precision)
    adapter.end_stream()
    with configure_process_temporarily(), engine.autocast():
        if adapter.freezes_statistics:
            parts = split_into_batches(order, images.shape[1] * images.shape[2])
            batches = prefetch_batches(images, parts, engine.device)
            adapter.accumulate_statistics(batches, len(images))
        elif type(adapter).prepare is Adapter.prepare:
            raise UserError(f"{type(adapter).__name__} needs no preparation.")
        else:
            order = order[:max_image_count]
            size = batch_size or adapter.default_stream.batch_size or CHUNK_SIZE
            parts = np.split(order, range(size, len(order) - 1, size))
            adapter.prepare(prefetch_batches(images, parts, engine.device))
    return adapter


def _check_choice(parameter: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        suggestion = suggest_nearest(str(value), choices)
        raise UserError(f"{parameter}={value!r} is not valid. {suggestion}")

"""A model's logits for a stream of images."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from weatherproof.adaptation.base import Adapter
from weatherproof.adaptation.unadapted import Unadapted
from weatherproof.data.pixels import Pixels
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.evaluation.reading import prefetch_batches
from weatherproof.runtime.engine import Engine
from weatherproof.schema.jobs import ADAPTED_PIXELS, Stream

CHUNK_SIZE = 64
SEQUENTIAL_STREAM = Stream(batch_size=CHUNK_SIZE, shuffle=False)


class Step(NamedTuple):
    """One adapter call: full batches of `batch_size`, about one chunk of images in total."""

    rows: np.ndarray
    batch_size: int
    resets: bool = False
    preview: list[np.ndarray] | None = None  # the whole set, if it is too large for one batch


def schedule_steps(
    label_sets: Sequence[np.ndarray],
    stream: Stream,
    seed: int,
    pixels_per_image: int,
    min_batch_size: int = 1,
) -> list[Step]:
    """Return the steps of `stream`. Their rows index the concatenation of `label_sets`."""
    orders, offset = [], 0
    for labels in label_sets:
        shuffled = np.random.default_rng(seed).permutation(len(labels))
        orders.append(offset + (shuffled if stream.shuffle else np.argsort(labels, kind="stable")))
        offset += len(labels)
    if stream.across == "mixed":
        orders = [np.random.default_rng(seed).permutation(offset)]
    steps: list[Step] = []
    for order in orders:
        n = min(len(order), stream.batch_size or len(order))
        if n < min_batch_size:
            raise UserError(
                f"At a batch size of {n} the output cannot depend on the image, because a batch "
                "norm layer receives one value per channel. Set batch_size to at least 2, or "
                "batchnorm.prior above 0."
            )
        if stream.batch_size is None and len(order) * pixels_per_image > ADAPTED_PIXELS:
            parts = split_into_batches(order, pixels_per_image)
            set_steps = [Step(rows, len(rows), preview=parts) for rows in parts]
        else:
            set_steps = _build_steps(order, n, min_batch_size)
        steps += [set_steps[0]._replace(resets=not steps or stream.across is None), *set_steps[1:]]
    return steps


def split_into_batches(order: np.ndarray, pixels_per_image: int) -> list[np.ndarray]:
    """Split the indices `order` into near-equal batches that fit in memory."""
    return np.array_split(order, math.ceil(4 * len(order) * pixels_per_image / ADAPTED_PIXELS))


def _build_steps(order: np.ndarray, n: int, min_batch_size: int) -> list[Step]:
    full_batch_end, stride = len(order) - len(order) % n, n * max(1, CHUNK_SIZE // n)
    if (
        0 < len(order) - full_batch_end < min_batch_size
    ):  # merge a too small final batch into the previous
        full_batch_end -= n
    steps = [
        Step(rows, n)
        for rows in np.split(order[:full_batch_end], range(stride, full_batch_end, stride))
    ]
    return [
        step
        for step in (*steps, Step(order[full_batch_end:], len(order) - full_batch_end))
        if len(step.rows)
    ]


def iterate_logits(
    adapter: Adapter, images: Pixels, steps: Sequence[Step], engine: Engine, seed: int | None = None
) -> Iterator[Tensor]:
    """Yield each step's logits, in float32. Each reset also seeds torch's RNG with any `seed`."""
    last_preview = None
    batches = prefetch_batches(images, [step.rows for step in steps], engine.device)
    for step, batch in zip(steps, batches, strict=True):
        with engine.autocast():
            if step.resets and seed is not None:
                torch.manual_seed(seed)
            if step.resets:
                adapter.reset()
            if step.preview is not None and step.preview is not last_preview:
                last_preview = step.preview
                image_count = sum(map(len, last_preview))
                adapter.accumulate_statistics(
                    prefetch_batches(images, last_preview, engine.device), image_count
                )
            logits = adapter.predict_batches(batch, step.batch_size).float()
        if not logits.isfinite().all():
            raise UserError(
                "The logits are not numbers (NaN or infinite). Lower the adapter's learning rate."
            )
        yield logits


def predict_logits(
    model: nn.Module,
    images: Pixels,
    stream: Stream | None = None,
    seed: int = 0,
    engine: Engine | None = None,
    label_sets: Sequence[np.ndarray] | None = None,
) -> np.ndarray:
    """Return (count, classes) logits of a network or an adapter, in the order of `images`.

    `label_sets` has the labels of the consecutive sets in `images`. The RNG state is preserved.
    """
    adapter = model if isinstance(model, Adapter) else Unadapted(model)
    engine = engine or Engine(get_device(adapter))
    label_sets = label_sets or [np.zeros(len(images))]
    with torch.random.fork_rng([engine.device] if engine.device.startswith("cuda") else []):
        steps = schedule_adapter_steps(adapter, images, label_sets, stream, seed, engine)
        results = iterate_logits(adapter, images, steps, engine, seed)
        logits = torch.cat([step_logits.cpu() for step_logits in results]).numpy()
    return logits[np.argsort(np.concatenate([step.rows for step in steps]))]


def get_device(module: nn.Module) -> str:
    """Return the device of the first parameter or buffer of `module`, or else the CPU."""
    return str(next(chain(module.parameters(), module.buffers()), torch.empty(0)).device)


def get_min_batch_size(adapter: Adapter, images: Pixels, engine: Engine) -> int:
    """Return the minimum batch size at which `adapter`'s output depends on its input."""
    with engine.autocast():
        return adapter.get_min_batch_size(convert_to_tensor(images[:2], engine.device))


def schedule_adapter_steps(
    adapter: Adapter,
    images: Pixels,
    label_sets: Sequence[np.ndarray],
    stream: Stream | None,
    seed: int,
    engine: Engine,
) -> list[Step]:
    """Start `stream`, which is sequential by default, on `adapter`, and return its steps."""
    stream = stream or SEQUENTIAL_STREAM
    with engine.autocast():
        adapter.start_stream(convert_to_tensor(images[:2], engine.device), stream)
    smallest = get_min_batch_size(adapter, images, engine)
    return schedule_steps(label_sets, stream, seed, images.shape[1] * images.shape[2], smallest)

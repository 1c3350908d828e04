"""A short chain of image operations, selected and tuned to minimise the distance to a site."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from weatherproof.variation.fitted.base import Fitted
from weatherproof.variation.fitted.catalogue import MAX_PARAMETER_COUNT, OPERATIONS, Operation
from weatherproof.variation.fitted.context import FitContext, fork_seeded_rng
from weatherproof.variation.fitted.signals import apply_straight_through, rotate_noise
from weatherproof.variation.overlay import quantise_images

MAX_LINKS = 4
FINALIST_COUNT = 3
TUNING_STEPS = 20
MEASURED_BATCH_COUNT = 6  # batches
INITIAL_LINK_COUNT = sum(
    math.prod(len(parameter.starts) for parameter in entry.parameters) for entry in OPERATIONS
)
MIN_RELATIVE_GAIN = 0.1  # the fraction of the distance that a further link must remove
DISTANCE_NOISE = 0.002  # a change in the distance that is within sampling error


class Link(NamedTuple):
    kind: int
    knobs: Tensor  # (2, MAX_PARAMETER_COUNT): each setting at z = 0, and how far z moves it

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.kind]

    def compute_values(self, z: Tensor, image_size: int) -> list[Tensor]:
        settings = self.knobs[0] + self.knobs[1] * z
        # A setting outside [0, 1] keeps its gradient, so that it can return.
        settings = apply_straight_through(settings.clamp(0, 1), settings)[..., None, None, None]
        return [
            parameter.compute_value(settings[:, index], image_size)
            for index, parameter in enumerate(self.operation.parameters)
        ]

    def __call__(self, images: Tensor, z: Tensor, noise: Tensor) -> Tensor:
        noise_arguments = (
            [rotate_noise(noise, z[:, MAX_PARAMETER_COUNT])]
            if self.operation.noise_channels
            else []
        )
        values = self.compute_values(z[:, :MAX_PARAMETER_COUNT], images.shape[3])
        return self.operation.apply(images, *noise_arguments, *values).clamp(0, 1)

    def format_description(self, image_size: int) -> str:
        def format_range(endpoints: Tensor) -> str:
            low, high = sorted(endpoints.flatten().tolist())
            if high - low < 0.2 * max(abs(low), abs(high)):
                low = high = (low + high) / 2
            low_text, high_text = (
                f"{round(value, 0 if abs(value) >= 10 else 2) + 0:g}" for value in (low, high)
            )
            return low_text if low_text == high_text else f"{low_text} to {high_text}"

        endpoints = self.knobs.new_tensor([[-1], [1]])
        return self.operation.template.format(
            *map(format_range, self.compute_values(endpoints, image_size))
        )


def apply_links(links: list[Link], images: Tensor, z: Tensor, noise: Tensor) -> Tensor:
    """Apply `links` to (batch, 3, height, width) images, and quantise the result to 8 bits."""
    # Gives the unused components of z a zero gradient, and not None.
    images = images + 0 * z.sum(1)[:, None, None, None]
    with torch.autocast(images.device.type, enabled=False):
        for link, link_z in zip(links, z.split(MAX_PARAMETER_COUNT + 1, 1), strict=False):
            link_noise, noise = noise.tensor_split([link.operation.noise_channels], 1)
            images = link(images, link_z, link_noise)
    return quantise_images(images)


def _count_noise_channels(links: list[Link]) -> int:
    return sum(link.operation.noise_channels for link in links)


def _apply_with_random_z(links: list[Link], images: Tensor) -> Tensor:
    z = 2 * torch.rand(len(images), Chain.z_size, device=images.device) - 1
    noise = torch.randn(
        len(images), _count_noise_channels(links), *images.shape[2:], device=images.device
    )
    return apply_links(links, images, z, noise)


class Chain(Fitted):
    """For each link, z has one component per parameter and one that rotates its noise."""

    z_size = MAX_LINKS * (MAX_PARAMETER_COUNT + 1)
    kinds: Tensor
    knobs: Tensor
    side: Tensor

    def __init__(self, effort: float) -> None:
        super().__init__(effort)
        self.register_buffer("side", torch.tensor(32))
        self.register_buffer("kinds", torch.full([MAX_LINKS], -1))
        self.register_buffer("knobs", torch.zeros(MAX_LINKS, 2, MAX_PARAMETER_COUNT))

    @property
    def links(self) -> list[Link]:
        links = map(Link, self.kinds.tolist(), self.knobs)
        return [link for link in links if 0 <= link.kind < len(OPERATIONS)]

    @property
    def noise_channels(self) -> int:
        return _count_noise_channels(self.links)

    @property
    def expected_batch_count(self) -> float:
        screening = INITIAL_LINK_COUNT + len(OPERATIONS)
        tuning = (FINALIST_COUNT + 1) * self.effort * TUNING_STEPS
        return MAX_LINKS * (
            screening + tuning + (FINALIST_COUNT + MAX_PARAMETER_COUNT) * MEASURED_BATCH_COUNT
        )

    @property
    def description(self) -> str:
        return (
            ", then ".join(link.format_description(int(self.side)) for link in self.links)
            or "left as it is"
        )

    def decode(self, code: Tensor, z: Tensor, noise: Tensor) -> Tensor:
        return apply_links(self.links, code, z, noise)

    def fit(self, context: FitContext) -> None:
        self.side.fill_(context.side)
        for index, link in enumerate(search_chain(context, self.effort)):
            self.kinds[index], self.knobs[index] = link


def search_chain(context: FitContext, effort: float) -> list[Link]:
    """Greedily add the best link at either end, until none lowers the distance enough."""
    best: list[Link] = []
    if context.has_only_label_shift:
        return best
    best_distance, steps = _measure_distance(context, best), effort * TUNING_STEPS
    while len(best) < MAX_LINKS and best_distance > context.tolerance:
        finalists = [
            _tune_links(context, links, steps, 0.04) for links in _screen_operations(context, best)
        ]
        distance, links = min(
            ((_measure_distance(context, candidate), candidate) for candidate in finalists),
            key=itemgetter(0),
        )
        if distance > (1 - MIN_RELATIVE_GAIN) * best_distance - DISTANCE_NOISE:
            break
        best_distance, best = distance, links
    # Remove any early link that later ones made redundant.
    for link in best:
        remaining = [other for other in best if other is not link]
        if (distance := _measure_distance(context, remaining)) < (
            1 + MIN_RELATIVE_GAIN / 2
        ) * best_distance:
            best_distance, best = distance, remaining
    best = _tune_links(context, best, 2 * steps, 0.02)
    _collapse_unused_ranges(context, best)
    return best


def _measure_distance(
    context: FitContext, links: list[Link], batches: int = MEASURED_BATCH_COUNT
) -> float:
    return context.measure_distance(partial(_apply_with_random_z, links), batches)


def _tune_links(context: FitContext, links: list[Link], steps: float, lr: float) -> list[Link]:
    links = [Link(kind, knobs.clone()) for kind, knobs in links]
    if trainable := [
        link.knobs.requires_grad_() for link in links if not link.operation.is_discrete
    ]:
        context.minimise_distance(partial(_apply_with_random_z, links), trainable, steps, lr)
    return [Link(kind, knobs.detach()) for kind, knobs in links]


def _collapse_unused_ranges(context: FitContext, links: list[Link]) -> None:
    """Set each range that does not lower the distance to zero.

    Such a range drifts wider than the site's, and its endpoints destroy the label.
    """
    best_distance = _measure_distance(context, links)
    for link in links:
        for spread in link.knobs[1, : len(link.operation.parameters)]:
            fitted = spread.clone()
            spread.zero_()
            if _measure_distance(context, links) > best_distance + DISTANCE_NOISE:
                spread.copy_(fitted)


def _screen_operations(context: FitContext, links: list[Link]) -> list[list[Link]]:
    """Try every start of every operation on one batch, and return the best few longer chains."""
    device, screened = context.engine.device, []
    with fork_seeded_rng(device):
        clean = context.sample_clean(context.batch_size)
    transformed = _apply_with_random_z(links, clean)
    next_context = context.prepend_transform(lambda _: transformed)
    for kind in range(len(OPERATIONS)):
        trials = (
            (_measure_distance(next_context, [initial_link], 1), initial_link)
            for initial_link in _list_initial_links(kind, device)
        )
        distance, link = min(trials, key=itemgetter(0))
        orders = [(distance, [*links, link])]
        if links:
            front = [link, *links]
            orders.append((_measure_distance(context, front, 1), front))
        screened.append(min(orders, key=itemgetter(0)))
    return [chain for _, chain in sorted(screened, key=itemgetter(0))[:FINALIST_COUNT]]


def _list_initial_links(kind: int, device: str) -> Iterator[Link]:
    operation = OPERATIONS[kind]
    spreads = [
        0 if operation.is_discrete else parameter.spread for parameter in operation.parameters
    ]
    unused = [0] * (MAX_PARAMETER_COUNT - len(spreads))
    for settings in product(*(parameter.starts for parameter in operation.parameters)):
        yield Link(kind, torch.tensor([[*settings, *unused], spreads + unused], device=device))

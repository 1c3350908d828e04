"""Adapting a linear head to a target domain whose class proportions are unknown.

Uneven predictions have two explanations. Either the domain shift biases the head and the classes
are as frequent as in the source, or the proportions have changed. A head is fitted under each
hypothesis, and the target's neighbourhood structure weighs them: forcing the wrong proportions cuts
through clusters, which lowers the agreement between neighbours.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from weatherproof.data.image_set import UNLABELLED
from weatherproof.evaluation.proportions import estimate_log_ratios, match_proportions
from weatherproof.probes.linear import ITERATION_COUNT, Samples, Standardiser, fit_linear_probe
from weatherproof.probes.logistic import Head, combine_heads, fit_logistic_regression
from weatherproof.probes.neighbours import NeighbourGraph, partition_rows, search_neighbours

REFIT_ITERATION_COUNT = 10  # of L-BFGS, from the previous head
ROUND_COUNT = 4  # of pseudo-labelling and refitting
NEIGHBOUR_COUNT = 8
BALANCING_STRENGTH = 0.7  # of the offsets that would match the source's proportions exactly
TARGET_LABEL_WEIGHT = 8  # a labelled target image counts as this many source images
HALF_WEIGHT_ERROR_COUNT = 5  # contradicting target labels at which the labels have half the weight
AGREEMENT_SCALE = 0.02  # the lead in agreement that multiplies a hypothesis's odds by e
BIASED_UNCERTAINTY = 0.17  # 1 - mean confidence, from which a head counts as biased
NOISE_MARGIN = 2  # times the expected squared distance between two samples' means
HALF_STRENGTH_COUNT = 30  # target images at which self-training has half its strength


def fit_adapted_probe(
    source: Samples,
    target: Samples,
    class_count: int,
    block_weights: Sequence[float] = (1,),
    generated: Tensor | None = None,
) -> Head:
    """Fit a head for the target domain.

    Args:
        source: The labelled source images' features.
        target: The target images' features, of which any number have labels.
        class_count: The number of logits.
        block_weights: The weight of each of the poolings that are concatenated in the features.
        generated: The features of a corrupted copy of each source image, if there are any.
    """
    standardiser = Standardiser.from_features(source.features, block_weights)
    problem = AdaptationProblem(
        source._replace(features=standardiser(source.features)),
        target._replace(features=standardiser(target.features)),
        None if generated is None else standardiser(generated),
        class_count,
    )
    if not (is_labelled := problem.is_labelled).any():
        return problem.solve().compose(*standardiser)
    # A few labels may be noise. They count more with each one that contradicts the label-free head.
    features, labels = problem.target
    hidden = Samples(features, torch.full_like(labels, UNLABELLED))
    label_free = replace(problem, target=hidden).solve()
    error_count = int((label_free(features).argmax(1) != labels)[is_labelled].sum())
    weight = (error_count + 1) / (error_count + 1 + HALF_WEIGHT_ERROR_COUNT)
    return combine_heads((weight, problem.solve()), (1 - weight, label_free)).compose(*standardiser)


@dataclass
class AdaptationProblem:
    """All features are standardised on the source, and so are the inputs of the returned heads."""

    source: Samples
    target: Samples
    generated: Tensor | None
    class_count: int

    def __post_init__(self) -> None:
        self.source_targets = F.one_hot(self.source.labels, self.class_count).float()
        counts = self.source_targets.sum(0).clamp(min=1)
        self.proportions = counts / counts.sum()
        class_means = self.source_targets.T @ self.source.features / counts[:, None]
        directions = torch.linalg.svd(class_means - class_means.mean(0), full_matrices=False).Vh
        # A change of class proportions moves the mean within this subspace.
        self.class_subspace = directions[: self.class_count - 1]
        self.is_labelled = self.target.labels != UNLABELLED
        self.known_targets = F.one_hot(
            self.target.labels[self.is_labelled], self.class_count
        ).float()

    def solve(self) -> Head:
        features = self.target.features
        unadapted = fit_linear_probe(self.source, self.class_count)
        augmented = self._fit_labelled(self.generated, features)
        log_ratios = estimate_log_ratios(augmented(features), self.proportions)
        corrected = augmented._replace(bias=augmented.bias + log_ratios)
        plain = self._fit_labelled(None, features) if self.is_labelled.any() else unadapted
        fallback = combine_heads((0.5, plain), (0.5, corrected))
        neighbour_count = min(NEIGHBOUR_COUNT, len(features) // (2 * self.class_count))
        if not neighbour_count or not (strength := self._measure_strength()):
            return fallback

        graph = NeighbourGraph.from_features(features, neighbour_count)
        self_trained = self._self_train(graph, has_label_shift=True)
        shifted = combine_heads((2 / 3, fallback), (1 / 3, self_trained))
        balanced = self._self_train(graph, has_label_shift=False)
        weight = strength * self._weigh_balanced(balanced, unadapted, graph)
        head = combine_heads(
            (weight, balanced), (strength - weight, shifted), (1 - strength, fallback)
        )
        return calibrate(head, features, graph)

    def _weigh_balanced(self, balanced: Head, unadapted: Head, graph: NeighbourGraph) -> float:
        """Return the weight, from 0 to 1, of the hypothesis of unchanged class proportions."""
        features = self.target.features
        before, after = (
            graph.measure_agreement(x(features).argmax(1)) for x in (unadapted, balanced)
        )
        evidence = ((after - before).mean() / AGREEMENT_SCALE).sigmoid()
        # Any labelling of unknown classes raises the agreement. So also require a bias to remove:
        # the unadapted head must be uncertain on the images that are nearest to labelled ones.
        scores = score_in_distribution(features, self._stack_labelled(self.generated, features)[0])
        uncertainty = 1 - unadapted(features[scores >= scores.median()]).softmax(1).amax(1).mean()
        return float(evidence * (uncertainty / BIASED_UNCERTAINTY).clamp(max=1).square())

    def _measure_strength(self) -> float:
        """Return how far to trust self-training, from 0 to 1. It is 0 unless the mean has moved
        by more than sampling noise and a label shift explain, and it is low for few images."""
        source_count, target_count = len(self.source.labels), len(self.target.labels)
        squared_shift = float(self._align(self.target.features, True).mean.square().sum())
        noise = NOISE_MARGIN * (1 / source_count + 1 / target_count)
        significance = max(0, 1 - noise / max(squared_shift, 1e-12))
        return significance / (1 + (HALF_STRENGTH_COUNT / target_count) ** 2)

    def _align(self, features: Tensor, has_label_shift: bool) -> Standardiser:
        """Remove a domain's mean shift, less the part that a label shift could explain."""
        shift = features.mean(0)
        if has_label_shift:
            shift = shift - shift @ self.class_subspace.T @ self.class_subspace
        return Standardiser.from_centre(features, shift)

    def _stack_labelled(self, generated: Tensor | None, target: Tensor) -> list[Tensor]:
        """Return the features, targets and sample weights of all images that have labels."""
        copies = [self.source.features, *([] if generated is None else [generated])]
        weights = [torch.full([len(x)], 1 / len(copies)) for x in copies]
        return [
            torch.cat([*copies, target[self.is_labelled]]),
            torch.cat([*[self.source_targets] * len(copies), self.known_targets]),
            torch.cat([*weights, torch.full([len(self.known_targets)], TARGET_LABEL_WEIGHT)]),
        ]

    def _fit_labelled(self, generated: Tensor | None, target: Tensor) -> Head:
        features, targets, weights = self._stack_labelled(generated, target)
        return fit_logistic_regression(features, targets, weights, ITERATION_COUNT)

    def _self_train(self, graph: NeighbourGraph, has_label_shift: bool) -> Head:
        """Alternate between pseudo-labelling the aligned target and refitting the head."""
        alignment = self._align(self.target.features, has_label_shift)
        target, generated = alignment(self.target.features), self.generated
        if generated is not None:
            generated = self._align(generated, has_label_shift)(generated)
        labelled = self._stack_labelled(generated, target)
        head = self._fit_labelled(generated, target)
        features = torch.cat([labelled[0], target])
        in_distribution = score_in_distribution(target, labelled[0])
        for _ in range(ROUND_COUNT):
            logits = head(target)
            if not has_label_shift:
                logits += BALANCING_STRENGTH * match_proportions(logits, self.proportions)
            probabilities = logits.softmax(1)
            probabilities[self.is_labelled] = self.known_targets
            pseudo_labels = F.normalize(graph.propagate(probabilities).square(), p=1)
            weights = pseudo_labels.amax(1) * in_distribution * ~self.is_labelled
            targets = torch.cat([labelled[1], pseudo_labels])
            weights = torch.cat([labelled[2], weights])
            head = fit_logistic_regression(features, targets, weights, REFIT_ITERATION_COUNT, head)
        return head.compose(*alignment)


def score_in_distribution(features: Tensor, labelled_features: Tensor) -> Tensor:
    """Return a weight from 0 to 1 for each row. It is low far from all labelled images, where
    objects of unknown classes lie."""
    keys = labelled_features[partition_rows(len(labelled_features))[0]]
    similarities = search_neighbours(features, keys, 5)[0].mean(1)
    return (similarities / similarities.quantile(0.9).clamp(min=1e-6)).clamp(0, 1).square()


def calibrate(head: Head, features: Tensor, graph: NeighbourGraph) -> Head:
    """Scale the logits by a temperature, with the vote of each image's neighbours as its label."""
    logits = head(features)
    votes = graph.average(logits.softmax(1)).argmax(1)
    factors = torch.logspace(-1, 1, 21, base=2).tolist()
    factor = min(factors, key=lambda x: float(F.cross_entropy(x * logits, votes)))
    return combine_heads((factor, head))

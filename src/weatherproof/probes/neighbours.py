"""The k-nearest-neighbour graph of a set of features, in linear time and memory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_KEY_COUNT = 8192  # of one search; a larger set is sampled or partitioned
QUERY_BATCH_SIZE = 1024
MUTUAL_WEIGHT = 7  # of an edge that both ends have, relative to any other
PROPAGATION_STEPS = 5
NEIGHBOUR_WEIGHT = 0.6  # in each step, against the image's own prediction


def search_neighbours(queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the cosine similarities and indices of each query's `count` nearest keys."""
    keys = F.normalize(keys)
    batches = queries.split(QUERY_BATCH_SIZE)
    results = [(F.normalize(batch) @ keys.T).topk(min(count, len(keys))) for batch in batches]
    return torch.cat([x.values for x in results]), torch.cat([x.indices for x in results])


def partition_rows(row_count: int) -> tuple[Tensor, ...]:
    """Split the indices into equal random groups of at most `MAX_KEY_COUNT`, reproducibly."""
    order = torch.randperm(row_count, generator=torch.Generator().manual_seed(0))
    return order.tensor_split(math.ceil(row_count / MAX_KEY_COUNT))


class NeighbourGraph(NamedTuple):
    indices: Tensor  # (count, k)
    weights: Tensor  # (count, k); each row sums to 1

    @classmethod
    def from_features(cls, features: Tensor, neighbour_count: int) -> "NeighbourGraph":
        """Connect each of at least two rows to its nearest others, by cosine about their mean."""
        features = features - features.mean(0)
        neighbour_count = min(neighbour_count, len(features) - 1)
        indices = torch.empty(len(features), neighbour_count, dtype=torch.long)
        for rows in partition_rows(len(features)):
            group = features[rows]
            nearest = rows[search_neighbours(group, group, neighbour_count + 1)[1]]
            # With duplicates, a row need not be its own first neighbour.
            self_last = (nearest == rows[:, None]).byte().argsort(dim=1, stable=True)
            indices[rows] = nearest.gather(1, self_last[:, :neighbour_count])
        is_mutual = (indices[indices] == torch.arange(len(indices)).view(-1, 1, 1)).any(2)
        weights = torch.where(is_mutual, MUTUAL_WEIGHT, 1.0)
        return cls(indices, weights / weights.sum(1, keepdim=True))

    def average(self, values: Tensor) -> Tensor:
        """Return the weighted mean of (count, width) `values` over each row's neighbours."""
        return F.embedding_bag(self.indices, values, mode="sum", per_sample_weights=self.weights)

    def propagate(self, probabilities: Tensor) -> Tensor:
        """Smooth (count, classes) probabilities over the graph (Zhou et al. 2004)."""
        smoothed = probabilities
        for _ in range(PROPAGATION_STEPS):
            smoothed = probabilities.lerp(self.average(smoothed), NEIGHBOUR_WEIGHT)
        return smoothed

    def measure_agreement(self, labels: Tensor) -> Tensor:
        """Return, for each row, the fraction of its neighbours that have its label."""
        return (labels[self.indices] == labels[:, None]).float().mean(1)

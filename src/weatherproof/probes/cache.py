"""Reusing stored features, so that adding images to a set costs only the new ones."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from weatherproof.probes.storage import DIGESTS_KEY


class FeatureCache:
    """One backbone's stored features, by the digest of the pixels that it received.

    Attributes:
        hit_count: The number of rows that `fill` has supplied.
        saved_seconds: The time that they took to compute.
    """

    def __init__(self, stored: Iterable[tuple[Path, float]] = ()) -> None:
        """`stored` has each file of `save_features`, with the seconds that one image took."""
        self.hit_count, self.saved_seconds = 0, 0.0
        self._locations: dict[int, tuple[np.lib.npyio.NpzFile, int, float]] = {}
        self._features: dict[int, np.ndarray] = {}
        for path, seconds in stored:
            if DIGESTS_KEY in (file := np.load(path)):  # which stays open, in case it is pruned
                digests = file[DIGESTS_KEY].tolist()
                self._locations |= {x: (file, row, seconds) for row, x in enumerate(digests)}

    def fill(self, features: Tensor, digests: Tensor) -> list[int]:
        """Copy the known rows into (count, width) `features`. Return the indices of the others."""
        missing_indices = []
        for index, digest in enumerate(digests.tolist()):
            if digest not in self._locations:
                missing_indices.append(index)
                continue
            file, row, seconds = self._locations[digest]
            if id(file) not in self._features:
                self._features[id(file)] = file["features"]
            features[index] = torch.from_numpy(self._features[id(file)][row])
            self.hit_count, self.saved_seconds = self.hit_count + 1, self.saved_seconds + seconds
        return missing_indices

"""The base of variation models that are fitted through a reference classifier."""

import torch
from torch import Tensor

from weatherproof.variation.base import Variation
from weatherproof.variation.fitted.context import FitContext


class Fitted(Variation):
    """Its noise is white and Gaussian, so that such models can be composed and mixed.

    `effort` multiplies the number of optimisation steps.
    """

    compiles = False  # its computation graph depends on the fit

    def __init__(self, effort: float) -> None:
        super().__init__()
        self.effort = effort

    @property
    def noise_channels(self) -> int:
        """The number of noise channels."""
        raise NotImplementedError

    @property
    def expected_batch_count(self) -> float:
        """The approximate number of batches of a fit, unless it stops early."""
        raise NotImplementedError

    def noise(self, code: Tensor) -> Tensor:
        return torch.randn(len(code), self.noise_channels, *code.shape[2:], device=code.device)

    def fit(self, context: FitContext) -> None:
        raise NotImplementedError

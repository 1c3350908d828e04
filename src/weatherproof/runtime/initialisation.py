"""Building a network whose weights are about to be loaded."""

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

RANDOM_FILLS = {
    Tensor.uniform_,
    Tensor.normal_,
    Tensor.erfinv_,  # of timm's truncated normal distribution
    nn.init.uniform_,
    nn.init.normal_,
    nn.init.kaiming_uniform_,
}


class ZeroInitialisation(TorchFunctionMode):
    """Fills with zeros where an initialiser would sample, which is most of a construction's time.

    It draws no random numbers, so code that runs after it must seed the generator itself.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in RANDOM_FILLS:
            tensor = args[0] if args else kwargs["tensor"]
            tensor.detach().zero_()
            return tensor
        return func(*args, **(kwargs or {}))

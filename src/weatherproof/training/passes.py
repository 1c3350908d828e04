"""Counting the passes through a network, for the paper's Table 1."""

from collections import Counter
from collections.abc import Callable

from torch import Tensor


class PassCounter:
    """Counts the images that go forward and backward through the functions that it wraps."""

    def __init__(self) -> None:
        self.images: Counter[str] = Counter()

    def count_pass(self, name: str, output: Tensor) -> Tensor:
        """Count `output` under the keys `<name>_forward` and `<name>_backward`, and return it."""
        image_count = len(output)
        self.images[f"{name}_forward"] += image_count
        if output.requires_grad:
            output.register_hook(lambda _: self.images.update({f"{name}_backward": image_count}))
        return output

    def wrap_function(self, name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *arguments: self.count_pass(name, function(*arguments))

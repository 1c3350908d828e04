"""Replay of a step as one CUDA graph, which avoids kernel launch overhead."""

from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_CALLS = 3


def are_capturable(*components: object) -> bool:
    """Whether each component declares `capturable = True`: it runs entirely on the device.

    A graph would silently freeze host-side control flow, so the attribute is not inherited.
    """
    return all(
        {**vars(type(component)), **vars(component)}.get("capturable") for component in components
    )


class GraphedStep[Result]:
    """Replays `function` for inputs shaped like `example_inputs`. A call overwrites `result`."""

    result: Result

    def __init__(self, function: Callable[..., Result], *example_inputs: Tensor) -> None:
        self.function = function
        self.static_inputs = [tensor.clone() for tensor in example_inputs]
        self.stream = torch.cuda.Stream()
        self.graph = torch.cuda.CUDAGraph()
        self.call_count = 0

    def __call__(self, *arguments: Tensor) -> Result:
        pairs = list(zip(self.static_inputs, arguments, strict=True))
        if any(static_input.shape != argument.shape for static_input, argument in pairs):
            return self.function(*arguments)
        self.call_count += 1
        if self.call_count <= WARM_UP_CALLS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                result = self.function(*arguments)
            torch.cuda.current_stream().wait_stream(self.stream)
            return result
        for static_input, argument in pairs:
            static_input.copy_(argument)
        if self.call_count == WARM_UP_CALLS + 1:
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.result = self.function(*self.static_inputs)
        self.graph.replay()
        return self.result

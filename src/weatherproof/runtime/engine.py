"""The execution settings: device, precision, compilation and CUDA graphs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Engine:
    device: str = "cpu"
    precision: str = "float32"
    compiled: bool = False
    cuda_graphs: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bfloat16" else torch.float32

    def autocast(self) -> torch.autocast:
        device_type = torch.device(self.device).type
        return torch.autocast(device_type, self.dtype, enabled=self.dtype != torch.float32)

    def compile_function(
        self, function: Callable[..., Tensor], batch_size: int
    ) -> Callable[..., Tensor]:
        """Compile `function` for full batches, if this engine compiles.

        An epoch's short last batch would not amortise a second compilation.
        """
        if not self.compiled:
            return function
        compiled_function = torch.compile(function, dynamic=False)
        return lambda batch, *arguments: (
            compiled_function if len(batch) == batch_size else function
        )(batch, *arguments)

"""Undoing the layer substitutions that speed up training."""

from typing import NamedTuple, Self

from torch import nn


class LayerLayout(NamedTuple):
    """The object and the class of some layers of `network`, by name."""

    network: nn.Module
    layers: dict[str, tuple[nn.Module, type[nn.Module]]]

    @classmethod
    def from_network(cls, network: nn.Module) -> Self:
        layers = network.named_modules()
        return cls(network, {name: (layer, type(layer)) for name, layer in layers})

    def subtract(self, other: Self) -> Self:
        """Keep the layers that differ in `other`."""
        layers = {name: x for name, x in self.layers.items() if other.layers.get(name) != x}
        return self._replace(layers=layers)

    def restore(self) -> None:
        for name, (layer, layer_class) in self.layers.items():
            layer.__class__ = layer_class
            if name:  # the root has none
                self.network.set_submodule(name, layer)

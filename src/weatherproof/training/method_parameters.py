"""The parameters that a method adds to the classifier's, such as a domain discriminator's."""

import torch
from torch import nn

from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.data.tensors import DeviceImages
from weatherproof.methods.base import Generator, Method, Toolkit
from weatherproof.registry import build_component
from weatherproof.registry.entries import Classifier, TrainingMethod
from weatherproof.schema.spec import Spec

SAMPLE_COUNT = 14  # one synthetic image of each class


def find_optimisers(method: Method) -> list[torch.optim.Optimizer]:
    """Return the optimisers that are attributes of `method`, which it steps itself."""
    values = (value for module in method.modules() for value in vars(module).values())
    return list(
        dict.fromkeys(value for value in values if isinstance(value, torch.optim.Optimizer))
    )


def collect_method_parameters(method: Method) -> list[nn.Parameter]:
    """Return the method's parameters that neither the classifier nor its own optimisers hold."""
    groups = (group for optimiser in find_optimisers(method) for group in optimiser.param_groups)
    excluded = {
        *method.tools.network.parameters(),
        *(value for group in groups for value in group["params"]),
    }
    return [parameter for parameter in method.parameters() if parameter not in excluded]


def has_trainable_parameters(method: Spec, classifier: Spec, size: int) -> bool:
    """Build a user's method on synthetic images. If it cannot be built on those, return True."""
    with torch.random.fork_rng([]):
        images = DeviceImages(draw_signs("train", SAMPLE_COUNT, size, 0), "cpu")
        network = build_component(Classifier, classifier, classes=images.class_count, size=size)
        generator = Generator(
            z_size=1,
            code=lambda batch: batch.images,
            draw=lambda code, _: (code.new_zeros(len(code), 1), code.new_zeros(len(code), 1)),
            decode=lambda code, *_: code,
        )
        tools = Toolkit(network, images, generator, images, network)
        try:
            parameters = collect_method_parameters(build_component(TrainingMethod, method, tools))
        except Exception:  # the training job reports a real error, with its traceback
            return True
    return any(parameter.requires_grad for parameter in parameters)

"""Starting from pretrained weights, with a new head for the dataset's classes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.data.tensors import DeviceImages
from weatherproof.models.heads import assign_head, extract_head_features
from weatherproof.models.modes import freeze_temporarily
from weatherproof.models.pretrained import Timm

PROBE_IMAGES_PER_CLASS = 32
MAX_PROBE_IMAGES = 4096
PROBE_DECAY = 1e-3


def load_backbone(
    network: nn.Module, state: Mapping[str, Tensor], keeps_head: bool = False
) -> nn.ModuleList:
    """Load a stored network's `state` into `network`, and return the layers that stay new.

    Those are a timm network's output layers, unless `keeps_head` and they fit, and in any other
    network the layers whose shapes differ, since the number of classes does.
    """
    initial = network.state_dict()
    if isinstance(network, Timm):
        # A stored network without a head may lack the head's hidden layers too.
        output_layers = network.get_output_layers()
        head_keys = [key for key in initial if _get_owner(network, key) in output_layers]
        if keeps_head and all(initial[key].shape == state[key].shape for key in head_keys):
            head_keys = []
        new_keys = {*head_keys, *(initial.keys() - state.keys())}
        merged = {key: initial[key] if key in new_keys else state[key] for key in initial}
        network.load_body(
            {key.removeprefix("body."): tensor for key, tensor in merged.items() if "." in key}
        )
    else:
        new_keys = {key for key in initial if initial[key].shape != state[key].shape}
        network.load_state_dict({**state, **{key: initial[key] for key in new_keys}})
    owners = (_get_owner(network, key) for key in initial if key in new_keys)
    return nn.ModuleList(dict.fromkeys(owners))


def _get_owner(network: nn.Module, key: str) -> nn.Module:
    return network.get_submodule(key.rpartition(".")[0])


def initialise_head(
    network: nn.Module, head: Sequence[nn.Module], images: DeviceImages, is_timm: bool = False
) -> None:
    """Fit the new layers `head` to the frozen features of a few images of each class.

    A random head's first gradients would distort those features, and lower the accuracy under
    distribution shift. `is_timm` means that `head` is the output layers of timm's own module.
    """
    if isinstance(network, Timm):
        head = network.get_output_layers()
    elif not (is_timm or (len(head) == 1 and isinstance(head[0], nn.Linear))) or any(
        getattr(layer, "bias", None) is None for layer in head
    ):
        return
    class_count = images.class_count
    images_per_class = max(1, min(PROBE_IMAGES_PER_CLASS, MAX_PROBE_IMAGES // class_count))
    class_indices = ((images.labels == label).nonzero()[:, 0] for label in range(class_count))
    selected = torch.cat(
        [indices[torch.randperm(len(indices))[:images_per_class]] for indices in class_indices]
    )
    if not len(selected):  # the method trains without labels
        return
    with freeze_temporarily(network):
        batches = [
            extract_head_features(network, head, images[indices]) for indices in selected.split(16)
        ]
    if (features := torch.cat(batches).float()).shape[1]:
        with torch.autocast(selected.device.type, enabled=False):
            weight, bias = _fit_logistic_regression(features, images.labels[selected], class_count)
        assign_head(network, head, weight, bias, images[selected[:1]])


def _fit_logistic_regression(
    features: Tensor, labels: Tensor, class_count: int
) -> tuple[Tensor, Tensor]:
    centre = features.mean(0)
    scale = (features - centre).norm(dim=1).mean() + 1e-6
    features = (features - centre) / scale
    weight = features.new_zeros(class_count, features.shape[1], requires_grad=True)
    solver = torch.optim.LBFGS([weight], max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        solver.zero_grad()
        value = (
            F.cross_entropy(features @ weight.T, labels)
            + PROBE_DECAY / class_count * weight.square().sum()
        )
        value.backward()
        return value

    solver.step(compute_loss)
    return weight.detach() / scale, -weight.detach() @ centre / scale

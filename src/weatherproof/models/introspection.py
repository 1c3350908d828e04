"""Inspecting timm's networks on the meta device, which allocates no weights."""

import math
import warnings
from contextlib import suppress
from typing import Any

import timm
import torch
from torch import Tensor, nn

from weatherproof.errors import UserError
from weatherproof.models.architectures import Architecture, Profile, suggest_timm_name
from weatherproof.models.layers import find_batch_norms
from weatherproof.models.pretrained import Timm
from weatherproof.models.traits import detect_layer_traits

CLASS_COUNT = 10
DEFAULT_STRIDE = 16  # of a network that does not state its own
MIN_SIZE_CANDIDATES = 4


def list_names() -> list[str]:
    names = timm.list_pretrained()
    architectures = {name.partition(".")[0] for name in names}
    configs = {name: timm.models.get_pretrained_cfg(name) for name in architectures}
    defaults = {f"{name}.{config.tag}" for name, config in configs.items() if config}
    return sorted(names, key=lambda name: name not in defaults)


def describe_architecture(name: str) -> Architecture:
    timm_name = name.removeprefix("timm/")
    try:
        timm.models.get_pretrained_cfg(timm_name)  # raises for an unknown tag
        is_known = timm.is_model(timm_name)
    except RuntimeError:
        is_known = False
    if not is_known:
        raise UserError(
            f"classifiers: timm {timm.__version__} has no network {timm_name!r}. "
            + (suggest_timm_name(name) or "timm.list_pretrained() lists its names.")
        )
    with torch.device("meta"):
        body = Timm(name, CLASS_COUNT, 0).body
    if not hasattr(body, "get_classifier"):
        raise UserError(f"classifiers: {name} is an encoder, which timm gives no classifier head.")
    config = timm.data.resolve_model_data_config(body)
    return Architecture(
        size=config["input_size"][-1],
        crop=config["crop_pct"],
        interpolation=config["interpolation"],
        crop_mode=config["crop_mode"],
        mean=list(config["mean"]),
        has_fixed_size=bool(body.pretrained_cfg.get("fixed_input_size")),
        parameters=sum(parameter.numel() for parameter in body.parameters()),
        batch_norm=bool(find_batch_norms(body)),
        has_linear_head=isinstance(body.get_classifier(), nn.Linear),
    )


def profile_architecture(name: str, size: int) -> Profile:
    """Find the smallest input size from `size` up at which the pretrained weights load and run.

    With a fixed input size it is a multiple of the stride, since a patch embedding would discard
    the remaining pixels. The last resort is the pretraining size.
    """
    with torch.device("meta"):
        native = Timm(name, CLASS_COUNT, size)
    config = native.body.pretrained_cfg
    native_size, stride = config.get("input_size", [size])[-1], _get_stride(native.body)
    first = stride * math.ceil(size / stride)
    candidates = [*range(first, max(native_size, first + MIN_SIZE_CANDIDATES * stride), stride)]
    if size < native_size:
        candidates = [candidate for candidate in candidates if candidate < native_size]
    if size == native_size or not native.fixed_size:
        candidates.insert(0, size)
    for input_size in candidates:
        # Architectures reject a size with many types of exception.
        with suppress(Exception), torch.device("meta"), warnings.catch_warnings(action="ignore"):
            network = Timm(name, CLASS_COUNT, input_size, input_size)
            network.load_body(native.body.state_dict())
            return _profile_network(network, input_size)
    with suppress(NotImplementedError, RuntimeError):
        return _profile_network(native, native_size)
    with torch.random.fork_rng([]):  # its forward pass reads the values of tensors
        return _profile_network(Timm(name, CLASS_COUNT, native_size), native_size)


def _get_stride(body: Any) -> int:
    stages = getattr(body, "feature_info", None) or []
    stages = stages if isinstance(stages, list) else stages.info
    return int(max((stage["reduction"] for stage in stages), default=0)) or DEFAULT_STRIDE


def _profile_network(network: Timm, input_size: int) -> Profile:
    images = network.mean.new_zeros(2, 3, input_size, input_size)
    saved: dict[int, Tensor] = {}

    def save_tensor(tensor: Tensor) -> None:
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, nn.Parameter):
            saved[id(base)] = base

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(save_tensor, lambda x: x):
        network.eval()(images)
    activation_mb = sum(tensor.nbytes for tensor in saved.values()) / len(images) / 1e6
    return Profile(input_size, activation_mb, list(detect_layer_traits(network, images)))

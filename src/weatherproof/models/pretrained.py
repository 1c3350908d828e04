"""timm's networks, by name, and their weights from Hugging Face."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.errors import UserError
from weatherproof.models.heads import assign_head, extract_head_features
from weatherproof.runtime.files import hash_file
from weatherproof.schema.weights import HUB_FILE


class Timm(nn.Module):
    """A timm network, `body`, that takes (batch, 3, size, size) images in [0, 1].

    Args:
        name: `timm/ARCHITECTURE.TAG`.
        classes: The number of logits. With 0 the network has no head, and returns its features.
        size: The side of the images, in pixels.
        input_size: The side that `body` is built for, and that images are resized to. If None, an
            architecture with a fixed input size has its pretraining size, and any other `size`.
        pools_patches: Whether to call `add_patch_pooling`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        classes: int,
        size: int,
        input_size: int | None = None,
        pools_patches: bool = False,
    ) -> None:
        super().__init__()
        self.name, self.size, self.input_size = name, size, input_size
        self.body: Any = create_body(name, input_size, num_classes=classes)
        config = self.body.pretrained_cfg
        self.fixed_size = (
            tuple(config["input_size"][1:]) if config.get("fixed_input_size") else None
        )
        if input_size:
            self.fixed_size = (input_size, input_size)
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(config[key]).view(3, 1, 1))
        self.pools_patches = False
        if pools_patches:
            self.add_patch_pooling()

    def forward(self, images: Tensor) -> Tensor:
        if self.fixed_size not in (None, images.shape[2:]):
            images = F.interpolate(images, self.fixed_size, mode="bicubic", antialias=True)
        normalised = (images - self.mean) / self.std
        return self.body(normalised.contiguous(memory_format=torch.channels_last))

    def add_patch_pooling(self) -> None:
        """Give a transformer that classifies its class token a new head, which also receives the
        mean of the patch tokens. Any other network is left unchanged."""
        body = self.body
        pools_token = getattr(body, "global_pool", None) == "token" and hasattr(body, "pool")
        has_plain_head = isinstance(getattr(body, "fc_norm", None), nn.Identity)
        if pools_token and has_plain_head and self.get_output_layers() == [body.head]:
            body.pool = partial(_pool_token_and_patches, body.num_prefix_tokens)
            body.head = nn.Linear(2 * body.head.in_features, body.num_classes)
            self.pools_patches = True

    def get_output_layers(self) -> list[nn.Module]:
        """Return the layers that have one output for each class. A distilled network has two."""
        if not self.body.num_classes:
            return []
        return [self.body.get_submodule(name) for name in get_output_layer_names(self.body)]

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the pooled input of the head, as (batch, width), in the current mode.

        The inputs of several output layers are concatenated. A network without a head returns
        what a single output layer would receive.
        """
        layers = self.get_output_layers()
        return extract_head_features(self, layers, images) if layers else self(images).flatten(1)

    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        """Make the logits in eval mode `extract_features(images) @ weight.T + bias`.

        `weight` is (classes, width) and `bias` is (classes,). The number of classes may differ
        from the current one, and the state dict is then that of a `Timm` with the new number.
        A network without a head accepts this only if its head would be one linear layer: build
        any other with `classes` above 0 before extracting its features.
        """
        if not self.body.num_classes:
            self.body.reset_classifier(len(bias))
            self.body.to(self.mean.device).train(self.training)
        self.body.num_classes = len(bias)
        sample = self.mean.new_zeros(1, 3, self.size, self.size)
        assign_head(self, self.get_output_layers(), weight, bias, sample)

    def load_body(self, state: Mapping[str, Tensor]) -> None:
        """Load a state dict of `body`. If its keys or shapes differ, timm's checkpoint filter
        converts it, which resamples position embeddings that were saved at another input size."""
        expected = self.body.state_dict()
        if any(
            key not in expected or tensor.shape != expected[key].shape
            for key, tensor in state.items()
        ):
            class_count = self.body.num_classes
            source = {"state_dict": dict(state), "num_classes": class_count, "label_offset": 0}
            resampled = create_body(self.name, self.input_size, source, num_classes=class_count)
            state = resampled.state_dict()
        self.body.load_state_dict(state)


def _pool_token_and_patches(prefix_count: int, tokens: Tensor) -> Tensor:
    return torch.cat([tokens[:, 0], tokens[:, prefix_count:].mean(1)], 1)


def create_body(
    name: str, input_size: int | None, source: dict[str, Any] | None = None, **arguments: Any
) -> Any:
    """Call `timm.create_model`. `source` is a `pretrained_cfg_overlay` that locates weights."""
    import timm

    name = name.removeprefix("timm/")
    if not timm.is_model(name):
        raise UserError(f"timm {timm.__version__} has no network {name!r}.")
    if input_size and getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
        arguments["img_size"] = (input_size, input_size)
    overlay = source and source | {"custom_load": False}
    return timm.create_model(name, bool(source), pretrained_cfg_overlay=overlay, **arguments)


def get_output_layer_names(body: Any) -> list[str]:
    names = body.pretrained_cfg.get("classifier") or []
    return [names] if isinstance(names, str) else list(names)


def unfuse_attention(module: nn.Module) -> None:
    """Disable timm's fused attention on a CPU, where plain products are faster in bfloat16."""
    for layer in module.modules():
        if hasattr(layer, "fused_attn") and next(layer.parameters()).is_cpu:
            vars(layer)["fused_attn"] = False


def load_from_hub(
    name: str,
    sha256: str | None,
    size: int,
    revision: str | None = None,
    input_size: int | None = None,
) -> tuple[Timm, list[str]]:
    """Return the network and its classes: WordNet ids or, if they are unknown, none.

    The checkpoint must have the hash `sha256`, unless that is None. `revision` is its commit on
    Hugging Face, if known.
    """
    from timm.data import ImageNetInfo, infer_imagenet_subset

    body = create_body(name, input_size, {"file": str(_fetch_checkpoint(name, sha256, revision))})
    subset = infer_imagenet_subset(body)
    classes = ImageNetInfo(subset).label_names() if subset else []
    network, state = Timm(name, len(classes), size, input_size), body.state_dict()
    network.body.load_state_dict({key: state[key] for key in network.body.state_dict()})
    return network, classes


def _fetch_checkpoint(name: str, sha256: str | None, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for candidate in dict.fromkeys([revision, None]):
        cached = try_to_load_from_cache(name, HUB_FILE, revision=candidate)
        if isinstance(cached, str) and sha256 in (None, hash_file(Path(cached))):
            return Path(cached)
    try:
        file = Path(hf_hub_download(name, HUB_FILE, revision=revision))
    except Exception as error:  # the hub's errors differ between its versions and transports
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot download revision {revision or 'main'} of {name} from Hugging Face: {cause}"
        ) from error
    if sha256 not in (None, hash_file(file)):
        raise UserError(
            f"{file} is damaged, or is not the checkpoint of {name} that this study began with "
            f"(SHA-256 {sha256})."
        )
    return file

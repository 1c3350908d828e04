"""A classifier, trained or pretrained, prepared for inference on a dataset."""

import inspect
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from weatherproof.adaptation.base import Adapter
from weatherproof.adaptation.factory import adapt
from weatherproof.adaptation.unadapted import Unadapted
from weatherproof.data.image_set import UNLABELLED, ImageSet
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.evaluation import optimisation
from weatherproof.models.weights import TrainedClassifier
from weatherproof.registry import get_entry
from weatherproof.registry.entries import Adaptation
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.files import get_cached
from weatherproof.runtime.machine import choose_device, choose_engine, run_with_eager_fallback
from weatherproof.runtime.winograd.layers import convert_if_supported
from weatherproof.schema.settings import Compute
from weatherproof.schema.spec import Spec

# inference gains less from compiling than training, so needs a longer job
COMPILE_THRESHOLD_FACTOR = 6
MAX_ROUNDING_ERROR = 0.02  # total variation of the probabilities, on synthetic images

log = logging.getLogger(__name__)


class Model:
    def __init__(
        self,
        network: nn.Module,
        classes: Sequence[str],
        seed: int,
        precision: str | None,
        compute: Compute,
        seconds: float = 0,
    ) -> None:
        """With a `precision` the network is optimised for speed. With None it runs in float32."""
        self.classes, self.seed, self.is_optimised = list(classes), seed, precision is not None
        if self.is_optimised:
            self.compute = compute.model_copy(update={"precision": precision})
            self.engine = choose_engine(self.compute, seconds / COMPILE_THRESHOLD_FACTOR)
        else:
            self.engine = Engine(choose_device(compute.device))
        self.network = network.to(self.engine.device)

    def build_adapter(self, spec: Spec | None, sample: ImageSet) -> Adapter:
        """Build the adapter of `spec`, or no adaptation. `sample` has representative images."""
        if spec is not None:
            parameters = inspect.signature(get_entry(Adaptation, spec.name).load()).parameters
            arguments: dict[str, Any] = (
                {"classes": len(self.classes)} if "classes" in parameters else {}
            )
            adapter = adapt(self.network, spec.name, **arguments, **spec.options)
            if self.is_optimised:
                convert_if_supported(adapter, self.engine)
        elif self.is_optimised:
            optimise = partial(
                optimisation.optimise_for_inference,
                self.network,
                convert_to_tensor(sample.images[:3], self.engine.device),
            )
            adapter = run_with_eager_fallback(optimise, self.engine, self.compute)
        else:
            adapter = Unadapted(self.network)
        if self.engine.precision == "bfloat16":
            learns = spec and get_entry(Adaptation, spec.name).learns
            optimisation.convert_to_bfloat16(adapter if learns else adapter.requires_grad_(False))
        return adapter.to(self.engine.device)


def remap_labels(images: ImageSet, classes: Sequence[str]) -> ImageSet:
    """Return `images` with indices into a network's `classes` as labels, matched by name."""
    if not classes:
        raise UserError("methods: this network has no named classes, so it can only be fine-tuned.")
    class_indices = {name: index for index, name in enumerate(classes)}
    if unknown_names := [name for name in images.classes.tolist() if name not in class_indices]:
        raise UserError(
            f"The network has no class {unknown_names[0]!r}. Its classes are named like "
            f"{classes[0]!r}, and the class directories must be too."
        )
    label_map = [*(class_indices[name] for name in images.classes.tolist()), UNLABELLED]
    return replace(images, labels=np.array(label_map)[images.labels], classes=np.array(classes))


def select_safe_precision(
    precision: str | None, trained: TrainedClassifier, file: Path, compute: Compute
) -> str | None:
    """Return `precision`, but float32 for `auto` if bfloat16 would change the predictions."""
    if precision == "auto" and choose_engine(compute).precision == "bfloat16":
        device = choose_device(compute.device)
        signs = convert_to_tensor(draw_signs("train", 8, trained.size, 0).images, device)
        measure = partial(optimisation.measure_rounding_error, trained.network.to(device), signs)
        if not get_cached(["rounding", device], [file], measure) < MAX_ROUNDING_ERROR:
            log.info("this network is sensitive to bfloat16, so it runs in float32")
            precision = "float32"
    return precision

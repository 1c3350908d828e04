"""Exporting a classifier as one ONNX file, which is checked against the original first."""

import json
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image

from weatherproof import __version__
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.deployment import export_graphs as graphs
from weatherproof.deployment.images import Paths
from weatherproof.deployment.model import ModelSource, resolve_model
from weatherproof.deployment.output_file import claim_output, exit_on_sigterm
from weatherproof.deployment.quantisation import Quantisation, quantise_model, sample_images
from weatherproof.errors import UserError
from weatherproof.models.outputs import get_logits
from weatherproof.models.weights import TrainedClassifier
from weatherproof.runtime.files import write_atomically
from weatherproof.schema.framing import Framing

TOLERANCE = 0.01  # relative to the range of the logits
PIXEL_TOLERANCE = 0.5  # mean absolute difference, in levels of 255
MAX_WEIGHT_BYTES = 2_000_000_000  # an ONNX file holds under 2 GiB


@dataclass(frozen=True)
class ExportResult:
    path: Path
    byte_count: int
    class_count: int
    logit_error: float  # of the float32 graph against torch: the largest, on synthetic images
    quantisation: Quantisation | None
    preprocessing: str | None  # what the caller of a plain export must do

    def __str__(self) -> str:
        summary = (
            f"Wrote {self.path}: {self.byte_count / 1e6:.1f} MB, {self.class_count:,} classes."
        )
        check = f"Under onnxruntime its logits are within {self.logit_error:.1g} of the network's."
        return "\n".join(
            filter(None, [f"{summary} {self.quantisation or check}", self.preprocessing])
        )


def export(
    model: ModelSource,
    path: str | PathLike[str],
    *,
    int8: bool = False,
    images: Paths | None = None,
    plain: bool = False,
    allow: str | Collection[str] = (),
) -> ExportResult:
    """Write `model` as an ONNX file. If it fails a check, raise `UserError` and write nothing.

    Args:
        model: A `TrainedClassifier`, or a path that `load_classifier` takes.
        path: The file to write. It must end in `.onnx`.
        int8: Whether to quantise. Without `images`, only the stored weights are int8.
        images: Real images, which calibrate the int8 activations and check the result.
        plain: Whether the file takes one framed float image, (1, 3, size, size) in [0, 1], and
            returns only calibrated logits. Otherwise it takes uint8 images of any size.
        allow: The custom classes that may be imported, as for `load_classifier`.
    """
    path = Path(path)
    if path.suffix.lower() != ".onnx":  # so that a typo cannot overwrite weights or an image
        raise UserError(f"The file to write must end in .onnx, and {path} does not.")
    if images is not None and not int8:
        raise UserError("images calibrate the quantisation, so they need int8=True.")
    trained = resolve_model(model, allow)
    state = trained.network.state_dict().values()
    if sum(tensor.nbytes for tensor in state) > MAX_WEIGHT_BYTES:
        raise UserError("This network has over 2 GB of weights, which one ONNX file cannot hold.")
    if trained.network.training or not all(tensor.is_cpu for tensor in state):
        trained = replace(trained, network=deepcopy(trained.network).cpu().eval())
    with exit_on_sigterm():
        pixels = None if images is None else sample_images(images, trained.framing)
        exported, logit_error, quantisation = _build_model(trained, int8, pixels, plain)
        preprocessing = describe_preprocessing(trained.framing) if plain else None
        metadata = {
            "classes": json.dumps(list(trained.classes)),
            "framing": json.dumps(trained.framing._asdict()),
        }
        if preprocessing:
            metadata["preprocessing"] = preprocessing
        else:
            metadata["temperature"] = json.dumps(trained.temperature)
        onnx.helper.set_model_props(exported, metadata)
        exported.producer_name, exported.producer_version = "weatherproof", __version__
        with claim_output(path), write_atomically(path) as temporary_path:
            byte_count = temporary_path.write_bytes(exported.SerializeToString())
    class_count = len(trained.classes)
    return ExportResult(path, byte_count, class_count, logit_error, quantisation, preprocessing)


def _build_model(
    trained: TrainedClassifier, int8: bool, pixels: np.ndarray | None, plain: bool
) -> tuple[onnx.ModelProto, float, Quantisation | None]:
    folded_temperature = trained.temperature if plain else 1
    network = graphs.TracedNetwork(trained, folded_temperature)
    # With a fixed batch size, every shape is a constant, which more runtimes accept.
    traced = graphs.trace_network(network, trained.size, is_batched=not plain)

    def finish_model(
        core: onnx.ModelProto, compute_logits: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[onnx.ModelProto, float]:
        model = deepcopy(core)
        if plain:
            graphs.rename_interface(model)
        else:
            graphs.add_framing_and_classes(model, trained)
        return model, _verify_export(model, trained.framing, plain, compute_logits)

    @torch.no_grad()
    def run_network(images: np.ndarray) -> np.ndarray:
        return get_logits(trained.network(torch.from_numpy(images))).numpy() / folded_temperature

    model, logit_error = finish_model(traced, run_network)
    if not int8:
        return model, logit_error, None
    temperature = trained.temperature / folded_temperature
    quantised, quantisation = quantise_model(traced, pixels, trained.size, temperature)
    session = graphs.create_session(quantised)
    model, _ = finish_model(quantised, lambda images: session.run(None, {"input": images})[0])
    return model, logit_error, quantisation


def describe_preprocessing(framing: Framing) -> str:
    """Return `Framing.apply` in words, with the input and the output of a plain export."""
    size, side = framing.size, max(framing.get_resized_size(1, 1))
    is_letterboxed = framing.pad or (framing.crop and framing.crop_mode == "border")
    if is_letterboxed:
        steps = f"resize its longer side to {side}"
    elif framing.crop and framing.crop_mode != "squash":
        steps = f"resize its shorter side to {side}"
    else:
        steps = f"resize it to {side} x {side}"
    steps += f" ({framing.interpolation or 'bilinear'}, antialiased)"
    if is_letterboxed or side < size:
        steps += f", centre it on {size} x {size} pixels of RGB {framing.fill or (0, 0, 0)}"
    elif side > size or (framing.crop and framing.crop_mode != "squash"):
        steps += f", crop the central {size} x {size}"
    return (
        f"Input `images`: float32, 1 x 3 x {size} x {size}. Take an upright RGB image, {steps}, "
        "and divide by 255. Subtract no mean: the file normalises. Output `logits`: their softmax "
        "is the calibrated probabilities, in the order of the metadata `classes`."
    )


def _verify_export(
    model: onnx.ModelProto,
    framing: Framing,
    plain: bool,
    compute_logits: Callable[[np.ndarray], np.ndarray],
) -> float:
    """Compare with Pillow and `compute_logits` on synthetic images: tall, wide, enlarged, reduced.

    The pixels and the logits are compared separately. ONNX's resizing may round a pixel to another
    level than Pillow's, which a sensitive network would amplify beyond `TOLERANCE`.
    """
    size, actual_logits, expected_logits, pixel_errors = framing.size, [], [], []
    batch_size = 3 if graphs.is_batched(model) else 1
    signs = [Image.fromarray(sign) for sign in draw_signs("test", batch_size, 96, 0).images[:]]
    try:
        session = graphs.create_session(model)
        framing_session = None if plain else graphs.create_framing_session(framing)
        for shape in [(size, size), (3 * size + 1, 2 * size), (size // 2, size - 3)]:
            images = [sign.resize(shape) for sign in signs]
            expected = convert_to_tensor(np.array([framing.apply(x) for x in images])).numpy()
            feed = {"images": expected if plain else np.array(images)}
            actual_logits += session.run(["logits"], feed)
            framed = framing_session.run(None, feed)[0] if framing_session else expected
            pixel_errors.append(255 * float(np.abs(framed - expected).mean()))
            expected_logits.append(compute_logits(framed))
    except Exception as error:  # onnxruntime's share no base class
        raise UserError(f"onnxruntime cannot run the export of this network: {error}") from error
    if max(pixel_errors) > PIXEL_TOLERANCE:
        raise UserError(
            f"The export's pixels differ from Pillow's by a mean of {max(pixel_errors):.2g} of 255 "
            f"for {framing}, so nothing was written."
        )
    difference = float(np.abs(np.subtract(actual_logits, expected_logits)).max())
    if not difference <= TOLERANCE * np.ptp(expected_logits):
        raise UserError(
            f"The export's logits differ from the network's by {difference:.2g}, so nothing was "
            "written. Does the network draw random numbers, or keep state, in eval mode?"
        )
    return difference

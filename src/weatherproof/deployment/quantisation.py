"""Post-training int8 quantisation of a traced network, checked against its float32 outputs."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.calibrate import load_tensors_data
from scipy.special import softmax

from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.deployment.export_graphs import create_session
from weatherproof.deployment.images import ImageFiles, Paths, list_image_files
from weatherproof.errors import UserError
from weatherproof.schema.framing import Framing

MIN_IMAGE_COUNT = 20
CALIBRATION_COUNT, CHECK_COUNT, SENSITIVITY_COUNT, SYNTHETIC_COUNT = 64, 200, 4, 32
# (agreement, total variation distance) in percent: to stop searching, and to write a file at all.
TARGET, LIMIT = (90, 2.5), (90, 10)
INTEGER_FRACTIONS = (1, 0.95, 0.9, 0.75, 0.5, 0)  # of the layers, tried in this order
MIN_WEIGHT_COUNT = 1024  # a smaller layer saves nothing
LAYER_TYPES = ("Conv", "MatMul", "Gemm")
PASS_THROUGH_TYPES = ("Relu", "Clip", "MaxPool", "Add")  # stay in int8 between two convolutions
RANGES_FILE = "ranges.json"  # of the activations, which the first quantisation calibrates
FLOAT = onnx.TensorProto.FLOAT

log = logging.getLogger(__name__)


class Quantisation(NamedTuple):
    """How the int8 model compares with the original, on images that did not calibrate it."""

    agreement: float  # percentage of the images with the same predicted class
    distance: float  # mean total variation distance of the probabilities, in percent
    image_count: int  # 0 if the comparison is on synthetic images
    integer_layer_count: int  # the others compute in float32
    layer_count: int

    def meets(self, agreement: float, distance: float) -> bool:
        # On synthetic images the classes nearly tie, so agreement says little.
        return self.distance <= distance and (self.agreement >= agreement or not self.image_count)

    def __str__(self) -> str:
        difference = f"probabilities differ by {self.distance:.1f} points on average"
        if not self.image_count:
            return (
                f"Its weights are int8, and it computes in float32. On synthetic images its "
                f"{difference}. For int8 arithmetic and a check on real images, use --int8 IMAGES."
            )
        return (
            f"{self.integer_layer_count} of {self.layer_count} layers compute in int8. It predicts "
            f"the original's class for {self.agreement:.1f}% of {self.image_count} images, and its "
            f"{difference}."
        )


def sample_images(paths: Paths, framing: Framing) -> np.ndarray:
    """Return a shuffled sample of the readable images, as (count, size, size, 3) uint8."""
    files, sample = ImageFiles(list_image_files(paths), framing), []
    for row in np.random.default_rng(0).permutation(len(files)).tolist():
        pixels = files.read(row)
        if row in files.errors:
            log.warning("%s It is skipped.", files.errors[row])
        else:
            sample.append(pixels)
        if len(sample) == CALIBRATION_COUNT + CHECK_COUNT:
            break
    if len(sample) < MIN_IMAGE_COUNT:
        raise UserError(
            f"Calibrating and checking int8 needs at least {MIN_IMAGE_COUNT} readable images, and "
            f"got {len(sample)}."
        )
    return np.stack(sample)


def quantise_model(
    model: onnx.ModelProto, pixels: np.ndarray | None, size: int, temperature: float
) -> tuple[onnx.ModelProto, Quantisation]:
    """Return the model with the most int8 layers that meets `TARGET`, or else the closest one.

    Args:
        model: A result of `trace_network`.
        pixels: A result of `sample_images`. With None, only the stored weights are quantised.
        size: The side of the model's input.
        temperature: Divides the logits before probabilities are compared.
    """
    if pixels is None:
        calibration = checked = draw_signs("test", SYNTHETIC_COUNT, size, 0).images[:]
    else:
        calibration, checked = np.split(pixels, [min(CALIBRATION_COUNT, len(pixels) // 2)])

    expected, layer_count = _predict(model, checked, temperature), len(_find_layers(model))
    exempt = _find_sensitive_weights(model, calibration[: 2 * SENSITIVITY_COUNT], temperature)
    best: tuple[onnx.ModelProto, Quantisation] | None = None
    with tempfile.TemporaryDirectory(prefix="weatherproof-") as directory:
        proposals = _propose_integer_layers(model, exempt, calibration, Path(directory))
        for layers in [[]] if pixels is None else proposals:
            candidate = _quantise_layers(model, layers, calibration, Path(directory))
            candidate = _compress_weights(candidate, _find_layers(candidate, exempt))
            actual = _predict(candidate, checked, temperature)
            result = Quantisation(
                100 * float(np.mean(actual.argmax(1) == expected.argmax(1))),
                _measure_distance(actual, expected),
                0 if pixels is None else len(checked),
                len(layers),
                layer_count,
            )
            if result.meets(*TARGET):
                return candidate, result
            if layers:
                log.info("%s Trying fewer int8 layers.", result)
            if best is None or result.distance < best[1].distance:
                best = candidate, result
    assert best
    if not best[1].meets(*LIMIT):
        raise UserError(
            f"int8 changes this model too much, so nothing was written. At best, "
            f"{best[1].agreement:.1f}% of the predictions agree (limit {LIMIT[0]}) and the "
            f"probabilities differ by {best[1].distance:.1f} points (limit {LIMIT[1]}). Export it "
            "without --int8."
        )
    return best


def _iterate_feeds(pixels: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    return ({"input": convert_to_tensor(image[None]).numpy()} for image in pixels)


def _predict(model: onnx.ModelProto, pixels: np.ndarray, temperature: float) -> np.ndarray:
    session = create_session(model)
    logits = [session.run(None, feed)[0] for feed in _iterate_feeds(pixels)]
    return softmax(np.concatenate(logits) / temperature, axis=1)


def _measure_distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the mean total variation distance of (count, classes) probabilities, in percent."""
    return 50 * float(np.nan_to_num(np.abs(actual - expected).sum(1), nan=2).mean())


def _find_sensitive_weights(
    model: onnx.ModelProto, pixels: np.ndarray, temperature: float
) -> set[str]:
    """Return the names of the most sensitive layers, as many as must keep float32 weights for
    the rounding of all the others to meet `TARGET`."""
    expected, layers = _predict(model, pixels, temperature), _find_layers(model)

    def measure_rounding(group: Sequence[onnx.NodeProto]) -> float:
        actual = _predict(_compress_weights(model, group), pixels, temperature)
        return _measure_distance(actual, expected)

    if measure_rounding(layers) <= TARGET[1]:
        return set()
    log.info("Finding the layers whose weights must stay in float32.")
    layers.sort(key=lambda layer: measure_rounding([layer]))
    exempt = {layers.pop().name}
    while layers and measure_rounding(layers) > TARGET[1]:
        exempt.add(layers.pop().name)
    log.warning("%d layers keep float32 weights, so the file is larger.", len(exempt))
    return exempt


def _find_layers(model: onnx.ModelProto, exempt: Collection[str] = ()) -> list[onnx.NodeProto]:
    """Return the convolutions and matrix products that have enough stored float32 weights."""
    weights = {
        tensor.name
        for tensor in model.graph.initializer
        if tensor.data_type == FLOAT
        and len(tensor.dims) > 1
        and np.prod(tensor.dims) >= MIN_WEIGHT_COUNT
    }
    return [
        node
        for node in model.graph.node
        if node.op_type in LAYER_TYPES and node.input[1] in weights and node.name not in exempt
    ]


def _get_attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _propose_integer_layers(
    model: onnx.ModelProto, exempt: Collection[str], pixels: np.ndarray, directory: Path
) -> Iterator[list[onnx.NodeProto]]:
    """Yield ever fewer layers to compute in int8. The most sensitive are dropped first.

    A depthwise convolution's channels differ too much in scale to share one, unless a ReLU follows.
    """
    rectified = {node.input[0] for node in model.graph.node if node.op_type in ("Relu", "Clip")}
    layers = [
        layer
        for layer in _find_layers(model, exempt)
        if _get_attribute(layer, "group", 1) == 1 or layer.output[0] in rectified
    ]
    counts = list(dict.fromkeys(int(fraction * len(layers)) for fraction in INTEGER_FRACTIONS))
    yield layers
    if layers:
        sensitivities = _measure_sensitivities(model, layers, pixels[:SENSITIVITY_COUNT], directory)
        for count in counts[1:]:
            yield [layers[index] for index in np.argsort(sensitivities)[:count]]


def _measure_sensitivities(
    model: onnx.ModelProto, layers: Sequence[onnx.NodeProto], pixels: np.ndarray, directory: Path
) -> list[float]:
    """Return the squared error of the logits when only each layer's activations are rounded.

    Each activation's rounding step is an input of one graph, so one session serves all layers.
    """
    tensors = [[x.input[0], x.output[0]] if x.op_type == "Conv" else x.input[:1] for x in layers]
    names, probed, nodes = {name for group in tensors for name in group}, deepcopy(model), []
    steps, make_node = {}, onnx.helper.make_node
    for node in probed.graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in names:
                node.output[index], step = f"{name}_exact", f"{name}_step"
                nodes += [
                    make_node("Div", [f"{name}_exact", step], [f"{name}_scaled"]),
                    make_node("Round", [f"{name}_scaled"], [f"{name}_rounded"]),
                    make_node("Mul", [f"{name}_rounded", step], [name]),
                ]
                probed.graph.input.append(onnx.helper.make_tensor_value_info(step, FLOAT, []))
                steps[step] = np.array(2.0**-40, np.float32)  # which changes nothing
    _replace_nodes(probed.graph, nodes)
    session, ranges = create_session(probed), load_tensors_data(directory / RANGES_FILE)

    def compute_logits(group: Collection[str]) -> np.ndarray:
        overrides = {
            f"{name}_step": np.array(np.ptp(ranges[name].range_value) / 255 + 1e-12, np.float32)
            for name in group
            if f"{name}_step" in steps
        }
        return np.array([session.run(None, x | steps | overrides) for x in _iterate_feeds(pixels)])

    expected = compute_logits([])
    return [float(np.square(compute_logits(group) - expected).mean()) for group in tensors]


def _replace_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    graph.ClearField("node")
    graph.node.extend(nodes)


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, pixels: np.ndarray) -> None:
        self.feeds = _iterate_feeds(pixels)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def _quantise_layers(
    model: onnx.ModelProto, layers: Collection[onnx.NodeProto], pixels: np.ndarray, directory: Path
) -> onnx.ModelProto:
    """Return a copy of `model` in which `layers` compute in int8."""
    model = deepcopy(model)
    if layers:
        names = {layer.name for layer in layers}
        integer_tensors = {layer.output[0] for layer in layers if layer.op_type == "Conv"}
        for node in model.graph.node:
            operands = node.input if node.op_type == "Add" else node.input[:1]
            if node.op_type in PASS_THROUGH_TYPES and integer_tensors.issuperset(operands):
                names.add(node.name)
                integer_tensors.add(node.output[0])
        with _silence_root_logger():
            quantization.quantize_static(
                model,
                directory / "int8.onnx",
                _CalibrationReader(pixels),
                op_types_to_quantize=[*LAYER_TYPES, *PASS_THROUGH_TYPES],
                nodes_to_quantize=sorted(names),
                per_channel=True,
                reduce_range=True,  # 8-bit weights overflow the accumulators of x86 without VNNI
                activation_type=quantization.QuantType.QUInt8,
                calibration_cache_path=directory / RANGES_FILE,
                extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
            )
        model = onnx.load(directory / "int8.onnx")
    return model


@contextmanager
def _silence_root_logger() -> Iterator[None]:
    """onnxruntime's quantiser logs advice to the root logger, which gives that one a handler."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)


def _compress_weights(model: onnx.ModelProto, layers: Sequence[onnx.NodeProto]) -> onnx.ModelProto:
    """Return a copy that stores the weights of `layers` as int8, with a scale for each channel.

    A runtime folds the Cast and the Mul as it loads the file. It would run DequantizeLinear for
    each image.
    """
    model = deepcopy(model)
    graph, nodes = model.graph, []
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for name, layer in {layer.input[1]: layer for layer in layers}.items():
        weight = numpy_helper.to_array(tensors[name])
        is_output_first = layer.op_type == "Conv" or _get_attribute(layer, "transB", 0)
        axes = tuple(range(1, weight.ndim)) if is_output_first else -2
        scale = np.abs(weight).max(axes, keepdims=True).clip(1e-20) / 126
        # Error diffusion preserves each kernel's sum, which decides its response to smooth inputs.
        kernels = (weight / scale).reshape(*weight.shape[:2], -1)
        integers = np.diff(kernels.cumsum(2).round(), prepend=0).reshape(weight.shape)
        integers = integers.astype(np.int8)
        tensors[name].CopyFrom(numpy_helper.from_array(integers, f"{name}_int8"))
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}_step"))
        nodes += [
            onnx.helper.make_node("Cast", [f"{name}_int8"], [f"{name}_cast"], to=FLOAT),
            onnx.helper.make_node("Mul", [f"{name}_cast", f"{name}_step"], [name]),
        ]
    _replace_nodes(graph, [*nodes, *graph.node])
    return model

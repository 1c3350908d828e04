"""The ONNX graphs of an export: the traced network, and those that go before and after it."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnxscript import opset18, optimizer
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.errors import UserError
from weatherproof.models.outputs import get_logits
from weatherproof.models.pretrained import Timm
from weatherproof.models.weights import TrainedClassifier
from weatherproof.runtime.log_level import set_log_level
from weatherproof.schema.framing import Framing

OPSET = 18  # the first whose Resize antialiases
MAX_FOLDED_SIZE = 2**22  # elements of a constant that is computed at export
# These give Pillow's pixels, to within rounding.
RESAMPLING = {
    "nearest": 'mode="nearest", nearest_mode="round_prefer_ceil"',
    "bilinear": 'mode="linear", antialias=1, exclude_outside=1',
    "bicubic": 'mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5',
}

log = logging.getLogger(__name__)


class TracedNetwork(nn.Module):
    """Returns the logits of `trained`, divided by `temperature`."""

    def __init__(self, trained: TrainedClassifier, temperature: float) -> None:
        super().__init__()
        self.network, self.temperature, size = trained.network, temperature, trained.size
        fixed_size = self.network.fixed_size if isinstance(self.network, Timm) else None
        self.resizes = fixed_size not in (None, (size, size))
        if fixed_size and self.resizes:
            # `Timm`'s resizing as two matrix products. Few runtimes have an antialiased Resize.
            identity = torch.eye(size)[None, None]
            self.rows, self.columns = (
                F.interpolate(identity, (size, length), mode="bicubic", antialias=True)[0, 0]
                for length in fixed_size
            )

    def forward(self, images: Tensor) -> Tensor:
        if self.resizes:
            images = ((images @ self.columns).mT @ self.rows).mT
        return get_logits(self.network(images)) / self.temperature


def trace_network(network: nn.Module, size: int, is_batched: bool) -> onnx.ModelProto:
    """Return a model from `input`, (batch, 3, size, size) in [0, 1], to `output`.

    Unless `is_batched`, or if the network's code fixes its batch size, the batch size is 1.
    """
    try:
        with _silence_exporter():
            program = torch.onnx.export(
                network,
                (torch.zeros(1 + is_batched, 3, size, size),),
                input_names=["input"],
                output_names=["output"],
                opset_version=OPSET,
                dynamo=True,
                dynamic_shapes=[{0: "batch"}] if is_batched else None,
                custom_translation_table={torch.ops.aten.gelu.default: _translate_gelu},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        if not is_batched:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UserError(f"torch cannot export this network: {cause}") from error
        model = trace_network(network, size, is_batched=False)
        log.warning("This network's code fixes its batch size, so the file takes one image a call.")
        return model
    assert program is not None
    if not is_batched:  # OpenCV fails on a convolution of a constant, which torch leaves if large
        optimizer.optimize(
            program.model, input_size_limit=MAX_FOLDED_SIZE, output_size_limit=MAX_FOLDED_SIZE
        )
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # tracebacks, with the paths of the machine that exported it
    return model


@contextmanager
def _silence_exporter() -> Iterator[None]:
    with set_log_level("torch", logging.CRITICAL), warnings.catch_warnings(action="ignore"):
        yield


def _translate_gelu(x: Any, approximate: str = "none") -> Any:
    """GELU, in the order of operations that onnxruntime fuses into one kernel. torch's is not."""
    op: Any = opset18  # whose annotations reject Python scalars
    if approximate == "tanh":
        cubic = op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715))
        sigmoid = op.Tanh(op.Mul(cubic, (2 / np.pi) ** 0.5))
    else:
        sigmoid = op.Erf(op.Div(x, 2**0.5))
    return op.Mul(op.Mul(x, op.Add(sigmoid, 1.0)), 0.5)


def is_batched(model: onnx.ModelProto) -> bool:
    return model.graph.input[0].type.tensor_type.shape.dim[0].dim_value != 1


def create_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def create_framing_session(framing: Framing) -> onnxruntime.InferenceSession:
    graph, opsets = build_framing_graph(framing), [onnx.helper.make_opsetid("", OPSET)]
    return create_session(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10))


def add_framing_and_classes(model: onnx.ModelProto, trained: TrainedClassifier) -> None:
    """Make a traced network take uint8 `images`, and return `class`, `probabilities`, `logits`."""
    graph, has_batches = model.graph, is_batched(model)
    preprocessing, postprocessing = (
        build_framing_graph(trained.framing),
        _build_output_graph(trained),
    )
    onnx.compose.add_prefix_graph(graph, "network_", inplace=True)
    nodes = [*preprocessing.node, *graph.node, *postprocessing.node]
    for field in ("node", "input", "output"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.input.extend(preprocessing.input)
    graph.output.extend(postprocessing.output)
    graph.initializer.extend([*preprocessing.initializer, *postprocessing.initializer])
    if not has_batches:
        for value in (*graph.input, *graph.output):
            value.type.tensor_type.shape.dim[0].dim_value = 1


def rename_interface(model: onnx.ModelProto) -> None:
    """Name a traced network's input `images` and its output `logits`."""
    graph = model.graph
    onnx.compose.add_prefix_graph(graph, "network_", inplace=True)  # frees those two names
    names = {"network_input": "images", "network_output": "logits"}
    for node in graph.node:
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)


def build_framing_graph(framing: Framing) -> onnx.GraphProto:
    """Return `Framing.apply` as a graph, whose output is (batch, 3, size, size) in [0, 1]."""
    if (resampling := RESAMPLING.get(framing.interpolation or "bilinear")) is None:
        raise UserError(
            f"ONNX does not support interpolation={framing.interpolation!r}. With --plain, the "
            "file leaves resizing to its caller."
        )
    size, rounding = framing.size, "rounded = Round(half)"
    if framing.crop_mode:
        rounding = """
            nearest = Round(half)
            floor = Floor(half)
            zero = Constant<value_float=0.0>()
            is_padded = Greater(half, zero)
            rounded = Where(is_padded, floor, nearest)"""
    padding = "framed = Pad(resized, pads, , axes)  # a negative margin crops"
    if framing.fill:
        padding = f"""
            fill = Constant<value_floats={[float(value) for value in framing.fill]}>()
            values = Cast<to=1>(resized)
            centred = Sub(values, fill)
            padded = Pad(centred, pads, , axes)
            framed = Add(padded, fill)"""
    return onnx.parser.parse_graph(f"""
        framing (uint8[batch, height, width, 3] images)
            => (float[batch, 3, {size}, {size}] network_input)
        <int64[2] square = {{{size}, {size}}}, int64[2] axes = {{1, 2}},
         float two = {{2}}, float white = {{255}}>
        {{
            shape = Shape<start=1, end=3>(images)
            {_format_resized_shape(framing)}
            resized = Resize<{resampling}, axes=[1, 2]>(images, , , scaled)
            margins = Sub(square, scaled)
            real = Cast<to=1>(margins)
            half = Div(real, two)
            {rounding}
            before = Cast<to=7>(rounded)
            after = Sub(margins, before)
            pads = Concat<axis=0>(before, after)
            {padding}
            planes = Transpose<perm=[0, 3, 1, 2]>(framed)
            floats = Cast<to=1>(planes)
            network_input = Div(floats, white)
        }}""")


def _format_resized_shape(framing: Framing) -> str:
    """Return `Framing.get_resized_size` in ONNX's text format, from `shape` to `scaled`."""
    side, is_border = min(framing.get_resized_size(1, 1)), framing.crop_mode == "border"
    if framing.crop_mode == "squash" or not (framing.pad or framing.crop):
        return f"scaled = Constant<value_ints=[{side}, {side}]>()"
    division = """
            product = Mul(shape, side)
            quotient = Div(product, fitted)"""
    if is_border:  # in float64, which rounds as Python does
        division = """
            side_length = Cast<to=11>(side)
            longest = Cast<to=11>(fitted)
            lengths = Cast<to=11>(shape)
            ratio = Div(longest, side_length)
            exact = Div(lengths, ratio)
            integral = Round(exact)
            quotient = Cast<to=7>(integral)"""
    return f"""
            side = Constant<value_int={side}>()
            fitted = Reduce{"Max" if framing.pad or is_border else "Min"}(shape){division}
            one = Constant<value_int=1>()
            scaled = Max(quotient, one)"""


def _build_output_graph(trained: TrainedClassifier) -> onnx.GraphProto:
    score_type = f"float[batch, {len(trained.classes)}]"
    graph = onnx.parser.parse_graph(f"""
        naming ({score_type} network_output)
            => (string[batch] class, {score_type} probabilities, {score_type} logits)
        {{
            logits = Identity(network_output)
            temperature = Constant<value_float={float(trained.temperature)}>()
            calibrated = Div(logits, temperature)
            probabilities = Softmax(calibrated)
            label = ArgMax<axis=1, keepdims=0>(logits)
            class = Gather(names, label)
        }}""")
    names = np.array(trained.classes, object)
    graph.initializer.append(onnx.numpy_helper.from_array(names, "names"))
    return graph

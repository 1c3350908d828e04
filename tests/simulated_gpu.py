"""A CUDA device simulated on the CPU, which enforces the rules that CPU runs cannot check.

A tensor is on the device if its storage is marked. As on a GPU, it cannot be combined with a host
tensor or read by NumPy, a synchronisation fails during a graph's capture, and a replay repeats the
captured operations without their Python code. The kernels, their rounding and their speed are the
CPU's. Backward passes and torch's own composite functions run unchecked.
"""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = torch.device("cuda:0")
HOST = torch.device("cpu")
# Functions that accept arguments on both devices, and whose result is on that of the first.
MIXED_FUNCTIONS = {"copy_", "__set__", "expand_as", "view_as", "reshape_as", "__getitem__"}
MIXED_FUNCTIONS |= {"_has_compatible_shallow_copy_type", "__setitem__"}
MATRIX_PRODUCTS = {"matmul", "mm", "bmm", "einsum"}
SYNCHRONISING_FUNCTIONS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}
SYNCHRONISING_FUNCTIONS |= {"nonzero", "unique", "bincount", "masked_select", "equal", "allclose"}


def list_tensors(values):
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in list_tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def is_on_device(tensor):
    return not torch.nn.parameter.is_lazy(tensor) and hasattr(tensor.untyped_storage(), "on_gpu")


def mark_tensors(values):
    for tensor in list_tensors(values):
        if not torch.nn.parameter.is_lazy(tensor):
            tensor.untyped_storage().on_gpu = True
    return values


def is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class SimulatedGpu(TorchFunctionMode):
    rejects_synchronisation = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        tensors = list_tensors([*args, *kwargs.values()])
        has_device_input = any(map(is_on_device, tensors))
        if name == "__get__" and has_device_input:
            properties = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
            if (key := getattr(function.__self__, "__name__", "")) in properties:
                return properties[key]
        if name in ("to", "cuda", "cpu", "type_as"):
            return self.move_tensor(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0]
        if kwargs.get("device") is not None and name != "_parse_to":
            return self.create_tensor(function, args, kwargs)
        if not has_device_input:
            return function(*args, **kwargs)
        self.check_call(name, args, tensors, kwargs)
        result = function(*args, **kwargs)
        return (
            result
            if name in MIXED_FUNCTIONS and not is_on_device(args[0])
            else mark_tensors(result)
        )

    def check_call(self, name, args, tensors, kwargs):
        """Raise what CUDA would for a call with at least one tensor on the device."""
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} on cuda:0 got a CPU generator")
        if name in MATRIX_PRODUCTS and not tensors[0].is_floating_point():
            raise RuntimeError(f"{name} on cuda:0 is not implemented for {tensors[0].dtype}")
        has_host_input = any(x.ndim and not is_on_device(x) for x in tensors)
        if name in ("__getitem__", "__setitem__"):
            if not is_on_device(args[0]) and any(
                x.ndim for x in list_tensors(args[1]) if is_on_device(x)
            ):
                raise RuntimeError("indices on cuda:0 cannot index a tensor on the CPU")
            has_mask = any(x.dtype == torch.bool for x in list_tensors(args[1]))
            fills_scalar = name == "__setitem__" and not isinstance(args[2], Tensor)
            if has_host_input or isinstance(args[1], list) or (has_mask and not fills_scalar):
                self.synchronise(name)
        elif has_host_input and name not in MIXED_FUNCTIONS:
            raise RuntimeError(f"{name} got tensors on two devices, cuda:0 and cpu")
        elif name in SYNCHRONISING_FUNCTIONS:
            self.synchronise(name)

    def move_tensor(self, name, tensor, *args, **kwargs):
        if name in ("cuda", "cpu"):
            args = (name,)
        elif args and isinstance(args[0], Tensor):
            args = (DEVICE if is_on_device(args[0]) else HOST, args[0].dtype)
        copies = kwargs.pop("copy", False)
        device, dtype, is_asynchronous, layout = torch._C._nn._parse_to(*args, **kwargs)
        to_device = is_on_device(tensor) if device is None else is_cuda(device)
        is_transfer = to_device != is_on_device(tensor)
        if is_transfer and not is_asynchronous:
            self.synchronise(name)
        result = tensor.to(
            device=device if device and device.type == "meta" else None,
            dtype=dtype,
            copy=copies or is_transfer,
            memory_format=layout or torch.preserve_format,
        )
        return mark_tensors(result) if to_device else result

    def create_tensor(self, function, args, kwargs):
        if not is_cuda(kwargs["device"]):
            return function(*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{function.__name__} on cuda:0 got a CPU generator")
        result = function(*args, **kwargs | {"device": HOST})
        if function.__name__ in ("tensor", "as_tensor", "new_tensor"):
            return self.move_tensor("cuda", result)
        return mark_tensors(result)

    def synchronise(self, name="synchronize"):
        if self.rejects_synchronisation:
            raise RuntimeError(f"{name} synchronises the device")

    def set_sync_debug_mode(self, mode):
        self.rejects_synchronisation = mode == "error"

    @contextmanager
    def capture_graph(self, graph, stream=None):
        with mock.patch.object(self, "rejects_synchronisation", True), graph:
            yield


class SimulatedGraph(TorchDispatchMode):
    """Capturing runs the operations, so the first replay has nothing to do."""

    def __init__(self):
        super().__init__()
        self.calls, self.replay_count = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation.namespace == "aten" and not operation.is_view:
            self.calls.append((operation, args, kwargs or {}, list_tensors(result)))
        return result

    def replay(self):
        self.replay_count += 1
        with torch._C.DisableTorchFunction(), torch.no_grad(), AUTOCAST("cpu", enabled=False):
            for operation, args, kwargs, outputs in self.calls * (self.replay_count > 1):
                results = list_tensors(operation(*args, **kwargs))
                for output, result in zip(outputs, results, strict=True):
                    output.copy_(result)


AUTOCAST = torch.autocast


class SimulatedAutocast(AUTOCAST):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


@contextmanager
def simulate_gpu():
    """Make `cuda:0` available in this thread."""
    gpu = SimulatedGpu()
    stream = SimpleNamespace(wait_stream=lambda _: None)
    properties = SimpleNamespace(uuid="simulated", total_memory=2**40)
    constants = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": False,  # which many CPUs emulate eight times slower
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "get_arch_list": [],
        "get_device_name": "Simulated GPU",
        "get_device_properties": properties,
        "Stream": stream,
        "current_stream": stream,
        "stream": nullcontext(),
    }
    replacements = {name: lambda *_, x=x, **__: x for name, x in constants.items()} | {
        "synchronize": lambda *_: gpu.synchronise(),
        "set_sync_debug_mode": gpu.set_sync_debug_mode,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "CUDAGraph": SimulatedGraph,
        "graph": gpu.capture_graph,
    }
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **replacements))
        stack.enter_context(
            mock.patch.multiple(
                torch,
                autocast=SimulatedAutocast,
                is_autocast_enabled=lambda *_: is_enabled("cpu"),
                get_autocast_dtype=lambda _: get_dtype("cpu"),
            )
        )
        stack.enter_context(mock.patch("torch.accelerator.current_accelerator", return_value=None))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "'pin_memory' argument is set")
        stack.enter_context(gpu)
        yield

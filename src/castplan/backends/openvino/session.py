"""Runs an OpenVINO model on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy

from ...base.errors import CastplanError
from ...base.openvino_import import import_openvino
from ...worker.session import BaseSession, Input, Options

openvino = import_openvino()

_CAPABILITIES = {"BF16": "bfloat16", "FP16": "float16"}


class Session(BaseSession):
    def __init__(self, path: Path, options: Options) -> None:
        self._core = openvino.Core()
        try:
            self._compiled = self._core.compile_model(path, "CPU", dict(options.get("load_options", {})))
        except RuntimeError as error:
            if not path.with_suffix(".bin").is_file():
                raise CastplanError(
                    f"Cannot load {path.name}: its weights, {path.with_suffix('.bin').name}, are not beside it."
                ) from error
            raise _in_one_line(error) from error
        self._request = self._compiled.create_infer_request()
        self.has_state = bool(self._request.query_state())

    def inputs(self) -> list[Input]:
        return [(_name_of(port), _dtype_of(port), False) for port in self._compiled.inputs]

    def shapes(self) -> list[list[int | None]]:
        shapes = (port.partial_shape for port in self._compiled.inputs)
        return [[size.get_length() if size.is_static else None for size in shape] for shape in shapes]

    def reset(self) -> None:
        self._request.reset_state()

    def low_arithmetic(self) -> list[str]:
        # OpenVINO also lists BF16 for a CPU on which it only emulates it, and there its default is FP32.
        if self._core.get_property("CPU", "INFERENCE_PRECISION_HINT") == openvino.Type.f32:
            return []
        found = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return [dtype for capability, dtype in _CAPABILITIES.items() if capability in found]

    def bind(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
        return partial(self._request.infer, self._tensors(args), share_outputs=True)

    def run(self, *call: Any) -> dict[str, Any]:
        _, args, _ = call
        try:
            # On a single thread, infer() would swallow a failure and leave the last outputs in place.
            self._request.start_async(self._tensors(args))
            self._request.wait()
        except RuntimeError as error:
            self._request = self._compiled.create_infer_request()  # One that failed may keep the failed sizes.
            raise _in_one_line(error) from error
        outputs = enumerate(zip(self._compiled.outputs, self._request.output_tensors, strict=True))
        return {_name_of(port) or f"output_{number}": _as_array(tensor) for number, (port, tensor) in outputs}

    def _tensors(self, arrays: Sequence[Any]) -> list[Any]:
        return [_as_tensor(array) for _, array in zip(self._compiled.inputs, arrays, strict=True)]


def _name_of(port: Any) -> str:
    return port.get_any_name() if port.get_names() else ""


def _dtype_of(port: Any) -> str:
    return "bfloat16" if port.element_type == openvino.Type.bf16 else port.element_type.to_dtype().name


def _as_tensor(array: numpy.ndarray) -> Any:
    if array.dtype.name != "bfloat16":
        return openvino.Tensor(array)
    tensor = openvino.Tensor(openvino.Type.bf16, array.shape)
    tensor.data.view(numpy.int16)[...] = array.view(numpy.int16)
    return tensor


def _as_array(tensor: Any) -> numpy.ndarray:
    if tensor.element_type != openvino.Type.bf16:
        return tensor.data.copy()
    import ml_dtypes  # NumPy has no bfloat16 of its own.

    return tensor.data.view(ml_dtypes.bfloat16).copy()


def _in_one_line(error: RuntimeError) -> RuntimeError:
    """OpenVINO starts with places in its own source, and gives the cause after them."""
    lines = [line for line in str(error).splitlines() if not line.startswith("Exception from")]
    return RuntimeError(" ".join(" ".join(lines).split()))

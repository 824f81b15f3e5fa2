"""The files that people would ship without castplan, each from its own tool with its usual settings."""

import copy
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime
import openvino
import torch

from benchmarks.models import Batch, FirstOutput
from benchmarks.results import cpu_features, has_bfloat16
from benchmarks.timing import timed

Inputs = tuple[torch.Tensor, ...]
Run = Callable[[Inputs], Any]  # It gives the first output, as a tensor or an array.


class Rival(NamedTuple):
    target: str
    run: Run
    bytes: int
    has_integers: bool = False


def opened(target: str, path: Path, has_integers: bool = False, **load_options: str) -> Rival:
    """With the runtime's stock loader."""
    parts = (path.with_suffix(".bin"),) if target == "openvino" else (path, path.with_name(f"{path.name}.data"))
    size = sum(part.stat().st_size for part in parts if part.exists())
    if target == "openvino":
        request = openvino.compile_model(path, "CPU", load_options).create_infer_request()
        return Rival(target, lambda inputs: request.infer(_arrays(inputs), share_outputs=True)[0], size, has_integers)
    if target == "onnxruntime":
        session = onnxruntime.InferenceSession(path)
        names = [port.name for port in session.get_inputs()]

        def run(inputs: Inputs) -> Any:
            return session.run(None, dict(zip(names, _arrays(inputs), strict=True)))[0]

        return Rival(target, run, size, has_integers)
    module = torch.jit.load(path) if target == "native" else torch._inductor.aoti_load_package(str(path))
    return Rival(target, partial(_first_output, module, torch.float32), size)


def exported(model: FirstOutput, batch: Batch) -> torch.export.ExportedProgram:
    """With every size free that the model allows. A batch of one is doubled, since export would fix that size."""
    example = tuple(torch.cat([tensor] * 2) if len(tensor) == 1 else tensor.clone() for tensor in batch.values())
    sizes = tuple(dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO) for tensor in example)
    return torch.export.export(model, example, dynamic_shapes=(sizes,))


def plain_export(model: FirstOutput, batch: Batch, folder: Path) -> dict[str, float]:
    """Writes `fp32.onnx` and `default.xml` with no check. Gives the seconds for each runtime, up to a loaded file."""

    def to_onnx() -> None:
        program = exported(model, {name: tensor[:1] for name, tensor in batch.items()})
        torch.onnx.export(program, f=folder / "fp32.onnx", input_names=model.names, verbose=False)

    def to_openvino() -> None:
        openvino.save_model(openvino.convert_model(folder / "fp32.onnx"), folder / "default.xml")
        openvino.compile_model(folder / "default.xml", "CPU")

    torch.onnx.export(torch.nn.Linear(8, 8), (torch.randn(2, 8),), verbose=False)  # This pays for the imports.
    exporting = timed(to_onnx)[1]
    loading = timed(partial(onnxruntime.InferenceSession, folder / "fp32.onnx"))[1]
    return {"onnxruntime": exporting + loading, "openvino": exporting + timed(to_openvino)[1]}


class Peers:
    """One model's. A file that is already in the folder is not made again."""

    def __init__(self, model: FirstOutput, samples: list[Batch], folder: Path) -> None:
        self.model, self.samples, self.folder = model, samples, folder
        self.failures: dict[str, str] = {}
        self._feeds = [{name: tensor.numpy() for name, tensor in batch.items()} for batch in samples]
        self._is_transformer = "input_ids" in model.names

    def of(self, target: str, batch: Batch) -> dict[str, Rival]:
        if target in ("native", "aoti"):
            return self._in_torch() if target == "native" else self._compiled(batch)
        self.plain_seconds()
        if target == "onnxruntime":
            floats = {"ONNX Runtime FP32": opened(target, self.folder / "fp32.onnx")}
            tools = {"`quantize_dynamic`": self._quantize_dynamic, "`quantize_static`": self._quantize_static}
        else:
            # OpenVINO fuses different patterns in what its two frontends give, so both compete.
            floats = {
                "OpenVINO FP32": opened(target, self._made("fp32.xml", self._in_fp32), INFERENCE_PRECISION_HINT="f32"),
                "OpenVINO's default": opened(target, self.folder / "default.xml"),
                "OpenVINO's default, from torch": opened(target, self._made("from-torch.xml", self._from_torch)),
            }
            tools = {"NNCF's `quantize`": self._nncf_quantize, "NNCF's `compress_weights`": self._nncf_compress}
        return floats | self._int8(target, tools)

    def _int8(self, target: str, tools: dict[str, Callable[[Path], None]]) -> dict[str, Rival]:
        """A tool that fails on the model is left out, and the report names it."""
        rivals = {}
        for name, write in tools.items():
            try:
                path = self._made(write.__name__ + (".xml" if target == "openvino" else ".onnx"), write)
                rivals[name] = opened(target, path, has_integers=True)
            except ImportError:
                raise
            except Exception as error:
                self.failures[name] = " ".join(str(error).split())[:200]
        return rivals

    def _made(self, name: str, write: Callable[[Path], object]) -> Path:
        if not (path := self.folder / name).exists():
            write(path)
        return path

    def plain_seconds(self) -> dict[str, float]:
        def export(path: Path) -> None:
            path.write_text(json.dumps(plain_export(self.model, self.samples[0], self.folder)))

        return json.loads(self._made("plain-export.json", export).read_text())

    def _in_torch(self) -> dict[str, Rival]:
        size = sum(weight.nbytes for weight in self.model.parameters())
        in_fp32 = partial(_first_output, self.model, torch.float32)
        rivals = {"torch FP32": Rival("native", in_fp32, size)}
        for dtype in fast_low_dtypes():
            in_low = partial(_first_output, copy.deepcopy(self.model).to(dtype), dtype)
            rivals[f"`.to({dtype})`"] = Rival("native", in_low, size // 2)
            rivals[f"autocast in `{dtype}`"] = Rival("native", torch.autocast("cpu", dtype)(in_fp32), size)
        return rivals

    def _compiled(self, batch: Batch) -> dict[str, Rival]:
        """Inductor lays the weights out for the example's sizes, so each batch size has packages of its own."""

        def package(dtype: torch.dtype, path: Path) -> None:
            example = dict(zip(batch, _cast(tuple(batch.values()), dtype), strict=True))
            program, settings = exported(copy.deepcopy(self.model).to(dtype), example), {"freezing": True}
            torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=settings)

        rivals, rows = {}, len(batch[self.model.names[0]])
        for dtype in (torch.float32, *fast_low_dtypes()):
            path = self._made(f"{dtype}-{rows}.pt2", partial(package, dtype))
            run = partial(_first_output, torch._inductor.aoti_load_package(str(path)), dtype)
            name = "AOTInductor FP32" if dtype == torch.float32 else f"AOTInductor in `{dtype}`"
            rivals[name] = Rival("aoti", run, path.stat().st_size)
        return rivals

    def _in_fp32(self, path: Path) -> None:
        openvino.save_model(openvino.convert_model(self.folder / "fp32.onnx"), path, compress_to_fp16=False)

    def _from_torch(self, path: Path) -> None:
        openvino.save_model(openvino.convert_model(exported(self.model, self.samples[0])), path)

    def _nncf_quantize(self, path: Path) -> None:
        import nncf

        kind = nncf.ModelType.TRANSFORMER if self._is_transformer else None
        model, dataset = openvino.Core().read_model(self.folder / "fp32.xml"), nncf.Dataset(self._feeds)
        openvino.save_model(nncf.quantize(model, dataset, model_type=kind, subset_size=len(self._feeds)), path)

    def _nncf_compress(self, path: Path) -> None:
        import nncf

        openvino.save_model(nncf.compress_weights(openvino.Core().read_model(self.folder / "fp32.xml")), path)

    def _quantize_dynamic(self, path: Path) -> None:
        from onnxruntime import quantization

        quantization.quantize_dynamic(self._made("bare.onnx", self._without_shapes), path, **_byte_options())

    def _quantize_static(self, path: Path) -> None:
        from onnxruntime import quantization

        feeds = iter(self._feeds)

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> Any:
                return next(feeds, None)

        # With every op quantised, a transformer's masks ruin its result.
        options = _byte_options() | {"op_types_to_quantize": ["MatMul", "Gemm"] if self._is_transformer else None}
        source, unsigned = self._made("bare.onnx", self._without_shapes), quantization.QuantType.QUInt8
        quantization.quantize_static(source, path, Reader(), activation_type=unsigned, **options)

    def _without_shapes(self, path: Path) -> None:
        """The quantiser transposes some weights, and then fails on the shapes that the exporter had noted for them."""
        model = onnx.load(self.folder / "fp32.onnx")
        del model.graph.value_info[:]
        onnx.save(model, path)


def _byte_options() -> dict[str, Any]:
    """ONNX Runtime's manual advises seven bits for x86 without VNNI."""
    return {"per_channel": True, "reduce_range": not any("vnni" in feature for feature in cpu_features())}


def fast_low_dtypes() -> list[torch.dtype]:
    """Without their arithmetic, torch runs low dtypes many times more slowly than FP32, so they are no rivals."""
    has_float16 = {"avx512_fp16", "asimdhp"}.intersection(cpu_features())
    return [dtype for dtype, is_fast in ((torch.bfloat16, has_bfloat16()), (torch.float16, has_float16)) if is_fast]


def _first_output(module: Callable[..., Any], dtype: torch.dtype, inputs: Inputs) -> torch.Tensor:
    return next(iter(module(*_cast(inputs, dtype)).values()))


def _cast(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return tuple(tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in inputs)


def _arrays(inputs: Inputs) -> list[Any]:
    return [tensor.numpy() for tensor in inputs]

"""The float and int8 files that people would ship without castplan, each from its own tool with its usual settings."""

import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

os.environ["NNCF_CI"] = "1"  # With this and the next line, neither tool reports its use over the network.
sys.modules["openvino_telemetry"] = None


class File(NamedTuple):
    target: str
    path: Path
    is_int8: bool = False
    load_options: dict | None = None


def float_peers(case, folder):
    """With the seconds that a plain export takes for each runtime, up to a loaded file."""
    import onnxruntime
    import openvino

    example = tuple(torch.cat([tensor[:1]] * 2) for tensor in case.samples[0])
    sizes = tuple(dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO) for tensor in example)
    start = time.perf_counter()
    program = torch.export.export(case.model, example, dynamic_shapes=(sizes,))
    torch.onnx.export(program, f=folder / "fp32.onnx", input_names=case.model.names, external_data=False, verbose=False)
    exported = time.perf_counter()
    onnxruntime.InferenceSession(folder / "fp32.onnx")
    in_onnx_runtime = time.perf_counter()
    openvino.save_model(converted := openvino.convert_model(folder / "fp32.onnx"), folder / "default.xml")
    openvino.compile_model(folder / "default.xml", "CPU")
    seconds = {
        "onnxruntime": in_onnx_runtime - start,
        "openvino": exported - start + time.perf_counter() - in_onnx_runtime,
    }
    openvino.save_model(converted, folder / "fp32.xml", compress_to_fp16=False)
    openvino.save_model(openvino.convert_model(program), folder / "from-torch.xml")
    files = {
        "ONNX Runtime FP32": File("onnxruntime", folder / "fp32.onnx"),
        "OpenVINO FP32": File("openvino", folder / "fp32.xml", load_options={"INFERENCE_PRECISION_HINT": "f32"}),
        "OpenVINO default": File("openvino", folder / "default.xml"),
        "OpenVINO default, from torch": File("openvino", folder / "from-torch.xml"),
    }
    return files, seconds


def int8_peers(case, folder):
    """A tool that fails on the model is left out, and named."""
    feeds = [dict(zip(case.model.names, (tensor.numpy() for tensor in batch), strict=True)) for batch in case.samples]
    files = {}
    for name, target, write in (
        ("NNCF quantize", "openvino", _nncf_quantize),
        ("NNCF compress_weights", "openvino", _nncf_compress_weights),
        ("quantize_dynamic", "onnxruntime", _quantize_dynamic),
        ("quantize_static", "onnxruntime", _quantize_static),
    ):
        path = folder / (name.replace(" ", "-") + (".xml" if target == "openvino" else ".onnx"))
        try:
            write(folder, path, feeds)
            files[name] = File(target, path, is_int8=True)
        except Exception as error:
            print(f"{name} fails on this model: {str(error)[:200]}", flush=True)
    return files


def _nncf_quantize(folder, path, feeds):
    import nncf
    import openvino

    kind = nncf.ModelType.TRANSFORMER if "input_ids" in feeds[0] else None
    model = openvino.Core().read_model(folder / "fp32.xml")
    openvino.save_model(nncf.quantize(model, nncf.Dataset(feeds), model_type=kind, subset_size=len(feeds)), path)


def _nncf_compress_weights(folder, path, feeds):
    import nncf
    import openvino

    openvino.save_model(nncf.compress_weights(openvino.Core().read_model(folder / "fp32.xml")), path)


def _quantize_dynamic(folder, path, feeds):
    from onnxruntime import quantization

    quantization.quantize_dynamic(_without_shapes(folder), path, per_channel=True, reduce_range=_needs_seven_bits())


def _quantize_static(folder, path, feeds):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self):
            return next(self.remaining, None)

    # With every op quantised, a transformer's masks ruin its result.
    ops = ["MatMul", "Gemm"] if "input_ids" in feeds[0] else None
    options = {"per_channel": True, "reduce_range": _needs_seven_bits(), "op_types_to_quantize": ops}
    quantization.quantize_static(
        _without_shapes(folder), path, Reader(), activation_type=quantization.QuantType.QUInt8, **options
    )


def _without_shapes(folder):
    """The quantiser transposes some weights, and then fails on the shapes that the exporter had noted for them."""
    import onnx

    path = folder / "bare.onnx"
    if not path.exists():
        model = onnx.load(folder / "fp32.onnx")
        del model.graph.value_info[:]
        onnx.save(model, path)
    return path


def _needs_seven_bits():
    """ONNX Runtime's manual advises that for x86 without VNNI."""
    return "vnni" not in Path("/proc/cpuinfo").read_text()

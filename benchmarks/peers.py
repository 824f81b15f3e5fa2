"""The files that people would ship without castplan, each written by its own stock tool at its best settings."""

import copy
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from real_inputs import Logits

sys.modules["openvino_telemetry"] = None  # Otherwise OpenVINO's converter reports its use over the network.


class Peer(NamedTuple):
    path: Path
    runtime: str  # The name of the runtime in castplan's table, whose worker loads the file.
    load_options: dict
    input_dtype: torch.dtype = torch.float32


def exported(model, example):
    """With every size free that the model allows, since a peer must take the unseen inputs too."""
    sizes = tuple(dict.fromkeys(range(each.dim()), torch.export.Dim.AUTO) for each in example.values())
    inputs = tuple(each.clone() for each in example.values())
    return torch.export.export(Logits(model, list(example)).eval(), (*inputs,), dynamic_shapes=(sizes,))


def onnx_peers(model, example, folder):
    path = folder / "model.onnx"
    if not path.exists():
        torch.onnx.export(exported(model, example), f=path, input_names=list(example), verbose=False)
    return {"ONNX Runtime FP32": Peer(path, "onnxruntime.session", {})}


def openvino_peers(model, example, folder):
    """OpenVINO fuses different patterns in what its two frontends give, so both compete."""
    import openvino

    peers = {}
    sources = {"ONNX": lambda: folder / "model.onnx", "torch": lambda: exported(model, example)}
    for label, source in sources.items():
        default, fp32 = folder / f"{label}-default.xml", folder / f"{label}-fp32.xml"
        if not fp32.exists():
            converted = openvino.convert_model(source())
            openvino.save_model(converted, default)
            openvino.save_model(converted, fp32, compress_to_fp16=False)
        peers[f"OpenVINO default, from {label}"] = Peer(default, "openvino.session", {})
        peers[f"OpenVINO FP32, from {label}"] = Peer(fp32, "openvino.session", {"INFERENCE_PRECISION_HINT": "f32"})
    return peers


def aoti_peer(model, example, folder, dtype):
    """Inductor lays the weights out for the example's sizes, so each batch size gets a package of its own."""
    rows = len(next(iter(example.values())))
    path = folder / f"{dtype}-{rows}.pt2"
    if not path.exists():
        inputs = {name: each.to(dtype) if each.is_floating_point() else each for name, each in example.items()}
        program = exported(copy.deepcopy(model).to(dtype), inputs)
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs={"freezing": True})
    return Peer(path, "aoti.session", {}, dtype)

"""Stock loaders for each format, and a strict ONNX evaluator that shares nothing with castplan's."""

import numpy
import onnx
import onnx.reference
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

from castplan.base.openvino_import import import_openvino


def load(path, format=None):
    if format == "aoti":
        from torch._inductor import aoti_load_package

        return aoti_load_package(str(path))
    if path.suffix == ".xml":
        compiled = import_openvino().compile_model(path, "CPU")
        names = [port.get_any_name() for port in compiled.inputs]
        return called_like_torch(lambda _, feeds: run_and_wait(compiled, feeds), names)
    if path.suffix == ".so":
        import tvm.runtime.vm

        main = tvm.runtime.vm.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]
        return lambda *args: torch.tensor(main(*(tvm.runtime.tensor(x.numpy()) for x in args)).numpy())
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        return called_like_torch(session.run, [each.name for each in session.get_inputs()])
    return torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()


def run_and_wait(compiled, feeds):
    request = compiled.create_infer_request()
    request.start_async(feeds)
    request.wait()
    return [tensor.data.copy() for tensor in request.output_tensors]


def called_like_torch(run, names):
    def call(*args, **kwargs):
        feeds = dict(zip(names, filter(torch.is_tensor, tree_leaves(args)), strict=False)) | kwargs
        return [torch.from_numpy(numpy.array(x)) for x in run(None, {k: v.numpy() for k, v in feeds.items()})]

    return call


class MatMul(onnx.reference.op_run.OpRun):
    """NumPy's own float16 product gives the same, a hundred times more slowly."""

    def _run(self, a, b):
        wide = numpy.float32 if a.dtype == numpy.float16 else a.dtype
        return ((a.astype(wide) @ b.astype(wide)).astype(a.dtype),)


def load_strictly(path):
    """ONNX's reference evaluator keeps every value in its declared type."""
    model = onnx.load(path)
    evaluator = onnx.reference.ReferenceEvaluator(model, new_ops=[MatMul])
    return called_like_torch(evaluator.run, [each.name for each in model.graph.input])

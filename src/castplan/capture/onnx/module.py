"""An ONNX model as a torch module, which runs it in ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from torch import nn

from castplan._pickles import call_of, stored_as
from castplan.base.errors import CastplanError
from castplan.base.onnx_providers import CUDA, providers_for
from castplan.base.scratch import Scratch
from castplan.capture.onnx.calling import Calling, results_of
from castplan.onnxlib.cuda import load_cuda_libraries, no_cuda_provider
from castplan.onnxlib.files import write_model


class OnnxModule(nn.Module):
    """It takes tensors or arrays, by position or by name, and gives a dict of tensors by the outputs' names."""

    def __init__(
        self, model: ir.Model, calling: Calling, path: Path | None = None, options: Any = None, device: str = "cpu"
    ) -> None:
        """`path` is a file that already holds the model. `options` are ONNX Runtime's."""
        super().__init__()
        self.model, self.calling, self._path, self._options = model, calling, path, options
        self._device = device
        self._session: Any = None
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        feeds = dict(zip(self.calling.names, self.calling.feeds(self.calling.flatten(args, kwargs)), strict=True))
        session, names = self.session(), [value.name for value in self.model.graph.outputs]
        try:
            outputs = session.run(names, {name: value for name, value in feeds.items() if value is not None})
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise CastplanError(f"{self.calling.file} fails on these inputs ({_in_one_line(error)}).") from error
        return results_of(names, outputs)

    def session(self) -> Any:
        if self._session is None:
            if self._path is None:
                self._folder = Scratch()
                write_model(self.model, self._folder.path / "model.onnx")
            options = self._options or onnxruntime.SessionOptions()
            options.log_severity_level = 4  # Only fatal errors are logged.
            wants_cuda = self._device.startswith("cuda")
            if wants_cuda and not load_cuda_libraries():
                raise no_cuda_provider(self._device)
            try:
                session = onnxruntime.InferenceSession(
                    self._path or self._folder.path / "model.onnx", options, providers_for(self._device)
                )
            except Exception as error:  # ONNX Runtime's errors share no base class.
                raise CastplanError(
                    f"ONNX Runtime's {'CUDA' if wants_cuda else 'CPU'} provider cannot load {self.calling.file} "
                    f"({_in_one_line(error)}). It must have a kernel for every op and dtype in it."
                ) from error
            if wants_cuda and CUDA not in session.get_providers():  # It moves to the CPU if CUDA does not start.
                raise no_cuda_provider(self._device)
            self._session = session
        return self._session

    def __reduce__(self) -> Any:
        return call_of(_restored, ir.to_proto(self.model).SerializeToString(), self.calling.file, self.calling.names)


def module_for(model: ir.Model, file: str, names: Sequence[str], **options: Any) -> OnnxModule:
    return OnnxModule(model, Calling(file, [value for value in model.graph.inputs if value.name in names]), **options)


@stored_as("onnx module")
def _restored(data: bytes, file: str, names: Sequence[str]) -> OnnxModule:
    return module_for(ir.from_proto(onnx.load_from_string(data)), file, names)


def _in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())

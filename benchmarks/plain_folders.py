"""Runs a decoder's folder with its runtime alone, and the model in the same way, on tokens that are given."""

import inspect

import numpy
import torch

from castplan.base.generation import spans
from castplan.base.openvino_import import import_openvino


def steps_of(tokens, prompt):
    """The inputs for the prompt, and then for each other token."""
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    for start, end in spans(prompt, tokens.shape[1], quickly=False):
        mask = torch.ones_like(tokens[:, :end])
        yield {"input_ids": tokens[:, start:end], "attention_mask": mask, "position_ids": positions[:, start:end]}


@torch.no_grad()
def stepwise(model, tokens, prompt):
    """The logits by step, row and token."""
    cache, logits, takes = None, [], inspect.signature(model.forward).parameters
    for step in steps_of(tokens, prompt):
        given = {name: step[name] for name in step if name in takes}
        result = model(**given, **{"cache" if "cache" in takes else "past_key_values": cache}, use_cache=True)
        cache = result["cache" if "cache" in result else "past_key_values"]
        logits.append(result.logits[:, -1])
    return torch.stack(logits)


class PlainFolder:
    """One generation."""

    def __init__(self, path, load_options=None):
        self._known = {}
        if (path / "model.onnx").exists():
            import onnxruntime

            self._session = onnxruntime.InferenceSession(path / "model.onnx", providers=["CPUExecutionProvider"])
            self._run = self._in_onnx_runtime
        else:
            self._compiled = import_openvino().compile_model(path / "openvino_model.xml", "CPU", load_options or {})
            self._request, self._run = self._compiled.create_infer_request(), self._in_openvino

    def stepwise(self, tokens, prompt):
        return torch.stack([self.step(**step) for step in steps_of(tokens, prompt)])

    def step(self, **inputs):
        self._known |= {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}
        return torch.tensor(self._run(len(inputs["input_ids"]))[:, -1])

    def _in_onnx_runtime(self, rows):
        for slot in self._session.get_inputs():
            if slot.name not in self._known:
                heads, width = (size if isinstance(size, int) else 1 for size in slot.shape[1::2])
                dtype = numpy.float16 if "float16" in slot.type else numpy.float32
                self._known[slot.name] = numpy.zeros((rows, heads, 0, width), dtype)
        outputs = self._session.run(None, {slot.name: self._known[slot.name] for slot in self._session.get_inputs()})
        for slot, output in zip(self._session.get_outputs(), outputs, strict=True):
            self._known[slot.name.replace("present", "past_key_values")] = output
        return self._known["logits"]

    def _in_openvino(self, rows):
        self._known.setdefault("beam_idx", numpy.arange(rows, dtype=numpy.int32))
        self._request.start_async({port: self._known[port.any_name] for port in self._compiled.inputs})
        self._request.wait()  # Unlike infer(), this raises a failure on one thread too.
        return self._request.get_tensor("logits").data

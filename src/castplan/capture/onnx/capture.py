"""Reads an ONNX file into the plain form that the rest of the frontend works on, and fits the samples to it."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import onnx_ir as ir
from onnx_ir.passes import common as passes

from castplan.base.errors import CastplanError, first_few
from castplan.base.log import tolerating
from castplan.capture.onnx import kinds
from castplan.capture.onnx.describe import OP
from castplan.capture.onnx.module import OnnxModule, module_for
from castplan.capture.onnx.program import OnnxProgram
from castplan.capture.selecting import OutputChoice
from castplan.inputs.arrays import is_plain
from castplan.inputs.samples import Batch, each_fitted
from castplan.inputs.spool import Mapped
from castplan.metrics.outputs import named_outputs
from castplan.metrics.spectral import sounds_like_speech
from castplan.onnxlib.files import data_files, read_model, write_model
from castplan.onnxlib.interpreter import Interpreter
from castplan.onnxlib.kernels import Kernels, plain_options
from castplan.onnxlib.noise import draws_noise, with_fixed_noise
from castplan.programs.program import Captured

NOISE_NOTE = "The model draws random numbers. It is judged with the same fixed ones on both sides."
SPECTRAL_NOTE = (
    'The model synthesises sound, so the metric is "spectral": a shift of phase does not count. Pass metric="l2" to '
    "judge the waveform itself."
)
_NEW_SCAN = 9
_FIRST_WITH_FREE_WEIGHTS = 4  # Before this version of the format, each initializer had to be an input too.


def original(path: Path, first: Batch, device: str = "cpu") -> OnnxModule:
    """The user's own file in ONNX Runtime, with fixed noise. An input with a default is taken if `first` has it."""
    model = read_model(path)
    names = [str(port.name) for port in model.graph.inputs if not port.is_initializer() or port.name in first.kwargs]
    passes.InlinePass()(model)
    fixed = with_fixed_noise(model)
    unchanged = path if fixed is model else None
    return module_for(fixed, path.name, names, path=unchanged, options=plain_options(), device=device)


def optimised(path: Path, first: Batch, device: str) -> OnnxModule:
    """The file as a user would run it, for timing."""
    exact = original(path, first)
    return OnnxModule(exact.model, exact.calling, path, device=device)


def twin_with_fixed_noise(path: Path, folder: Path) -> Path:
    """A copy of the file with fixed noise, or the file itself if it draws no random numbers."""
    model = read_model(path)
    passes.InlinePass()(model)
    if not draws_noise(model):
        return path
    write_model(with_fixed_noise(model), folder / path.name)
    return folder / path.name


def synthesises_sound(module: OnnxModule, outputs: Any) -> bool:
    upsamples = any(node.op_type == "ConvTranspose" for node in module.model.graph.all_nodes())
    return upsamples and any(sounds_like_speech(leaf) for _, leaf in named_outputs(outputs))


def capture(path: Path, samples: Sequence[Batch], choice: OutputChoice | None) -> Captured:
    reference, model = original(path, samples[0]), read_model(path)
    has_scan = any(node.op_type == "Scan" for node in model.graph.all_nodes())
    if has_scan and model.opset_imports[""] < _NEW_SCAN:
        raise CastplanError(
            f"{path} has the Scan of opset 8, and castplan follows that of {_NEW_SCAN} and later. Raise it with "
            "onnx.version_converter.convert_version."
        )
    reference.session()
    batches = Mapped(lambda batch: reference.calling.flatten(*batch), samples)
    for _ in each_fitted(range(len(batches)), batches.__getitem__):
        pass  # A batch that does not fit should fail before the long steps.

    files = [path.absolute(), *data_files(model, path.absolute())]
    notes = _make_plain(model, reference.calling.names)
    if choice:
        _keep_chosen(choice, model, reference)
    kernels = Kernels(model.opset_imports)
    _learn_types(model, kernels, reference, batches)
    _give_signals_channels(model)
    program = OnnxProgram(model, reference, kernels, files)
    program.notes += [*notes, *([NOISE_NOTE] if draws_noise(model) else []), *_schema_notes(model)]
    is_speech = synthesises_sound(reference, next(each_fitted([batches[0]], program.reference)))
    return Captured(program, batches, batches[0], ("spectral", SPECTRAL_NOTE) if is_speech else None)


def _make_plain(model: ir.Model, given: Collection[str]) -> list[str]:
    """Sorts the model, inlines its functions and makes each constant an initializer in memory. It returns notes."""
    ir.external_data.load_to_model(model)
    passes.InlinePass()(model)
    model.graph.sort()
    defaults = [value for value in model.graph.inputs if value.is_initializer() and value.name not in given]
    for value in defaults:
        model.graph.inputs.remove(value)
    could_be_given = bool(defaults) and model.ir_version >= _FIRST_WITH_FREE_WEIGHTS
    model.ir_version = max(model.ir_version, _FIRST_WITH_FREE_WEIGHTS)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        assert value.const_value is not None
        # Decoding a tensor each time that it is read would take most of a trial.
        if is_plain(value.const_value.dtype.numpy()):
            value.const_value = ir.Tensor(numpy.asarray(value.const_value.numpy()), name=value.name)
        value.type = ir.TensorType(value.const_value.dtype)
    names = first_few([str(value.name) for value in defaults])
    note = f"No sample gives these inputs, which have defaults, so they became weights: {names}."
    return [note] if could_be_given else []


def _keep_chosen(choice: OutputChoice, model: ir.Model, reference: OnnxModule) -> None:
    kept = choice.kept_of({value.name: 0 for value in model.graph.outputs})
    choice.check()
    for graph in (model.graph, reference.model.graph):
        graph.outputs[:] = [value for value in graph.outputs if value.name in kept]
    passes.RemoveUnusedNodesPass()(model)


def _learn_types(model: ir.Model, kernels: Kernels, reference: OnnxModule, batches: Sequence[Any]) -> None:
    """Inference reaches the branches that no sample takes, and the samples reach past the ops that it does not know."""
    declared = {value: value.shape for value in (*model.graph.inputs, *model.graph.outputs)}
    with tolerating("The types of some values cannot be inferred.", Exception):
        passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for value, shape in declared.items():
        value.shape = shape
    untyped = {
        value.name: value
        for node in model.graph.all_nodes()
        for value in node.outputs
        if value.type is None and value.name
    }
    if not untyped:
        return

    def note(node: Any, inputs: Any, results: Mapping[ir.Value, Any]) -> None:
        for value, array in results.items():
            if value.type is None and isinstance(array, numpy.ndarray) and array.dtype == numpy.float32:
                value.type = untyped.get(str(value.name), value).type = ir.TensorType(ir.DataType.FLOAT)

    fixed = with_fixed_noise(model)
    calling = module_for(fixed, reference.calling.file, reference.calling.names).calling

    def run(inputs: Any) -> None:
        reference(*inputs)  # If the samples are to blame, this says so.
        Interpreter(kernels, note).run(fixed.graph, dict(zip(calling.inputs, calling.feeds(inputs), strict=True)))

    for _ in each_fitted(batches, run):
        pass


def _give_signals_channels(model: ir.Model) -> None:
    """torch's old exporter gives STFT a signal with no axis of channels, which only the checker refuses."""
    for node in [node for node in model.graph.all_nodes() if node.op_type == "STFT" and node.domain == ""]:
        signal = node.inputs[0]
        if signal is not None and signal.shape is not None and len(signal.shape) == 2:
            last = ir.node("Constant", [], {"value_ints": [-1]})
            widened = ir.node("Unsqueeze", [signal, last.outputs[0]])
            last.outputs[0].name = f"{node.outputs[0].name}/axis"
            widened.outputs[0].name = f"{node.outputs[0].name}/signal"
            widened.outputs[0].type = signal.type
            node.prepend([last, widened])
            node.replace_input_with(0, widened.outputs[0])


def _schema_notes(model: ir.Model) -> list[str]:
    planned = (node for node in model.graph.all_nodes() if OP in node.meta)
    unknown = sorted(
        {kinds.name_of(node) for node in planned if not kinds.has_schema(node, model.opset_imports[node.domain])}
    )
    return [f"These ops have no schema in ONNX, so they stay FP32: {', '.join(unknown)}."] if unknown else []

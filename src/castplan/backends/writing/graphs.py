"""The ONNX graphs of a generation, with Optimum's names."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from castplan.base.generation import ENCODER_MASK, HIDDEN_STATES, MASK, PAST, PRESENT, cache_names
from castplan.fx.generating import Generating
from castplan.fx.portable import Exportable
from castplan.programs.generation import CROSS, DECODER, ENCODER

# It takes an entry's name and source, and the inputs that hold a cache.
Build = Callable[[str, Exportable, Collection[int]], ir.Model]

_BATCH, _NEW, _OLD, _ALL = "batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"
_SOURCE = "encoder_sequence_length"


class Graphs(NamedTuple):
    decoder: ir.Model
    encoder: ir.Model | None
    cross: ir.Model | None


def graphs_of(source: Generating, build: Build) -> Graphs:
    def built(name: str) -> ir.Model:
        entry = source.entries[name]
        cache_inputs = [position for position, argument in enumerate(entry.interface.names) if argument.endswith("]")]
        return build(name, entry, cache_inputs)

    decoder = built(DECODER)
    encoder, cross = (built(ENCODER), built(CROSS)) if ENCODER in source.entries else (None, None)
    logits, *presents = decoder.graph.outputs
    others = len(decoder.graph.inputs) - len(presents) - (len(cross.graph.outputs) if cross else 0)
    plain, caches = decoder.graph.inputs[:others], decoder.graph.inputs[others:]
    for value in (*plain, logits):
        _declare(value, {0: _BATCH, 1: {MASK: _ALL, ENCODER_MASK: _SOURCE}.get(str(value.name), _NEW)})
    side = "decoder" if cross else ""
    _name_cache(caches[: len(presents)], PAST, side, _OLD)
    _name_cache(presents, PRESENT, side, _ALL)
    if encoder and cross:
        _name_cache(caches[len(presents) :], PAST, "encoder", _SOURCE)
        _name_cache(cross.graph.outputs, PRESENT, "encoder", _SOURCE)
        _declare(cross.graph.inputs[0], {0: _BATCH, 1: _SOURCE})
        is_text = encoder.graph.inputs[0].dtype == ir.DataType.INT64
        for value in (*encoder.graph.inputs, *encoder.graph.outputs):
            _declare(value, {0: _BATCH, 1: _SOURCE} if is_text else {0: _BATCH})
        decoder.graph.inputs[others:] = by_layer(caches)
    return Graphs(decoder, encoder, cross)


def by_layer(caches: Sequence[ir.Value]) -> list[ir.Value]:
    """Optimum passes a cache by position: for each layer, the decoder's own and then the encoder's."""
    return sorted(caches, key=lambda value: (int(str(value.name).split(".")[1]), str(value.name)))


def with_cross(decoder: ir.Model, cross: ir.Model) -> ir.Model:
    """A decoder that computes the keys and values of the encoder's result itself, and also gives them."""
    model, other = decoder.clone(), cross.clone().graph
    graph, (hidden,), made = model.graph, other.inputs, list(other.outputs)
    other.outputs.clear()
    other.inputs.clear()
    for name, weight in list(other.initializers.items()):
        del other.initializers[name]
        known = graph.initializers.get(name)
        if known is not None and is_same_weight(known, weight):
            weight.replace_all_uses_with(known)
        else:
            weight.name = name if known is None else f"cross/{name}"
            graph.register_initializer(weight)
    nodes = list(other)
    other.remove(nodes)
    for value in (value for node in nodes for value in node.outputs if value not in made):
        value.name, value.shape = f"cross/{value.name}", None  # Its sizes may have names that the decoder uses too.
    graph.insert_before(graph[0], nodes)

    given = {str(value.name).replace(PRESENT, PAST): value for value in made}
    for value in [value for value in graph.inputs if value.name in given]:
        value.replace_all_uses_with(given[str(value.name)])
        graph.inputs.remove(value)
    hidden.name = HIDDEN_STATES
    graph.inputs.insert(1, hidden)
    graph.outputs[1:] = by_layer([*graph.outputs[1:], *made])
    NameFixPass()(model)
    return model


def with_no_past(model: ir.Model) -> ir.Model:
    """Changes a decoder into one for the first step, whose cache is empty."""
    graph, tape = model.graph, ir.tape.Tape()
    rows = tape.op("Shape", [graph.inputs[0]], {"end": 1})
    for past in [value for value in graph.inputs if str(value.name).startswith(PAST)]:
        declared: Any = past.shape
        sizes = tape.op("Constant", [], {"value_ints": [declared[1], 0, declared[3]]})
        shape = tape.op("Concat", [rows, sizes], {"axis": 0})
        past.replace_all_uses_with(tape.op("ConstantOfShape", [shape], {"value": ir.tensor([0], past.dtype)}))
        graph.inputs.remove(past)
    graph.insert_before(graph[0], tape.nodes)
    NameFixPass()(model)
    return model


def with_any_empty_past(model: ir.Model) -> ir.Model:
    """Changes a decoder into one whose first, empty cache may have any heads. Optimum guesses them from the config."""
    graph = model.graph
    for past in [value for value in graph.inputs if str(value.name).startswith(PAST)]:
        declared: Any = past.shape
        readers, tape = list(past.uses()), ir.tape.Tape()
        shaped = tape.op("Reshape", [past, tape.op("Constant", [], {"value_ints": [0, declared[1], 0, declared[3]]})])
        shaped.type, shaped.shape = past.type, declared
        graph.insert_before(graph[0], tape.nodes)
        for reader, position in readers:
            reader.replace_input_with(position, shaped)
        past.shape = ir.Shape([declared[0], f"{past.name}_heads", declared[2], f"{past.name}_head_size"])
    NameFixPass()(model)
    return model


def is_same_weight(first: ir.Value, second: ir.Value) -> bool:
    """Entries share a weight under its name, but an exporter numbers its own constants."""
    one, other = first.const_value, second.const_value
    assert one is not None
    assert other is not None
    return (one.dtype, one.shape) == (other.dtype, other.shape) and (one is other or one.tobytes() == other.tobytes())


def _name_cache(values: Sequence[ir.Value], prefix: str, side: str, length: str) -> None:
    for value, name in zip(values, cache_names(prefix, len(values), side), strict=True):
        value.name = name
        _declare(value, {0: _BATCH, 2: length})


def _declare(value: ir.Value, names: dict[int, str]) -> None:
    """Optimum works out an output's sizes from those of the inputs that have the same names."""
    sizes = enumerate(value.shape or ())
    value.shape = ir.Shape([size if isinstance(size, int) else names.get(axis, size) for axis, size in sizes])

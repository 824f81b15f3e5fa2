"""Lets OpenVINO GenAI page a decoder's cache, where that changes no result.

Paging drops `attention_mask`, `beam_idx` and the state, makes each token a row of its own, and puts plain causal
attention in place of every mask. It fails if anything else reads those inputs, and GenAI's default then does without.
So a decoder that paging would change keeps its checks of them where they are.
"""

from collections.abc import Callable, Iterable
from typing import Any

from castplan.backends.openvino.index_checks import check_at
from castplan.backends.openvino.stateful import BEAMS
from castplan.backends.openvino.translate import source_of
from castplan.base.generation import MASK, TOKENS
from castplan.base.openvino_import import import_openvino

openvino = import_openvino()
ops = openvino.opset13

_ATTENTION = "ScaledDotProductAttention"
_COMPARISONS = ("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual")
_REPEATING_HEADS = ("Reshape", "Broadcast", "Unsqueeze")
_GUARD = "size_guard/"


def allow_paging(model: Any) -> bool:
    """Gives whether the decoder can be paged now. If so, `beam_idx` needs no other check."""
    inputs = {port.get_any_name(): port.get_node() for port in model.inputs}
    attentions = [layer for layer in model.get_ordered_ops() if layer.get_type_name() == _ATTENTION]
    if not attentions or not all(map(_is_causal_over_a_cache, attentions)):
        return False
    _count_rows_from(inputs[TOKENS], model)
    read = _behind(model.get_results(), _sources_once_paged)
    if any(layer.get_type_name() == "ReadValue" or layer.get_friendly_name() in (MASK, BEAMS) for layer in read):
        return False

    # The checks go on the way from the padding to the masks, and so disappear with what they check.
    for guarded in [layer for layer in model.get_ordered_ops() if _carries_guards(layer)]:
        one = ops.convert(guarded.input_value(1), inputs[MASK].get_element_type())
        guarded.output(0).replace(guarded.input_value(0))
        readers, checked = _readers_of_values(inputs[MASK]), ops.multiply(inputs[MASK], one)
        for port in readers:
            port.replace_source_output(checked.output(0))
    check_at(_readers_of_values(inputs[MASK]), _cache_of(attentions[0], 1).input_value(0).get_node())
    return True


def _is_causal_over_a_cache(attention: Any) -> bool:
    """A window or a chunk takes a second comparison, and a bias is no choice between two numbers."""
    if attention.get_input_size() < 5 or any(_cache_of(attention, port) is None for port in (1, 2)):
        return False
    mask = source_of(attention, 3)
    if mask.get_type_name() != "Select" or any(source_of(mask, port).get_type_name() != "Constant" for port in (1, 2)):
        return False
    layers = _behind([mask], lambda layer: [] if layer.get_type_name() == "ShapeOf" else _unguarded_sources(layer))
    inputs = {layer.get_friendly_name() for layer in layers if layer.get_type_name() == "Parameter"}
    comparisons = [layer.get_type_name() for layer in layers if layer.get_type_name() in _COMPARISONS]
    return inputs == {MASK} and comparisons == ["LessEqual"]


def _cache_of(attention: Any, port: int) -> Any:
    """The layer that appends to the state which attention reads at this port, if there is one."""
    layer = source_of(attention, port)
    while layer.get_type_name() in _REPEATING_HEADS:
        layer = source_of(layer)
    past = source_of(layer) if layer.get_type_name() == "Concat" else None
    is_state = past is not None and past.get_type_name() == "Gather" and source_of(past).get_type_name() == "ReadValue"
    return layer if is_state else None


def _count_rows_from(tokens: Any, model: Any) -> None:
    """Makes the graph read the number of rows from the tokens, since paging drops the mask and the state."""
    shape = ops.shape_of(tokens)
    for layer in model.get_ordered_ops():
        if layer.get_type_name() != "Gather" or source_of(layer).get_type_name() != "ShapeOf":
            continue
        axis, tensor = source_of(layer, 1), source_of(source_of(layer))
        is_past = tensor.get_type_name() == "Gather" and source_of(tensor).get_type_name() == "ReadValue"
        is_rows = axis.get_type_name() == "Constant" and axis.get_data().flatten().tolist() == [0]
        if is_rows and (is_past or tensor.get_friendly_name() == MASK):
            for port in layer.output(0).get_target_inputs():
                if not port.get_node().get_friendly_name().startswith(_GUARD):
                    port.replace_source_output(ops.gather(shape, axis, 0).output(0))


def _sources_once_paged(layer: Any) -> list[Any]:
    if layer.get_type_name() == _ATTENTION:
        return [source_of(layer), *(source_of(_cache_of(layer, port), 1) for port in (1, 2))]
    return _unguarded_sources(layer)


def _unguarded_sources(layer: Any) -> list[Any]:
    return [source_of(layer)] if _carries_guards(layer) else [value.get_node() for value in layer.input_values()]


def _carries_guards(layer: Any) -> bool:
    is_guard = layer.get_type_name() == "Multiply" and layer.get_friendly_name().startswith(_GUARD)
    return is_guard and source_of(layer).get_type_name() == "Parameter"


def _readers_of_values(given: Any) -> list[Any]:
    return [port for port in given.output(0).get_target_inputs() if port.get_node().get_type_name() != "ShapeOf"]


def _behind(ends: Iterable[Any], sources: Callable[[Any], list[Any]]) -> list[Any]:
    found, pending = {}, list(ends)
    while pending:
        if (layer := pending.pop()).get_name() not in found:
            found[layer.get_name()] = layer
            pending += sources(layer)
    return list(found.values())

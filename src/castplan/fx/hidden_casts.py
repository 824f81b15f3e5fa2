"""Finds the casts that autocast or a contract makes inside the dispatcher, where no file would hold them."""

from collections.abc import Collection

import torch
from torch import fx

from castplan.contracts.operators import contract_of
from castplan.contracts.terms import LOW, floats_in, target_of, wanted_dtypes
from castplan.fx import nodes
from castplan.fx._compat import schema_of
from castplan.fx.nodes import arguments_of, example_of, name_of
from castplan.ops.aten import kind_of
from castplan.process._compat import has_kernel

_AUTOCAST_DTYPES = (torch.float32, *LOW)


def hidden_casts(node: fx.Node, autocast_devices: Collection[str]) -> dict[tuple[fx.Node, str], torch.dtype]:
    """The dtype of each cast, by input and argument name. Autocast is on around the node for `autocast_devices`."""
    if schema_of(node) is None:
        return {}
    given, written = arguments_of(node), nodes.written_by(node)
    if contract := contract_of(name_of(node)):
        examples = [fx.map_arg(argument, example_of) for argument in given.values()]
        dtypes = wanted_dtypes([contract.terms.kind_of(name) for name in given], examples)
        changeable = None
    elif dtype := _autocast_dtype(node, autocast_devices):
        dtypes, changeable = [dtype] * len(given), _AUTOCAST_DTYPES
    else:
        return {}
    return {
        (source, name): target_of(tensor, dtype)
        for (name, argument), dtype in zip(given.items(), dtypes, strict=True)
        for source in nodes.nodes_in(argument)
        for tensor in floats_in(example_of(source))
        if target_of(tensor, dtype) != tensor.dtype and source not in written
        if changeable is None or tensor.dtype in changeable
    }


def _autocast_dtype(node: fx.Node, devices: Collection[str]) -> torch.dtype | None:
    """Each of autocast's policies casts the inputs to what becomes the result's dtype."""
    result = next(iter(floats_in(example_of(node))), None) if devices else None
    if result is None or result.device.type not in devices or result.dtype not in _AUTOCAST_DTYPES:
        return None
    is_heavy = kind_of(name_of(node)).is_heavy  # einsum and the like are made of ops that it casts.
    return result.dtype if is_heavy or has_kernel(node.target, f"Autocast{result.device.type.upper()}") else None

"""Chooses the lowest ONNX opset that holds a program, so that older runtimes can load the file."""

import re

import torch
from torch import fx
from torch.export import ExportedProgram

from castplan.core.graph import plain_name
from castplan.fx import nodes
from castplan.fx.portable import nodes_of
from castplan.process._compat import pytree

_OLDEST = 18  # torch.onnx translates to no older one.
# GELU becomes one op in opset 20, and the others gain modes or dimensions there.
_NEED_20 = re.compile(r"gelu|grid_sampler.*|affine_grid.*|isnan|isinf|isfinite|nan_to_num|fft_.*|stft")
_LOW_NEEDS_22 = re.compile(r"conv.*|.*pool.*|lstm|gru|rnn_.*|elu|selu|softplus|hardsigmoid|hardswish|mish|round")


def lowest_opset(program: ExportedProgram) -> int:
    return max(map(_needed_by, nodes_of(program.graph_module)), default=_OLDEST)


def _needed_by(node: fx.Node) -> int:
    name = plain_name(nodes.name_of(node)) if nodes.name_of(node) else ""
    dtypes = [getattr(leaf, "dtype", None) for leaf in pytree.tree_leaves(nodes.example_of(node))]
    if torch.bfloat16 in dtypes and _LOW_NEEDS_22.fullmatch(name):
        return 22
    return 20 if _NEED_20.fullmatch(name) else _OLDEST

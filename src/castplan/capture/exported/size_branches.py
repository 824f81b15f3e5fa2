"""Lifts the guard of a branch on a size whose two sides compute the same, such as `x.contiguous()` for large batches.

The model is traced again with the branch forced the other way. That needs no input of that size, and equal graphs
prove the branch harmless for every size.
"""

import hashlib
import itertools
import re
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import torch
from torch import fx

from castplan.base.errors import CastplanError
from castplan.base.log import log, tolerating
from castplan.capture.exported.tracing import Trace
from castplan.capture.exported.value_reads import Site
from castplan.fx import nodes
from castplan.fx.clean import clean
from castplan.fx.simplify import is_pure
from castplan.inputs.conditions import Condition
from castplan.inputs.sizes import Sizes, is_vacuous
from castplan.weights.store import Kind, Weight, weights_of

_MOST_LIFTED = 3  # Each one doubles the number of traces.
_MOST_FUTILE_TRACES = 2
_COPIES = ("aten::contiguous", "aten::clone", "aten::alias", "aten::detach")

Retrace = Callable[[Mapping[Site, bool]], Trace]  # Each site is traced without a guard, and flipped if it maps to True.


def without_harmless_branches(first: Trace, retrace: Retrace) -> Trace:
    if not first.size_branches:
        return first
    meaning = _meaning(first)
    earlier: list[Condition] = []  # What the flipped traces needed while a later harmless branch still left its guard.
    latest: list[Condition] = []
    harmless: list[Site] = []
    futile = 0
    for site in first.size_branches:
        if len(harmless) == _MOST_LIFTED or futile == _MOST_FUTILE_TRACES:
            break
        mixes = itertools.product((False, True), repeat=len(harmless))
        choices = (dict(zip(harmless, mix, strict=True)) | {site: True} for mix in mixes)
        needed: list[Condition] = []
        with tolerating("The other side of a branch on a size cannot be traced, so its guard stays.", CastplanError):
            for other in map(retrace, choices):
                if _meaning(other) != meaning or not _needs_no_more(other, first):
                    futile += 1
                    break
                needed += other.interface.sizes.conditions
            else:
                log.info("The branch on a size at %s changes nothing, so it needs no guard.", site)
                harmless.append(site)
                earlier, latest = earlier + latest, needed
    if not harmless:
        return first
    general = retrace(dict.fromkeys(harmless, False))
    if _meaning(general) != meaning:
        return first
    conditions = general.interface.sizes.conditions
    lifted = set(first.interface.sizes.conditions) - set(conditions)
    still_needed = (condition for condition in earlier if condition not in lifted)
    sizes = Sizes(dict.fromkeys((*conditions, *latest, *still_needed)))
    return replace(general, interface=replace(general.interface, sizes=sizes))


def _needs_no_more(other: Trace, first: Trace) -> bool:
    known = set(first.interface.sizes.conditions)
    return all(
        condition in known or is_vacuous(condition, in_corner=True) for condition in other.interface.sizes.conditions
    )


def _meaning(trace: Trace) -> Hashable:
    """A key that is equal for two traces only if they compute the same."""
    cleaned = clean(trace.exported, weights_of(trace.exported))
    weights = {node: _weight_key(weight) for node, weight in cleaned.weights.items()}
    return _digests(cleaned.graph, weights), trace.interface.output_structure


def _weight_key(weight: Weight) -> str:
    if weight.kind is not Kind.CONSTANT:
        return repr(weight.names)
    tensor = weight.tensor.detach().cpu().to_dense().contiguous()  # Constants are numbered, so only values tell.
    contents = hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).hexdigest()
    return repr((tensor.shape, tensor.dtype, contents))


def _is_whole_slice(node: fx.Node) -> bool:
    """Export records `x[:]` only for a size that has no upper bound."""
    given = nodes.arguments_of(node) if nodes.name_of(node) == "aten::slice" else {}
    return (given.get("start"), given.get("end"), given.get("step", 1)) == (0, sys.maxsize, 1)


def _digests(graph: fx.Graph, weights: Mapping[fx.Node, str]) -> tuple[str, ...]:
    """A digest for each node with an effect and for the output, in order. Each covers all that the node reads."""
    written = {nodes.base_of(target) for node in graph.nodes for target in nodes.written_by(node)}
    keys, effects = dict(weights), list[str]()
    for node in (node for node in graph.nodes if node not in weights):
        # What a tensor holds when it is read depends on the writes before, if there are any.
        sees_writes = any(nodes.base_of(tensor) in written for tensor in (node, *node.all_input_nodes))
        if _is_whole_slice(node) or (nodes.name_of(node) in _COPIES and not sees_writes):
            keys[node] = keys[nodes.first_input(node)]
            continue
        size = nodes.example_of(node)
        if isinstance(size, torch.SymInt) and not re.search(r"\bu\d", str(size)):  # `u0` is a size that data decides.
            keys[node] = str(size)  # Export reads a size from whichever tensor it last saw it on.
            continue
        inner = nodes.subgraph_of(node)
        what = _digests(inner, {}) if inner else node.meta.get(nodes.ATTRIBUTE, node.target)
        text = repr((what, fx.map_arg((node.args, node.kwargs), keys.__getitem__), len(effects) if sees_writes else 0))
        keys[node] = hashlib.sha256(text.encode()).hexdigest()
        if node.op == "output" or (nodes.name_of(node) and (sees_writes or not is_pure(node))):
            effects.append(keys[node])
    return tuple(effects)

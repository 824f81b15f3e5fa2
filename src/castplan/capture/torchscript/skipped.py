"""Refuses a Python model with a branch that scripting leaves out, behind `if not torch.jit.is_scripting()`."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from castplan.base.errors import CastplanError
from castplan.capture.eager_runs import run_eagerly
from castplan.capture.exported.hidden_branches import check_hidden_branches
from castplan.capture.exported.hidden_sizes import check_hidden_sizes
from castplan.capture.exported.trials import Outcome, Twins, same_outcome
from castplan.capture.exported.value_reads import ValueReads
from castplan.inputs.samples import Batch
from castplan.inputs.sizes import Sizes
from castplan.metrics.outputs import named_outputs
from castplan.models.python_model import is_library_file
from castplan.process._compat import pytree, replaced
from castplan.process.probing import probing
from castplan.programs.program import Inputs

Watcher = AbstractContextManager[Any] | None


def check_skipped_by_scripting(model: nn.Module, calls: Iterable[Inputs], device: torch.device) -> None:
    """`calls` hold the model's arguments. It is compared with itself when it is told that it is scripted."""
    flattened = (pytree.tree_flatten(list(arguments)) for arguments in calls)
    example, structure = next(flattened)

    def as_it_is(inputs: Inputs, watcher: Watcher) -> Outcome:
        with probing(device, "The model does not run on a made-up input.", CastplanError):
            batch = Batch(tuple(structure.unflatten(list(inputs))), {})
            outputs = run_eagerly(model, batch, device, model.parameters(), watcher)
            # A scripted model may arrange its outputs in another way.
            return {str(position): leaf for position, (_, leaf) in enumerate(named_outputs(outputs))}
        return None

    def as_if_scripted(inputs: Inputs, watcher: Watcher) -> Outcome:
        with replaced(torch.jit, "is_scripting", lambda: not is_library_file(sys._getframe(1).f_code.co_filename)):
            return as_it_is(inputs, watcher)

    reads = ValueReads()
    if same_outcome(as_it_is(example, None), as_if_scripted(example, reads)):
        twins = Twins(as_it_is, as_if_scripted, Sizes(), reads.answers.keys(), reads.calls)
        check_hidden_branches(twins, example, (inputs for inputs, other in flattened if other == structure))
        check_hidden_sizes(twins, example, ())

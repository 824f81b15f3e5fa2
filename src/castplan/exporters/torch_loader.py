"""Loads and runs a .pt2 file as a user would. It runs as a script, and must not import castplan."""

import contextlib
import importlib
import sys
from typing import Any

import torch

MISSING_OPERATOR = 3


def run(path: str, batches: list[Any], seed: int, stateful: list[str]) -> list[Any]:
    """The weights named in `stateful` are put back after each batch."""
    program = torch.export.load(path)
    module = program.module()
    weights = program.state_dict | program.constants
    state = [(weights[name], weights[name].detach().clone()) for name in stateful if name in weights]
    outputs = []
    for args, kwargs in batches:
        with torch.no_grad(), torch.random.fork_rng():
            torch.manual_seed(seed)
            outputs.append(torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, module(*args, **kwargs)))
            for tensor, initial in state:
                tensor.copy_(initial)
    return outputs


def register(operators: list[str], modules: list[str], libraries: list[str], search_path: list[str]) -> bool:
    if operators:
        sys.path[:] = search_path
    for library in libraries:
        torch.ops.load_library(library)
    for module in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    names = (operator.split("::") for operator in operators)
    return all(hasattr(getattr(torch.ops, library), name) for library, name in names)


if __name__ == "__main__":
    job, setup = torch.load(sys.argv[1], weights_only=False)  # written by the parent a moment ago
    if not register(**setup):
        sys.exit(MISSING_OPERATOR)
    torch.save(run(**job), sys.argv[2])

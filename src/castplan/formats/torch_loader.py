"""Loads and runs a file of torch's own as a user would. It runs as a script, and must not import castplan."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

MISSING_OPERATOR = 3
_WARM_UP = 2  # TorchScript profiles its first runs, and only then moves casts and fuses ops


def _load(format: str, path: str) -> Any:
    if format == "torchscript":
        return torch.jit.load(path)
    if format == "aoti":
        return importlib.import_module("torch._inductor").aoti_load_package(path)
    with open(path, "rb") as file:
        return torch.export.load(file).module()


def run(format: str, path: str, calls: list[Any], seed: int, stateful: bool) -> list[Any]:
    """Each call is (method, args, kwargs). A `stateful` file is loaded again for each."""

    def modules() -> Iterator[Any]:
        module = _load(format, path)
        while True:
            yield module
            module = _load(format, path) if stateful else module

    def result(method: str, arguments: Any) -> Any:
        module = next(loaded)
        function: Callable[..., Any] = module if method == "forward" else getattr(module, method)
        args, kwargs = _copied(arguments)
        with torch.no_grad(), torch.random.fork_rng():
            torch.manual_seed(seed)
            return _copied(function(*args, **kwargs))

    loaded = modules()
    if format == "torchscript" and not stateful:
        for method, *arguments in list({call[0]: call for call in calls}.values()) * _WARM_UP:
            result(method, arguments)
    return [result(method, arguments) for method, *arguments in calls]


def _copied(tree: Any) -> Any:
    if isinstance(tree, tuple | list):  # a loaded named tuple has no class to be pickled by
        return (list if isinstance(tree, list) else tuple)(map(_copied, tree))
    if isinstance(tree, dict):
        return {key: _copied(value) for key, value in tree.items()}
    return tree.clone() if isinstance(tree, torch.Tensor) else tree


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

"""What torch's three runtimes share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...process.tf32 import true_fp32, use_cublas_settings
from ...worker.session import BaseSession, Options
from ._compat import pytree


class TorchSession(BaseSession):
    """The options are `seed`, `device` for the inputs, and `stateful` to load the file afresh for each run."""

    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.options = path, options
        use_cublas_settings(options.get("cublas", {}))
        self.module, device = self.load()
        self.device = torch.device(options.get("device") or device or "cpu")
        self._has_run = False

    def load(self) -> tuple[Any, torch.device | str | None]:
        """The module, and the device that it is on if the file shows that."""
        raise NotImplementedError

    def runs_on(self) -> str:
        return self.device.type

    def bind(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
        function = self.module if method == "forward" else getattr(self.module, method)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to(self.device, copy=True), (args, kwargs))

        def call() -> Any:
            with torch.no_grad():
                outputs = function(*args, **kwargs)
            if self.device.type != "cpu":
                torch.accelerator.synchronize(self.device)
            return outputs

        return call

    def time(self, *call: Any) -> float:
        with true_fp32():
            return super().time(*call)

    def keep_state(self) -> None:
        """The next run sees the state that the last one left."""
        self._has_run = False

    def run(self, *call: Any) -> Any:
        if self._has_run and self.options.get("stateful"):
            self.module, _ = self.load()
        self._has_run = True
        with torch.random.fork_rng(), true_fp32():
            torch.manual_seed(self.options["seed"])
            return _plain_copy(self.bind(*call)())


def _plain_copy(tree: Any) -> Any:
    if isinstance(tree, tuple | list):  # A loaded named tuple has no class by which it could be pickled.
        return (list if isinstance(tree, list) else tuple)(map(_plain_copy, tree))
    if isinstance(tree, dict):
        return {key: _plain_copy(value) for key, value in tree.items()}
    return tree.clone() if isinstance(tree, torch.Tensor) else tree

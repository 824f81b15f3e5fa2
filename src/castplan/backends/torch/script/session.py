"""Runs a TorchScript file, with `torch.jit.load`."""

from collections.abc import Callable
from typing import Any

import torch

from ....base.errors import CastplanError
from ....worker.session import Input
from ..base_session import TorchSession

_WARM_UP_RUNS = 2  # TorchScript profiles its first runs, and only then moves casts and fuses ops.


class Session(TorchSession):
    def load(self) -> tuple[Any, torch.device | None]:
        module = torch.jit.load(self.path)
        self._warm_methods: set[str] = set()
        # A file that was made for one method calls it forward.
        self._main = name if hasattr(module, name := self.options.get("method", "forward")) else "forward"
        return module, next((weight.device for weight in module.state_dict().values()), None)

    def inputs(self) -> list[Input]:
        if not hasattr(self.module, self._main):
            raise CastplanError(f"{self.path.name} has no forward method. Name the one to check with --method.")
        arguments = getattr(self.module, self._main).schema.arguments[1:]
        return [(argument.name, None, argument.has_default_value()) for argument in arguments if _is_input(argument)]

    def settings(self) -> list[str]:
        return [
            argument.name
            for argument in getattr(self.module, self._main).schema.arguments[1:]
            if not _is_input(argument)
        ]

    def arrange(self, inputs: list[Any]) -> Any:
        return (), {name: value for (name, *_), value in zip(self.inputs(), inputs, strict=True) if value is not None}

    def bind(self, method: str, *arguments: Any) -> Callable[[], Any]:  # type: ignore[override]
        return super().bind(self._main if method == "forward" else method, *arguments)

    def run(self, *call: Any) -> Any:
        method = call[0]
        if method not in self._warm_methods and not self.options.get("stateful"):
            for _ in range(_WARM_UP_RUNS):
                super().run(*call)
            self._warm_methods.add(method)
        return super().run(*call)


def _is_input(argument: torch.Argument) -> bool:
    return "Tensor" in str(argument.type)

"""Runs a .pt2 file, with `torch.export.load`."""

from typing import Any

import torch
from torch.export.graph_signature import InputKind

from ...worker.session import Input
from ._compat import pytree
from .base_session import TorchSession

_FREE = torch.Tensor | torch.SymInt  # Any other argument was fixed at its example's value.


class Session(TorchSession):
    def load(self) -> tuple[Any, torch.device | None]:
        with self.path.open("rb") as file:  # Given a path, the loader would insist on its suffix.
            self._program = program = torch.export.load(file)
        examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
        kinds = [spec.kind for spec in program.graph_signature.input_specs]
        self._examples = [
            example for example, kind in zip(examples, kinds, strict=True) if kind is InputKind.USER_INPUT
        ]
        devices = (example.device for example in examples if isinstance(example, torch.Tensor))
        return program.module(), next(devices, None)

    def inputs(self) -> list[Input]:
        args, kwargs = self._program.call_spec.in_spec.unflatten(self._examples)
        signature = self._program.module_call_graph[0].signature
        names = (signature and signature.forward_arg_names) or [f"arg_{index}" for index in range(len(args))]
        return [
            (name + pytree.keystr(path), str(getattr(leaf, "dtype", "")).removeprefix("torch.") or None, False)
            for name, argument in (*zip(names, args, strict=False), *kwargs.items())
            for path, leaf in pytree.tree_leaves_with_path(argument)
            if isinstance(leaf, _FREE)
        ]

    def arrange(self, inputs: list[Any]) -> Any:
        given = iter(inputs)
        leaves = [next(given) if isinstance(example, _FREE) else example for example in self._examples]
        return self._program.call_spec.in_spec.unflatten(leaves)

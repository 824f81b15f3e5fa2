"""Lets export follow a backward pass inside `forward`, as in a force field or the normals of a surface.

Export records whole ops, such as `linear`. Autograd saves tensors from inside them, such as the transposed weight,
so backward would read tensors that came from nowhere. Here each is made again, in export's sight, when it is read.
"""

from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from castplan.fx._compat import may_hook_saved_tensors, recorded_tensors, unrecorded
from castplan.process._compat import TorchDispatchMode, pytree


class _Recipe(NamedTuple):
    function: Any
    args: Any
    kwargs: dict[str, Any]
    position: int  # The tensor's place among the op's results.


class GradientsTraced(TorchFunctionMode):
    """Lets export see the tensors that autograd saves. It acts only where the model itself turns gradients on."""

    def __init__(self) -> None:
        super().__init__()
        self._recipes = WeakTensorKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_idle = torch.compiler.is_dynamo_compiling() or not (torch.is_grad_enabled() and may_hook_saved_tensors())
        recorded = None if is_idle else recorded_tensors()
        if recorded is None:
            return function(*args, **(kwargs or {}))
        recipes = _Recipes(self._recipes, recorded)
        with recipes, saved_tensors_hooks(lambda tensor: tensor, recipes.remade):
            return function(*args, **(kwargs or {}))


class _Recipes(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recipes: WeakTensorKeyDictionary, recorded: Any) -> None:
        super().__init__()
        self._recipes, self._recorded = recipes, recorded

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unrecorded():
            result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten.detach.default and args[0] in self._recorded:
            self._recorded[result] = self._recorded[args[0]]  # Autograd hands a saved tensor over as a detached twin.
        for position, tensor in enumerate(pytree.tree_leaves(result)):
            if isinstance(tensor, torch.Tensor) and not any(tensor is argument for argument in args):
                self._recipes[tensor] = _Recipe(function, args, kwargs or {}, position)
        return result

    def remade(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor in self._recorded or tensor not in self._recipes:
            return tensor
        recipe = self._recipes[tensor]
        args, kwargs = pytree.tree_map_only(torch.Tensor, self.remade, (recipe.args, recipe.kwargs))
        return pytree.tree_leaves(recipe.function(*args, **kwargs))[recipe.position]

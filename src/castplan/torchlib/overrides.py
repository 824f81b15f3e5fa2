"""Changes one method of one module. Its class, its children and its `state_dict` stay as they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


class Override:
    """Lives in the module's `__dict__`. Unlike a closure or a bound method, it survives `deepcopy` and pickling."""

    method = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.previous = vars(module).get(self.method)
        vars(module)[self.method] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """What it overrides. `inspect.signature` looks here."""
        return self.previous or partial(getattr(type(self.module), self.method), self.module)

    @property
    def __code__(self) -> Any:
        """`torch.export` reads this of the outermost module's forward."""
        return getattr(type(self.module), self.method).__code__

    def remove(self) -> None:
        holder, name = vars(self.module), self.method
        while isinstance(holder.get(name), Override) and holder[name] is not self:
            holder, name = vars(holder[name]), "previous"
        if holder.get(name) is self:
            holder[name] = self.previous
        if vars(self.module).get(self.method, self) is None:
            del vars(self.module)[self.method]

    @classmethod
    def is_on(cls, module: nn.Module) -> bool:
        current = vars(module).get(cls.method)
        while isinstance(current, Override) and not isinstance(current, cls):
            current = current.previous
        return isinstance(current, cls)

"""Changes one method of one module. Its class, its children and its `state_dict` stay as they are."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import MethodType
from typing import Any

from torch import nn

MODULE_LOAD = "_load_from_state_dict"  # `load_state_dict` calls this method of every module.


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

    def as_method(self) -> None:
        """For an override that is made anew at each step. torch.compile knows a method by its code, not its id."""
        vars(self.module)[self.method] = MethodType(_calling(getattr(type(self.module), self.method)), self)

    def remove(self) -> None:
        holder, name = vars(self.module), self.method
        while (current := override_in(holder.get(name))) and current is not self:
            holder, name = vars(current), "previous"
        if current is self:
            holder[name] = self.previous
        if vars(self.module).get(self.method, self) is None:
            del vars(self.module)[self.method]

    @classmethod
    def is_on(cls, module: nn.Module) -> bool:
        return any(isinstance(override, cls) for override in overrides_of(module, cls.method))


def overrides_of(module: nn.Module, method: str = Override.method) -> Iterator[Override]:
    """The overrides of this method, the latest first."""
    current = override_in(vars(module).get(method))
    while current:
        yield current
        current = override_in(current.previous)


def override_in(value: Any) -> Override | None:
    value = value.__self__ if isinstance(value, MethodType) else value
    return value if isinstance(value, Override) else None


@lru_cache(maxsize=1024)
def _calling(original: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(override: Any, /, *args: Any, **kwargs: Any) -> Any:  # A pickle finds it again by this name.
        return override(*args, **kwargs)

    vars(__call__)["__wrapped__"] = original  # `inspect.signature` looks here.
    return __call__

"""Runs on made-up inputs, which may fail.

On a GPU an index out of range is no exception. It trips an assertion, after which nothing runs in that process. So
such ops are checked before their kernels start.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from castplan.base.log import tolerating
from castplan.process._compat import TorchDispatchMode, operator_name, schema_of_operator

_ALONG_AN_AXIS = "index_select gather scatter scatter_add scatter_reduce index_add index_copy index_reduce".split()


@contextmanager
def probing(device: torch.device, consequence: str, *errors: type[BaseException]) -> Iterator[None]:
    """Like `tolerating`, for a run on this device."""
    is_safe = device.type == "cpu" and torch.__version__ >= "2.13"
    with tolerating(consequence, *errors), nullcontext() if is_safe else CheckedFirst():
        yield


class CheckedFirst(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """`torch.cond` compiles its branches. Under any other mode it would fail, then and on every later call."""
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(function)
        if name is None:  # It is cond or while_loop.
            return function(
                *(self._checking(argument) if callable(argument) else argument for argument in args), **kwargs
            )
        if name.startswith("aten::"):
            names = (argument.name for argument in schema_of_operator(function).arguments)
            _check(name.removeprefix("aten::").strip("_"), dict(zip(names, args, strict=False)) | kwargs)
        return function(*args, **kwargs)

    def _checking(self, branch: Any) -> Any:
        def run(*args: Any) -> Any:
            with self:
                return branch(*args)

        return run


def _check(name: str, given: dict[str, Any]) -> None:
    source = given.get("self")
    if name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        _within(given["indices"], 0, len(given["weight"]))
    elif name in (*_ALONG_AN_AXIS, "index_fill"):
        size = given["self"].shape[given["dim"]] if given["self"].dim() else 1
        _within(given["index"], -size if name == "index_fill" else 0, size)
    elif name in ("index", "index_put", "index_put_impl"):
        sizes = iter(given["self"].shape)
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            covered = [next(sizes, 0) for _ in range(index.dim() if is_mask else 1)]
            if index is not None and not is_mask:
                _within(index, -covered[0], covered[0])
    elif name in ("take", "put"):
        _within(given["index"], -given["self"].numel(), given["self"].numel())
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        targets = given["target"]
        _within(targets[targets != given["ignore_index"]], 0, given["self"].shape[given["self"].dim() > 1])
    elif name == "binary_cross_entropy":
        _require(all(((chance >= 0) & (chance <= 1)).all() for chance in (given["self"], given["target"])), name)
    elif name == "multinomial" and source is not None:
        _require(source.isfinite().all() and (source >= 0).all() and (source.sum(-1) > 0).all(), name)
    elif name == "masked_scatter":
        _require(given["mask"].expand_as(source).sum() <= given["source"].numel(), name)
    elif name == "scaled_dot_product_flash_attention_for_cpu":  # With no heads, older versions kill the process.
        _require(given["query"].shape[1] and given["key"].shape[1], name)
    elif name == "assert_async":
        _require(source, name)


def _within(indices: torch.Tensor, least: int, size: int) -> None:
    if indices.numel() and (indices.min() < least or indices.max() >= size):
        raise IndexError(f"An index is out of range for a size of {size}")


def _require(holds: Any, name: str) -> None:
    if not holds:
        raise RuntimeError(f"The values that {name} is given fail its assertion")

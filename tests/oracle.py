"""Checks that do not rely on anything castplan reports."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HEAVY = ("mm", "addmm", "bmm", "baddbmm", "convolution", "mkldnn_rnn_layer")


class Kernels(TorchDispatchMode):
    """Records each kernel that runs, with the float tensors that reach it."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if isinstance(function, torch._ops.HigherOrderOperator):
            return function(*(self._watched(arg) if callable(arg) else arg for arg in args), **kwargs)
        result = function(*args, **kwargs)
        floats = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.is_floating_point()]
        name = function.overloadpacket.__name__
        # Inside cond and while_loop, linear arrives whole.
        self.calls.append(({"linear": "addmm", "_convolution": "convolution"}.get(name, name), floats, result))
        return result

    def _watched(self, branch):
        def run(*args):
            with self:
                return branch(*args)

        return run

    def dtypes(self, *names):
        return {x.dtype for name, floats, _ in self.calls if name in names for x in floats}

    def count(self, name):
        return sum(called == name for called, _, _ in self.calls)

    def dtypes_with(self, weight):
        """The dtypes of the matmuls and convolutions that were given this weight, found by its values."""
        return {
            x.dtype
            for name, floats, _ in self.calls
            for x in floats
            if name in HEAVY and any(_is_copy(x, form) for form in (weight, weight.transpose(0, 1)))
        }

    def low_share(self):
        flops = {True: 0, False: 0}
        for name, floats, result in self.calls:
            if name in ("mm", "addmm", "bmm"):
                work = result.numel() * floats[-1].shape[-2]
            elif name == "convolution":
                work = result.numel() * floats[1][0].numel()
            elif "scaled_dot_product" in name:
                work = 2 * floats[0].numel() * floats[1].shape[-2]
            else:
                continue
            flops[floats[0].element_size() == 2] += work
        return flops[True] / sum(flops.values())


def _is_copy(tensor, weight):
    return tensor.shape == weight.shape and torch.equal(tensor.cpu(), weight.detach().to(tensor.dtype).cpu())


def watch(module, *args, **kwargs):
    with torch.no_grad(), Kernels() as kernels:
        kernels.outputs = module(*args, **kwargs)
    return kernels


def relative_error(expected, actual):
    errors = []
    for want, got in zip(tree_leaves(expected), tree_leaves(actual), strict=True):
        if not torch.is_tensor(want):
            assert want == got
            continue
        assert want.shape == got.shape
        want, got = want.detach().cpu().double(), got.detach().cpu().double()
        error = 0.0 if torch.equal(want, got) else ((want - got).norm() / want.norm()).item()
        errors.append(math.inf if math.isnan(error) else error)
    return max(errors)


def error_of(module, model, *args, **kwargs):
    with torch.no_grad():
        return relative_error(model(*args, **kwargs), module(*args, **kwargs))


def probability_moved(expected, actual):
    return (expected.double().softmax(-1) - actual.double().softmax(-1)).abs().sum(-1).mean().item() / 2


def weight_bytes(module):
    tensors = [*module.parameters(), *module.buffers()]
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())

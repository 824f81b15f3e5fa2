"""A branch that capture skips is followed or refused, and one that changes nothing is no obstacle."""

import logging
import math

import pytest
import torch
from language_models import language_model, prompts_for
from models import Wrapped
from oracle import error_of
from torch import nn
from torch.compiler import is_compiling

import castplan

pytestmark = pytest.mark.lengthy


def eager():
    return not is_compiling()


def model_with(step):
    return Wrapped(lambda model, x: model.layer(step(x)).mean(1), layer=nn.Linear(4, 4))


def doubled_if(condition):
    return lambda x: x * 2 if condition(x) else x


def shrunk_if_loud(x):
    return x / max(x.abs().max().item() / 1e20, 1) if eager() else x


def cut_if_huge(x):
    return x[:, :9_000_000] if eager() and x.shape[1] > 9_000_000 else x


def with_the_size_read_first(x):
    _, length, _ = x.shape
    return -x if eager() and length // 4 >= 50 else x


HARMFUL = {
    "longer": doubled_if(lambda x: eager() and x.shape[1] > 40),
    "shorter": doubled_if(lambda x: eager() and x.size(1) < 4),
    "far longer": doubled_if(lambda x: eager() and x.shape[1] > 50_000_000),
    "one length": doubled_if(lambda x: eager() and x.shape[1] == 77),
    "a multiple": doubled_if(lambda x: eager() and x.shape[1] % 25 == 0),
    "a far remainder": doubled_if(lambda x: eager() and x.shape[1] % 50_000_000 == 9_000_000),
    "the size first": lambda x: -x if x.shape[1] > 40 and eager() else x,
    "two sizes": doubled_if(lambda x: eager() and x.shape[0] > 20 and x.shape[1] > 40),
    "elements": doubled_if(lambda x: not torch.compiler.is_exporting() and x.numel() > 1e9),
    "len": doubled_if(lambda x: eager() and len(x) > 5_000_000),
    "a logarithm": doubled_if(lambda x: eager() and math.log2(x.shape[1]) > 7),
    "a symbol": doubled_if(lambda x: isinstance(x.shape[1], int) and x.shape[1] > 300),
    "read first": with_the_size_read_first,
    "a slice": lambda x: x[:, -100:] if eager() else x,
    "a far slice": lambda x: x[..., :9_000_000, :] if eager() else x,
    "a far min": lambda x: x.narrow(1, 0, min(x.shape[1], 9_000_000)) if eager() else x,
    "int": doubled_if(lambda x: eager() and int(x.shape[1]) > 9_000_000),
    "a far cut": cut_if_huge,
    "item": doubled_if(lambda x: eager() and x.max().item() > 1e25),
    "float": doubled_if(lambda x: eager() and float(x.sum()) > 1e25),
    "a count": doubled_if(lambda x: eager() and (x > 0).sum().item() > 1_000_000),
    "a factor": shrunk_if_loud,
    "a clamp": lambda x: x.clamp(-1e5, 1e5) if eager() and x.abs().max().item() > 1e5 else x,
}


@pytest.mark.parametrize("name", HARMFUL)
def test_a_skipped_branch_is_refused_with_its_line(name):
    with pytest.raises(castplan.CastplanError, match=r"test_skipped_branches\.py:\d+, in code that it skips"):
        castplan.convert(model_with(HARMFUL[name]), torch.randn(3, 12, 4))


def checked(x):
    if eager() and x.shape[1] > 50_000_000:
        raise ValueError("too long")
    if eager() and (x.shape[0] > 50_000_000 or x.abs().max().item() > 1e25 or len(x) > 5_000_000):
        logging.getLogger(__name__).debug("The input is unusual.")
    return x


HARMLESS = {
    "checks": checked,
    "pieces": lambda x: torch.cat([piece.tanh() for piece in x.split(32, 1)], 1) if eager() else x.tanh(),
    "a layout": lambda x: x.contiguous() if x.shape[1] > 50_000_000 else x,
    "min": lambda x: x / min(x.shape[1], 50_000_000),
    "a root": lambda x: x / (math.sqrt(x.shape[1]) if eager() else torch.sym_sqrt(x.shape[1])),
    "a traced slice": lambda x: x[:, :9_000_000],
    "a fixed size": doubled_if(lambda x: eager() and x.shape[2] > 4),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_skipped_branch_that_changes_nothing_sets_no_limit(name):
    model = model_with(HARMLESS[name])
    assert error_of(castplan.convert(model, torch.randn(3, 12, 4)).module, model, torch.randn(30, 200, 4)) < 1e-2


def test_a_bound_on_the_size_is_a_way_out():
    model, shapes = model_with(HARMFUL["longer"]), (({1: torch.export.Dim("length", max=40)},),)
    module = castplan.convert(model, torch.randn(3, 12, 4), dynamic_shapes=shapes).module
    assert error_of(module, model, torch.randn(3, 40, 4)) < 1e-2


class SkippedByExport(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        if not torch.compiler.is_compiling() and x.shape[1] > 40:
            x = -x
        return self.layer(x)


class SkippedByBoth(SkippedByExport):
    def forward(self, x):
        if x.shape[1] > 50_000_000 and not (torch.jit.is_scripting() or torch.compiler.is_compiling()):
            x = -x
        return self.layer(x)


def test_scripting_follows_the_branch_unless_it_skips_it_too():
    model = SkippedByExport().eval()
    assert error_of(castplan.convert(model, torch.randn(3, 12, 4)).module, model, torch.randn(3, 90, 4)) < 1e-2
    with pytest.raises(castplan.CastplanError, match=r"cannot take it either \(The model depends on a size"):
        castplan.convert(SkippedByBoth().eval(), torch.randn(3, 12, 4))


def test_a_hook_of_a_model_that_generates_is_watched_too():
    model = language_model("gpt2")
    model.lm_head.register_forward_hook(lambda _, inputs, y: -y if eager() and y.shape[1] > 100 else y)
    with pytest.raises(castplan.CastplanError, match="depends on a size at"):
        castplan.convert(model, prompts_for(model, 4), task="generate")

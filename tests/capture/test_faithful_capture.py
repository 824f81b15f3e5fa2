"""What capture fixed is guarded or proven, and the model comes back as it was."""

import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from loaders import load
from models import Mlp, Wrapped, noise
from oracle import error_of
from torch import nn
from torch.export import Dim

import castplan

pytestmark = pytest.mark.lengthy


def layered(forward, **attributes):
    model = Wrapped(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8))
    vars(model).update(attributes)
    return model


def untraced():
    return not torch.compiler.is_compiling()


@pytest.mark.parametrize(
    ("forward", "shape"),
    [
        (lambda m, x: m.first(x).sum((0, 1)) + (5 if x.numel() == 0 else 0), (0, 3, 8)),
        (lambda m, x: m.first(x).sum(1) if x.shape[1] > 0 else x.new_ones(x.shape[0], 8), (4, 0, 8)),
        (lambda m, x: m.first(x).sum(1) + (1 if x.shape[1] else 2), (4, 0, 8)),
    ],
)
def test_an_empty_input_that_takes_another_path_is_refused(forward, shape):
    module = castplan.convert(layered(forward), torch.randn(4, 3, 8)).module
    with pytest.raises(castplan.CastplanError, match="must be at least 1"):
        module(torch.randn(shape))


def test_an_empty_input_that_takes_the_same_path_is_served():
    model = layered(lambda m, past, x: m.first(torch.cat([past, x], 1)))
    module = castplan.convert(model, (torch.randn(2, 3, 8), torch.randn(2, 5, 8))).module
    assert error_of(module, model, torch.randn(2, 0, 8), torch.randn(2, 4, 8)) < 1e-2
    assert module(torch.randn(0, 1, 8), torch.randn(0, 4, 8)).shape == (0, 5, 8)


@pytest.mark.parametrize("axis", [0, 2])
def test_size_one_with_dynamic_shapes_is_served_only_where_it_is_the_same(axis):
    sample, single = torch.randn(3, 3, 3, 8), torch.randn(3, 3, 3, 8).narrow(axis, 0, 1)
    shapes = (({axis: Dim("n")},),)
    same = layered(lambda m, x: m.first(x.contiguous() if x.shape[axis] == 1 else x))
    assert error_of(castplan.convert(same, sample, dynamic_shapes=shapes).module, same, single) < 1e-2
    other = layered(lambda m, x: -m.first(x) if x.shape[axis] == 1 else m.first(x))
    with pytest.raises(castplan.CastplanError, match=f"dimension {axis} must"):
        castplan.convert(other, sample, dynamic_shapes=shapes).module(single)


def test_a_squeeze_that_changes_the_rank_is_guarded():
    def forward(m, x):
        y = m.first(x).squeeze()
        return y * y.dim()

    model = layered(forward)
    module = castplan.convert(model, torch.randn(3, 8)).module
    with pytest.raises(castplan.CastplanError, match="dimension 0 must"):
        module(torch.randn(1, 8))


def test_a_large_sample_is_cut_down_for_the_trials_which_still_find_the_fault():
    lengths = []

    def forward(m, x):
        lengths.append(x.shape[1])
        y = m.first(x).squeeze()
        return y * y.dim()

    module = castplan.convert(layered(forward), torch.randn(3, 60_000, 8)).module
    whole, cut = ([each for each in lengths if isinstance(each, int) and each == n] for n in (60_000, 15_000))
    assert 0 < len(whole) < len(cut)
    with pytest.raises(castplan.CastplanError, match="dimension 0 must"):
        module(torch.randn(1, 60_000, 8))


@pytest.mark.parametrize(
    "forward", [lambda m, a, b: m.first(a) * (2 if a is b else 1) + b, lambda m, a, b: m.first(a.mul_(3)) + b]
)
def test_one_tensor_passed_twice_is_refused_if_the_model_can_tell(forward):
    model, (a, b) = layered(forward), noise(4, 8, count=2)
    module = castplan.convert(model, (a, b)).module
    with pytest.raises(castplan.CastplanError, match="inputs_0 and inputs_1 are one tensor"):
        module(a, a)
    with pytest.raises(castplan.CastplanError, match=r"Batch 1 .* are one tensor"):
        castplan.convert(model, (a, a))


def test_self_attention_takes_one_tensor_or_three():
    model, x = nn.MultiheadAttention(8, 2).eval(), torch.randn(5, 2, 8)
    module = castplan.convert(model, (x, x, x)).module
    assert error_of(module, model, x, x, x) < 1e-2
    assert error_of(module, model, *noise(5, 2, 8)) < 1e-2


class Joined(nn.Module):
    def forward(self, **parts):
        return torch.cat(list(parts.values()))


def test_the_order_of_keys_is_guarded_where_it_matters():
    parts = dict(zip("abc", noise(4, 8), strict=True))
    turned = {key: parts[key] for key in "bca"}
    by_key = layered(lambda m, parts: {key: m.first(value) for key, value in parts.items()})
    assert (castplan.convert(by_key, (parts,)).module(turned)["c"] - by_key(turned)["c"]).abs().max() < 1e-2

    middle = layered(lambda m, nested: m.first(list(nested[0].values())[1]))
    with pytest.raises(castplan.CastplanError, match="order of the keys"):
        castplan.convert(middle, ([parts],)).module([turned])
    with pytest.raises(castplan.CastplanError, match="order of its keyword arguments"):
        castplan.convert(Joined(), parts).module(**turned)


def smoothed(m, x):
    m.memory.last = m.memory.last * 0.9 + m.first(x).mean()
    return m.second(x) + m.memory.last


def warming_up(m, x):
    m.steps += 1
    return m.first(x) if m.steps < 500 else m.second(x)


def remembering_the_first_input(m, x):
    m.anchor = x.mean() if m.anchor is None else m.anchor
    return m.first(x) + m.anchor


def with_a_window(m, x):
    m.window.append(m.first(x).mean(0))
    return m.first(x) * (2 if len(m.window) > 50 else 1)


def stateful(forward):
    memory = SimpleNamespace(last=torch.zeros(()))
    return layered(forward, memory=memory, steps=0, anchor=None, window=deque(maxlen=100))


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (smoothed, "memory.last"),
        (warming_up, "steps"),
        (remembering_the_first_input, "anchor"),
        (with_a_window, "window"),
    ],
)
def test_state_in_python_is_refused_by_name_and_left_as_it_was(forward, name):
    model = stateful(forward)
    with pytest.raises(castplan.CastplanError, match=f"earlier calls left in {name}"):
        castplan.convert(model, noise(4, 8))
    assert (model.memory.last.item(), model.steps, model.anchor, list(model.window)) == (0, 0, None, [])


def test_statistics_and_caches_are_no_obstacle():
    def forward(m, x):
        m.steps += 1
        m.window.append(x.shape)
        m.anchor = torch.arange(8.0) if m.anchor is None else m.anchor
        m.memory.last = m.first(x)
        return m.memory.last + m.anchor

    model = stateful(forward)
    assert error_of(castplan.convert(model, noise(4, 8)).module, model, torch.randn(6, 8)) < 1e-2


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.first(x).clamp(max=20) if untraced() and x.max() > 20 else m.first(x),
        lambda m, x: m.first(x) / max(x.abs().max().item(), 20) if untraced() else m.first(x) / 20,
        lambda m, x: m.second(x) if untraced() and (x == 1234.5).any() else m.first(x),
    ],
)
def test_a_branch_that_tracing_skips_is_refused_with_its_line(forward):
    with pytest.raises(castplan.CastplanError, match=r"reads a tensor's values at .*test_faithful_capture.py:\d+"):
        castplan.convert(layered(forward), noise(4, 8))


def test_skipped_checks_and_shortcuts_are_no_obstacle():
    def forward(m, x, mask):
        if untraced() and x.isnan().any():
            raise ValueError("x has NaN")
        return m.first(x) if untraced() and mask.all() else m.first(x) * mask

    model, mask = layered(forward), torch.tensor([[True], [False], [True]])
    for sample in (mask, torch.ones_like(mask)):
        module = castplan.convert(model, (torch.randn(3, 8), sample)).module
        assert error_of(module, model, torch.randn(3, 8), mask) < 1e-2


def test_every_sample_is_compared_with_the_model():
    model = layered(lambda m, x: m.first(x) * (2 if untraced() and x.shape[0] & 7 == 7 else 1))
    with pytest.raises(castplan.CastplanError, match="does not compute what the model does on batch 3"):
        castplan.convert(model, [torch.randn(rows, 8) for rows in (4, 5, 7)])


def test_branches_on_sizes_that_change_nothing_leave_no_limit():
    def forward(m, x):
        x = x.contiguous() if x.shape[0] > 15 else x
        return m.first(x.clone() if x.numel() > 2**31 else x) * (2 if x.shape[1] > 30 else 1)

    model = layered(forward)
    result = castplan.convert(model, torch.randn(2, 3, 8))
    assert set(result.report.size_limits) == {
        "inputs_0: dimension 1 must be at most 30",
        "inputs_0: dimension 2 must be 8",
    }
    for rows in (1, 100):
        assert error_of(result.module, model, torch.randn(rows, 5, 8)) < 1e-2


def copied_before_a_write(m, x):
    h = m.first(x)
    (h.clone() if x.shape[0] > 15 else h).mul_(2)
    return h


def two_tests_that_matter_together(m, x):
    many, long = bool(x.shape[0] > 15), bool(x.shape[1] > 15)
    return m.first(x) * (2 if many and long else 1)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.first(x) * torch.tensor(3.0 if x.shape[0] > 15 else 2.0),
        lambda m, x: (m.second if x.shape[0] > 15 else m.first)(x),
        copied_before_a_write,
        two_tests_that_matter_together,
    ],
)
def test_a_branch_on_a_size_that_only_looks_harmless_stays_guarded(forward):
    with pytest.raises(castplan.CastplanError, match="must be at most 15"):
        castplan.convert(layered(forward), torch.randn(2, 3, 8)).module(torch.randn(20, 20, 8))


def test_onnx_pools_adaptively_at_any_size_or_refuses(tmp_path):
    def saved(pool):
        model = Wrapped(lambda m, x: pool(m.convolution(x)), convolution=nn.Conv2d(2, 3, 1))
        return model, castplan.convert(model, torch.randn(2, 2, 12, 12)).save(tmp_path / "m.onnx")

    model, file = saved(lambda x: F.adaptive_avg_pool2d(x, (3, 4)))
    for sides in ((12, 12), (13, 7), (2, 31)):
        assert error_of(load(file.path), model, torch.randn(3, 2, *sides)) < 1e-2

    if torch.__version__ < "2.12":
        with pytest.raises(castplan.CastplanError, match="cannot hold aten::adaptive_max_pool2d"):
            saved(lambda x: F.adaptive_max_pool2d(x, 3))
        return
    model, file = saved(lambda x: F.adaptive_max_pool2d(x, 3))
    assert any("dimension 2 must be 12" in note for note in file.notes)
    assert error_of(load(file.path), model, torch.randn(1, 2, 12, 12)) < 1e-2
    with pytest.raises(Exception, match="dimension 2 must"):
        load(file.path)(torch.randn(2, 2, 13, 12))


class Log(list):
    pass


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_that_the_model_reaches_is_changed(fails):
    def forward(m, x):
        m.notes["by layer"][0].append(m.first(x))
        m.helper.seen.add(len(m.helper.seen))
        m.counts += 1
        m.dice.random()
        m.second.weight.data = m.second.weight.data * 1 if fails else torch.ones(8, 8)
        m.first.bias.requires_grad_(False)
        return m.first(x) * (x.sum().item() > 0 or 1 if fails else 1)

    model = layered(
        forward,
        notes={"by layer": [Log()]},
        helper=SimpleNamespace(seen=set()),
        counts=numpy.zeros(2),
        dice=random.Random(1),
    )
    address, names = model.second.weight.data_ptr(), set(vars(model))
    with pytest.raises(castplan.CastplanError, match="depends on a tensor's values") if fails else nullcontext():
        castplan.convert(model, noise(4, 8))
    assert (model.notes, model.helper.seen, model.counts.tolist()) == ({"by layer": [[]]}, set(), [0, 0])
    assert model.dice.random() == random.Random(1).random()
    assert (model.second.weight.data_ptr(), set(vars(model))) == (address, names)
    assert model.first.bias.requires_grad
    assert not model._forward_hooks


def test_threads_may_convert_one_model_at_once():
    def flags():
        backends = torch.backends
        return backends.mkldnn.enabled, backends.mha.get_fastpath_enabled(), torch.compiler.is_compiling()

    model, x, before = Mlp(), torch.randn(4, 16), flags()
    with ThreadPoolExecutor(3) as pool:
        modules = list(pool.map(lambda _: castplan.convert(model, x).module, range(3)))
    assert flags() == before
    assert max(error_of(module, model, x) for module in modules) < 1e-2

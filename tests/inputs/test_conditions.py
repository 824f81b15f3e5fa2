"""Conditions on sizes mean what their text means in Python: in a module, in a pickle and in a file."""

import copy
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from models import Wrapped
from torch import nn

import castplan
from castplan.backends.torch.script.module import GUARD_TEMPLATES
from castplan.backends.writing import guards
from castplan.inputs.conditions import axes_in, holds, parse, spell
from castplan.inputs.sentences import sentence
from castplan.inputs.sizes import Sizes, is_vacuous

on_each_condition = pytest.mark.parametrize(
    "text",
    [
        "(s[0][0] - 7) // 2 == -1 or s[0][0] % 3 != 1",
        "2 <= s[0][0] <= 4 and not s[0][0] > 3",
        "math.trunc(-0.4 * torch.sym_float(s[0][0])) >= -1",
        "max(1, math.ceil(s[0][0] / 4), 0) ** 2 < abs(3 - s[0][0])",
        "(s[0][0] if s[0][0] < 5 else round(s[0][0] / 2)) == min(4, inf)",
        "s[0][0] * 0.1 * 3 == s[0][0] * 0.3",  # algebra would make this always true or never
        "s[0][0] - (4 - s[0][0]) > 2 ** (1 + 2) and True",
    ],
)


def in_python(text):
    return [eval(text, {"s": [(size,)], "math": math, "torch": torch, "inf": math.inf}) for size in range(12)]


@on_each_condition
def test_a_condition_and_its_copies_mean_what_python_means(text):
    assert set(in_python(text)) == {True, False}
    sizes = Sizes([parse(text)])
    for each in (sizes, copy.deepcopy(sizes), pickle.loads(pickle.dumps(sizes))):
        assert each.conditions == sizes.conditions
        assert [each.accept([(size,)]) for size in range(12)] == in_python(text)


@on_each_condition
def test_a_files_guard_means_what_python_means(text):
    code = guards.translate(parse(text), guards.in_text(GUARD_TEMPLATES, lambda *_: "float(n)"))
    check = torch.jit.CompilationUnit(f"def check(n: int) -> bool:\n    return {code}\n").check
    assert [check(size) for size in range(12)] == in_python(text)


def test_a_format_refuses_a_condition_that_it_cannot_enforce():
    with pytest.raises(castplan.CastplanError, match=r"cannot enforce.*math\.log2"):
        guards.translate(parse("math.log2(s[0][0]) < 4"), guards.in_text(GUARD_TEMPLATES, lambda *_: "n"))


def test_a_division_by_zero_is_neither_cancelled_nor_raised():
    condition = parse("s[0][0] // s[0][0] == 1")
    assert [holds(condition, [(size,)]) for size in (0, 5)] == [False, True]
    assert [Sizes([condition]).accept([(size,)]) for size in (0, 5)] == [False, True]


def test_torchs_guards_reach_nested_inputs_and_numbers():
    inputs = {"batch": {"images": [0, SimpleNamespace(size=1)]}, "times": 2}
    condition = parse("Max(2, L['batch']['images'][1].size.size()[3]) % L['times'] == 0", inputs)
    assert axes_in(condition) == [(1, 3)]
    assert spell(condition, ["first", "second", "times"]) == "max(2, second.shape[3]) % times == 0"


@pytest.mark.parametrize("text", ["print(1) == 1", "L['y'].size()[0] == 1", "L['x'].size()[0] == 'a'", "L ==", "L > 1"])
def test_other_text_is_refused_and_not_run(text, capsys):
    with pytest.raises(castplan.CastplanError, match="not one on the sizes"):
        parse(text, {"x": 0})
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "as_a_limit", "in_a_corner"),
    [
        ("0 < s[0][0]", True, True),
        ("7 < 8 * s[0][0] * s[0][1] + s[1]", True, True),
        ("8 < 8 * s[0][0]", False, True),
        ("s[0][0] != 1", False, True),
        ("s[0][0] == 1", False, True),
        ("0 < 513 - s[0][0]", False, False),
        ("s[0][0] <= 512", False, False),
        ("10 < s[0][0]", False, False),
        ("s[0][0] % 8 == 0", False, False),
    ],
)
def test_vacuous_bounds(text, as_a_limit, in_a_corner):
    assert is_vacuous(parse(text)) == as_a_limit
    assert is_vacuous(parse(text), in_corner=True) == in_a_corner


def test_the_report_lists_the_limits_that_are_not_vacuous():
    always = ["0 < s[0][0]", "s[0][2] == 8"]
    sizes = Sizes([*always, "s[0][0] != 1"], [[*always, "s[0][0] == 1", "s[0][1] <= 10"]])
    assert sizes.described(["x"]) == [
        "x: dimension 2 must be 8",
        "x: dimension 1 must be at most 10 where another size is 1",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("s[0][1] == 256 or s[0][1] % 256 == 0", "x: dimension 1 must be a multiple of 256"),
        ("s[0][1] == 48000", "x: dimension 1 must be 48000"),
        ("0 < 513 - s[0][1]", "x: dimension 1 must be at most 512"),
        ("12 * s[0][0] < 2147483648", "x: dimension 0 must be at most 178956970"),
        ("s[0][0] > 10000", "x: dimension 0 must be at least 10001"),
        ("(s[0][2] - 1) // 2 + 1 == 14", "x: dimension 2 must be 27 or 28"),
        ("(s[0][2] - 1) // 4 != 0", "x: dimension 2 must be at least 5"),
        ("3 <= s[0][0] <= 80 and s[0][0] != 7", "x: dimension 0 must be from 3 to 80, but not 7"),
        ("s[0][0] % 8 == 0 and s[0][0] <= 8000", "x: dimension 0 must be a multiple of 8 and at most 8000"),
        ("s[0][0] % 5 != 0", "x: dimension 0 must not be a multiple of 5"),
        ("s[0][0] % 4 == 3", "x: dimension 0 must be a multiple of 4 plus 3"),
        ("s[0][0] % 5 != 4", "x: dimension 0 must not be a multiple of 5 plus 4"),
        ("s[1] != 4", "y must not be 4"),
        ("s[0][0] == s[1][2]", "y: dimension 2 must equal dimension 0 of x"),
        ("100 >= s[0][0] * s[0][1]", "dimension 0 times dimension 1 of x must be at most 100"),
        ("s[0][1] % s[1][1] == 0", "dimension 1 of x must be a multiple of dimension 1 of y"),
    ],
)
def test_a_limit_reads_as_a_sentence(text, words):
    assert sentence(parse(text), ["x", "y"]) == words


def test_a_pt2_file_says_its_limit_in_words_and_can_be_converted_again(tmp_path):
    model = Wrapped(lambda m, x: m.layer(x) * (1 if x.shape[0] % 4 == 0 else 2), layer=nn.Linear(8, 8))
    castplan.convert(model, torch.randn(8, 8), keep_fp32="*").save(tmp_path / "m.pt2")
    with pytest.raises(AssertionError, match="inputs_0: dimension 0 must be a multiple of 4"):
        torch.export.load(tmp_path / "m.pt2").module()(torch.randn(6, 8))
    again = castplan.convert(tmp_path / "m.pt2", torch.randn(4, 8))
    assert "inputs_0: dimension 0 must be a multiple of 4" in again.report.size_limits


def test_the_check_is_traced_by_compile_and_export():
    model = Wrapped(
        lambda m, x: m.layer(x) + m.table.weight[: x.shape[0]], layer=nn.Linear(8, 8), table=nn.Linear(8, 9)
    )
    result, x = castplan.convert(model, torch.randn(4, 8)), torch.randn(5, 8)
    assert "inputs_0: dimension 0 must be at most 9" in result.report.size_limits
    compiled = torch.compile(result.module, backend="eager", fullgraph=True, dynamic=True)
    exported = torch.export.export(result.module, (x,), strict=False).module()
    assert torch.equal(compiled(x), result.module(x))
    assert torch.equal(exported(x), result.module(x))
    with pytest.raises(castplan.CastplanError, match="dimension 0 must be at most 9"):
        torch.compile(result.module, backend="eager")(torch.randn(10, 8))

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import Cancelling, Mlp, noise
from oracle import watch
from torch import nn

import castplan

TESTS = Path(__file__).parents[1]


@pytest.fixture
def saved(tmp_path):
    model, samples = Cancelling(), noise(4, 16)
    result = castplan.convert(model, samples)
    result.plan.save(tmp_path / "plan.json")
    return model, samples, result, tmp_path / "plan.json"


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def test_round_trip_with_one_op_a_line(saved):
    _, _, result, path = saved
    assert castplan.Plan.load(path) == result.plan
    (line,) = (line for line in path.read_text().splitlines() if '"module": "fragile"' in line)
    op = json.loads(line.rstrip(","))
    assert (op["op"], op["dtype"], op["rule"]) == ("aten::linear", "float32", "measured")
    source_line = (TESTS / "models.py").read_text().splitlines()[int(op["source"].removeprefix("models.py:")) - 1]
    assert "self.fragile(" in source_line


def test_a_saved_plan_gives_the_same_module_from_other_samples_and_sources(saved):
    model, samples, result, path = saved
    program = torch.export.export(model, (samples[0],))
    for source, batch, plan in (
        (model, torch.randn(1, 16), path),
        (program, samples[0], castplan.Plan.load(path)),
    ):
        applied = castplan.convert(source, batch, plan=plan)
        assert applied.plan == result.plan
        assert torch.equal(applied.module(samples[1]), result.module(samples[1]))


def test_a_plan_does_not_depend_on_the_reshapes_that_sizes_bring():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    plan = castplan.convert(model, torch.randn(3, 5, 16)).plan
    x = torch.randn(1, 5, 16)
    assert castplan.convert(torch.export.export(model, (x,)), x, plan=plan).plan.ops == plan.ops


@pytest.mark.slow
def test_the_same_inputs_give_the_same_bytes_in_any_process():
    code = (
        "import castplan, failure_cases as cases\n"
        "for case in cases.CASES[10:20]: print(castplan.convert(*case()).plan.to_json())"
    )
    runs = [
        subprocess.run(
            [sys.executable, "-c", code],
            cwd=TESTS,
            env=os.environ | {"PYTHONHASHSEED": seed},
            capture_output=True,
            check=True,
        ).stdout
        for seed in ("1", "2")
    ]
    assert runs[0] == runs[1]
    assert b'"measured"' in runs[0]


def test_format_version_1_still_opens():
    model = Cancelling()
    module = castplan.convert(model, noise(4, 16), plan=TESTS / "released/version-1/cancelling.json").module
    kernels = watch(module, torch.randn(4, 16))
    assert kernels.dtypes_with(model.fragile.weight) == {torch.float32}
    assert kernels.dtypes_with(model.last.weight) == {torch.float16}


def test_an_op_edited_to_fp32_gets_its_fp32_weights(saved):
    model, samples, _, path = saved
    edit(path, lambda data: data["ops"][0].update(dtype="float32"))
    result = castplan.convert(model, samples, plan=path)
    assert torch.equal(result.module.first.weight, model.first.weight)
    assert result.plan.weights["first.weight"] == "float32"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows(saved, encoding):
    _, _, result, path = saved
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert castplan.Plan.load(path) == result.plan


def test_a_plan_is_verified_and_never_searched(saved):
    model, samples, _, path = saved
    edit(path, lambda data: [op.update(dtype="float16") for op in data["ops"]])
    with pytest.raises(castplan.ToleranceError, match="plan's error on these samples is"):
        castplan.convert(model, samples, plan=path)


def test_a_plan_brings_its_own_tolerance():
    model, samples = Cancelling(), noise(4, 16)
    plan = castplan.convert(model, samples, tolerance=9).plan
    assert castplan.convert(model, samples, plan=plan).report.error > 1e-2
    with pytest.raises(castplan.ToleranceError):
        castplan.convert(model, samples, plan=plan, tolerance=1e-2)


def test_other_weights_are_verified_and_noted(saved):
    _, samples, _, path = saved
    assert "other values of the weights" in str(castplan.convert(Cancelling(), samples, plan=path).report)


def test_a_plan_for_another_model_or_graph(saved):
    class Rewired(Cancelling):
        def forward(self, x):
            return self.last(self.first(self.fragile(x) - 1000))

    class Longer(Cancelling):
        def forward(self, x):
            return super().forward(x).relu()

    _, samples, _, path = saved
    for model, message in (
        (Mlp(), "another model"),
        (Rewired(), "another graph"),
        (Longer(), "not cover aten::relu"),
    ):
        with pytest.raises(castplan.CastplanError, match=f"{message}.* without the plan"):
            castplan.convert(model, samples, plan=path)


def test_options_that_conflict_with_the_plan(saved):
    model, samples, _, path = saved
    with pytest.raises(castplan.CastplanError, match="dtype='bfloat16' conflicts with the plan"):
        castplan.convert(model, samples, plan=path, dtype="bfloat16")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(version=5, extra=1), "newer castplan.*Upgrade"),
        (lambda data: data.update(version=0), '"version" is 0'),
        (lambda data: data.pop("format"), "not a castplan plan"),
        (lambda data: data.pop("ops"), 'needs a field "ops"'),
        (lambda data: data["ops"].append(3), "op 5 is not a JSON object"),
        (lambda data: data["ops"][0].update(dtype="fp32"), "is 'fp32'. It must be 'float32' or 'float16'"),
        (lambda data: data["ops"][0].update(dtpye="float32"), 'Did you mean "dtype"'),
        (lambda data: data["ops"][0].update(kernel="packed-float16"), "kernel of aten::linear in first"),
        (lambda data: data["policy"].update(tolerance="small"), "tolerance must be"),
        (lambda data: data["policy"].update(keep_fp32=[1]), "must be strings"),
    ],
)
def test_damaged_plans(saved, change, message):
    edit(saved[3], change)
    with pytest.raises(castplan.CastplanError, match=message):
        castplan.Plan.load(saved[3])


def test_a_plan_truncated_anywhere(saved):
    path = saved[3]
    content = path.read_bytes()
    for length in range(0, len(content) - 1, 7):
        path.write_bytes(content[:length])
        with pytest.raises(castplan.CastplanError, match="truncated"):
            castplan.Plan.load(path)

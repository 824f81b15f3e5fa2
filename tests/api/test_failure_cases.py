import pytest
import torch
from failure_cases import CASES, label_column_corrupted_with_tiny_l2
from oracle import error_of, relative_error, watch

import castplan


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_within_tolerance_with_the_safe_layer_in_float16(case):
    model, batches = case()
    result = castplan.convert(model, batches)
    errors = []
    for batch in batches:
        kernels = watch(result.module, *batch)
        assert kernels.dtypes_with(model.safe.weight) == {torch.float16}
        errors.append(relative_error(model(*batch), kernels.outputs))
    assert max(errors) <= 1e-2
    assert result.report.error == pytest.approx(max(errors), rel=1e-3)
    assert all(decision.reason and decision.source for decision in result.plan.ops if not decision.lowered)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_within_tolerance_in_bfloat16(case):
    model, batches = case()
    result = castplan.convert(model, batches, dtype=torch.bfloat16)
    assert max(error_of(result.module, model, *batch) for batch in batches) <= 1e-2
    assert torch.float16 not in {weight.dtype for weight in result.module.parameters()}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_from_a_decomposed_program(case):
    model, batches = case()
    with torch.no_grad():
        program = torch.export.export(model, batches[0]).run_decompositions()
    result = castplan.convert(program, batches)
    assert max(error_of(result.module, model, *batch) for batch in batches) <= 1e-2
    assert watch(result.module, *batches[0]).dtypes_with(model.safe.weight) == {torch.float16}


def test_labels_in_a_float_output_stay_exact():
    model, batches = label_column_corrupted_with_tiny_l2()
    module = castplan.convert(model, batches).module
    for x, label in batches:
        assert torch.equal(module(x, label)[:, -1], label.float())


def test_there_are_33_cases():
    assert len(CASES) == 33

import copy
import statistics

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
    assert 0.999 * statistics.median_low(errors) <= result.report.error <= 1.001 * max(errors)
    assert all(decision.reason and decision.source for decision in result.plan.ops if not decision.lowered)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@pytest.mark.lengthy
def test_within_tolerance_in_bfloat16(case):
    model, batches = case()
    result = castplan.convert(model, batches, dtype=torch.bfloat16)
    assert max(error_of(result.module, model, *batch) for batch in batches) <= 1e-2
    assert torch.float16 not in {weight.dtype for weight in result.module.parameters()}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@pytest.mark.lengthy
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


# The harm in these does not show in the L2 error of a run in torch, or may not on every CPU.
HARMED_OTHERWISE = (
    "harmless_overflow_inside_gelu",  # a control, which nothing harms
    "label_column_corrupted_with_tiny_l2",  # labels change
    "bitcast_depends_on_element_width",  # the view has another shape
    "tied_embedding_and_output_weight",  # a weight is stored twice
    "encoder_fast_path_under_autocast",  # it depends on the kernel that torch picks
    "resize_scale_must_stay_fp32",  # only an exported file is wrong
    "global_pool_needs_wide_accumulator",  # only a runtime with float16 sums is wrong
)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.__name__ not in HARMED_OTHERWISE], ids=lambda case: case.__name__
)
def test_each_case_breaks_a_stock_way_to_lower_it(case):
    """A case that survived them all would show nothing about castplan."""
    model, batches = case()

    def cast(dtype, *batch):
        return copy.deepcopy(model).to(dtype)(*(x.to(dtype) if x.is_floating_point() else x for x in batch))

    def autocast(dtype, *batch):
        with torch.autocast("cpu", dtype):
            return model(*batch)

    def breaks(lowered, dtype, batch):
        expected = model(*batch)
        try:
            return relative_error(expected, lowered(dtype, *batch)) > 1e-2
        except RuntimeError:  # mixed dtypes, or a kernel with no low form
            return True

    with torch.no_grad():
        assert any(breaks(way, torch.float16, batch) for way in (cast, autocast) for batch in batches)

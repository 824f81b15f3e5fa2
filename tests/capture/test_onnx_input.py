"""An ONNX file as the model. The oracles are ONNX Runtime on the original, and ONNX's own reference evaluator."""

import json
import pickle
import random
from unittest.mock import patch

import numpy
import onnx
import onnx.parser
import onnx.reference
import onnxruntime
import pytest
import torch
from commands import run_command
from loaders import MatMul
from onnx import numpy_helper
from oracle import relative_error

import castplan
from benchmarks.cases.onnx_nodes import NOT_RUN, RIGHT, node_cases, outcome_of
from castplan import CastplanError
from castplan.base.openvino_import import import_openvino
from castplan.worker.process import Worker


def noise(*shape, scale=1.0):
    return torch.randn(shape).numpy() * numpy.float32(scale)


def written(path, text, opset=17, ir_version=8, **weights):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)
    return path


def layers(path, scale=1.0, **options):
    text = """g (float[batch, 32] x) => (float[batch, 8] y) {
        [first] h = MatMul(x, a)
        [act] r = Relu(h)
        [last] z = Gemm<transB = 1>(r, b, c)
        [soft] y = Softmax<axis = 1>(z)
    }"""
    return written(
        path, text, a=noise(32, 256, scale=scale), b=noise(8, 256, scale=0.01 / scale), c=noise(8), **options
    )


def in_runtime(path, **feeds):
    return [torch.tensor(each) for each in onnxruntime.InferenceSession(path).run(None, feeds)]


def strictly(path, **feeds):
    return [
        torch.tensor(each) for each in onnx.reference.ReferenceEvaluator(str(path), new_ops=[MatMul]).run(None, feeds)
    ]


def low_share(path):
    """Of the bytes of all weights, in branches too."""

    def tensors(graph):
        yield from graph.initializer
        for attribute in (each for node in graph.node for each in node.attribute):
            yield from tensors(attribute.g)
            yield from [attribute.t] if attribute.HasField("t") else []

    arrays = [numpy_helper.to_array(each) for each in tensors(onnx.load(path).graph)]
    return sum(each.nbytes for each in arrays if each.dtype == numpy.float16) / sum(each.nbytes for each in arrays)


def converted(source, samples, **options):
    return castplan.convert(source, samples, **options).save(source.with_name("result.onnx")).path


def test_names_sizes_and_metadata_survive_and_the_file_is_not_touched(tmp_path):
    source = layers(tmp_path / "m.onnx")
    model = onnx.load(source)
    onnx.helper.set_model_props(model, {"characters": "a\nb"})
    onnx.save(model, source)
    before, x = source.read_bytes(), noise(9, 32)
    result = castplan.convert(source, [noise(4, 32), {"x": torch.randn(2, 32).double()}])
    path = result.save(tmp_path / "result.onnx").path
    onnx.checker.check_model(path, full_check=True)
    saved = onnx.load(path)
    assert (saved.graph.input, saved.graph.output) == (model.graph.input, model.graph.output)
    assert saved.metadata_props == model.metadata_props
    assert low_share(path) == 1
    expected = in_runtime(source, x=x)
    assert 1e-5 < relative_error(expected, strictly(path, x=x)) < 1e-2
    for module in (result.module, pickle.loads(pickle.dumps(result.module))):
        assert relative_error(expected, [module(x)["y"]]) < 1e-2
    xml = result.save(tmp_path / "result.xml")
    assert (
        relative_error(
            expected, [torch.tensor(import_openvino().compile_model(xml.path, "CPU", xml.load_options)(x)["y"])]
        )
        < 1e-2
    )
    with pytest.raises(CastplanError, match="which is the FP32 model"):
        result.save(source)
    assert source.read_bytes() == before


def test_a_matmul_that_would_overflow_is_rescaled(tmp_path):
    source, x = layers(tmp_path / "m.onnx", scale=1e4), noise(5, 32)
    path = converted(source, noise(4, 32))
    assert low_share(path) > 0.99
    assert relative_error(in_runtime(source, x=x), strictly(path, x=x)) < 1e-2


def test_selectors_plans_and_the_page(tmp_path):
    source, x = layers(tmp_path / "m.onnx"), noise(4, 32)
    result = castplan.convert(source, x, keep_fp32="la*", force_low="onnx::Softmax")
    assert {op.key.module: op.dtype for op in result.plan.ops if op.key.module != "act"} == {
        "first": "float16",
        "last": "float32",
        "soft": "float16",
    }
    result.plan.save(tmp_path / "plan.json")
    assert castplan.convert(source, x, plan=tmp_path / "plan.json").plan == result.plan
    result.report.to_html(tmp_path / "page.html")
    assert "onnx::Gemm" in (tmp_path / "page.html").read_text()
    assert result.report.details.measured().prevented


@pytest.mark.parametrize(
    "options", [{"target": "onnxruntime"}, {"target": "openvino"}, {"dtype": "bfloat16"}, {"io": "low"}]
)
def test_targets_and_dtypes(tmp_path, options):
    result = castplan.convert(layers(tmp_path / "m.onnx", opset=11), noise(4, 32), **options)
    assert result.save(tmp_path / ("r.xml" if options.get("target") == "openvino" else "r.onnx")).error < 1e-2


def test_an_old_file_with_weights_among_its_inputs_in_constants_and_out_of_order(tmp_path):
    text = """g (float[n, 32] x, float[32, 32] a) => (float[n, 32] y) {
        y = MatMul(m, t)
        m = MatMul(h, k)
        t = Transpose(a)
        h = MatMul(x, a)
    }"""
    source, x = written(tmp_path / "m.onnx", text, opset=9, ir_version=3, a=noise(32, 32, scale=0.2)), noise(3, 32)
    model = onnx.load(source)
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(noise(32, 32))))
    onnx.save(model, source)
    path = converted(source, x)
    assert path.stat().st_size < 0.6 * source.stat().st_size
    assert relative_error(in_runtime(source, x=x), strictly(path, x=x)) < 1e-2


def test_an_input_with_a_default_stays_one_if_a_sample_gives_it(tmp_path):
    text = "g (float[n, 8] x, float[8] gain) => (float[n, 8] y) { h = MatMul(x, a) \n y = Mul(h, gain) }"
    source, feeds = (
        written(tmp_path / "m.onnx", text, a=noise(8, 8), gain=noise(8)),
        {"x": noise(2, 8), "gain": noise(8)},
    )
    path = converted(source, feeds)
    for given in (feeds, {"x": feeds["x"]}):
        assert relative_error(in_runtime(source, **given), in_runtime(path, **given)) < 1e-2


def test_branches_loops_scans_and_functions(tmp_path):
    text = """g (float[n, 16] x, bool which, int64 trips) => (float[n, 16] y, float[n, 16] rows) {
        chosen = If(which) <
            then_branch = yes () => (float[n, 16] t) { t = local.Layer(x, a) },
            else_branch = no () => (float[n, 16] e) { e = MatMul(x, b) }>
        y = Loop(trips, , chosen) <body = turn (int64 i, bool going, float[n, 16] old) => (bool on, float[n, 16] new) {
            on = Identity(going)
            step = MatMul(old, c)
            new = Tanh(step)
        }>
        rows = Scan(x) <num_scan_inputs = 1, scan_input_directions = [1],
          body = one (float[16] row) => (float[16] out) {
            out = MatMul(row, d)
        }>
    }
    <domain: "local", opset_import: ["": 17]>
    Layer (p, w) => (q) { m = MatMul(p, w) \n q = Relu(m) }"""
    source = written(tmp_path / "m.onnx", text, **{name: noise(16, 16, scale=0.25) for name in "abcd"})
    result = castplan.convert(source, (noise(3, 16), True, 2))
    assert {name: dtype == "float16" for name, dtype in result.plan.weights.items()} == {
        name: name != "b" for name in "abcd"
    }
    path = result.save(tmp_path / "result.onnx").path
    for which in (True, False):
        feeds = {"x": noise(5, 16), "which": numpy.array(which), "trips": numpy.array(3)}
        assert 0 < relative_error(in_runtime(source, **feeds), in_runtime(path, **feeds)) < 1e-2


def test_ops_with_no_schema_quantised_parts_and_scales_stay_as_they_are(tmp_path):
    text = """g (float[1, 4, 4, 8] x) => (float[1, 4, 8, 8] y) {
        h = MatMul(x, a)
        g = com.microsoft.FastGelu(h)
        m = MatMul(g, b)
        big = Resize<mode = "nearest">(m, , scales)
        w = DequantizeLinear(bytes, step)
        [quantised] y = MatMul(big, w)
    }"""
    weights = {"scales": numpy.float32([1, 1, 2, 1]), "bytes": numpy.int8(noise(8, 8, scale=30)), "step": noise()}
    source, x = written(tmp_path / "m.onnx", text, a=noise(8, 8), b=noise(8, 8), **weights), noise(1, 4, 4, 8)
    result = castplan.convert(source, x, force_low="onnx::Resize")
    assert result.plan.weights == {"a": "float16", "b": "float16", "scales": "float32"}
    assert "quantised" in [op.key.module for op in result.report.fp32_ops]
    assert any("com.microsoft::FastGelu" in note for note in result.report.notes)
    assert relative_error(in_runtime(source, x=x), in_runtime(result.save(tmp_path / "r.onnx").path, x=x)) < 1e-2


def test_text_and_sequences(tmp_path, capfd):
    text = """g (string[n] words, seq(float[8]) rows) => (string[n] same, float[8] y) {
        same = Identity(words)
        zero = Constant<value_int = 0>()
        row = SequenceAt(rows, zero)
        y = MatMul(row, a)
    }"""
    source, feeds = (
        written(tmp_path / "m.onnx", text, a=noise(8, 8)),
        {"words": numpy.array(["é", "b"]), "rows": [noise(8)] * 2},
    )
    result = castplan.convert(source, feeds)
    assert result.module(**feeds)["same"] == ["é", "b"]
    assert 0 < result.save(tmp_path / "r.onnx").error < 1e-2


def test_noise_is_the_same_on_both_sides_and_stays_random_in_the_file(tmp_path, capfd):
    text = "g (float[n, 32] x) => (float[n, 32] y) { r = RandomNormalLike(x) \n s = Add(x, r) \n y = MatMul(s, a) }"
    source, x = written(tmp_path / "m.onnx", text, a=noise(32, 32)), noise(4, 32)
    result = castplan.convert(source, x)
    assert 0 < result.save(tmp_path / "r.xml").error < 2e-3
    session = onnxruntime.InferenceSession(result.save(tmp_path / "r.onnx").path)
    assert not numpy.allclose(*(session.run(None, {"x": x})[0] for _ in range(2)))
    numpy.save(tmp_path / "x.npy", x)
    assert run_command(capfd, f"check {tmp_path}/r.onnx --against {source} --samples {tmp_path}/x.npy")[0] == 0


def test_sound_is_judged_by_its_spectrum_and_what_sets_a_length_stays_fp32(tmp_path):
    text = """g (float[1, 16] x) => (float[1, 1, n] sound) {
        hidden = MatMul(x, early)
        lengths = MatMul(hidden, late)
        whole = Ceil(lengths)
        total = ReduceSumSquare<keepdims = 0>(whole)
        end = Add(total, least)
        times = Range(zero, end, one)
        wave = Sin(times)
        frames = Reshape(wave, shape)
        sound = ConvTranspose<strides = [4]>(frames, filter)
    }"""
    numbers = {name: numpy.array(each, "float32") for name, each in {"zero": 0, "one": 1, "least": 1000}.items()}
    weights = {"early": noise(16, 16, scale=0.2), "late": noise(16, 4), "filter": noise(1, 1, 8, scale=0.1)}
    source = written(tmp_path / "m.onnx", text, shape=numpy.array([1, 1, -1]), **numbers, **weights)
    result = castplan.convert(source, noise(1, 16))
    assert result.report.metric == "spectral"
    assert any("spectral" in note for note in result.report.notes)
    assert result.plan.weights == {"early": "float32", "late": "float32", "filter": "float16"}
    assert castplan.convert(source, noise(1, 16), metric="l2").report.metric == "l2"


@pytest.mark.parametrize(("steps", "dtype"), [(4000, "float32"), (20, "float16")])
def test_all_that_leads_to_a_long_phase_is_exact(tmp_path, steps, dtype):
    text = """g (float[n, 64] x) => (float[n, 8] y) {
        hidden = MatMul(x, early)
        pitch = MatMul(hidden, late)
        step = Sigmoid(pitch)
        phase = CumSum(step, axis)
        wave = Sin(phase)
        y = MatMul(wave, mix)
    }"""
    weights = {"early": noise(64, 512, scale=0.1), "late": noise(512, 64, scale=0.02), "mix": noise(64, 8)}
    source = written(tmp_path / "m.onnx", text, axis=numpy.array(0), **weights)
    result = castplan.convert(source, noise(steps, 64), tolerance=None)
    assert (result.plan.weights["early"], result.plan.weights["mix"]) == (dtype, "float16")


@pytest.mark.parametrize("length", ["n", "9"])
def test_onnx_runtime_loads_a_low_transpose_of_the_batch_axis(tmp_path, length):
    text = """g (float[LENGTH, 1, 32] x, float[LENGTH, m] alignment) => (float[1, 64, m] y) {
        states = LSTM<hidden_size = 32, direction = "bidirectional">(x, w, r)
        by_time = Transpose<perm = [0, 2, 1, 3]>(states)
        joined = Reshape(by_time, shape)
        channels = Transpose<perm = [1, 2, 0]>(joined)
        y = MatMul(channels, alignment)
    }""".replace("LENGTH", length)
    weights = {"w": noise(2, 128, 32, scale=0.1), "r": noise(2, 128, 32, scale=0.1), "shape": numpy.array([0, 0, -1])}
    source = written(tmp_path / "m.onnx", text, **weights)
    result = castplan.convert(source, [(noise(9, 1, 32), noise(9, 20))], force_low="onnx::MatMul")
    assert result.report.lowered_share == 1
    assert 0 < result.save(tmp_path / "r.onnx").error < 1e-2


def test_a_file_with_every_op_pinned_has_no_error_at_all(tmp_path):
    text = "g (float[n, 700] x) => (float[n, 64] y) { y = MatMul(x, matrix) }"
    source = written(tmp_path / "m.onnx", text, matrix=noise(700, 64))
    assert castplan.convert(source, noise(9, 700), tolerance=0).report.error == 0


def test_a_stream_carries_an_output_into_an_input(tmp_path):
    text = """g (float[1, 8] x, float[1, 8] state) => (float[1, 8] y, float[1, 8] next) {
        h = MatMul(x, a) \n next = Add(state, h) \n y = Tanh(next)
    }"""
    steps = [{"x": noise(1, 8), "state": numpy.zeros((1, 8), "float32")} for _ in range(20)]
    result = castplan.convert(
        written(tmp_path / "m.onnx", text, a=noise(8, 8)), castplan.Stream(steps, {"state": "next"})
    )
    assert 0 < result.save(tmp_path / "r.onnx").error < 1e-2


def test_bad_files_and_samples_are_named(tmp_path):
    source, x = layers(tmp_path / "m.onnx"), noise(4, 32)
    (tmp_path / "cut.onnx").write_bytes(source.read_bytes()[:5000])
    (tmp_path / "inner").mkdir()
    onnx.save(
        onnx.load(source), tmp_path / "split.onnx", save_as_external_data=True, location="weights", size_threshold=0
    )
    assert castplan.convert(tmp_path / "split.onnx", x).report.weight_ratio == 0.5
    model = onnx.load(tmp_path / "split.onnx", load_external_data=False)
    (tmp_path / "inner" / "alone.onnx").write_bytes(model.SerializeToString())
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../weights"
    (tmp_path / "inner" / "outside.onnx").write_bytes(model.SerializeToString())
    for message, call in {
        r"cut\.onnx as ONNX.*truncated": lambda: castplan.convert(tmp_path / "cut.onnx", x),
        r"alone\.onnx keeps a in .*weights, which is missing": lambda: castplan.convert(
            tmp_path / "inner/alone.onnx", x
        ),
        r"outside\.onnx.*outside its folder": lambda: castplan.convert(tmp_path / "inner/outside.onnx", x),
        r'm\.onnx has no input "z".*"x" as float32\[batch, 32\]': lambda: castplan.convert(source, {"z": x}),
        r'Batch 2.*m\.onnx takes "x".*float32\[32\]': lambda: castplan.convert(source, [x, x[0]]),
        r'm\.onnx takes "x".*given <U1': lambda: castplan.convert(source, numpy.full((4, 32), "a")),
        r"m\.onnx was given 2 inputs": lambda: castplan.convert(source, (x, x)),
        "generic, onnxruntime, openvino": lambda: castplan.convert(source, x, target="native"),
        r"saves as \.onnx or \.xml": lambda: castplan.convert(source, x).save(tmp_path / "r.pt2"),
    }.items():
        with pytest.raises(CastplanError, match=message):
            call()


def test_the_command_line_converts_and_checks(tmp_path, capfd):
    source = layers(tmp_path / "m.onnx", scale=1e4)
    numpy.savez(tmp_path / "one.npz", x=noise(4, 32))
    samples = f"--samples {tmp_path}/one.npz"
    assert run_command(capfd, f"convert {source} {samples} -o {tmp_path}/r.onnx -o {tmp_path}/r.xml")[0] == 0
    for name in ("r.onnx", "r.xml"):
        assert run_command(capfd, f"check {tmp_path}/{name} --against {source} {samples}")[0] == 0
    assert (
        run_command(capfd, f"convert {source} {samples} --force-low first --tolerance none -o {tmp_path}/bad.onnx")[0]
        == 0
    )
    status, output, _ = run_command(capfd, f"check {tmp_path}/bad.onnx --against {source} {samples} --json --time")
    assert status == 1
    assert json.loads(output)["first_overflow"].startswith("first (MatMul)")


@pytest.mark.lengthy
def test_a_seeded_part_of_onnxs_own_node_cases(tmp_path):
    chosen = random.Random(0).sample(sorted(node_cases()), 200)
    with patch("castplan.api.saving.Worker", lambda: Worker(in_process=True)):
        outcomes = {name: outcome_of(node_cases()[name], tmp_path) for name in chosen}
    others = {name: outcome for name, outcome in outcomes.items() if outcome not in (RIGHT, NOT_RUN)}
    assert all("refused: The FP32 model itself gives NaN" in outcome for outcome in others.values()), others
    assert list(outcomes.values()).count(RIGHT) > 130


def test_the_standard_domain_may_be_spelled_out(tmp_path):
    source, x = layers(tmp_path / "m.onnx"), noise(4, 32)
    model = onnx.load(source)
    for part in (model.opset_import[0], model.graph.node[0]):
        part.domain = "ai.onnx"
    onnx.save(model, source)
    result = converted(source, [{"x": x}])
    assert low_share(result) > 0.99
    assert relative_error(in_runtime(result, x=x), in_runtime(source, x=x)) < 1e-2


def test_a_model_with_no_standard_op_is_kept(tmp_path):
    text = """<ir_version: 8, opset_import: ["ai.onnx.ml": 1]>
    g (float[batch, 2] x) => (float[batch, 2] y) { y = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (x) }"""
    onnx.save(onnx.parser.parse_model(text), source := tmp_path / "m.onnx")
    saved = castplan.convert(source, [{"x": torch.randn(4, 2)}]).save(tmp_path / "new.onnx")
    x = torch.randn(3, 2)
    assert torch.allclose(in_runtime(saved.path, x=x.numpy())[0], 2 * (x - 1))


def with_sparse_weight(path, places, in_a_node=False):
    model = onnx.load(written(path, "g (float[batch, 4] x) => (float[batch, 3] y) { y = MatMul(x, w) }"))
    values = numpy_helper.from_array(numpy.float32([0.5, -2, 3]), "w")
    sparse = onnx.helper.make_sparse_tensor(values, numpy_helper.from_array(numpy.int64(places)), [4, 3])
    if in_a_node:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("in_a_node", [False, True])
@pytest.mark.parametrize("places", [[1, 5, 9], [[0, 1], [1, 2], [3, 0]]], ids=["flat", "by axis"])
def test_a_sparse_weight_is_written_out(tmp_path, places, in_a_node):
    x = noise(5, 4)
    result = converted(with_sparse_weight(tmp_path / "m.onnx", places, in_a_node), [{"x": x}])
    assert low_share(result) == 1
    assert relative_error(in_runtime(result, x=x), [torch.tensor(x[:, [3, 0, 1]] * numpy.float32([3, 0.5, -2]))]) < 1e-2


def test_a_sparse_weight_with_an_index_past_its_end_is_refused(tmp_path):
    with pytest.raises(CastplanError, match="sparse weight w, whose indices do not fit"):
        castplan.convert(with_sparse_weight(tmp_path / "m.onnx", [1, 5, 12]), [{"x": noise(5, 4)}])


@pytest.mark.parametrize(
    ("step", "is_held"),
    [
        ("Clip<min = 0.000000001>(h)", True),
        ("Clip<min = 0.0, max = 6.0>(h)", False),
        ("Pad<pads = [0, 0, 0, 0], value = -1000000000.0>(h)", True),
        ("LeakyRelu<alpha = 0.00000001>(h)", True),
        ("BatchNormalization<epsilon = 0.000000001>(h, one, one, one, uneven)", True),
        ("BatchNormalization<epsilon = 0.00001>(h, one, one, one, one)", False),
    ],
)
def test_a_literal_in_an_attribute_is_checked_like_any_other(tmp_path, step, is_held):
    text = f"g (float[batch, 8] x) => (float[batch, 8] y) {{ h = MatMul(x, w)\n [step] s = {step}\n y = MatMul(s, w) }}"
    one = numpy.ones(8, "float32")
    uneven = numpy.float32([1e-7, *one[1:]])
    source = written(tmp_path / "m.onnx", text, opset=10, w=noise(8, 8, scale=0.01), one=one, uneven=uneven)
    result = castplan.convert(source, [{"x": noise(4, 8)}], tolerance=None)
    rules = [op.rule for op in result.report.fp32_ops if op.key.module == "step"]
    assert (rules == ["constant"]) == is_held


def test_a_product_over_a_free_length_has_room(tmp_path):
    text = """g (float[length, 8] x) => (float[8, 8] y) {
        h = MatMul(x, w)
        t = Transpose(h)
        [gram] p = MatMul(t, h)
        y = LpNormalization(p)
    }"""
    source, long = written(tmp_path / "m.onnx", text, w=noise(8, 8)), noise(20_000, 8)
    result = converted(source, [{"x": noise(6, 8)}])
    assert low_share(result) == 1
    assert relative_error(in_runtime(source, x=long), strictly(result, x=long)) < 1e-2

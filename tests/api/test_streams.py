"""`castplan.Stream`: state that is carried through arguments, and state inside the model."""

import copy
import json

import numpy
import onnxruntime
import pytest
import soundfile
import torch
from commands import run_command
from loaders import load
from oracle import relative_error, weight_bytes
from torch import nn

import castplan
from castplan import CastplanError, Stream
from castplan.base.openvino_import import import_openvino

pytestmark = pytest.mark.lengthy


class Integrator(nn.Module):
    """Each step adds little to the state, so rounding the state shows only after many."""

    def __init__(self):
        super().__init__()
        self.drive, self.read = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x, hidden):
        hidden = hidden + 1e-4 * self.drive(x).abs()
        return self.read(hidden - 1), hidden


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.read = nn.LSTMCell(16, 32), nn.Linear(32, 4)

    def forward(self, x, state=None):
        state = self.cell(x, state)
        return {"score": self.read(state[0]), "state": state}


class Smoother(nn.Module):
    def __init__(self, start=0.0):
        super().__init__()
        self.first, self.last = nn.Linear(16, 32), nn.Linear(32, 4)
        self.register_buffer("average", torch.full((1, 32), start))

    def forward(self, x, sr: int = 16000):
        self.average.mul_(0.9).add_(self.first(x).tanh() * (sr / 16000))
        return self.last(self.average)


def smoother():
    torch.manual_seed(0)
    return Smoother().eval()


def steps(count, rows=1):
    return list(torch.randn(count, rows, 16))


@torch.no_grad()
def worst_step(expected, actual):
    return max(relative_error(*pair) for pair in zip(expected, actual, strict=True))


def integrated(module, inputs):
    hidden = torch.ones(1, 16)
    for x in inputs:
        output, hidden = module(x, hidden)
        yield output


def test_an_error_that_builds_up_is_seen_and_pinned():
    model, inputs, start = Integrator().eval(), steps(400), torch.ones(1, 16)
    stream = Stream([(x, start) for x in inputs], carry={"hidden": 1})
    rounded = castplan.convert(model, stream, force_low=["aten::add"], tolerance=None)
    one_step = castplan.convert(model, (inputs[0], start), force_low=["aten::add"], tolerance=None)
    truth = worst_step(integrated(model, inputs), integrated(rounded.module, inputs))
    assert rounded.report.error >= 0.9 * truth > 10 * one_step.report.error

    result, unseen = castplan.convert(model, stream), steps(400)
    assert worst_step(integrated(model, unseen), integrated(result.module, unseen)) < 1e-2


@pytest.mark.parametrize("name", ["m.onnx", "m.pt"])
def test_a_file_is_verified_on_the_whole_stream(tmp_path, name):
    model, inputs = Integrator().eval(), steps(100)
    stream = Stream([(inputs[0], torch.ones(1, 16)), *inputs[1:]], carry={"hidden": 1})
    result = castplan.convert(model, stream, force_low=["aten::add"], tolerance=None)
    assert result.save(tmp_path / name).error == pytest.approx(result.report.error, rel=0.1)


def test_nested_state_is_carried_by_name_and_may_start_as_none():
    model, inputs = Cell().eval(), steps(20, rows=2)
    result = castplan.convert(model, Stream(iter(inputs), carry={"state": "state"}))
    own, theirs = None, (torch.zeros(2, 32), torch.zeros(2, 32))
    for x in inputs:
        expected, actual = model(x, own), result.module(x, state=theirs)
        own, theirs = expected["state"], actual["state"]
        assert relative_error(expected["score"], actual["score"]) < 1e-2
    assert any("Pass zeros" in note for note in result.report.notes)


@pytest.fixture(scope="module", params=[0.0, 0.5])
def smoothing(request):
    torch.manual_seed(0)
    model = Smoother(request.param).eval()
    return model, castplan.convert(model, [Stream(steps(30)), Stream(steps(10))])


def test_state_inside_the_model_is_left_as_it_was(smoothing):
    model, result = smoothing
    assert model.average.unique().numel() == 1
    unseen, own, theirs = steps(50), copy.deepcopy(model), copy.deepcopy(result.module)
    assert worst_step(map(own, unseen), map(theirs, unseen)) < 1e-2
    assert result.report.batches == 2
    assert result.report.lowered_share >= 0.8


@pytest.mark.parametrize("name", ["m.onnx", "m.xml"])
def test_a_format_with_no_state_takes_the_buffer_and_returns_it(smoothing, tmp_path, name):
    model, result = smoothing
    saved = result.save(tmp_path / name)
    if saved.format == "onnx":
        session = onnxruntime.InferenceSession(saved.path)
        assert [(each.name, each.shape) for each in session.get_inputs()][1:] == [("average", [1, 32])]
        assert [each.name for each in session.get_outputs()] == ["output", "average_out"]
        run = lambda feeds: session.run(None, feeds)  # noqa: E731
    else:
        compiled = import_openvino().compile_model(saved.path, "CPU", saved.load_options)
        run = lambda feeds: compiled(feeds).to_tuple()  # noqa: E731
    companion = tmp_path / f"{name}.state.npz"
    assert companion.exists() == bool(model.average.any())
    state = numpy.load(companion)["average"] if companion.exists() else numpy.zeros((1, 32), numpy.float32)
    assert numpy.array_equal(saved.initial_state["average"], state)
    own = copy.deepcopy(model)
    for x in steps(30):
        output, state = run({"x": x.numpy(), "average": state})
        assert relative_error(own(x), torch.from_numpy(output)) < 1e-2


class TwoSums(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.a = nn.Linear(16, 4), nn.Module()
        self.a.register_buffer("b", torch.ones(1, 16))
        self.register_buffer("a_b", torch.full((1, 16), -2.0))

    def forward(self, x):
        return self.read(self.a.b.add_(x) + self.a_b.mul_(0.5))


def test_buffers_that_are_spelled_alike_get_an_input_each(tmp_path):
    model = TwoSums().eval()
    saved = castplan.convert(model, Stream(steps(5))).save(tmp_path / "m.onnx")
    state = {name: tensor.numpy() for name, tensor in saved.initial_state.items()}
    assert {name: array[0, 0] for name, array in state.items()} == {"a_b": 1, "state_a_b": -2}
    (x,) = steps(1)
    output, *_ = onnxruntime.InferenceSession(saved.path).run(None, {"x": x.numpy(), **state})
    assert relative_error(model(x), torch.from_numpy(output)) < 1e-2


def test_a_torch_file_keeps_its_own_state(smoothing, tmp_path):
    model, result = smoothing
    unseen = steps(30)
    assert worst_step(map(copy.deepcopy(model), unseen), map(load(result.save(tmp_path / "m.pt").path), unseen)) < 1e-2


def test_a_branch_that_only_later_steps_take_is_converted(tmp_path):
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.now, self.before, self.last = nn.Linear(16, 8), nn.Linear(16, 8), torch.zeros(0)

        def forward(self, x):
            y = self.now(x)
            if len(self.last):
                y = y + self.before(self.last)
            self.last = x
            return y

    model, unseen = torch.jit.script(Late().eval()), steps(5)
    result = castplan.convert(model, Stream(steps(5)))
    assert result.report.lowered_share == 1
    assert result.report.weight_ratio < 0.6
    assert weight_bytes(result.module) < 0.6 * weight_bytes(model)
    assert worst_step(map(model, unseen), map(load(result.save(tmp_path / "m.pt").path), unseen)) < 1e-2


@pytest.mark.parametrize("target", ["native", "onnxruntime"])
def test_a_timed_target_takes_streams(tmp_path, target):
    result = castplan.convert(smoother(), Stream(steps(10)), target=target)
    assert result.save(tmp_path / ("m.pt" if target == "native" else "m.onnx")).error < 1e-2


def test_bad_streams_get_the_choices():
    model, given = Integrator().eval(), [(x, torch.ones(1, 16)) for x in steps(3)]
    for message, samples in {
        r'output 0, which is float32\[1, 4\].*"hidden".*output\[1\] is float32\[1, 16\]': Stream(given, {"hidden": 0}),
        r"no output 2.*output\[0\], output\[1\]": Stream(given, {"hidden": 2}),
        '"hiden".*Its arguments are: x, hidden': Stream(given, {"hiden": 1}),
        "carry maps names": Stream(given, ["hidden"]),
        "list of batches, not a Tensor": Stream(torch.randn(5, 1, 16)),
        "Stream 2 cannot be read. No samples": [Stream(given), Stream([])],
        "mix streams and plain batches": [given[0], Stream(given)],
        "step 2 of stream 2": [Stream(given), Stream([given[0], (torch.randn(1, 5), torch.ones(1, 16))])],
    }.items():
        with pytest.raises(CastplanError, match=message):
            castplan.convert(model, samples)


def test_the_command_line_makes_streams_of_sound_and_of_folders(capfd, tmp_path):
    soundfile.write(tmp_path / "long.wav", numpy.random.default_rng(0).uniform(-1, 1, 16 * 40 + 5), 8000)
    (tmp_path / "steps").mkdir()
    for number, x in enumerate(steps(12)):
        numpy.save(tmp_path / "steps" / f"{number}.npy", x.numpy())
    start = f"convert {__name__}:smoother --samples"
    status, output, _ = run_command(capfd, f"{start} {tmp_path}/long.wav --chunk 16 -o {tmp_path}/m.pt --json")
    assert status == 0
    assert '"batches": 1' in output
    with pytest.raises(Exception, match=r"\bsr\b.*8000"):  # The file's own rate was passed, and is now fixed.
        load(tmp_path / "m.pt")(torch.randn(1, 16), 16000)
    status, output, _ = run_command(capfd, f"{start} {tmp_path}/steps --stream -o {tmp_path}/m.onnx --json")
    assert status == 0
    assert '"batches": 1' in output
    assert (
        run_command(capfd, f"check {tmp_path}/m.onnx --against {__name__}:smoother --samples {tmp_path}/steps")[0] == 0
    )
    status, _, error = run_command(capfd, f"{start} {tmp_path}/long.wav --stream")
    assert status == 2
    assert "--chunk 512" in error


def integrator():
    torch.manual_seed(0)
    return Integrator().eval()


def cell():
    torch.manual_seed(0)
    return Cell().eval()


def folder_of(folder, inputs, **first):
    folder.mkdir()
    for number, x in enumerate(inputs):
        numpy.savez(folder / f"{number}.npz", x=x.numpy(), **first)
    return folder


def checked(capfd, path, against, options):
    status, output, error = run_command(capfd, f"check {path} --against {against} --json --samples {options}")
    assert status < 2, error
    return json.loads(output)


def test_check_sees_an_error_that_builds_up_in_carried_state(capfd, tmp_path):
    model, inputs, start = integrator(), steps(200), torch.ones(1, 16)
    rounded = castplan.convert(model, (inputs[0], start), force_low=["aten::add"], tolerance=None)
    path, against = rounded.save(tmp_path / "m.pt").path, f"{__name__}:integrator"
    folder = folder_of(tmp_path / "steps", inputs, hidden=start.numpy())
    assert checked(capfd, path, against, folder)["passed"]

    found = checked(capfd, path, against, f"{folder} --carry hidden=1")
    with torch.no_grad():
        errors = list(map(relative_error, integrated(model, inputs), integrated(load(path), inputs)))
    assert not found["passed"]
    assert found["error"] == pytest.approx(max(errors), rel=0.1)
    first = 1 + next(number for number, error in enumerate(errors) if error > 1e-2)
    assert found["first_step_above"] == {"step": pytest.approx(first, abs=3), "batch": 1}

    for carry, message in {
        "hidden=0": "an output that fits",
        "hidden=2": "no output 2",
        "hiden=1": "x, hidden",
    }.items():
        status, _, error = run_command(capfd, f"check {path} --against {against} --samples {folder} --carry {carry}")
        assert status == 2
        assert message in error


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_check_carries_nested_state_that_starts_as_none(capfd, tmp_path, name):
    path = castplan.convert(cell(), Stream(steps(5), carry={"state": "state"})).save(tmp_path / name).path
    found = checked(capfd, path, f"{__name__}:cell", f"{folder_of(tmp_path / 'a', steps(20))} --carry state=state")
    assert 0 < found["error"] < 1e-2


@pytest.mark.parametrize(("name", "kind"), [("m.onnx", "script"), ("m.so", "script"), ("m.pt", "exported")])
def test_check_plays_state_inside_the_model_and_starts_each_stream_afresh(capfd, tmp_path, name, kind):
    model, against = Smoother(0.5).eval(), tmp_path / "fp32"
    result = castplan.convert(model, Stream(steps(10)))
    path = result.save(tmp_path / name, format="tvm" if name == "m.so" else None).path
    if kind == "exported":
        torch.export.save(torch.export.export(model, (torch.randn(1, 16),)), against := against.with_suffix(".pt2"))
    else:
        torch.jit.script(model).save(against := against.with_suffix(".pt"))
    # An exported program knows its dtypes, so it takes wider arrays.
    inputs = [x.double() if kind == "exported" else x for x in steps(20)]
    folders = f"{folder_of(tmp_path / 'a', inputs[:10])} {folder_of(tmp_path / 'b', inputs[10:])}"
    found = checked(capfd, path, against, f"{folders} --stream")
    assert found["batches"] == 2
    assert 0 < found["error"] < 1e-2


def test_check_gives_a_torchscript_file_the_sounds_rate(capfd, tmp_path):
    torch.jit.script(smoother()).save(path := tmp_path / "m.pt")
    soundfile.write(tmp_path / "a.wav", numpy.random.default_rng(0).uniform(-1, 1, 16 * 5), 8000)
    assert checked(capfd, path, f"{__name__}:smoother", f"{tmp_path}/a.wav --chunk 16")["error"] < 1e-5


def test_check_fails_a_file_that_forgets_its_state(capfd, tmp_path):
    class Forgetful(Smoother):
        def forward(self, x):
            return self.last(self.first(x).tanh())

    forgetful = Forgetful().eval()
    forgetful.load_state_dict(smoother().state_dict())
    torch.jit.trace(forgetful, torch.randn(1, 16)).save(path := tmp_path / "m.pt")
    folder = folder_of(tmp_path / "steps", steps(5))
    assert checked(capfd, path, f"{__name__}:smoother", folder)["passed"]
    assert checked(capfd, path, f"{__name__}:smoother", f"{folder} --stream")["first_step_above"]["step"] == 2

"""Samples and plans as people really have them, and as damage leaves them."""

import json
import os
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import soundfile
import torch
from commands import run_command
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from models import Mlp, Wrapped
from torch import nn

import castplan
from castplan.cli.array_files import LARGEST_SAMPLE
from castplan.cli.sample_files import read_samples, read_sound
from castplan.cli.sample_paths import sample_paths
from castplan.cli.text_files import read_lines
from castplan.core import plan_file
from castplan.inputs.samples import read_batches

PLAN = Path(__file__).parents[1] / "released/version-1/cancelling.json"
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 150)),
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(*names):
    return read_batches((each.batch for each in read_samples(sample_paths(list(map(Path, names))), None)), None)


def write_every_kind():
    tensors = {"x": torch.arange(6.0).reshape(2, 3).double() / 4, "ids": torch.tensor([3, 1], dtype=torch.int32)}
    numpy.savez_compressed("b.npz", **tensors)
    safetensors.torch.save_file(tensors, "b.safetensors")
    torch.save(tensors, "b.PT")
    numpy.save("b.npy", tensors["x"])
    return {"x": tensors["x"].float(), "ids": tensors["ids"].long()}


def test_every_array_file_gives_the_clean_batch():
    clean = write_every_kind()
    for batch in read("b.npz", "b.safetensors", "b.PT"):
        torch.testing.assert_close(batch.kwargs, clean, rtol=0, atol=0)
    torch.save(tuple(clean.values()), "tuple.pt")
    torch.testing.assert_close(read("tuple.pt")[0].args, tuple(clean.values()), rtol=0, atol=0)


def test_a_folder_gives_its_samples_in_numeric_order(capsys):
    Path("data/more").mkdir(parents=True)
    for number, name in enumerate(["b2", "b10", "more/b1"]):
        numpy.save(f"data/{name}.npy", [number])
    for name in ("README.txt", "._b2.npy", "Thumbs.db"):
        Path("data", name).write_text("not a sample")
    assert [batch.args[0].item() for batch in read("data")] == [0, 1, 2]
    assert capsys.readouterr().err == "Note: In data, these are not read as samples: README.txt.\n"


def test_an_exported_program_gets_the_dtypes_that_it_declares(capfd):
    model = Wrapped(lambda self, ids: self.table(ids), table=nn.Embedding(9, 4))
    torch.export.save(torch.export.export(model, (torch.ones(2, dtype=torch.int32),)), "m.pt2")
    for name, values in {"wide": [1, 2], "huge": [1, 2**40], "fractions": [1, 2.5]}.items():
        numpy.save(name, values)
    run = partial(run_command, capfd)
    assert run("convert m.pt2 --samples wide.npy")[0] == 0
    assert all("cannot hold" in run(f"convert m.pt2 --samples {name}.npy")[2] for name in ("huge", "fractions"))


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("name", ["code.pt", "code.npy", "code.npz", "pickle.npy"])
def test_code_in_a_sample_is_never_run(name):
    torch.save(Touching(), "code.pt")
    numpy.save("code.npy", numpy.array([Touching()]))
    numpy.savez("code.npz", x=numpy.array([Touching()]))
    numpy.array([Touching()]).dump("pickle.npy")
    with pytest.raises(castplan.CastplanError, match=r"(?i)pickle|Python objects"):
        read(name)
    assert not Path("ran").exists()


def test_arrays_that_cannot_be_samples():
    torch.save([torch.ones(2), torch.ones(2)], "list.pt")
    numpy.save("words.npy", ["a", "b"])
    numpy.save("huge.npy", [1e300])
    for name, message in {"list.pt": "several batches", "words.npy": "not of numbers", "huge.npy": "too large"}.items():
        with pytest.raises(castplan.CastplanError, match=message):
            read(name)


def test_a_sample_that_unpacks_past_the_limit_is_refused_unread():
    with zipfile.ZipFile("big.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"")
        archive.filelist[0].file_size = LARGEST_SAMPLE + 1
    with pytest.raises(castplan.CastplanError, match="limit of 4 GiB"):
        read("big.npz")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_as_editors_save_it(encoding):
    Path("p.txt").write_bytes("Grüße\r\n\r\n  two words \rthree\n".encode(encoding))
    assert read_lines(Path("p.txt")) == {1: "Grüße", 3: "two words", 4: "three"}


@pytest.mark.parametrize(
    ("content", "message"), [(b"\n \n", "empty"), (b"ok\nGr\xfc\xdfe", "Line 2"), (b"a\0b\0", "binary")]
)
def test_text_that_cannot_be_read(content, message):
    Path("p.txt").write_bytes(content)
    with pytest.raises(castplan.CastplanError, match=message):
        read_lines(Path("p.txt"))


@pytest.mark.parametrize("container", ["WAV", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT"])
def test_wav_of_any_kind(container, subtype):
    soundfile.write("s.wav", [[0, 0], [0.75, 0.25], [-0.25, -0.25]], 44100, subtype, format=container)
    waveform, rate = read_sound(Path("s.wav"))
    assert (waveform.tolist(), rate) == ([0, 0.5, -0.25], 44100)


def test_a_cut_wav_is_refused():
    soundfile.write("s.wav", numpy.zeros(1000), 8000)
    Path("s.wav").write_bytes(Path("s.wav").read_bytes()[:1000])
    with pytest.raises(EOFError):
        read_sound(Path("s.wav"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows(encoding):
    Path("p.json").write_text(PLAN.read_text(), encoding, newline="\r\n")
    assert castplan.Plan.load("p.json") == castplan.Plan.load(PLAN)


def test_plans_past_the_limits_are_refused():
    Path("deep.json").write_text("[" * 100_000)
    with Path("large.json").open("wb") as file:
        file.truncate(plan_file.LARGEST_FILE + 1)
    for name, message in {"deep.json": "deeper than 16", "large.json": "larger than 64 MiB"}.items():
        with pytest.raises(castplan.CastplanError, match=message):
            castplan.Plan.load(name)
    data = json.loads(PLAN.read_text())
    data["ops"][0]["reason"] = '\\"' + "[" * 99
    assert plan_file.decode(json.dumps(data).encode())[1].ops[0].reason == data["ops"][0]["reason"]


edits = st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=3)
scalars = st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=5)
json_values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner))


def damaged(content, changes):
    for place, removed, inserted in changes:
        place %= len(content) + 1
        content = content[:place] + inserted + content[place + removed :]
    return content


def survives_saving(content):
    """A plan is either refused with our own error, or is whole."""
    with suppress(castplan.CastplanError):
        Path("p.json").write_bytes(content)
        plan = castplan.Plan.load("p.json")
        plan.save("again.json")
        assert castplan.Plan.load("again.json") == plan
        assert float(plan.policy.limit) >= 0


@seeded
@given(edits)
def test_fuzzed_plan_bytes(changes):
    survives_saving(damaged(PLAN.read_bytes(), changes))


@seeded
@given(st.data(), json_values)
def test_fuzzed_plan_fields(choices, value):
    data = json.loads(PLAN.read_text())
    holder = choices.draw(st.sampled_from([data, data["policy"], data["fingerprints"], data["weights"], *data["ops"]]))
    holder[choices.draw(st.sampled_from([*holder, "scales", "kernel"]))] = value
    survives_saving(json.dumps(data).encode())


@seeded
@given(st.sampled_from(["b.npz", "b.npy", "b.safetensors", "b.PT"]), edits)
def test_fuzzed_array_files(name, changes):
    write_every_kind()
    Path(name).write_bytes(damaged(Path(name).read_bytes(), changes))
    with suppress(castplan.CastplanError):
        assert all(tensor.dtype != torch.float64 for tensor in read(name)[0].tensors())


@seeded
@given(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), edits)
def test_fuzzed_text(encoding, changes):
    Path("p.txt").write_bytes(damaged("Grüße\r\ntwo words\n".encode(encoding), changes))
    with suppress(castplan.CastplanError):
        assert all(line and not set(line) & set("\0\r\n\ufeff") for line in read_lines(Path("p.txt")).values())


@pytest.mark.parametrize("command", ["convert models:Mlp", "convert m.pt2", "check m.pt2 --against models:Mlp"])
@pytest.mark.lengthy
def test_an_error_about_a_sample_names_its_file(capfd, command):
    torch.export.save(torch.export.export(Mlp().eval(), (torch.randn(4, 16),)), "m.pt2")
    numpy.savez("good.npz", x=torch.randn(4, 16))
    numpy.savez("misnamed.npz", y=torch.randn(4, 16))
    numpy.savez("nan.npz", x=torch.full((4, 16), torch.nan))
    numpy.savez("narrow.npz", x=torch.randn(4, 15))
    numpy.savez("empty.npz", x=torch.randn(0, 16))
    numpy.savez("whole.npz", x=torch.full((4, 16), 2**40 + 1))
    lines = {name: f"good.npz {name}" for name in ("misnamed.npz", "nan.npz", "empty.npz", "whole.npz")}
    # The first batch is the one that is traced, so it fails at another step than a later one.
    narrow = [("narrow.npz", "good.npz narrow.npz"), ("narrow.npz", "narrow.npz good.npz")]
    for name, samples in (*lines.items(), *narrow):
        if command.startswith("check") and name != "narrow.npz":
            continue  # Each would start a runtime, and they all take the same path there.
        status, _, err = run_command(capfd, f"{command} --samples {samples}")
        assert (status, f"Batch {1 + samples.split().index(name)} is {name}." in err) == (2, True), err

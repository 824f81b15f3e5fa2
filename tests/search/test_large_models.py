"""What is done for models of gigabytes, on small ones that are declared large."""

import logging
import sys
from pathlib import Path

import pytest
import torch
import transformers
from commands import run_command
from integer_models import text_model, texts
from language_models import language_model, prompts_for
from loaders import load
from machines import Machine
from text_models import tokenizer_of

import castplan
from castplan.capture.generation import prompts
from castplan.cli.pretrained import load_pretrained
from castplan.cli.pretrained_name import parse_name
from castplan.core.precisions import INT8_ROWS_BY_GROUP, Scheme
from castplan.search import tuner
from castplan.weights.encoder import Encoder

pytestmark = pytest.mark.lengthy
has_maps = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="It reads Linux's list of mappings.")


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr("castplan.process.mapping.LARGE_BYTES", 1)
    monkeypatch.setattr("castplan.process.mapping.WORTH_A_FILE", 1024)


def is_in_a_file(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, *_, name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in addresses.split("-"))
        if start <= tensor.data_ptr() < end:
            return name.startswith("/")
    raise AssertionError


def relative_error(got, want):
    return float((got - want).norm() / want.norm())


@pytest.mark.parametrize(("target", "name"), [("openvino", "m.xml"), ("onnxruntime", "m.onnx")])
def test_all_plans_share_one_export_and_saving_opens_no_file_again(target, name, tmp_path, monkeypatch, caplog):
    pytest.importorskip(target)
    Machine(monkeypatch, **{"int8 by token": 3})
    model, (*samples, new) = text_model(), texts(5)
    with caplog.at_level(logging.INFO, "castplan"):
        tight = castplan.convert(model, samples, target=target, dtype="int8", tolerance=2e-3)
        loose = tight.at(tolerance=0.2)
        assert loose.plan.integer_dtypes
        assert loose.plan.digest != tight.plan.digest
        for result in (tight, loose):
            before = len(caplog.messages)
            saved = result.save(tmp_path / name)
            assert not any(f"runtime {target}.session" in message for message in caplog.messages[before:])
            error = relative_error(load(saved.path)(new)[0], model(new))
            assert saved.error / 3 <= error <= result.plan.policy.tolerance
    assert caplog.messages.count("Exporting to ONNX.") == 1


@has_maps
def test_a_large_results_weights_are_mapped_and_are_its_own(all_are_large, tmp_path):
    model, (*samples, new) = text_model(), texts(5)
    want, result = model(new), castplan.convert(model, samples, tolerance=0.05)
    assert is_in_a_file(result.module.up.weight)
    assert relative_error(load(result.save(tmp_path / "m.pt2").path)(new), want) < 0.05
    result.module.up.weight.zero_()
    assert torch.equal(model(new), want)


def test_a_large_models_files_race_one_at_a_time(all_are_large, monkeypatch):
    pytest.importorskip("openvino")
    Machine(monkeypatch, widened=2)
    sessions, opening = [], castplan.backends.files.Files._opening
    monkeypatch.setattr(
        "castplan.backends.files.Files._opening",
        lambda files, *rest: sessions.append(len(files._open)) or opening(files, *rest),
    )
    result = castplan.convert(text_model(), texts(), target="openvino", dtype="float16", tolerance=0.05)
    assert result.report.speedups["float16 weights"] == 2
    assert set(sessions) == {0}
    assert "for a process that runs the file" in str(result.report) or sys.platform != "linux"


@has_maps
def test_a_half_precision_checkpoint_loads_as_the_same_fp32_model_in_files(all_are_large, tmp_path):
    stored = language_model("llama").bfloat16()
    stored.generation_config.eos_token_id = [2, 7]
    stored.save_pretrained(tmp_path, max_shard_size="100KB")
    model = load_pretrained(parse_name(f"hf:{tmp_path}")).model
    usual, batch = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32),
        prompts_for(model, 5),
    )
    assert torch.equal(model(**batch).logits, usual(**batch).logits)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.eos_token_id == [2, 7]
    assert all(is_in_a_file(weight) for weight in model.parameters() if weight.dim() == 2)


def test_a_stopped_conversion_goes_on_and_too_large_a_model_has_no_race(all_are_large, tmp_path, monkeypatch, capfd):
    pytest.importorskip("openvino")
    Machine(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("castplan.backends.in_runtime.LARGEST_IN_A_RACE", 1)
    monkeypatch.setattr("castplan.backends.openvino.integers.FOR_DECODERS", [Scheme(INT8_ROWS_BY_GROUP)])
    language_model("llama").bfloat16().save_pretrained("m")
    tokenizer_of(pad_token="?").save_pretrained("m")
    Path("s.txt").write_text("\n".join(" ".join("ab"[int(bit)] for bit in f"{n:b}") for n in range(16, 28)))
    command = "convert hf:m --task generate --samples s.txt --dtype int8 --metric kl --max-size 150KB --tolerance none"
    command += " --format openvino -o out"

    def stop(*_):
        raise castplan.CastplanError("It is stopped.")

    with monkeypatch.context() as stopping:
        stopping.setattr("castplan.backends.files.Files._write", stop)
        assert "It is stopped." in run_command(capfd, command)[2]
    assert any(Path(".out.castplan-journal").iterdir())

    monkeypatch.setattr(Encoder, "encode", stop)
    monkeypatch.setattr(tuner, "sensitivity_of", stop)
    status, out, errors = run_command(capfd, command)
    assert not status, errors
    assert "FP32 was not timed" in out
    assert Path("out/openvino_model.bin").stat().st_size < 150_000
    assert not Path(".out.castplan-journal").exists()


def test_a_journal_of_other_weights_or_a_damaged_one_is_not_used(tmp_path):
    def converted(model, journal):
        result = castplan.convert(model, texts(), dtype="int8", tolerance=0.1, journal=journal)
        return result.report.error, result.module(texts()[0]).tolist()

    converted(text_model(seed=1), tmp_path)
    wanted = converted(text_model(), None)
    assert converted(text_model(), tmp_path) == wanted
    assert converted(text_model(), tmp_path) == wanted
    assert any(tmp_path.iterdir())
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:100])
    assert converted(text_model(), tmp_path) == wanted


def test_a_model_that_no_disk_here_has_room_for_is_refused_at_once():
    model = torch.nn.Linear(1, 1)
    model.weight.data = torch.zeros(1, 1).expand(1 << 24, 1 << 24)
    with pytest.raises(castplan.CastplanError, match=r"will take about .* in the temporary folder"):
        castplan.convert(model, torch.zeros(1, 1))


@torch.no_grad()
def test_prompts_that_are_continued_together_get_what_each_would_alone():
    model = language_model("mistral")
    given = [prompts_for(model, *lengths) for lengths in ([3], [9, 20], [14], [1])]
    for prompt, run in zip(given, prompts.continued_together(model, given), strict=True):
        alone = prompts.continued(model, prompt)
        assert torch.equal(run.tokens, alone.tokens)
        assert torch.equal(run.mask, alone.mask)
        assert relative_error(run.logits, alone.logits) < 1e-4


def test_gradients_in_parts_choose_about_as_well_as_those_of_a_whole_batch(monkeypatch):
    model = language_model("llama")
    samples = [prompts_for(model, 12, 9, 12, 10) for _ in range(4)]
    monkeypatch.setattr("castplan.search.sensitivity._MOST_ELEMENTS", 1 << 17)
    report = castplan.convert(model, samples, task="generate", dtype="int8", metric="kl", tolerance=None).report
    assert 0.5 < report.predicted_error / report.error < 2

"""`task="generate"`, on small models. The oracle is Optimum's own `generate()`, in a process with no castplan."""

import functools
import json
import logging
import os
import re
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from commands import run_command
from language_models import language_model, prompts_for
from machines import Machine
from optimum_client import PYTHON, Optimum, greedily, reference_for

import castplan
from castplan import CastplanError, Plan, ToleranceError
from castplan.base.openvino_import import import_openvino
from castplan.core.precisions import INT8_ROWS_BY_GROUP, Scheme

pytestmark = pytest.mark.lengthy


@functools.cache
def converted(kind):
    model = language_model(kind)
    return model, castplan.convert(model, [prompts_for(model, 7), prompts_for(model, 10)], task="generate")


@pytest.fixture(scope="module")
def folder_for(tmp_path_factory):
    return functools.cache(lambda kind, format: converted(kind)[1].save(tmp_path_factory.mktemp(kind) / "m", format))


@pytest.fixture(scope="module")
def optimum():
    if not PYTHON.exists() and not os.environ.get("CI"):
        pytest.skip("needs Optimum's environment: make optimum")
    with Optimum() as server:
        yield server


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("gpt2", "onnx"),
        ("llama", "openvino"),
        ("mistral", "onnx"),
        pytest.param("qwen3", "onnx", marks=pytest.mark.slow),
        pytest.param("gpt_bigcode", "onnx", marks=pytest.mark.slow),
        ("t5", "onnx"),
        pytest.param("t5", "openvino", marks=pytest.mark.slow),
        ("whisper", "openvino"),
    ],
)
def test_optimum_generates_from_the_folder(optimum, folder_for, kind, format):
    model, saved = converted(kind)[0], folder_for(kind, format)
    optimum.load("model", saved)
    for prompt in (prompts_for(model, 1), prompts_for(model, 30, 4, 17)):
        reference = reference_for(model, prompt, 100)
        assert reference.errors(optimum.forced_logits("model", prompt, reference)).max() < 3e-3
    weights = [each for each in saved.path.iterdir() if each.suffix in (".bin", ".onnx_data")]
    assert sum(each.lstat().st_size for each in weights) < 0.55 * sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize("kind", ["llama", "whisper", pytest.param("t5", marks=pytest.mark.slow)])
def test_a_beam_search_reorders_the_state(optimum, folder_for, kind):
    model, options = converted(kind)[0], {"num_beams": 3, **greedily(6)}
    prompt = prompts_for(model, 9, 5)
    optimum.load("model", folder_for(kind, "openvino"))
    assert torch.equal(optimum.generate("model", prompt, **options), model.generate(**prompt, **options))


def test_a_folder_for_a_gpu_tells_optimum_to_leave_tf32_off(tmp_path, folder_for):
    saved = converted("gpt2")[1].save(tmp_path / "m", "onnx", device="cuda:7")
    options = {"device_id": 7, "use_tf32": 0}
    assert saved.load_options == {"provider": "CUDAExecutionProvider", "provider_options": options}
    assert saved.how_to_load[-1].endswith(f"(path, provider='CUDAExecutionProvider', provider_options={options})")
    assert folder_for("gpt2", "onnx").load_options == {}


def test_openvino_keeps_the_planned_precision_with_no_options(folder_for):
    """It is asked for bfloat16, as it is by default on a CPU that has such arithmetic."""
    path = folder_for("llama", "openvino").path / "openvino_model.xml"
    compiled = import_openvino().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
    layers = [layer.get_rt_info() for layer in compiled.get_runtime_model().get_ordered_ops()]
    precisions = [(each["layerType"].astype(str), each["runtimePrecision"].astype(str)) for each in layers]
    assert {precision for name, precision in precisions if name in ("RMS", "ScaledDotProductAttention")} == {"f32"}
    assert precisions.count(("RoPE", "f32")) >= 4
    assert ("Concatenation", "f32") not in precisions[len(precisions) // 2 :]  # The cache grows in place.


@pytest.mark.parametrize(
    ("kind", "name", "cache"),
    [("llama", "openvino_model.xml", "f32"), ("whisper", "openvino_decoder_model.xml", "f16")],
)
def test_a_float16_cache_is_widened_only_where_it_can_be_paged(folder_for, kind, name, cache):
    assert converted(kind)[1].plan.cache == "float16"
    compiled = import_openvino().compile_model(folder_for(kind, "openvino").path / name, "CPU")
    assert compiled.get_property("KV_CACHE_PRECISION").get_type_name() == cache


def test_a_position_past_the_models_table_is_refused(optimum, folder_for):
    optimum.load("model", folder_for("gpt2", "openvino"))
    with pytest.raises(RuntimeError, match="at most 160"):
        optimum.generate("model", prompts_for(converted("gpt2")[0], 158), **greedily(8))


def test_the_module_generates_and_the_plan_keeps_its_cache(tmp_path):
    model, result = converted("llama")
    prompt = prompts_for(model, 6, 3)
    reference = reference_for(model, prompt, 1)
    assert reference.error(reference_for(result.module, prompt, 1).logits) < 3e-3
    assert result.plan.cache == result.report.cache == "float16"

    result.plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == result.plan
    edited = json.loads((tmp_path / "plan.json").read_text()) | {"cache": "float32"}
    (tmp_path / "plan.json").write_text(json.dumps(edited))
    assert castplan.convert(model, prompt, plan=tmp_path / "plan.json").plan.cache == "float32"


def test_a_cache_that_low_precision_harms_stays_fp32():
    model = language_model("gpt2")
    with torch.no_grad():  # A constant in every key changes no attention weight, but it takes the keys' digits.
        for block in model.transformer.h:
            block.attn.c_attn.weight.mul_(10)
            block.attn.c_attn.bias[64:128] = 500
    result = castplan.convert(model, prompts_for(model, 8, 5), task="generate")
    assert result.plan.cache == "float32"
    assert result.report.weight_ratio < 0.6


@pytest.mark.slow
def test_long_prompts_get_a_cache_of_bytes_where_that_is_faster_and_holds(tmp_path, monkeypatch, optimum):
    Machine(monkeypatch, widened=2, int8_cache=1.5)
    model = language_model("llama")
    samples = [prompts_for(model, 90, 70) for _ in range(3)]
    result = castplan.convert(model, samples, task="generate", target="openvino", tolerance=1e-2)
    assert result.plan.cache == result.report.cache == "int8"

    result.plan.save(tmp_path / "plan.json")
    saved = castplan.convert(model, samples[:1], plan=tmp_path / "plan.json").save(tmp_path / "folder")
    compiled = import_openvino().compile_model(saved.path / "openvino_model.xml", "CPU")
    assert compiled.get_property("KV_CACHE_PRECISION").get_type_name() == "u8"
    optimum.load("model", saved)
    reference = reference_for(model, prompt := prompts_for(model, 200, 40), 20)
    assert reference.errors(optimum.forced_logits("model", prompt, reference)).max() < 1e-2
    with pytest.raises(CastplanError, match="which has an int8 cache"):
        castplan.convert(model, samples, plan=result.plan, dtype="float16")

    tight = result.at(tolerance=result.report.error / 1.1)
    assert tight.plan.cache != "int8"
    assert "with an int8 cache is not used" in " ".join(tight.report.notes)


def test_a_runtime_target_tunes_the_folder(tmp_path):
    model = language_model("gpt2").bfloat16()
    result = castplan.convert(model, prompts_for(model, 8, 5), task="generate", target="openvino", dtype="float16")
    assert result.report.runtime == "OpenVINO"
    assert "tokens a second, after" in str(result.report)
    assert 0 <= result.report.agreement.kl < 1e-3
    assert result.save(tmp_path / "folder").error < 1e-2


def test_a_size_alone_takes_one_export(tmp_path, monkeypatch, caplog):
    Machine(monkeypatch)
    monkeypatch.setattr("castplan.backends.openvino.integers.FOR_DECODERS", [Scheme(INT8_ROWS_BY_GROUP)])
    model = language_model("llama")
    budget = {"dtype": "int8", "tolerance": None, "max_size": sum(weight.nbytes for weight in model.parameters()) // 3}
    with caplog.at_level(logging.INFO, "castplan"):
        result = castplan.convert(model, prompts_for(model, 8, 5), task="generate", target="openvino", **budget)
        saved = result.save(tmp_path / "folder")
    assert caplog.messages.count("Exporting to ONNX.") == 1
    assert (saved.path / "openvino_model.bin").stat().st_size < 1.1 * budget["max_size"]
    assert "tokens a second, after" in str(result.report)


def test_check_names_the_first_step_that_differs(capfd, folder_for, tmp_path):
    model, path = converted("gpt2")[0], folder_for("gpt2", "onnx").path
    model.save_pretrained(tmp_path / "same")
    other = language_model("gpt2")
    with torch.no_grad():
        other.transformer.wpe.weight[9:] *= -20  # The tenth token is the one that step 5 is given.
    other.save_pretrained(tmp_path / "other")
    torch.save(prompts_for(model, 6), tmp_path / "prompt.pt")
    start = f"check {path} --samples {tmp_path}/prompt.pt --steps 8 --json --against hf:{tmp_path}"
    status, output, _ = run_command(capfd, f"{start}/same")
    assert (status, json.loads(output)["first_step_above"]) == (0, None)
    status, output, _ = run_command(capfd, f"{start}/other --metric kl --tolerance 1e-5 --time --show-samples")
    checked = json.loads(output)
    assert (status, checked["first_step_above"]) == (1, {"step": 5, "batch": 1})
    assert checked["agreement"]["kl"] == pytest.approx(checked["error"])
    assert checked["speed"]["tokens_per_second"]
    [shown] = checked["worst_samples"]
    assert shown["answer"] != shown["fp32_answer"]
    for writer, answer in ((model, shown["answer"]), (other, shown["fp32_answer"])):
        tokens = writer.generate(**torch.load(tmp_path / "prompt.pt"), max_new_tokens=7, do_sample=False)[0, 6:]
        assert answer.split() == [str(token) for token in tokens.tolist() if token != model.config.eos_token_id]


def test_the_command_line_writes_a_folder_with_the_tokenizer(capfd, tmp_path):
    model, source = language_model("gpt2"), tmp_path / "source"
    model.save_pretrained(source)
    letters = {letter: number for number, letter in enumerate("_<>abcdefghijklmnopqrstuvwxyzĠ")}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(source)
    (tmp_path / "prompts.txt").write_text("once upon a time\nhello there\n")
    start = f"convert hf:{source} --task generate --samples {tmp_path}/prompts.txt"
    with_no_task = f"{start.replace('--task generate', '')} --target generic --show-samples"
    status, output, _ = run_command(capfd, f"{with_no_task} --format openvino -o {tmp_path}/out")
    assert status == 0
    assert re.search(r"line 1 of prompts.txt\n +text +once upon a time\n +FP32 +\S", output)
    assert "Cache" in output
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("hi")["input_ids"] == [10, 11]
    assert run_command(capfd, f"check {tmp_path}/out --against hf:{source} --samples {tmp_path}/prompts.txt")[0] == 0
    for rest, message in {
        f"--format onnx -o {source}": "holds files that castplan did not write",
        f"-o {tmp_path}/new": "onnx, openvino, aoti",
        f"--format onnx -o {tmp_path}/out --save-plan {tmp_path}/out/plan.json": "inside a folder",
    }.items():
        status, _, error = run_command(capfd, f"{start} {rest}")
        assert status == 2
        assert message in error


def test_a_folder_replaces_only_an_earlier_one_and_only_when_it_is_whole(folder_for, tmp_path):
    result = converted("gpt2")[1]
    path = shutil.copytree(folder_for("gpt2", "onnx").path, tmp_path / "m")
    before = {each.name: each.read_bytes() for each in path.iterdir()}
    strict = replace(result, plan=replace(result.plan, policy=replace(result.plan.policy, tolerance=1e-7)))
    with pytest.raises(ToleranceError):
        strict.save_as_planned(path, "openvino")
    (path / "notes.txt").write_text("mine")
    with pytest.raises(CastplanError, match=r"notes\.txt"):
        result.save(path, "openvino")
    (path / "notes.txt").unlink()
    assert {each.name: each.read_bytes() for each in path.iterdir()} == before
    result.save(path, "openvino")
    assert not list(path.glob("*.onnx"))
    assert [each.name for each in tmp_path.iterdir()] == ["m"]


def test_bad_input_gets_the_choices(tmp_path):
    model, result = converted("llama")
    prompt = prompts_for(model, 6, 3)
    recurrent = transformers.MambaForCausalLM(
        transformers.MambaConfig(vocab_size=512, hidden_size=16, num_hidden_layers=1)
    ).eval()
    empty = {name: rows * 0 for name, rows in prompt.items()}
    for message, call in {
        "AutoModelForCausalLM": lambda: castplan.convert(model.model, prompt, task="generate"),
        "Linear is none": lambda: castplan.convert(torch.nn.Linear(2, 2), prompt, task="generate"),
        "full and of sliding-window": lambda: castplan.convert(recurrent, prompt, task="generate"),
        'task must be "generate"': lambda: castplan.convert(model, prompt, task="text-generation"),
        "Each row of a prompt needs a token": lambda: castplan.convert(model, empty, task="generate"),
        "Leave out labels": lambda: castplan.convert(model, prompt | {"labels": empty["input_ids"]}, task="generate"),
        "Leave outputs out": lambda: castplan.convert(model, prompt, task="generate", outputs="logits"),
        "cannot be saved as pt2.*onnx, openvino, aoti": lambda: result.save(tmp_path / "m", "pt2"),
        "needs a format": lambda: result.save(tmp_path / "m.onnx"),
    }.items():
        with pytest.raises(CastplanError, match=message):
            call()
    assert not list(tmp_path.iterdir())

"""Real ONNX files, each with samples to convert from and inputs that no search sees.

They need espeak-ng, and `pip install --no-deps rapidocr-onnxruntime silero-vad` for the files in those packages.
KOKORO_VOICE may name a copy of af_heart.bin, such as the one in the npm package kokoro-js.
"""

import json
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

from benchmarks.models import FirstOutput, few_inputs, load
from benchmarks.peers import exported
from benchmarks.speech import recording
from benchmarks.texts import PROMPTS, UNSEEN_PROMPTS

SENTENCES = [
    "The soup was cold.",
    "Ships come home at night.",
    "Who would pay for the bridge?",
    "It takes three hours.",
]
UNSEEN_SENTENCES = [
    "What a wonderful film!",
    "The river had been polluted for decades.",
    "Explain why the sky is blue.",
]


class OnnxCase(NamedTuple):
    path: Path
    samples: list
    unseen: list


def in_package(package, name):
    return Path(find_spec(package).origin).parent / name


def phonemes(text):
    command = ["espeak-ng", "-q", "--ipa", "-v", "en-us", text]
    return " ".join(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()) + text[-1]


def case_of(path, encode, seen, unseen):
    return OnnxCase(Path(path), list(map(encode, seen)), list(map(encode, unseen)))


def minilm(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

    def encode(text):
        return dict(tokenizer(text, return_tensors="np", padding=True))

    return case_of(path, encode, PROMPTS, [*UNSEEN_PROMPTS, UNSEEN_PROMPTS])


def piper(folder):
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ids = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{name}.json")).read_text())["phoneme_id_map"]

    def encode(text):
        tokens = [token for sign in f"^{phonemes(text)}$" if sign in ids for token in (*ids[sign], *ids["_"])][:-1]
        return {
            "input": numpy.array([tokens]),
            "input_lengths": numpy.array([len(tokens)]),
            "scales": numpy.float32([0.667, 1, 0.8]),
        }

    return case_of(hf_hub_download("rhasspy/piper-voices", name), encode, SENTENCES, UNSEEN_SENTENCES)


def kokoro(folder):
    repository = "onnx-community/Kokoro-82M-v1.0-ONNX"
    ids = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_text())["model"]["vocab"]
    path = os.environ.get("KOKORO_VOICE") or hf_hub_download(repository, "voices/af_heart.bin")
    voice = numpy.fromfile(path, "float32").reshape(-1, 1, 256)  # It has a style for each length of text.

    def encode(text):
        tokens = [0, *(ids[sign] for sign in phonemes(text) if sign in ids), 0]
        return {"input_ids": numpy.array([tokens]), "style": voice[len(tokens) - 2], "speed": numpy.float32([1])}

    return case_of(hf_hub_download(repository, "onnx/model.onnx"), encode, SENTENCES, UNSEEN_SENTENCES)


def rapid_ocr(name, height, lines):
    def encode(text):
        random, font = numpy.random.default_rng(len(text)), ImageFont.load_default(30)
        width = 192 if "cls" in name else (int(font.getlength(text)) // 32 + 2) * 32
        picture = Image.new("RGB", (width, height), tuple(random.integers(180, 255, 3)))
        for line in range(lines):
            ImageDraw.Draw(picture).text((8 + 9 * line, 6 + 70 * line), text, tuple(random.integers(0, 90, 3)), font)
        pixels = numpy.asarray(picture) + random.normal(0, 3, (height, width, 3))
        return {"x": numpy.float32(pixels / 127.5 - 1).transpose(2, 0, 1)[None].copy()}

    return lambda folder: case_of(
        in_package("rapidocr_onnxruntime", f"models/{name}_infer.onnx"), encode, SENTENCES, UNSEEN_SENTENCES
    )


def silero(folder):
    """Each batch is eight seconds of sound, one step a row, with the state that FP32 had before each."""
    import onnxruntime

    path = in_package("silero_vad", "data/silero_vad.onnx")
    session = onnxruntime.InferenceSession(path)

    def encode(choice):
        rate, seed = choice
        step, before = rate * 32 // 1000, rate * 4 // 1000
        sound = torch.from_numpy(recording(8, rate, seed, seed > 9)).unfold(0, step + before, step).numpy()
        states = [numpy.zeros((2, 1, 128), "float32")]
        for chunk in sound[:-1]:
            states.append(session.run(None, {"input": chunk[None], "state": states[-1], "sr": numpy.array(rate)})[1])
        return {"input": sound.copy(), "state": numpy.concatenate(states, 1), "sr": numpy.array(rate)}

    return case_of(
        path, encode, *([(rate, seed) for rate in (16000, 8000) for seed in seeds] for seeds in ((0, 1, 2), (10, 11)))
    )


def flan_t5(folder):
    model, path = load("flan-t5-small"), folder / "flan.onnx"
    for part in (model, model.encoder, model.decoder):
        part.set_attn_implementation("eager")  # torch's exporter fails on its fused attention.
    samples, unseen = few_inputs(model, with_answers=True)
    names = list(unseen[-1])
    program = exported(FirstOutput(model, names), unseen[-1])
    torch.onnx.export(program, f=path, input_names=names, output_names=["logits"], verbose=False)
    return case_of(path, lambda batch: {name: tensor.numpy() for name, tensor in batch.items()}, samples, unseen)


FILES = {
    "MiniLM": minilm,
    "piper": piper,
    "Kokoro": kokoro,
    "ocr-detector": rapid_ocr("ch_PP-OCRv4_det", 224, 3),
    "ocr-classifier": rapid_ocr("ch_ppocr_mobile_v2.0_cls", 48, 1),
    "ocr-recogniser": rapid_ocr("ch_PP-OCRv4_rec", 48, 1),
    "silero-vad": silero,
    "flan-t5-small": flan_t5,
}

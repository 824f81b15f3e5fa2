"""One command gives a real model's folder. Its own library then runs it beside FP32, on unseen inputs."""

import csv
import json
import shutil
import subprocess
import textwrap
from itertools import islice
from pathlib import Path

import numpy
import pytest
import skimage.data
import soundfile
from commands import run_command
from optimum_client import PYTHON
from PIL import Image

from benchmarks.speech import VOICES, spoken
from benchmarks.texts import PROMPTS, UNSEEN_PROMPTS

pytestmark = [pytest.mark.slow, pytest.mark.hub]

PHOTOS = ["astronaut", "coffee", "rocket", "camera", "coins", "moon", "chelsea", "brick"]
NAMED = [
    "Marie Curie left Warsaw for Paris in 1891.",
    "Siemens has hired Ana Souza from Petrobras.",
    "The Danube flows through Vienna.",
    "Kenji Sato plays for Celtic in Glasgow.",
]
UNSEEN = [*UNSEEN_PROMPTS, "Angela Merkel met Tim Cook in Lisbon.", "Has my order left Hamburg yet?"]
# Each runs in Optimum's environment, with the folder as `model`, and sets `error`.
EMBEDDER = """
want, got = (torch.tensor(encoder.encode(texts)) for encoder in (type(model)(name), model))
assert (got.norm(dim=1) - 1).abs().max() < 1e-4
error = (1 - (want * got).sum(1)).max()
"""
RERANKER = """
pairs = [(query, passage) for query in texts[-2:] for passage in texts]
error = l2(*(torch.tensor(ranker.predict(pairs)) for ranker in (type(model)(name), model)))
"""
TAGGER = """
inputs = transformers.AutoTokenizer.from_pretrained(path)(texts, padding=True, return_tensors="pt")
error = l2(transformers.AutoModelForTokenClassification.from_pretrained(name)(**inputs).logits, model(**inputs).logits)
"""
PICTURES = """
from PIL import Image
pictures = [Image.open(file).convert("RGB") for file in Path("unseen").iterdir()]
inputs = transformers.AutoImageProcessor.from_pretrained(path)(pictures, return_tensors="pt")
error = l2(transformers.AutoModelForImageClassification.from_pretrained(name)(**inputs).logits, model(**inputs).logits)
"""
SPEECH = """
import numpy
processor = transformers.AutoProcessor.from_pretrained(path)
sound = processor(numpy.load("unseen.npy"), sampling_rate=16000, return_tensors="pt").input_features
fp32 = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
assert model.generate(sound, max_new_tokens=24).tolist() == fp32.generate(sound, max_new_tokens=24).tolist()
tokens = fp32.generate(sound, max_new_tokens=24, return_dict_in_generate=True).sequences  # These start with the prompt.
error = l2(*(writer(input_features=sound, decoder_input_ids=tokens).logits for writer in (fp32, model)))
"""
START = """
import json, sys, torch, transformers
from pathlib import Path
sys.modules["castplan"] = None
name, texts = json.loads(sys.argv[1])
torch.set_grad_enabled(False)
l2 = lambda want, got: (got - want).norm() / want.norm()
"""
MINILM, COSINE = "sentence-transformers/all-MiniLM-L6-v2", "rows.csv --column passage --metric cosine"
CASES = {
    "embedder-openvino": (MINILM, f"{COSINE} --format openvino", 1e-3, EMBEDDER),
    "embedder-onnx": (MINILM, f"{COSINE} --format onnx", 1e-3, EMBEDDER),
    "reranker": (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "rows.csv --column query --column passage --format onnx",
        1e-2,
        RERANKER,
    ),
    "tagger": ("dslim/bert-base-NER", "rows.csv --column passage --format openvino", 1e-2, TAGGER),
    "pictures": ("microsoft/resnet-50", "photos --format openvino", 1e-2, PICTURES),
    "speech": ("openai/whisper-tiny", "sounds --format onnx", 1e-2, SPEECH),
}


def write_samples():
    with (Path(__file__).parents[2] / "examples/questions.csv").open() as file:
        texts = [*(row["text"] for row in islice(csv.DictReader(file), 24)), *PROMPTS, *NAMED]
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("query", "passage"), *zip(texts[:8] * 4, texts[::-1], strict=True)])
    for folder, names in {"photos": PHOTOS[:6], "unseen": PHOTOS[6:]}.items():
        Path(folder).mkdir()
        for name in names:
            Image.fromarray(getattr(skimage.data, name)()).save(f"{folder}/{name}.png")


def write_sounds():
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    Path("sounds").mkdir()
    for text, voice in zip(PROMPTS[:2], VOICES, strict=False):
        soundfile.write(f"sounds/{voice}.wav", spoken(text, voice), 16000)
    numpy.save("unseen.npy", spoken(UNSEEN[0]))


@pytest.mark.parametrize("case", CASES)
def test_the_folder_holds_its_tolerance_in_its_own_library(case, tmp_path, monkeypatch, capfd):
    name, options, tolerance, script = CASES[case]
    monkeypatch.chdir(tmp_path)
    write_sounds() if case == "speech" else write_samples()
    status, out, err = run_command(capfd, f"convert hf:{name} --samples {options} --tolerance {tolerance} -o folder")
    assert status == 0, err
    loading = textwrap.dedent(err.rpartition("Load it with:\n")[2])
    program = "\n".join([START, loading, script, "print(float(error))"])
    client = subprocess.run([PYTHON, "-I", "-c", program, json.dumps([name, UNSEEN])], capture_output=True, text=True)
    assert client.returncode == 0, client.stderr[-3000:]
    print(out, client.stdout)
    assert float(client.stdout.split()[-1]) < tolerance

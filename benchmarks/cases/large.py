"""What does the command take to convert a large chat model, and does its folder answer in OpenVINO GenAI?

The command runs in the environment of `make genai`, or GENAI_PYTHON, so that the folder gets GenAI's tokenizer.
"""

import json
import subprocess
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from benchmarks.manual import table
from benchmarks.models import checkpoint_of
from benchmarks.processes import cost_of, in_environment, python_for
from benchmarks.results import Figures
from benchmarks.texts import paragraphs

MODELS = ["SmolLM2-1.7B"]
QUESTION = "What is the capital of France, and which river flows through it?"


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--max-size", default="1.2GB")
    parser.add_argument("--samples", type=int, default=16, help="how many chats")


def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    questions = (f"Explain this: {' '.join(text.split()[:24])}" for text in paragraphs()[: options.samples])
    chats = (json.dumps({"messages": [{"role": "user", "content": question}]}) for question in questions)
    (samples := folder / "chats.jsonl").write_text("\n".join(chats))
    command = [python_for("genai"), "-m", "castplan", "convert", f"hf:{checkpoint_of(name)}", "--task", "generate"]
    command += ["--samples", samples, "--metric", "kl", "--max-size", options.max_size, "--tolerance", "none"]
    command += ["--format", "openvino", "-o", output := folder / "converted"]
    _, cost = cost_of(lambda: subprocess.run(command, check=True))
    figures = cost._asdict() | {"bytes": (output / "openvino_model.bin").stat().st_size, "samples": options.samples}
    yield Path(name).name, figures  # The long step's figures are kept even if GenAI then fails.
    yield (
        Path(name).name,
        figures | in_environment("genai", "answer_in_genai", path=output, question=QUESTION, tokens=32),
    )


def report(results: dict[str, Figures]) -> str:
    def cells(name: str, run: Figures) -> list[object]:
        sizes = [f"{run[kind] / 1e9:.2f} GB" for kind in ("unmapped_memory", "memory", "bytes")]
        speed = f"{run['tokens_a_second']:.1f}" if "answer" in run else "It does not run."
        return [name, run["samples"], f"{run['seconds'] / 60:.1f} minutes", *sizes, speed]

    header = ["Model", "Chats", "Time", "Memory", "With mapped files", "Weights", "Tokens a second"]
    answers = [
        f'Asked "{QUESTION}", {name} answers:\n\n> {" ".join(run["answer"].split())}'
        for name, run in results.items()
        if "answer" in run
    ]
    return "\n\n".join([table(header, (cells(*item) for item in results.items())), *answers])

"""The figures on disk: a JSON file for each case, in which every title has its own machine, versions and commit."""

import json
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks import ROOT, no_bfloat16

FOLDER = ROOT / "benchmarks" / "results"
Figures = dict[str, Any]
WITHOUT_BFLOAT16 = ", without bfloat16"

_LIBRARIES = ("torch", "transformers", "onnxruntime", "openvino", "nncf", "apache-tvm")
_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "avx512_fp16", "amx_bf16", "asimdhp")


def cpu_features() -> list[str]:
    features = [feature for feature in _FEATURES if re.search(rf"\b{feature}\b", _cpu_info())]
    return [feature for feature in features if not (no_bfloat16.is_hidden() and feature.endswith("bf16"))]


def has_bfloat16() -> bool:
    return bool({"avx512_bf16", "amx_bf16"}.intersection(cpu_features()))


def titled(title: str) -> str:
    """The two kinds of CPU rank the rivals differently, so each keeps its own figures."""
    return title if has_bfloat16() else title + WITHOUT_BFLOAT16


def this_machine() -> dict[str, Any]:
    name = re.search(r"model name\s*: (.*)", _cpu_info())
    installed = {package.name: package.version for package in metadata.distributions()}
    features = cpu_features() + (["bfloat16 hidden"] if no_bfloat16.is_hidden() else [])
    return {
        "cpu": f"{name[1] if name else platform.processor()} ({', '.join(features)})",
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {library: installed[library] for library in _LIBRARIES if library in installed},
        "commit": _commit(),
    }


def read(folder: Path, case: str) -> dict[str, Any]:
    path = folder / f"{case}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def keep(folder: Path, case: str, title: str, figures: Figures, machine: dict[str, Any]) -> dict[str, Any]:
    """Replaces what this title had, and leaves the others, so that a run can be split over several commands."""
    entry = {"machine": machine, "figures": figures}
    entries = read(folder, case) | {title: entry}
    folder.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (draft := folder / f"{case}.draft").write_text(f"{{\n{lines}\n}}\n")
    draft.replace(folder / f"{case}.json")
    return entry


def _cpu_info() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def _commit() -> str:
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return "unknown"

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    return (git("rev-parse", "--short", "HEAD") or "unknown") + ("+changes" if git("status", "-s", "src") else "")

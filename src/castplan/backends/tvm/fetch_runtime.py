"""Downloads TVM's runtime for AArch64, from the wheels of the versions that are installed here."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from castplan.backends.writing.formats import FORMATS
from castplan.base.errors import CastplanError
from castplan.base.files import replacing
from castplan.base.tools import RUNTIME_FILES, arm_runtime, installed_version, runtime_folder


def _fetch(package: str, folder: Path) -> None:
    requirement = f"{package}=={installed_version(package)}"
    with tempfile.TemporaryDirectory() as downloads:
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--platform=manylinux_2_28_aarch64"]
        command = [sys.executable, "-m", "pip", "download", *options, "--dest", downloads, requirement]
        if subprocess.run(command, check=False).returncode:
            raise CastplanError(f"pip could not download {requirement} for AArch64. Its message is above.")
        with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
            for file in RUNTIME_FILES[package]:
                with replacing(folder / Path(file).name) as draft:
                    draft.write_bytes(wheel.read(file))


def fetch_runtime() -> Path:
    """Gives the runtime's folder. It downloads nothing if the runtime is already there."""
    FORMATS["tvm"].require()
    folder = runtime_folder()
    if arm_runtime().path is None:
        folder.mkdir(parents=True, exist_ok=True)
        for package in RUNTIME_FILES:
            _fetch(package, folder)
    return folder

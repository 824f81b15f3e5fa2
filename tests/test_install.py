"""castplan installed outside the checkout, in an environment that borrows this one's other packages."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PIP = (sys.executable, "-m", "pip", "--quiet")


def output_of(*command, cwd=ROOT):
    finished = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_is_whole_and_runs_the_demo(source, tmp_path):
    if source == "wheel":
        output_of(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("castplan-*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    venv.create(tmp_path / "env")
    paths = sysconfig.get_paths(vars=dict.fromkeys(["base", "platbase"], tmp_path / "env"))
    output_of(*PIP, "--python", tmp_path / "env", "install", "--no-deps", requirement)
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    package = Path(paths["purelib"], "castplan")
    listed = (
        output_of("git", "ls-tree", "-r", "--name-only", "HEAD", cwd=ROOT / "src/castplan") if source == "git" else ""
    )
    needed = ["py.typed", "cpp/include/castplan/amp.h", "cpp/cmake/castplanConfig.cmake", "report/templates/page.html"]
    assert [name for name in (*needed, *listed.splitlines()) if not (package / name).is_file()] == []
    python, command = (shutil.which(name, path=paths["scripts"]) for name in ("python", "castplan"))
    include = output_of(python, "-c", "import castplan; print(castplan.get_include())", cwd=tmp_path)
    assert Path(include.strip()).resolve().is_relative_to(package.resolve())
    assert "castplan's file" in output_of(command, "demo", cwd=tmp_path)

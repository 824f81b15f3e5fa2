import io
import re
import time

import pytest
from machines import Machine
from models import Cancelling, noise

import castplan
from castplan.base.progress import Progress


def steps_in(text):
    return re.findall(r"\[(\d+)/(\d+)\] (\w+)", text)


@pytest.mark.parametrize(
    ("options", "last"),
    [({}, "Searching"), ({"target": "native"}, "Timing"), ({"loss": lambda outputs: outputs.sum()}, "Judging")],
)
def test_each_step_is_a_line_that_says_of_how_many(options, last, capsys, monkeypatch):
    Machine(monkeypatch, float16=2)

    def check(first):
        out, err = capsys.readouterr()
        steps = steps_in(err)
        assert (out, steps[0][2], steps[-1][2]) == ("", first, last)
        assert [step[:2] for step in steps] == [(str(number + 1), str(len(steps))) for number in range(len(steps))]
        assert len(err.splitlines()) == len(steps)

    result = castplan.convert(Cancelling(), noise(4, 16), progress=True, **options)
    check("Capturing")
    result.at(tolerance=1e-3)
    check("Measuring")


@pytest.mark.parametrize(("quiet", "progress", "lines"), [(1e9, None, 0), (0, None, 4), (0, False, 0)])
def test_off_a_terminal_only_a_long_conversion_prints(quiet, progress, lines, capsys, monkeypatch):
    monkeypatch.setattr("castplan.base.progress._QUIET_SECONDS", quiet)
    castplan.convert(Cancelling(), noise(4, 16), progress=progress)
    assert len(capsys.readouterr().err.splitlines()) == lines


def test_a_terminal_shows_the_time_left_and_no_unknown_total(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def wait_for(words):
        for _ in range(600):
            if words in screen.getvalue():
                return
            time.sleep(0.1)
        pytest.fail(f"{words!r} is not shown in {screen.getvalue()!r}")

    monkeypatch.setattr("sys.stderr", screen := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    progress = Progress()
    progress.expect(2)
    with progress.stage("Searching"):
        wait_for("[1/2] Searching")
        with progress.stage("verifying", 3) as advance:
            advance()
            wait_for("verifying 1/3")
    assert re.search(r"1/3, \d\d:\d\d left", screen.getvalue())
    assert "?" not in re.sub(r"\x1b\[[?\d;]*\w", "", screen.getvalue())

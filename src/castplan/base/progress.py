"""Progress on standard error: a bar for each step on a terminal, and elsewhere a line."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_QUIET_SECONDS = 20  # Off a terminal, a job that ends sooner prints nothing unless it is asked to.


@dataclass
class _Stage:
    description: str
    total: int | None
    done: int = 0
    start: float = field(default_factory=time.monotonic)
    seconds_each: float = 0.0

    def advance(self) -> None:
        self.done += 1
        self.seconds_each = (time.monotonic() - self.start) / self.done

    def __str__(self) -> str:
        if self.total is None:
            return f"{self.description} ({self.done} so far)" if self.done else self.description
        left = max(self.start + self.seconds_each * self.total - time.monotonic(), 0)
        return f"{self.description} {self.done}/{self.total}" + (f", {_duration(left)} left" if self.done else "")


class Progress:
    def __init__(self, enabled: bool | None = None) -> None:
        """By default there are bars on a terminal, and elsewhere lines once the job has proved long."""
        self._enabled, self._open = enabled, list[_Stage]()
        self.expect(0)

    def expect(self, steps: int) -> None:
        """Starts a job of so many steps."""
        self._steps, self._step, self._start = steps, 0, time.monotonic()

    @contextmanager
    def stage(self, description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
        """Yields the function that counts one of `total`. A stage is a step of the job, unless it is inside one."""
        stage = _Stage(description, total)
        self._open.append(stage)
        try:
            if len(self._open) > 1 or self._enabled is False:
                yield stage.advance
            else:
                with self._showing(stage):
                    yield stage.advance
        finally:
            self._open.pop()

    @contextmanager
    def _showing(self, step: _Stage) -> Iterator[None]:
        self._step += 1
        label, console = f"[{self._step}/{self._steps}] " if self._steps else "", Console(file=sys.stderr)
        if not console.is_terminal:
            elapsed = time.monotonic() - self._start
            if self._enabled or elapsed > _QUIET_SECONDS:
                print(f"{_duration(elapsed)} {label}{step.description}", file=sys.stderr, flush=True)
            yield
            return

        def row() -> Table:
            inner = (self._open or [step])[-1]
            text = f"{label}{step}" + ("" if inner is step else f": {inner}")
            grid = Table.grid(padding=(0, 1))
            grid.add_row(_duration(time.monotonic() - step.start), ProgressBar(inner.total, inner.done, 20), Text(text))
            return grid

        # It is redrawn rarely, because the drawing thread competes with the kernels being timed.
        with Live(console=console, get_renderable=row, refresh_per_second=2, redirect_stdout=False, transient=True):
            yield
        console.print(Text(f"{_duration(time.monotonic() - step.start)} {label}{step.description}"))


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")

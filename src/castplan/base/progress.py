"""Progress bars on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console


class Progress:
    def __init__(self, enabled: bool | None = None) -> None:
        self._console = Console(file=sys.stderr)
        self._enabled = self._console.is_terminal if enabled is None else enabled

    @contextmanager
    def stage(self, description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
        """Show one bar, and yield the function that advances it. With no total it counts the steps."""
        if not self._enabled:
            yield lambda: None
            return
        columns = (
            rich.progress.TextColumn("{task.description:<34}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.MofNCompleteColumn(),
        )
        # Redrawn rarely, because the drawing thread competes with the kernels being timed.
        with rich.progress.Progress(
            *columns, console=self._console, refresh_per_second=2, redirect_stdout=False
        ) as bars:
            task = bars.add_task(description, total=total)
            yield lambda: bars.advance(task)
            steps = bars.tasks[0].completed or 1
            bars.update(task, total=steps, completed=steps)

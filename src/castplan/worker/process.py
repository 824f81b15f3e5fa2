"""A child process in which files are loaded, so that they can neither lean on castplan nor crash it."""

import itertools
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from castplan.base.errors import CastplanError
from castplan.base.log import caught, log, tolerating
from castplan.process._compat import defining_module
from castplan.worker.host import READY, Host
from castplan.worker.messages import Message
from castplan.worker.session import UnsupportedFileError

# The child reads the runtimes' files under another package name, and any import of castplan fails there.
_START = """
import sys, types
sys.path = [folder for folder in sys.path if folder]
sys.modules["castplan"] = None
sys.modules["castplan_worker"] = package = types.ModuleType("castplan_worker")
package.__path__ = [sys.argv[1]]
from castplan_worker.worker.host import serve
serve()
"""


class RunError(CastplanError):
    """A runtime raised an exception. The message is only its cause, and the caller adds the way out."""


_FAILURES = {"unsupported": UnsupportedFileError, "refused": CastplanError, "failed": RunError}


class Worker:
    """Holds any number of sessions. Its process starts with the first request, and again after a crash.

    With `in_process` there is no child, for a file that needs something which only this process has.
    """

    def __init__(self, in_process: bool = False) -> None:
        self.session_numbers = itertools.count()
        self.is_in_process = in_process
        self._host = Host() if in_process else None
        self._child: _Child | None = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()

    def register(self, operators: Sequence[str], modules: Sequence[str]) -> bool:
        """Import `modules` and the operator libraries that are loaded here. Returns whether `operators` then exist."""
        try:
            self.ask("register", list(operators), list(modules), sorted(torch.ops.loaded_libraries), sys.path)
        except RunError:
            caught("The worker cannot register the custom operators")
            return False
        return True

    def ask(self, *request: Any) -> Any:
        question = Message.of(request)
        reply = self._host.answer(question.copy()).copy() if self._host else self._ask_child(question)
        outcome, result = reply.content()
        if outcome == "done":
            return result
        message, traceback = result
        log.debug("The runtime raised an exception:\n%s", traceback)
        raise _FAILURES[outcome](message)

    def _ask_child(self, message: Message) -> Message:
        self._child = self._child or _Child()
        try:
            return self._child.exchange(message)
        except BaseException:  # After a crash or Ctrl-C, no later reply could be trusted.
            self.close()
            raise


class _Child:
    def __init__(self) -> None:
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-c", _START, str(Path(__file__).parents[1])]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._printed
        )
        self._is_ready = self._is_busy = False
        log.info("Started the worker, process %d", self._process.pid)

    def exchange(self, message: Message) -> Message:
        self._is_busy = True
        try:
            # Python's start-up files may have printed before the child took its standard output for itself.
            self._is_ready = self._is_ready or any(line.endswith(READY) for line in self._process.stdout)
            message.write_to(self._process.stdin)
            reply = Message.read_from(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            raise self._crash() from error
        self._is_busy = False
        return reply

    def stop(self) -> None:
        if self._is_busy:
            self._process.terminate()
        try:
            with tolerating("The worker does not stop, so it is killed", subprocess.TimeoutExpired):
                self._process.communicate(timeout=2)
        finally:
            self._process.kill()
            self._process.wait()
        if printed := self._output():
            log.debug("The worker printed:\n%s", printed)
        self._printed.close()

    def _crash(self) -> CastplanError:
        status = self._process.wait()
        names = {-member.value: f"{member.name} ({signal.strsignal(member)})" for member in signal.Signals}
        printed = self._output()
        last_words = f" Its last line was: {printed.splitlines()[-1]}" if printed else ""
        return CastplanError(
            f"The runtime crashed: its process ended with {names.get(status, f'exit status {status}')}.{last_words}\n"
            "Check the free memory and any custom operators, or try another format or another version of the runtime."
        )

    def _output(self) -> str:
        self._printed.seek(0)
        return self._printed.read().decode(errors="replace").strip()


def with_operators(worker: Worker, operators: Sequence[str], notes: list[str]) -> Worker:
    """A worker that knows these custom operators: the given one if it can import them, or else this process."""
    if not operators:
        return worker
    modules = sorted({module for name in operators if (module := defining_module(name)) and module != "__main__"})
    origins = [*modules, *sorted(torch.ops.loaded_libraries)]
    where = f" (from {', '.join(origins)})" if origins else ""
    notes.append(f"Register these operators before loading the file: {', '.join(operators)}{where}.")
    if worker.register(operators, modules):
        return worker
    notes.append("The file was verified in this process, because a fresh one cannot import those operators.")
    return Worker(in_process=True)

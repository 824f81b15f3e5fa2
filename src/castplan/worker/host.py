"""The worker's side: it holds the open sessions and answers requests."""

import importlib
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from ..base.errors import CastplanError, cause_of
from .messages import Message
from .session import BaseSession, Options, UnsupportedFileError

READY = b"castplan worker ready\n"


class Host:
    def __init__(self) -> None:
        self._sessions: dict[int, BaseSession] = {}

    def answer(self, message: Message) -> Message:
        """The reply holds "done" and the result, or else the kind of failure with its message and its traceback."""
        try:
            request, *arguments = message.content()
            return Message.of(("done", getattr(self, request)(*arguments)))
        except UnsupportedFileError as error:
            return _failure("unsupported", str(error))
        except CastplanError as error:
            return _failure("refused", str(error))
        except Exception as error:  # A runtime, or the file that it runs, may raise anything.
            return _failure("failed", cause_of(error))

    def open(self, number: int, runtime: str, path: Path, options: Options) -> None:
        self._sessions[number] = importlib.import_module(runtime, __package__).Session(path, options)

    def use(self, number: int, member: str, *arguments: Any) -> Any:
        if number not in self._sessions:
            raise CastplanError("The file is no longer open: it was closed, or its worker crashed. Open it again.")
        found = getattr(self._sessions[number], member)
        return found(*arguments) if callable(found) else found

    def close(self, number: int) -> None:
        self._sessions.pop(number, None)

    def memory(self) -> int | None:
        """What this process holds in memory now, in bytes. It is None on any system but Linux."""
        pages = Path("/proc/self/statm")
        return int(pages.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if pages.exists() else None

    def register(self, operators: list[str], modules: list[str], libraries: list[str], search_path: list[str]) -> None:
        import torch

        sys.path[:] = search_path
        if sys.modules.get("castplan") is None:  # A module that defines operators may declare contracts for them.
            sys.modules.pop("castplan", None)
        for library in libraries:
            torch.ops.load_library(library)
        for module in modules:
            importlib.import_module(module)
        for operator in operators:
            namespace, name = operator.split("::")
            getattr(getattr(torch.ops, namespace), name)  # This raises if the operator is still unknown.


def _failure(kind: str, message: str) -> Message:
    return Message.of((kind, (message, traceback.format_exc())))


def serve() -> None:
    """Answer until the parent closes the pipe."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # From here on, nothing that a runtime reads or prints can touch the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Unwinding stops an emulator and removes temporary files.
    replies.write(READY)
    replies.flush()
    host = Host()
    while requests.peek(1):
        host.answer(Message.read_from(requests)).write_to(replies)
    del host
    os._exit(0)  # Python's own shutdown takes most of a second once torch is loaded.

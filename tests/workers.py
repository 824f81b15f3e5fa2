"""One worker process serves many tests, because each new one takes seconds to import its runtime.

It is castplan's real worker. Only its end is put off, for as long as it is like a new one.
"""

import os

from castplan.worker import process as worker
from castplan.worker.process import Worker

_start, _close, _register = worker._Child, Worker.close, Worker.register
_idle = []


def _environment():
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


def _idle_or_new_child():
    for child in _idle:
        if child.environment == _environment():
            _idle.remove(child)
            return child
    child = _start()
    child.environment = _environment()
    return child


def _close_the_files_and_keep_the_child(self):
    child = self._child
    if not getattr(child, "environment", None) or child._is_busy:
        return _close(self)
    for number in range(next(self.session_numbers)):
        self.ask("close", number)
    self._child = None
    _idle.append(child)
    stop_idle_workers(but=4)


def _register_and_spoil_the_child(self, *arguments):
    """A process that has imported a test's operators would hide their absence from the next test."""
    try:
        return _register(self, *arguments)
    finally:
        if self._child:
            self._child.environment = None


def share_workers(patch):
    patch.setattr(worker, "_Child", _idle_or_new_child)
    patch.setattr(Worker, "close", _close_the_files_and_keep_the_child)
    patch.setattr(Worker, "register", _register_and_spoil_the_child)


def start_new_workers(patch):
    patch.setattr(worker, "_Child", _start)


def stop_idle_workers(but=0):
    while len(_idle) > but:
        _idle.pop(0).stop()

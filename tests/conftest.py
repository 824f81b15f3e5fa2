import functools
import gc
import os

import pytest
import torch
from deprecations import watch_transformers
from on_device import unmet
from workers import share_workers, start_new_workers, stop_idle_workers

from castplan.process import timing, timing_cache
from castplan.worker.process import Worker


def pytest_configure():
    # Otherwise each process tries out the compiler's vector instructions, in several more that import torch.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    os.environ.setdefault("AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL", "O0")
    # Imports and tracing make millions of objects, and the collector would walk them over and over.
    gc.set_threshold(50_000, 20, 100)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _shared_workers():
    with pytest.MonkeyPatch.context() as patch:
        share_workers(patch)
        yield
    stop_idle_workers()


@pytest.fixture
def new_workers(monkeypatch):
    """For a test of the worker's process itself."""
    start_new_workers(monkeypatch)


@pytest.fixture(scope="session", autouse=True)
def _fewest_timing_rounds():
    """No test asserts a time, so none needs the rounds that only make a time steadier."""
    in_rounds = timing.in_rounds
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "in_rounds", lambda timers, seconds, fewest_rounds: in_rounds(timers, 0, fewest_rounds))
        yield


@pytest.fixture(scope="session", autouse=True)
def _onnx_translations_listed_once():
    """Each export to ONNX would parse the source of some 500 translations again, which is half of a small one."""
    if unmet("onnxscript"):
        yield
        return
    from torch.onnx._internal._lazy_import import onnxscript_apis

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxscript_apis, "get_torchlib_ops", functools.cache(onnxscript_apis.get_torchlib_ops))
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_timings(tmp_path_factory):
    """Times from a machine that is busy with tests must not outlast them."""
    folder = tmp_path_factory.mktemp("timings")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing_cache, "timings_folder", lambda: folder)
        patch.setattr(timing, "_MOST_EXTRA_ROUNDS", 0)
        yield


@pytest.fixture(scope="session", autouse=True)
def deprecated_calls():
    with pytest.MonkeyPatch.context() as patch:
        yield watch_transformers(patch)


@pytest.fixture(autouse=True)
def _no_deprecated_calls(deprecated_calls):
    yield
    found, deprecated_calls[:] = sorted(set(deprecated_calls)), []
    assert not found, "castplan uses what transformers has deprecated"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def reload_here(monkeypatch):
    """Saves the start of a fresh Python for each of many files."""
    monkeypatch.setattr("castplan.api.saving.Worker", functools.partial(Worker, in_process=True))


@functools.cache
def why_no_hub():
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError as error:
        return f"cannot reach Hugging Face ({type(error).__name__})"
    return None


def pytest_runtest_setup(item):
    # In CI a missing hub is a failure, so that the real models cannot drop out unnoticed.
    if item.get_closest_marker("hub") and not os.environ.get("CI") and why_no_hub():
        pytest.skip(why_no_hub())

import functools
import os

import pytest
import torch

from castplan.runtimes.worker import Worker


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

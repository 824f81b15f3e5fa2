import pytest

from castplan.process.tf32 import true_fp32


@pytest.fixture(autouse=True)
def _exact_references(request):
    if "default_tf32" in request.fixturenames:
        yield
    else:
        with true_fp32():
            yield


@pytest.fixture
def default_tf32():
    """Leaves torch's switches as a user has them."""

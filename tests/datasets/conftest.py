import pytest

from ..devices.conftest import double, rig  # noqa: F401
from ..io.remote.conftest import isolated, server  # noqa: F401


@pytest.fixture
def anyio_backend(request):
    """Reading does not depend on the caller's loop; test_lifetime.py tries the others."""
    name = getattr(request, "param", "asyncio")
    return ("asyncio", {"use_uvloop": True}) if name == "uvloop" else (name, {})

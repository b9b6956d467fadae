import pytest

from xcanon._backend import HOST


@pytest.fixture(autouse=True)
def _portable_unless_slow(request, monkeypatch):
    """Numba takes seconds to compile, so only the slow tests use it."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(HOST, "has_numba", False)

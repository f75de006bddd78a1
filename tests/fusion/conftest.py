import pytest

from ferrule.fusion import importer


@pytest.fixture
def captures(monkeypatch):
    """The ATen graphs that have been scheduled."""
    graphs, read = [], importer.read
    monkeypatch.setattr(importer, "read", lambda module: graphs.append(module) or read(module))
    return graphs

import itertools

import pytest

import ferrule

from .pretending import pretend


@pytest.fixture
def standin(standin, monkeypatch):
    pretend(standin, monkeypatch.setattr)
    return standin


@pytest.fixture
def bundled(standin, tmp_path):
    """Exports for the stand-in, and loads the result. `bundled.last` is what the export said."""
    numbers = itertools.count()

    def bundled(exports, **options):
        bundled.last = ferrule.export(exports, tmp_path / f"bundle{next(numbers)}", **options)
        standin.take()
        return ferrule.load_bundle(bundled.last.folder)

    return bundled

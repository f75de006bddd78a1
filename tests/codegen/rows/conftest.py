import pytest

from ferrule.codegen.rows import planner, tiling

TINY = {
    "TILE": 64,
    "LONGEST_WHOLE": 128,
    "LONGEST_KEPT": 128,
    "LOOPED_TILE": 128,
    "SHORTEST_RUN": 24,
    "REREAD_TILE": 128,
    "OUTER_ROWS": 16,
    "FEWEST_STEPS_TO_SPLIT": 4,
    "INVARIANT_BLOCK": 32,
    "INVARIANT_STEPS": 2,
    "SCAN_TILE": 128,
    "CHAINED_TILE": 128,
    "WINDOW": 4,
    "SMALL_LENGTH": 8,
    "SMALL_ROWS": 8,
    "LARGE": 300,
    "CHUNKED_THREADS": 32,
}


@pytest.fixture
def tiny_tiles(monkeypatch):
    """So that tensors which the interpreter gets through quickly still take every walk."""
    for name, value in TINY.items():
        monkeypatch.setattr(tiling, name, value)
    monkeypatch.setattr(planner, "processors_of", lambda device: 4)
    monkeypatch.setattr(planner, "_WARP", 4)

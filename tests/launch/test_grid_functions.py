"""A grid function gets only the arguments that it reads, or has its arithmetic done in C. No grid may differ for it."""

import functools
import types

import pytest
import triton
import triton.language as tl

import ferrule
from ferrule import cdiv
from ferrule.errors import GridError
from ferrule.launch.grid_functions import keys_read

from .helpers import python_calls

EXTRA = 3


def fill(out, n, ROWS: tl.constexpr, BLOCK: tl.constexpr = 16):
    tl.store(out, n)


def rebinding(meta):
    meta = {**meta, "n": 3}
    return (meta["n"], meta["ROWS"])


def nested(meta):
    return tuple(meta[name] for name in ("n", "ROWS"))


def writing(meta):
    meta["n"] += 1
    return (meta["n"],)


GRIDS = [
    (lambda meta: (meta["n"] // meta["BLOCK"], meta["ROWS"]), (3, 2, 1)),
    (lambda meta: (meta["out"].numel(),), (7, 1, 1)),
    (lambda meta: (len(meta), meta.get("ROWS")), (4, 2, 1)),
    (lambda meta, name="ROWS": (meta[name],), (2, 1, 1)),
    (lambda meta: (meta["n" if meta["ROWS"] > 2 else "BLOCK"],), (16, 1, 1)),
    (lambda meta: (len(locals()["meta"]),), (4, 1, 1)),
    (lambda *given: (given[0]["n"],), (48, 1, 1)),
    (lambda meta: (5,), (5, 1, 1)),
    (functools.partial(lambda extra, meta: (meta["ROWS"] + extra,), 1), (3, 1, 1)),
    (rebinding, (3, 2, 1)),
    (nested, (48, 2, 1)),
    (writing, (49, 1, 1)),
]


def test_each_kind_of_grid_function_sees_what_it_needs(standin):
    kernel, out = ferrule.jit(fill), standin.tensor(7)
    for grid, _ in GRIDS * 2:
        kernel[grid](out, 48, ROWS=2)
    assert [launch.grid for launch in standin.take()] == [expected for _, expected in GRIDS * 2]


def test_an_unknown_name_is_a_key_error_as_in_triton(standin):
    with pytest.raises(KeyError, match="BLOK"):
        ferrule.jit(fill)[lambda meta: (meta["BLOK"],)](standin.tensor(7), 48, ROWS=2)


def test_the_usual_grid_function_is_understood():
    assert keys_read(GRIDS[0][0].__code__) == ("n", "BLOCK", "ROWS")


def test_plain_arithmetic_runs_no_python_and_follows_every_change(standin, monkeypatch):
    def grid(meta):
        return cdiv(size, meta["BLOCK"]), library.cdiv(meta["n"] * 2 - 1, 10), (size + EXTRA) // meta["ROWS"]

    def launched(n):
        with python_calls() as called:
            kernel[grid](out, n, ROWS=2)
        return standin.take()[0].grid, grid.__code__ in called

    kernel, out, size, library = ferrule.jit(fill), standin.tensor(7), 33, triton
    assert launched(48) == ((3, 10, 18), False)
    size = 32
    monkeypatch.setitem(globals(), "EXTRA", 8)
    assert launched(16) == ((2, 4, 20), False)
    monkeypatch.setattr(triton, "cdiv", min)
    assert launched(16) == ((2, 10, 20), True)
    library = types.SimpleNamespace(cdiv=max)
    assert launched(16) == ((2, 31, 20), True)


@pytest.mark.parametrize(
    ("grid", "expected"),
    [
        (lambda meta: (9 + (0 - meta["n"]) // 7,), 2),
        (lambda meta: (9 + ferrule.cdiv(meta["n"], -7),), 3),
        (lambda meta: (meta["n"] * 2**62 // 2**61,), 96),
        (lambda meta: (meta["n"] // (meta["ROWS"] - 2),), ZeroDivisionError),
        (lambda meta: (meta["n"] * 0.5,), GridError),
        (lambda meta: (1, meta["n"] * 2**20), GridError),
        (lambda meta: (meta["n"](1, 2),), TypeError),
        (lambda meta: (triton.nothing,), AttributeError),
    ],
)
def test_unusual_arithmetic_is_pythons(standin, grid, expected):
    launch = functools.partial(ferrule.jit(fill)[grid], standin.tensor(7), 48, ROWS=2)
    if isinstance(expected, int):
        launch()
        assert standin.take()[0].grid == (expected, 1, 1)
    else:
        with pytest.raises(expected):
            launch()

"""Both Triton back ends in the interpreter."""

import functools

import pytest

from ferrule.gemm import backend_choice

from .cases import ON_BOTH, PORTABLE_ONLY, Bench, tiles_of_160_and_192_columns


@pytest.mark.parametrize("case", ON_BOTH + PORTABLE_ONLY)
def test_portable(case):
    case(Bench("cpu"))


@pytest.mark.parametrize("case", [*ON_BOTH, tiles_of_160_and_192_columns])
def test_hopper(case, monkeypatch):
    monkeypatch.setattr(backend_choice, "_gains_from_specializing", lambda problem: False)  # Gluon needs a GPU
    monkeypatch.setattr(backend_choice, "matmul", functools.partial(backend_choice.matmul, skip_check=True))
    case(Bench("cpu", "hopper"))

import pytest
import torch

import ferrule
from ferrule.codegen.rows import planner, tiling
from tests.codegen.rows.operators import total
from tests.ops import vectors
from tests.targets import collecting


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_vector_is_folded_as_its_elements_would_be(dtype):
    vectors.check_folds(256, dtype, "cpu")


@pytest.mark.parametrize(("length", "columns", "processors"), [(1061, 64, 1), (8221, 9, 4)])
def test_so_are_a_threads_elements_down_a_column(monkeypatch, length, columns, processors):
    monkeypatch.setattr(tiling, "LARGE", 1)
    monkeypatch.setattr(planner, "processors_of", lambda device: processors)
    with ferrule.settings(verify=True):  # drops the plans that other tests left, and later these
        x = torch.empty(length, columns, dtype=torch.bfloat16)
        with collecting("sm_90") as launches:
            ferrule.ops.var(x, 0)
        assert "reduce_in_strides(" in launches[0].kernel.src and "reduce_in_strides(\n" not in total.source(x, 0)
        vectors.check_folds_down_columns(length, columns, "cpu")


@pytest.mark.parametrize("length", [264, 2501])
def test_shared_operands(length):
    vectors.check_shared_operands(length, "cpu")

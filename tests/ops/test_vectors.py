import pytest
import torch

from tests.ops import vectors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_vector_is_folded_as_its_elements_would_be(dtype):
    vectors.check_folds(256, dtype, "cpu")


@pytest.mark.parametrize("length", [264, 2501])
def test_shared_operands(length):
    vectors.check_shared_operands(length, "cpu")

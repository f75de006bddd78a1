import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode

import ferrule
from ferrule import ops, quant
from ferrule.ops.table import TABLE

from .cases import OTHERS, case, results

ON_FLOATS = [name for name in TABLE if "backward" not in name and name != "_to_copy"]


def dtypes(function, inputs):
    try:
        return [each.dtype for each in results(function, inputs)]
    except RuntimeError as error:
        return "not implemented" in str(error) or None


@pytest.fixture
def gpu_autocast():
    """`torch.autocast` would switch itself off without a GPU."""
    torch.set_autocast_enabled("cuda", True)
    yield
    torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_library_gives_pytorchs_dtypes(device, gpu_autocast):
    calls, widened = {name: case(name) for name in ON_FLOATS}, set()
    with FakeTensorMode(allow_non_fake_inputs=True), torch.autocast("cpu", torch.bfloat16):
        for name, call in calls.items():
            inputs = [
                torch.empty(x.shape, dtype=torch.bfloat16 if x.is_floating_point() else x.dtype, device=device)
                for x in call.inputs
            ]
            if isinstance(expected := dtypes(call.reference, inputs), list):
                assert dtypes(call.function, inputs) == expected, name
                widened |= {name} if torch.float32 in expected else set()
    assert widened >= ({"prod"} if device == "cpu" else {"prod", "exp", "pow", "softmax", "layer_norm", "sum"})


@pytest.mark.parametrize("name", [name for name in OTHERS if not name.startswith(("matmul", "linear_"))])
def test_any_other_operator_converts_nothing(name):
    with torch.autocast("cpu", torch.bfloat16):
        found = case(name)()
    torch.testing.assert_close(found, case(name)(), rtol=0, atol=0)


def test_a_dtype_or_an_output_overrides_it():
    x = torch.tensor([1.01, 3.3, 7.7]).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(ops.prod(input=x), torch.prod(x))
        assert ops.prod(x, dtype=torch.float16).dtype == torch.float16
        assert ops.prod(x, out=x.new_empty(())).dtype == torch.bfloat16
        assert ops.prod(x.double()).dtype == torch.float64
    assert ops.prod(x).dtype == torch.bfloat16


@pytest.mark.parametrize("compiled", [False, True])
def test_matmul_converts_as_linear_does(compiled):
    x, weight, bias = torch.randn(4, 8), torch.randn(3, 8), torch.randn(3)

    def layer(x):
        return ferrule.matmul(x, weight.T, bias=bias), ops.prod(x.bfloat16())

    layer = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    for enabled in (False, True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            torch.testing.assert_close(layer(x), (torch.nn.functional.linear(x, weight, bias), x.bfloat16().prod()))


def test_fp8_factors_and_their_bias_are_left_alone():
    (a, scale), bias = quant.fp8_quantize(torch.randn(4, 16)), torch.randn(4)
    options = {"scale_a": scale, "scale_b": scale, "bias": bias, "out_dtype": torch.float32}
    expected = ferrule.matmul(a, a.T, **options)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(ferrule.matmul(a, a.T, **options), expected)


def test_an_operator_with_a_rule_is_still_pickled_and_inspected():
    assert pickle.loads(pickle.dumps(ops.exp)) is ops.exp
    assert "exp" in ops.exp.source(torch.ones(3))

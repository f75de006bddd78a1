"""What a call checks, what it keeps, and how PyTorch's tracers see it."""

import pytest
import torch
import triton
import triton.language as tl
from torch._subclasses import FakeTensorMode

import ferrule
from ferrule import FerruleError, matmul, ops, quant
from ferrule.gemm import definition
from tests.targets import collecting

from . import tracing
from .cases import E4M3, Bench, gated, silu

A, B = torch.ones(4, 32), torch.ones(32, 6)
EXPERTS, OFFSETS = B.expand(2, 32, 6), torch.tensor([1, 4])
FP4 = quant.FP4Tensor(torch.zeros(6, 16, dtype=torch.uint8), torch.zeros(128, 4, dtype=E4M3))


@pytest.fixture(autouse=True, params=["interpreter", "auto"], ids=["portable", "torch"])
def each_backend(request):
    with ferrule.settings(cpu_backend=request.param):
        yield


@triton.jit
def centred(x):
    return x - tl.sum(x)


@triton.jit
def two_results(x):
    return x, x


@triton.jit
def constant_first(x, KIND: tl.constexpr, y):
    return x + y


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (A, A, {}, r"\(4, 32\) and 'b' the shape \(4, 32\), so K is 32 in one and 4"),
        (A.expand(3, 4, 32), EXPERTS, {}, r"\(3, 4, 32\).*\(2, 32, 6\), whose batches"),
        (A, B.half(), {}, "'a' is float32, but 'b' is float16"),
        (A.double(), B.double(), {}, "'a' is float64"),
        (A, 2.0, {}, "'b' must be a tensor, not float"),
        (A, B.to("meta"), {}, "'b' is on meta"),
        (A.to(E4M3), B.to(E4M3), {"scale_a": 1.0}, "FP8 product needs scale_b"),
        (A, B, {"scale_a": torch.ones(4)}, r"'scale_a' has the shape \(4,\).*\(4, 1\), one for each row"),
        (A, B, {"scale_b": torch.ones(6, 1)}, r"'scale_b' has the shape \(6, 1\).*\(1, 6\), one for each column"),
        (A, B, {"scale_b": torch.ones(6).half()}, "'scale_b' is float16"),
        (A, B, {"bias": torch.ones(4)}, r"'bias' has the shape \(4,\).*\(4, 6\)"),
        (A, B, {"out": torch.ones(6, 4)}, r"'out' has the shape \(6, 4\), but the result has \(4, 6\)"),
        (A, B, {"out": torch.ones(4, 6), "out_dtype": torch.float16}, "'out' is float32, not float16"),
        (A, B, {"out_dtype": torch.int32}, "out_dtype is int32"),
        (A, B, {"out": torch.ones(6).expand(4, 6)}, "more than one element of 'out'"),
        (A, torch.ones(32, 32), {"out": A}, "'out' and 'a' refer to a single memory"),
        (A, B, {"split_k": 0}, "split_k must be a whole number of at least 1, not 0"),
        (A, B, {"backend": "hoper"}, "Did you mean 'hopper'"),
        (A[:0], B, {"backend": "hoper"}, "Did you mean 'hopper'"),
        (A, B, {"backend": "hopper"}, "sm_90, not cpu"),
        (A, B, {"epilogue": torch.relu}, "must be a @triton.jit function"),
        (A, B, {"epilogue": centred}, "is not elementwise"),
        (A, B, {"epilogue": two_results}, "return one value"),
        (A, B, {"epilogue": silu, "operands": (A,)}, "silu takes nothing after the product, but there are 1"),
        (A, B, {"epilogue": gated, "operands": (A, 1, 1, 1, "")}, r"'gate' has the shape \(4, 32\)"),
        (A, B, {"epilogue": constant_first, "operands": ("", 1)}, "'y' after a tl.constexpr"),
        (A, B, {"operands": (1.0,)}, "no epilogue to take them"),
        (A, B, {"epilogue": silu, "operands": A}, "operands must be a tuple"),
        (A, B, {"prologue": torch.relu}, "prologue must be a @triton.jit function"),
        (A, B, {"prologue": centred}, "is not elementwise"),
        (A, B, {"prologue": two_results}, "return one value"),
        (A, B, {"prologue": ops.mul, "prologue_operands": (A.expand(2, 4, 32),)}, r"\(2, 4, 32\)"),
        (A, B, {"prologue": ops.rms_norm, "prologue_operands": (A[0, 1:], 0.1)}, r"in the shape \(32,\)"),
        (A, B, {"prologue": ops.rms_norm, "prologue_operands": ((32,), None, 0.1)}, "a weight and eps"),
        (A, B, {"prologue": ops.softmax}, "no form for single elements"),
        (A, B, {"prologue_operands": (1.0,)}, "needs a prologue"),
        (A.half(), FP4, {}, r"shape \(6, 32\).*pass its .T"),
        (A, FP4.T, {}, "beside an FP4Tensor, is float32"),
        (A[:, :16].half(), FP4.T, {}, "K is 16 in one and 32"),
        (A, B, {"offsets": OFFSETS}, r"'b' is \[groups, K, N\].*\(32, 6\)"),
        (A, EXPERTS, {"offsets": OFFSETS[:1]}, r"'offsets' has the shape \(1,\).*2 groups"),
        (A, EXPERTS, {"offsets": OFFSETS.float()}, "'offsets' is float32"),
        (A, EXPERTS, {"offsets": OFFSETS, "split_k": 2}, "not split along K"),
        (A, EXPERTS, {"offsets": OFFSETS, "bias": torch.ones(4, 6)}, r"\(2, 6\), a row for each group"),
    ],
)
def test_bad_arguments_are_named(a, b, options, message):
    with pytest.raises(FerruleError, match=message):
        matmul(a, b, **options)


def test_a_warm_call_is_not_checked_again_unless_grad_mode_changes(monkeypatch):
    weight = torch.nn.Parameter(B)
    with torch.no_grad():
        matmul(A, weight, scale_a=2.0)
        with monkeypatch.context() as patch:
            patch.setattr(definition, "check", None)
            assert (matmul(A, weight, scale_a=3.0) == 96).all()
    assert (torch.autograd.grad(matmul(A, weight, scale_a=3.0).sum(), weight)[0] == 12).all()


def test_a_warm_call_still_refuses_an_out_that_it_may_not_write():
    room, square = torch.ones(8, 32), torch.ones(32, 32)
    matmul(room[:4], square, out=room[4:])
    with pytest.raises(FerruleError, match="'out' and 'a' refer to a single memory"):
        matmul(room[:4], square, out=room[2:6])
    with torch.inference_mode():
        out = matmul(room[:4], square, out=A.clone())
    with pytest.raises(FerruleError, match="'out' is an inference tensor"):
        matmul(room[:4], square, out=out)


def test_each_epilogue_is_checked_for_itself():
    matmul(A, B, epilogue=silu)
    with pytest.raises(FerruleError, match="return one value"):
        matmul(A, B, epilogue=two_results)


def test_a_freed_weight_is_refused():
    weight = B.clone()
    matmul(A, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(FerruleError, match="'b' has elements but no memory"):
        matmul(A, weight)


def test_a_pointwise_operator_serves_as_an_epilogue():
    assert (matmul(A, B, epilogue=ferrule.pointwise(silu)) == 32).all()


@pytest.mark.parametrize(("rows", "invariant", "is_fused"), [(16, False, True), (17, False, False), (1, True, False)])
def test_a_prologue_is_fused_for_few_rows(rows, invariant, is_fused):
    a, b = torch.ones(rows, 4096).bfloat16(), torch.ones(64, 4096).bfloat16().T
    with ferrule.settings(cpu_backend="interpreter", batch_invariant=invariant), collecting("sm_90") as launches:
        matmul(a, b, prologue=ops.rms_norm, prologue_operands=(a[0], 1e-6))
    assert (len(launches) == 1) is is_fused
    assert any(each.arguments.get("NORM") for each in launches) is is_fused


@pytest.mark.parametrize("backend", ["torch", "portable"])
def test_counts_in_place_of_offsets_are_refused_before_any_write(backend):
    out = torch.zeros(4, 6)
    with pytest.raises(ferrule.FerruleError, match="'offsets' decrease"):
        matmul(A, B.expand(3, 32, 6), offsets=torch.tensor([1, 2, 1]), out=out, backend=backend)
    assert not out.any()


def test_offsets_out_of_range_write_nothing_outside():
    room = torch.zeros(6, 6)
    matmul(A, B.expand(3, 32, 6), offsets=torch.tensor([-5, 2, 90]), out=room[1:5])
    assert not room[[0, 5]].any()


def test_meta_and_fake_tensors_give_shapes():
    assert matmul(A.to("meta"), EXPERTS.to("meta")).shape == (2, 4, 6)
    with FakeTensorMode():
        result = matmul(torch.empty(4, 32), torch.empty(32), epilogue=silu, out_dtype=torch.float16)
    assert (result.shape, result.dtype) == ((4,), torch.float16)


def test_torch_compile():
    with ferrule.settings(mode="deterministic"):  # an epilogue then keeps to one back end
        tracing.check_compiled(Bench("cpu"), "aot_eager")

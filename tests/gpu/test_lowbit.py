import pytest
import torch
import torch.nn.functional as F

import ferrule
from ferrule import ops, quant
from ferrule.gemm import hopper_planner
from ferrule.gemm.backend_choice import ONE_BINARY
from ferrule.lowbit.products import packed_of, product
from tests.lowbit.cases import experts_of, layer_of, swiglu
from tests.lowbit.checkpoints import MAKERS, assert_same_bits, error

pytestmark = pytest.mark.gpu
TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 1e-4}


@pytest.fixture(autouse=True)
def seeded(one_config):
    torch.manual_seed(0)


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def assert_close(found, wanted, share=1):
    """Of each row, so that one wrong tile shows."""
    errors = (found.double() - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    assert errors.max() < share * TOLERANCES[found.dtype]


@pytest.mark.parametrize("name", MAKERS)
def test_every_format_at_sizes_that_fill_no_tile(name):
    layer, expected = layer_of(name, 328, 1184, "cuda")
    for M, dtype in ((3, torch.float16), (5, torch.bfloat16), (301, torch.bfloat16)):
        assert_close(layer(x := random(M, 1184, dtype=dtype)), expected(x))
    weight = expected(torch.eye(1184, device="cuda"), False) - layer.bias
    torch.testing.assert_close(layer.dequantize(), weight.T.float(), rtol=1e-6, atol=1e-9)
    [grad] = torch.autograd.grad(layer(x.requires_grad_()), x, dy := random(301, 328))
    assert_close(grad, dy.double() @ weight.T)


@pytest.mark.parametrize("name", ["block_fp8", "fp8_channel", "awq_128", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("M", [16, 29, 64, 100, 1100])
def test_persistent_programs_take_several_tiles_and_repeat_their_bits(name, M):
    layer, expected = layer_of(name, 36864 if M < 1000 else 8192, 640, "cuda")
    first = layer(x := random(M, 640))
    assert_close(first, expected(x))
    assert all(torch.equal(layer(x), first) for _ in range(5))


@pytest.mark.parametrize("name", ["block_fp8", "fp8_channel", "awq_128", "nvfp4"])
@pytest.mark.parametrize("M", [50, 300])
def test_split_k_may_start_at_any_column(name, M, monkeypatch):
    layer, expected = layer_of(name, 840, 1280, "cuda")
    x, residual, choose = random(M, 1280), random(M, 840), hopper_planner.choose
    for splits, unsplit in ((2, 0), (3, 1), (10, 3)):
        schedule = {"splits": splits, "unsplit": unsplit}
        monkeypatch.setattr(hopper_planner, "choose", lambda *a, schedule=schedule: choose(*a)._replace(**schedule))
        with ferrule.settings(verify=True):  # any change of settings drops the plans that are kept
            out = residual.clone()
            assert_close(layer.multiply(x, epilogue=ops.add, operands=(out,), out=out), expected(x) + residual)


@pytest.mark.parametrize(
    ("name", "N", "K", "dtype"),
    [
        *[(name, 328, 1184, torch.bfloat16) for name in ("awq", "gptq_one_group", "int4", "nvfp4", "mxfp4")],
        *[(name, 328, 1184, torch.float16) for name in ("awq_128", "modelopt", "mxfp4")],
        *[("int4_asymmetric", 13, 75, torch.bfloat16), ("awq_128", 8216, 4096, torch.bfloat16)],
        *[("awq_128", 256, 14336, torch.bfloat16), ("nvfp4", 256, 12320, torch.bfloat16)],
    ],
)
def test_one_row_with_a_norm_before_and_a_residual_after(name, N, K, dtype):
    layer, expected = layer_of(name, N, K, "cuda")
    x, gain, residual = random(1, K, dtype=dtype) + 0.5, random(K, dtype=dtype), random(1, N, dtype=dtype)
    for size in (1, 1e-3):
        assert_close(layer(size * x), expected(size * x))
    wanted = expected(F.rms_norm(x.double(), (K,), gain.double(), 1e-6)) + residual
    options = {
        "prologue": ops.rms_norm,
        "prologue_operands": (gain, 1e-6),
        "epilogue": ops.add,
        "operands": (residual,),
    }
    assert_close(layer.multiply(x, **options, out=residual), wanted)


@pytest.mark.parametrize("name", ["awq_128", "mxfp4"])
def test_tuned_grouped_weights(name):
    made = [layer_of(name, 256, 512, "cuda") for _ in range(2)]
    x, stack = random(40, 512), quant.Linear.stack([layer for layer, _ in made])
    assert_close(stack(x, torch.tensor([15, 40], device="cuda")), torch.cat([made[0][1](x[:15]), made[1][1](x[15:])]))


@pytest.mark.parametrize("name", ["block_fp8", "awq_128", "int8_channel"])
def test_one_binary_serves_any_rows(name):
    layer, expected = layer_of(name, 328, 1184, "cuda")
    for M in (1, 7, 700):
        assert_close(product(packed_of(layer), x := random(M, 1184), bias=layer.bias, backend=ONE_BINARY), expected(x))


def test_few_rows_and_a_large_weight():
    layer = quant.Linear.from_linear(torch.nn.Linear(8192, 12800, False, "cuda", torch.bfloat16), "int4")
    assert_close(layer(x := random(5, 8192)), (x.float() @ layer.dequantize().T).double())


@pytest.mark.parametrize("name", ["block_ue8m0", "fp8_channel", "int8_channel", "gptq_desc_act", "modelopt"])
@pytest.mark.parametrize("M", [2, 150])
def test_a_norm_or_a_gate_comes_before_and_an_epilogue_after(name, M):
    layer, expected = layer_of(name, 512, 4096, "cuda")
    x, up, gain, residual = random(M, 4096), random(M, 4096), random(4096), random(M, 512)
    normed = F.rms_norm(x.double(), (4096,), gain.double(), 1e-6).bfloat16()
    assert_close(layer.multiply(x, prologue=ops.rms_norm, prologue_operands=(gain, 1e-6)), expected(normed), 2)
    wanted = expected((F.silu(x.double()) * up).bfloat16()) + residual
    layer.multiply(x, prologue=swiglu, prologue_operands=(up,), epilogue=ops.add, operands=(residual,), out=residual)
    assert_close(residual, wanted, 2)
    assert_close(layer.multiply(x, epilogue=swiglu, operands=(residual,)), F.silu(expected(x)) * residual, 3)


@pytest.mark.parametrize("name", ["block_fp8", "awq_128", "nvfp4"])
def test_joined_layers_move_and_load_under_a_graph(name):
    layers, x = [layer_of(name, N, 2048)[0] for N in (512, 128)], random(7, 2048)
    joined, (other, expected) = quant.Linear.join(layers).cuda(), layer_of(name, 128, 2048, "cuda")
    joined(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = joined(x)
    layers[1].load_state_dict(other.state_dict())
    graph.replay()
    assert_close(y[:, 512:], expected(x))
    assert_same_bits(layers[1].state_dict(), other.state_dict())


@pytest.mark.parametrize("name", ["block_fp8", "fp8_channel", "int8_channel", "awq_128", "modelopt", "mxfp4"])
def test_moe_and_the_grouped_product_take_low_bit_experts(name):
    gate_up, down, expected = experts_of(name, 4, 288, 128, "cuda")
    for tokens in (1, 150):
        x, weights = random(tokens, 288), torch.rand(tokens, 2, device="cuda")
        ids = torch.rand(tokens, 4, device="cuda").argsort()[:, :2]
        assert error(ferrule.moe(x, gate_up, down, ids, weights), expected(x, ids, weights)) < 3e-2
    x, offsets = random(150, 128), torch.tensor([10, 10, 100, 150], device="cuda")
    parts = [layer(rows) for layer, rows in zip(down.layers, x.tensor_split(offsets[:-1].tolist()), strict=True)]
    assert error(down(x, offsets), torch.cat(parts)) < 6e-3


@pytest.mark.parametrize("name", ["block_fp8", "awq_128"])
def test_a_row_does_not_depend_on_its_batch_when_asked(name):
    layer, x = layer_of(name, 256, 4096, "cuda")[0], random(200, 4096)
    with ferrule.settings(batch_invariant=True):
        assert torch.equal(layer(x[:1]), layer(x)[:1])

import copy

import pytest
import torch
import torch.nn.functional as F

import ferrule
from ferrule import ops, quant
from ferrule.lowbit.products import Packed, packed_of
from tests import targets
from tests.lowbit.cases import experts_of, layer_of, swiglu
from tests.lowbit.checkpoints import MAKERS, assert_same_bits, awq, error, gptq, mxfp4

both_backends = pytest.mark.parametrize("backend", ["auto", "interpreter"])


@pytest.mark.parametrize("name", ["block_ue8m0", "fp8_channel", "int8_asymmetric", "gptq_desc_act", "nvfp4"])
@both_backends
def test_a_norm_or_a_gate_comes_before_and_an_epilogue_after(name, backend):
    layer, expected = layer_of(name, 20, 160)
    x, up, gain, residual = (torch.randn(shape).bfloat16() for shape in ((3, 160), (3, 160), 160, (3, 20)))
    normed, gated = F.rms_norm(x.double(), (160,), gain.double(), 1e-6), F.silu(x.double()) * up
    with ferrule.settings(cpu_backend=backend):
        found = layer.multiply(x, prologue=ops.rms_norm, prologue_operands=(gain, 1e-6))
        assert error(found, expected(normed.bfloat16())) < 1e-2
        wanted = expected(gated.bfloat16()) + residual
        layer.multiply(
            x, prologue=swiglu, prologue_operands=(up,), epilogue=ops.add, operands=(residual,), out=residual
        )
    assert error(residual, wanted) < 1e-2


@pytest.mark.parametrize("name", ["block_fp8", "fp8_channel", "int8_channel"])
def test_quantizing_shares_its_launch_with_the_norm(name):
    layer, x = layer_of(name, 128, 256)[0], torch.randn(200, 256).bfloat16()
    with ferrule.settings(cpu_backend="interpreter"), targets.collecting("sm_90") as launches:
        layer.multiply(x, prologue=ops.rms_norm, prologue_operands=(x[0], 1e-6))
    assert len(launches) == 2
    assert launches[0].named("NORM")


def test_the_fuser_quantizes_in_the_norms_kernel():
    layer, expected = layer_of("fp8_channel", 16, 64)
    fused, x = ferrule.fuse(lambda x: layer(F.rms_norm(x, (64,), eps=1e-6))), torch.randn(5, 64).bfloat16()
    assert error(fused(x), expected(F.rms_norm(x, (64,), eps=1e-6))) < 2e-2
    assert [step.kind for step in fused.explain(x).forward] == ["generated", "ferrule"]


@pytest.mark.parametrize(("make", "has_kernel"), [(lambda: awq(48, K=200), True), (lambda: awq(256, K=600), True)])
def test_any_group_of_whole_fragments_is_repacked(make, has_kernel):
    tensors, config, weight = make()
    layer, x = quant.Linear.from_checkpoint(tensors, config), torch.randn(2, weight.shape[1]).half()
    assert packed_of(layer).has_kernel(x.dtype) == has_kernel
    assert_same_bits(layer.state_dict(), tensors)
    with ferrule.settings(cpu_backend="interpreter"):
        assert error(layer(x), x.double() @ weight.T) < 2e-3


def test_uneven_groups_stay_plain_until_even_ones_are_loaded():
    (even, config, weight), x = gptq("gptq", True), torch.randn(2, 72).half()
    layer = quant.Linear.from_checkpoint(uneven := {**even, "g_idx": torch.arange(72).int() % 3}, config)
    assert not packed_of(layer).has_kernel(x.dtype)
    assert_same_bits(layer.state_dict(), uneven)
    layer.load_state_dict({"g_idx": even["g_idx"]}, strict=False)
    assert packed_of(layer).has_kernel(x.dtype)
    assert error(layer(x), x.double() @ weight.T) < 2e-3


@pytest.mark.parametrize("name", MAKERS)
def test_joined_layers_are_one_product_and_hold_nothing_twice(name, monkeypatch):
    made = [layer_of(name, N, 256, bias=N > 128) for N in (256, 128, 136)]
    layers, x = [layer for layer, _ in made], torch.randn(3, 256).bfloat16()
    states = [copy.deepcopy(layer.state_dict()) for layer in layers]
    joined = quant.Linear.join(layers)
    assert error(joined(x), torch.cat([expected(x) for _, expected in made], 1)) < 1e-2
    for layer, state in zip(layers, states, strict=True):
        assert_same_bits(layer.state_dict(), state)
    assert (packed_of(joined) is None) == (name in ("gptq_desc_act", "gptq_v2"))  # each has an order of its own
    held = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in joined.buffers()}
    assert sum(held.values()) < 1.15 * sum(each.nbytes for state in states for each in state.values())
    if packed_of(joined) is not None:
        assert packed_of(joined).parts["data"].untyped_storage().data_ptr() in held


@pytest.mark.parametrize("name", ["fp8_static", "modelopt"])
def test_a_joined_product_follows_its_layers(name):
    layers, x = [layer_of(name, 16, 64)[0] for _ in range(2)], torch.randn(3, 64).bfloat16()
    joined, other = quant.Linear.join(layers), layer_of(name, 16, 64)[0].state_dict()
    address = packed_of(joined).parts["data"].data_ptr()

    def agrees(joined):
        return torch.equal(joined(x), torch.cat([layer(x) for layer in joined.layers], 1))

    layers[1].load_state_dict(other)
    assert agrees(joined)
    assert packed_of(joined).parts["data"].data_ptr() == address
    twin = copy.deepcopy(joined)
    layers[0].load_state_dict({**other, "input_scale": 3 * other["input_scale"]}, assign=True)
    assert agrees(joined)
    assert agrees(twin)
    assert not torch.equal(twin(x), joined(x))
    assert joined.to("meta")(x.to("meta")).shape == (3, 32)


def test_layers_of_odd_sizes_join_and_unlike_ones_are_refused():
    made, x = [layer_of("nvfp4", N, 40) for N in (13, 7)], torch.randn(2, 40).half()
    layers = [layer for layer, _ in made]
    wanted = torch.cat([expected(x) for _, expected in made], 1).relu()
    assert error(quant.Linear.join(layers).multiply(x, epilogue=ops.relu), wanted) < 2e-3
    for call, message in [
        (lambda: quant.Linear.join([layers[0], layer_of("int4", 13, 40)[0]]), "layer 1 has .* needs .* in NVFP4"),
        (lambda: quant.Linear.join([layers[0], layer_of("nvfp4", 13, 48)[0]]), r"\[13, 48\].*needs \[13, 40\]"),
        (lambda: quant.Linear.stack(layers), r"\[7, 40\].*needs \[13, 40\]"),
        (lambda: quant.Linear.stack([layers[0], layers]), "equally many"),
        (lambda: quant.Linear.join([layers[0], layers[0]]), "distinct"),
        (lambda: quant.Linear.join([torch.nn.Linear(2, 2)]), "distinct quant.Linear"),
    ]:
        with pytest.raises(ferrule.FerruleError, match=message):
            call()


@pytest.mark.parametrize("name", ["block_fp8", "int4_asymmetric", "gptq_desc_act"])
@both_backends
def test_a_stack_is_a_grouped_product(name, backend):
    made, x = [layer_of(name, 13, 136) for _ in range(3)], torch.randn(5, 136).bfloat16().requires_grad_()
    stack = quant.Linear.stack([layer for layer, _ in made])
    every, chosen = torch.stack([expected(x.detach()) for _, expected in made]), ([0, 0, 2, 2, 2], range(5))
    with ferrule.settings(cpu_backend=backend):
        assert error(stack(x.detach().expand(3, 5, 136)), every) < 1e-2
        assert error(y := stack(x, torch.tensor([2, 2, 5])), every[chosen]) < 1e-2
        assert error(torch.autograd.grad(y.sum(), x)[0], stack.dequantize()[chosen[0]].sum(1)) < 1e-2


@pytest.mark.parametrize("name", ["block_fp8", "fp8_channel", "fp8_static", "int8_channel", "awq", "modelopt"])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_moe_takes_low_bit_experts(name, backend, monkeypatch):
    gate_up, down, expected = experts_of(name, 3, 72, 128 if name == "block_fp8" else 48)
    x, ids, weights = torch.randn(4, 72).bfloat16(), torch.rand(4, 3).argsort()[:, :2], torch.rand(4, 2)
    monkeypatch.delattr(Packed, "dequantize")
    with ferrule.settings(cpu_backend="interpreter" if backend == "triton" else "auto"):
        assert error(ferrule.moe(x, gate_up, down, ids, weights, backend=backend), expected(x, ids, weights)) < 3e-2


def test_moe_takes_gpt_oss_experts_and_those_that_no_kernel_does():
    x, ids, weights = torch.randn(3, 64).bfloat16(), torch.tensor([[0], [1], [0]]), torch.rand(3, 1)
    layers = [quant.Linear.from_checkpoint(*mxfp4(2, N=64, K=K)[:2]) for K in (64, 32)]
    options = {"activation": "clamped_swiglu", "interleaved": True, "down_bias": torch.randn(2, 64)}
    plain = ferrule.moe(x, *(each.dequantize(x.dtype) for each in layers), ids, weights, **options)
    assert error(ferrule.moe(x, *layers, ids, weights, **options, backend="triton"), plain) < 1e-2
    gate_up, down, expected = experts_of("gptq_desc_act", 2, 64, 40)
    assert error(ferrule.moe(x, gate_up, down, ids, weights), expected(x, ids, weights)) < 2e-2
    with pytest.raises(ferrule.FerruleError, match="bias of its own"):
        ferrule.moe(x, gate_up, down, ids, weights, down_bias=options["down_bias"])


@pytest.mark.parametrize(("name", "key", "byte"), [("nvfp4", "weight_scale", 0xB8), ("mxfp4", "scales", 0xFF)])
def test_a_scale_that_is_nan_or_negative_is_refused(name, key, byte):
    tensors, config, _ = MAKERS[name]()
    tensors[key].view(torch.uint8)[3, 1] = byte
    with pytest.raises(ferrule.FerruleError, match=f"'{key}' holds a NaN or a negative scale"):
        quant.Linear.from_checkpoint(tensors, config)


@pytest.mark.parametrize(
    ("target", "name", "M", "instruction"),
    [
        ("sm_80", "awq_128", 4, "mma.sync"),
        ("sm_80", "block_fp8", 40, "mma.sync"),
        ("sm_90", "awq", 1, "mma.sync"),
        ("sm_90", "nvfp4", 300, "wgmma"),
        ("sm_90", "block_fp8", 300, "e4m3.e4m3"),
        ("sm_120", "mxfp4", 40, "mma.sync"),
    ],
)
def test_the_kernels_compile_and_fit(target, name, M, instruction):
    layer = layer_of(name, 256, 512)[0]
    with ferrule.settings(cpu_backend="interpreter"), targets.collecting(target) as launches:
        layer(torch.randn(M, 512).bfloat16())
    binaries = [each.compile(target) for each in launches]
    assert all(targets.fits(each, target) for each in binaries)
    assert any(instruction in each.asm["ptx"] for each in binaries)

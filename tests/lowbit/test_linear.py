import copy
import io
import pickle

import pytest
import torch
from torch import nn

import ferrule
from ferrule import quant
from ferrule.lowbit.products import Packed
from tests.lowbit.cases import rounded_input
from tests.lowbit.checkpoints import MAKERS, assert_same_bits, error, mxfp4, with_bias

each_format = pytest.mark.parametrize("name", MAKERS)
load = quant.Linear.from_checkpoint


@each_format
def test_the_weight_the_result_and_the_gradients_are_the_formats(name):
    tensors, config, weight = with_bias(name)
    layer = load(tensors, config).requires_grad_()
    assert (layer.out_features, layer.in_features) == weight.shape
    torch.testing.assert_close(layer.dequantize(), weight.float(), rtol=2e-7, atol=0)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 1e-2)):
        x = torch.randn(3, 2, layer.in_features).to(dtype).transpose(0, 1).requires_grad_()
        y = layer(x)
        assert y.dtype == dtype
        assert error(y, rounded_input(name, x.detach()) @ weight.T + tensors["bias"]) < tolerance
        grad = torch.randn_like(y)
        of_x, of_bias = torch.autograd.grad(y.add_(1), (x, layer.bias), grad)
        assert error(of_x, grad.double() @ weight) < tolerance
        assert error(of_bias, grad.double().sum((0, 1))) < 1e-2
    assert layer(x[:0]).shape == (0, 3, len(weight))
    assert layer(x[0, 0]).shape == (len(weight),)
    assert torch.equal(layer(torch.zeros_like(x))[0, 0], tensors["bias"])
    with torch.autocast("cpu"):
        y = layer(x.float())
    torch.testing.assert_close(y, layer(x), rtol=0, atol=0)


@each_format
def test_the_kernels_multiply_every_format(name, monkeypatch):
    tensors, config, weight = with_bias(name)
    monkeypatch.delattr(Packed, "dequantize")
    x = torch.randn(3, weight.shape[1]).half()
    with ferrule.settings(cpu_backend="interpreter"):
        y = load(tensors, config)(x)
    assert error(y, rounded_input(name, x) @ weight.T + tensors["bias"]) < 2e-3


@each_format
def test_the_state_is_the_checkpoint_and_loads_again(name):
    (first, config, _), (second, _, weight) = with_bias(name), with_bias(name)
    untouched = copy.deepcopy(first)
    model = nn.Sequential(layer := load(first, config))
    assert_same_bits(layer.state_dict(), first)
    assert all(tensor.is_contiguous() for tensor in layer.state_dict().values())

    addresses = [tensor.data_ptr() for tensor in layer.buffers()]
    model.load_state_dict({f"0.{key}": tensor for key, tensor in second.items()})
    assert addresses == [tensor.data_ptr() for tensor in layer.buffers()]
    assert_same_bits(first, untouched)
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same_bits(each.state_dict(), second)
        assert error(each.dequantize(), weight) < 1e-6


@each_format
def test_conversions_and_moves_keep_the_bits(name):
    tensors, config, _ = MAKERS[name]()
    layer = load(tensors, config).half().to(torch.bfloat16).double()
    assert_same_bits(layer.state_dict(), tensors)
    assert all(tensor.is_meta for tensor in layer.to("meta").state_dict().values())
    layer.load_state_dict(tensors, assign=True)
    assert_same_bits(layer.state_dict(), tensors)
    layer.to_empty(device="cpu").load_state_dict(tensors)
    assert_same_bits(layer.state_dict(), tensors)
    with pytest.raises(ferrule.FerruleError, match="was converted"):
        layer.type(torch.float16).dequantize()


def test_loading_keeps_another_dtype_of_scales_and_reports_what_does_not_fit():
    tensors, config, _ = MAKERS["gptq"]()
    layer = load(tensors, config)
    layer.load_state_dict(tensors := {**tensors, "scales": torch.rand(tensors["scales"].shape)})
    with pytest.raises(RuntimeError, match=r"'scales' has the shape \(1, 13\).*needs \(3, 13\)"):
        layer.load_state_dict({**MAKERS["gptq"]()[0], "scales": tensors["scales"][:1]})
    assert_same_bits(layer.state_dict(), tensors)
    keys = layer.load_state_dict({"qweight": tensors["qweight"], "other": tensors["scales"]}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["scales", "qzeros", "g_idx"], ["other"])
    layer.register_load_state_dict_pre_hook(lambda module, state, *_: state.update(tensors))
    assert not layer.load_state_dict({}).missing_keys


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_experts_take_offsets_or_a_batch(dtype):
    tensors, config, weight = mxfp4(3, N=10, stem="down_proj_")
    bias = tensors["down_proj_bias"] = torch.randn(3, 10).bfloat16()
    layer, x = load(tensors, config), torch.randn(5, 96, dtype=dtype, requires_grad=True)
    assert_same_bits(layer.state_dict(), tensors)
    every, chosen = x.double() @ weight.mT + bias[:, None], ([0, 0, 2, 2, 2], range(5))
    assert error(layer(x.expand(3, 5, 96)), every) < 1e-2
    assert error(y := layer(x, torch.tensor([2, 2, 5])), every[chosen]) < 1e-2
    assert error(*(torch.autograd.grad(each.square().sum(), x)[0] for each in (y, every[chosen]))) < 1e-2


@pytest.mark.parametrize(("format", "most"), [("FP8", 0.03), ("int4", 0.08), ("nvfp4", 0.11)])
@pytest.mark.parametrize(("N", "K"), [(16, 256), (13, 131), (1, 1)])
def test_a_plain_layer_is_rounded_and_can_be_saved(format, most, N, K):
    plain = nn.Linear(K, N, dtype=torch.bfloat16)
    plain.weight.data[1:2] = 0
    layer, x = quant.Linear.from_linear(plain, format), torch.randn(9, K).bfloat16()
    assert error(layer.dequantize(), plain.weight) < most
    assert error(layer(x), plain(x)) < 1.5 * most
    assert layer.bias.requires_grad
    assert torch.equal(load(layer.state_dict(), layer.quantization_config)(x), layer(x))


def test_an_adapter_trains_through_the_layer_which_saves_only_its_packed_weight():
    layer = load(*MAKERS["awq"]()[:2])
    x, down, up = torch.randn(32, 75), torch.randn(75, 2) / 9, torch.zeros(2, 75, requires_grad=True)
    target, optimizer, saved = layer(x + x @ down @ torch.randn(2, 75)), torch.optim.LBFGS([up], max_iter=60), set()

    def loss():
        optimizer.zero_grad()
        adapted = x + x @ down @ up
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t.data_ptr()) or t, lambda t: t):
            y = layer(adapted)
        (value := (y - target).square().mean()).backward()
        return value.detach()

    assert optimizer.step(loss) > 100 * loss()
    assert saved == {tensor.data_ptr() for tensor in layer.buffers()}


@pytest.mark.parametrize("name", ["fp8_channel", "gptq_desc_act", "modelopt"])
def test_the_layer_compiles_as_one_graph(name):
    layer = load(*with_bias(name)[:2])
    x = torch.randn(3, layer.in_features).bfloat16().requires_grad_()
    results = torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


def shouted(value):
    if isinstance(value, dict):
        return {key: shouted(each) for key, each in value.items()}
    return value.upper() if isinstance(value, str) else value


@each_format
def test_letter_case_is_free_but_each_tensor_is_checked_by_name(name):
    tensors, config, _ = with_bias(name)
    assert torch.equal(load(tensors, shouted(config)).dequantize(), load(tensors, config).dequantize())
    for key, tensor in tensors.items():
        for wrong in (tensor.double(), tensor.expand(2, 1, 1, *tensor.shape), None):
            with pytest.raises(ferrule.FerruleError, match=f"'{key}'"):
                load({**tensors, key: wrong}, config)
        if key not in ("bias", "g_idx") and not (key.startswith("input") and name in ("modelopt", "nvfp4")):
            with pytest.raises(ferrule.FerruleError, match=key):
                load({other: each for other, each in tensors.items() if other != key}, config)
    with pytest.raises(ferrule.FerruleError, match=r"no use for \['extra'\]"):
        load({**tensors, "extra": tensors["bias"]}, config)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", {"quant_method": "hqq"}, "quant_method is 'hqq', but ferrule reads only 'awq' or"),
        ("awq", {"version": "GEMV"}, "version is 'GEMV'"),
        ("awq", {"group_size": 64}, r"'scales' has the shape \(3, 24\), but .* group_size 64 needs \(2, 24\)"),
        ("awq", {"group_size": 0}, "group_size"),
        ("gptq", {"bits": 8}, "bits is 8"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"dynamic": {"-:.*": {}}}, "'dynamic'"),
        ("block_fp8", {"weight_block_size": [64, 64]}, r"'weight_scale_inv' .* needs \(3, 4\)"),
        ("block_fp8", {"weight_block_size": 128}, "two whole numbers"),
        ("block_fp8", {"activation_scheme": "static"}, "'input_scale'"),
        ("modelopt", {"quant_algo": "W4A8_AWQ"}, "quant_algo"),
        ("int4", {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("int4", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("fp8_channel", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(name, change, message):
    tensors, config, _ = MAKERS[name]()
    with pytest.raises(ferrule.FerruleError, match=message):
        load(tensors, {**config, **change})


def test_bad_groups_and_calls_are_refused():
    tensors, config, _ = MAKERS["gptq_desc_act"]()
    layer = load(tensors, config)
    for call, message in [
        (lambda: load({**tensors, "g_idx": tensors["g_idx"] + 1}, config), "'g_idx' holds 1 to 3, but .* 0 to 2"),
        (lambda: load({key: each for key, each in tensors.items() if key != "g_idx"}, config), "'g_idx'"),
        (lambda: layer(torch.ones(2, 36)), "in_features is 72"),
        (lambda: layer(torch.ones(2, 72), torch.tensor([2])), "offsets are for experts"),
        (lambda: layer(torch.ones(72, device="meta")), "'x' is on meta"),
        (lambda: quant.Linear.from_linear(nn.Linear(2, 2), "int3"), "no format 'int3'"),
        (lambda: quant.Linear.from_linear(layer, "int4"), "quantized already"),
        (lambda: quant.Linear.from_linear(nn.ReLU(), "int4"), "must be a torch.nn.Linear"),
        (lambda: layer.weight + 1, "only a shape and a device"),
        (lambda: setattr(layer.weight, "data", torch.ones(1)), "only a shape and a device"),
        (lambda: setattr(layer, "weight", nn.Parameter(torch.ones(1))), "cannot be assigned"),
    ]:
        with pytest.raises(ferrule.FerruleError, match=message):
            call()


def test_modelopts_own_config_file_is_read():
    tensors, _, weight = MAKERS["modelopt"]()
    config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    assert error(load(tensors, config).dequantize(), weight) < 1e-6


def test_among_config_groups_the_one_that_fits_is_taken():
    made = {name: MAKERS[name]() for name in ("int4", "fp8_channel", "fp8_weight_only")}
    groups = {name: {**c["config_groups"]["group_0"], "format": c["format"]} for name, (_, c, _) in made.items()}
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    assert error(load(made["int4"][0], config).dequantize(), made["int4"][2]) < 1e-6
    with pytest.raises(ferrule.FerruleError, match=r"\['fp8_channel', 'fp8_weight_only'\] all fit"):
        load(made["fp8_channel"][0], config)
    with pytest.raises(ferrule.FerruleError, match="fp8_channel: 'weight' is int8"):
        load(MAKERS["int8_channel"]()[0], config)


@pytest.mark.parametrize("format", ["fp8", "int4", "nvfp4"])
def test_joined_layers_are_saved_whole_and_still_share_their_weights(format):
    joined = quant.Linear.join([quant.Linear.from_linear(nn.Linear(128, 32), format) for _ in range(2)])
    torch.save(joined, file := io.BytesIO())
    x, loaded = torch.randn(3, 128), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (loaded, pickle.loads(pickle.dumps(joined)), copy.deepcopy(joined)):
        assert torch.equal(each(x), joined(x))
        assert len({layer.qweight.untyped_storage().data_ptr() for layer in each.layers}) == 1


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_assigning_a_checkpoints_tensor_is_refused(format):
    layer, other = (quant.Linear.from_linear(nn.Linear(128, 32), format) for _ in range(2))
    with pytest.raises(TypeError, match="load_state_dict"):
        torch.func.functional_call(layer, other.state_dict(), torch.randn(3, 128))

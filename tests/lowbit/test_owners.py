"""The layouts, against the packing and unpacking of compressed-tensors and transformers."""

from types import SimpleNamespace

import pytest
import torch

import ferrule
from ferrule import quant
from tests.lowbit.checkpoints import assert_same_bits, error, mxfp4

STATIC_INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor", "symmetric": False}


@pytest.fixture
def library():
    return pytest.importorskip("compressed_tensors.quantization")


def unpacked(tensors, config):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    scheme = QuantizationConfig.model_validate(config).config_groups["group_0"]
    return BaseCompressor.get_value_from_registry(config["format"]).decompress(tensors, scheme)["weight"]


@pytest.mark.parametrize(
    ("preset", "format", "inputs"),
    [
        ("FP8", "float-quantized", None),
        ("FP8_DYNAMIC", "float-quantized", None),
        ("FP8_BLOCK", "float-quantized", None),
        ("W8A8", "int-quantized", None),
        ("W8A8", "int-quantized", STATIC_INT8),
        ("W8A8", "int-quantized", {**STATIC_INT8, "strategy": "token", "dynamic": True}),
        ("W4A16", "pack-quantized", None),
        ("W4A16_ASYM", "pack-quantized", None),
        ("NVFP4A16", "nvfp4-pack-quantized", None),
    ],
)
def test_a_layer_that_compressed_tensors_packed(library, preset, format, inputs):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    if inputs:
        scheme.input_activations = library.QuantizationArgs(**inputs)
    plain, x = torch.nn.Linear(256, 140, bias=False).requires_grad_(False), torch.randn(5, 256) + 0.5
    library.initialize_module_for_quantization(plain, scheme)
    for name, tensor in plain.named_parameters():  # in place of calibration
        if name.endswith("zero_point"):
            symmetric = (scheme.weights if name.startswith("weight") else scheme.input_activations).symmetric
            tensor.copy_(torch.randint(-3, 4, tensor.shape) * (not symmetric))
        elif name.endswith("scale"):
            tensor.copy_((torch.rand(tensor.shape) + 1) * (1 if "NVFP4" in preset else 0.01))
    if "NVFP4" in preset:
        plain.weight_global_scale.fill_(100)
    tensors = BaseCompressor.get_value_from_registry(format).compress(dict(plain.state_dict()), scheme)
    config = library.QuantizationConfig(config_groups={"group_0": scheme}, format=format).model_dump(mode="json")

    layer, weight = quant.Linear.from_checkpoint(tensors, config), unpacked(tensors, config)
    assert_same_bits(layer.state_dict(), tensors)
    tolerance = torch.finfo(weight.dtype).eps * 8 ** (weight.dtype == torch.float32)
    torch.testing.assert_close(layer.dequantize(), weight.float(), rtol=tolerance, atol=0)
    seen = forward_quantize(plain, x, "input", scheme.input_activations) if scheme.input_activations else x
    assert error(layer(x), seen @ layer.dequantize().T) < 1e-5


@pytest.mark.parametrize("format", ["fp8", "int4", "nvfp4"])
def test_compressed_tensors_reads_a_layer_that_ferrule_rounded(library, format):
    layer = quant.Linear.from_linear(torch.nn.Linear(256, 13), format)
    weight = unpacked(dict(layer.state_dict()), layer.quantization_config)
    torch.testing.assert_close(layer.dequantize(weight.dtype), weight)


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_block_fp8_that_transformers_packed(scale_fmt):
    transformers = pytest.importorskip("transformers", "5.27")
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    packed = Fp8Quantize(quantizer).convert({"layer.weight": torch.randn(256, 384) * torch.rand(384).cumsum(0)})
    tensors = {name.removeprefix("layer."): tensor for name, tensor in packed.items()}
    weight = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
    assert torch.equal(quant.Linear.from_checkpoint(tensors, config.to_dict()).dequantize(), weight)


def test_gpt_oss_experts_as_transformers_unpacks_them():
    transformers = pytest.importorskip("transformers", "5.27")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, _, _ = mxfp4(3, N=10, stem="gate_up_proj_")
    layer = quant.Linear.from_checkpoint(tensors, transformers.Mxfp4Config().to_dict())
    assert torch.equal(layer.dequantize(torch.bfloat16).mT, convert_moe_packed_tensors(*tensors.values()))


def test_peft_puts_lora_on_the_layer():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0", "1"])
    layers = [quant.Linear.from_linear(torch.nn.Linear(32, 32, bias=False), format) for format in ("fp8", "int4")]
    model = peft.get_peft_model(torch.nn.Sequential(*layers, torch.nn.Linear(32, 4)), config)
    model(torch.randn(4, 32)).square().sum().backward()
    assert [bool(each.grad.any()) for name, each in model.named_parameters() if "lora_B" in name] == [True, True]
    for safe_merge in (False, True):
        with pytest.raises(ferrule.FerruleError, match="To merge an adapter"):
            model.merge_and_unload(safe_merge=safe_merge)

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import ferrule
from ferrule import quant
from ferrule.errors import ArgumentError, OperandError, UnsupportedError
from ferrule.models.fused_layers import NOT_PLAIN
from ferrule.summary import Counts
from tests.decoder import tiny
from tests.generation.scenarios import batch, counts_of, same
from tests.lowbit.checkpoints import MAKERS, assert_same_bits, fp4
from tests.ops.selection import some

FORMATS = [name for name in MAKERS if name != "mxfp4"]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
WHOLE_GROUPS = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8}
IGNORED = "model.layers.1.self_attn.o_proj"


def load(folder, **options):
    """Also checks that transformers finds no tensor missing or left over."""
    model, report = ferrule.from_pretrained(folder, device_map="cpu", output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def write(folder, tensors, **config):
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def reference_of(folder, tensors):
    """transformers' model with these plain tensors."""
    write(plain := shutil.copytree(folder, folder.with_name("plain")), tensors, quantization_config=None)
    return transformers.AutoModelForCausalLM.from_pretrained(plain, experts_implementation="eager")


def lowbit_checkpoint(folder, format, family="qwen2", seed=0):
    """Returns the checkpoint's tensors, and the plain ones that they stand for."""
    tiny.build(family, **SIZES).save_pretrained(folder)
    plain = load_file(folder / "model.safetensors")
    tensors = dict(plain)
    torch.manual_seed(seed)
    for key in [key for key in plain if key.endswith("_proj.weight") and not key.startswith(IGNORED)]:
        N, K = tensors.pop(key).shape
        parts, config, weight = MAKERS[format](N=N, K=K)
        tensors |= {key.removesuffix("weight") + name: each for name, each in parts.items()}
        plain[key] = weight.float()
    write(folder, tensors, quantization_config=config)
    return tensors, plain


def check_generation(model):
    inputs = batch(model, (3, 6))
    found = model.generate(**inputs, max_new_tokens=4, eos_token_id=None)
    counts = counts_of(model)
    model.ferrule.undo()
    assert torch.equal(found, model.generate(**inputs, max_new_tokens=4, eos_token_id=None))
    return counts


def check_saving(model, folder):
    model.save_pretrained(folder)
    again = load(folder)
    assert_same_bits(again.state_dict(), model.state_dict())
    again.load_state_dict(model.state_dict())
    assert torch.equal(again(**batch(model)).logits, model(**batch(model)).logits)
    return load_file(folder / "model.safetensors")


def check_logits(model, reference, tolerance=1e-3):
    with torch.no_grad():
        found, wanted = (each(**batch(reference, [7])).logits for each in (model, reference))
    assert (found - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_loads_and_saves(tmp_path, format):
    tensors, plain = lowbit_checkpoint(tmp_path / "first", format)
    model = load(tmp_path / "first")
    assert type(model.get_submodule(IGNORED)) is torch.nn.Linear and not model.training
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name, layer in model.named_modules():
        if name.endswith("_proj") and name != IGNORED:
            assert_close(layer.dequantize(), plain[f"{name}.weight"])
    assert check_generation(model) == Counts(1)
    assert_same_bits(check_saving(model, tmp_path / "second"), tensors)


@pytest.mark.parametrize("format", some(["awq", "gptq_desc_act", "int4", "modelopt", "fp8_weight_only"], 2, "experts"))
def test_experts_with_tensors_of_their_own(tmp_path, format):
    tensors, plain = lowbit_checkpoint(tmp_path / "first", format, "qwen3_moe")
    model = load(tmp_path / "first")
    check_logits(model, reference_of(tmp_path / "first", plain))
    assert check_generation(model).routed == ("desc_act" not in format)  # each layer then has an order of its own
    assert_same_bits(check_saving(model, tmp_path / "second"), tensors)


def test_low_bit_experts_follow_loads_and_hooks_and_have_gradients(tmp_path, captures):
    _, plain = lowbit_checkpoint(tmp_path / "first", "awq", "qwen3_moe")
    model, eager = load(tmp_path / "first"), reference_of(tmp_path / "first", plain)
    same(model, eager, max_new_tokens=5)
    for each in (model, eager):
        each(**batch(each, [7])).logits.square().sum().backward()
    assert_close(*(each.model.embed_tokens.weight.grad for each in (model, eager)), rtol=1e-3, atol=1e-3)

    tensors, plain = lowbit_checkpoint(tmp_path / "other" / "first", "awq", "qwen3_moe", seed=1)
    model.load_state_dict(tensors)
    same(model, eager := reference_of(tmp_path / "other" / "first", plain), max_new_tokens=5)
    same(ferrule.accelerate(copy.deepcopy(model)), eager, max_new_tokens=5)
    assert len(captures) == 2
    tensors, plain = lowbit_checkpoint(tmp_path / "third" / "first", "awq", "qwen3_moe", seed=2)
    for each, state in ((model, tensors), (eager, reference_of(tmp_path / "third" / "first", plain).state_dict())):
        each.load_state_dict({key: x for key, x in state.items() if ".experts." in key}, strict=False, assign=True)
    same(model, eager, max_new_tokens=5)
    assert len(captures) == 3
    calls = []
    for expert in model.model.layers[0].mlp.experts:
        expert.up_proj.register_forward_hook(lambda *args: calls.append(None))
    same(model, eager, reason="hook", max_new_tokens=5)
    assert calls


def mxfp4_checkpoint(folder):
    tiny.build("gpt_oss", **SIZES).save_pretrained(folder)
    plain = load_file(folder / "model.safetensors")
    tensors = dict(plain)
    for key in [key for key in plain if key.endswith("_proj")]:
        E, K, N = tensors.pop(key).shape
        (data, values), scales = fp4(E, N, K // 32, 32), torch.randint(120, 124, (E, N, K // 32), dtype=torch.uint8)
        tensors |= {f"{key}_blocks": data, f"{key}_scales": scales}
        plain[key] = (values * 2.0 ** (scales.double()[..., None] - 127)).flatten(-2).mT.float()
    write(folder, tensors, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return tensors, plain


def test_gpt_oss_in_mxfp4(tmp_path):
    tensors, plain = mxfp4_checkpoint(tmp_path / "first")
    model = load(tmp_path / "first")
    check_logits(model, reference_of(tmp_path / "first", plain))
    assert check_generation(model) == Counts(1)
    assert_same_bits(check_saving(model, tmp_path / "second"), tensors)


@pytest.mark.parametrize(
    ("family", "format", "tolerance"), [("llama", "fp8", 0.15), ("qwen3_moe", "int4", 0.4), ("gpt_oss", "nvfp4", 0.4)]
)
def test_quantize_rounds_as_it_loads(tmp_path, family, format, tolerance):
    (plain := tiny.build(family, **SIZES)).save_pretrained(tmp_path / "first", max_shard_size="100KB")
    model = load(tmp_path / "first", quantize=format)
    layers = [each.model.layers[1].self_attn.k_proj for each in (model, plain)]
    assert_same_bits(layers[0].state_dict(), quant.Linear.from_linear(layers[1], format).state_dict())
    assert {name for name, each in model.named_parameters() if each.ndim > 1 and "bias" not in name} <= {
        "model.embed_tokens.weight",
        "lm_head.weight",
        *(f"model.layers.{at}.mlp.{router}.weight" for at in (0, 1) for router in ("gate", "router")),
    }
    check_logits(model, plain, tolerance)
    assert check_generation(model) == Counts(1)
    check_saving(model, tmp_path / "second")
    if family != "llama":  # transformers would lose tensors of the experts
        with pytest.raises(
            (ValueError, ImportError), match=r"need ferrule\.from_pretrained|install compressed-tensors"
        ):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "second")


@pytest.mark.parametrize(("format", "tolerance"), [("fp8", 0.1), ("int4", 0.03), ("nvfp4", 0.03)])
def test_transformers_loads_a_rounded_dense_model(tmp_path, format, tolerance):
    pytest.importorskip("compressed_tensors")
    tiny.build("qwen2", torch.bfloat16, **WHOLE_GROUPS).save_pretrained(tmp_path / "first")
    (model := load(tmp_path / "first", quantize=format)).save_pretrained(tmp_path / "second")
    check_logits(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "second"), tolerance)


def test_quantize_rounds_a_vision_tower(tmp_path):
    vision = {**SIZES, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=tiny.SIZES | SIZES, vision_config=vision, mm_tokens_per_image=4)
    torch.manual_seed(0)
    (plain := transformers.Gemma3ForConditionalGeneration(config).eval()).save_pretrained(tmp_path / "first")
    model, pixels = load(tmp_path / "first", quantize="fp8"), torch.randn(1, 3, 8, 8)
    assert any(type(each) is quant.Linear for each in model.model.vision_tower.modules())
    found, wanted = (each.model.vision_tower(pixels).last_hidden_state for each in (model, plain))
    assert (found - wanted).norm() < 0.15 * wanted.norm()
    model.save_pretrained(tmp_path / "second")
    assert_same_bits(load(tmp_path / "second").state_dict(), model.state_dict())


@pytest.mark.parametrize("formats", [("int4",), ("nvfp4", "int4", "fp8")])
def test_layers_replaced_by_hand_are_saved_with_their_config(tmp_path, formats):
    mlp = (model := tiny.build("llama", torch.bfloat16, **WHOLE_GROUPS)).model.layers[1].mlp
    for name, format in zip(("gate_proj", "up_proj", "down_proj"), formats, strict=False):
        setattr(mlp, name, quant.Linear.from_linear(getattr(mlp, name), format))
    model.save_pretrained(tmp_path / "first", max_shard_size="100KB")
    assert not hasattr(model.config, "quantization_config")
    again = load(tmp_path / "first")
    assert_same_bits(again.state_dict(), model.state_dict())
    check_saving(again, tmp_path / "second")
    with pytest.raises(ArgumentError, match="is quantized already"):
        load(tmp_path / "first", quantize="int4")
    pytest.importorskip("compressed_tensors")
    check_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first"), again, 0.03)


def test_the_saved_config_follows_changes_to_a_loaded_model(tmp_path):
    (plain := tiny.build("qwen2", **SIZES)).save_pretrained(tmp_path / "first")
    model = load(tmp_path / "first", quantize="int4")
    model.lm_head = quant.Linear.from_linear(model.lm_head, "fp8")  # which was tied to the embedding
    model.model.layers[0].mlp.up_proj = plain.model.layers[0].mlp.up_proj
    check_saving(model, tmp_path / "second")
    saved = json.loads((tmp_path / "second" / "config.json").read_text())
    assert saved["quantization_config"]["ignore"] == ["model.layers.0.mlp.up_proj"] and not saved["tie_word_embeddings"]


def test_saving_layers_that_no_config_describes_is_refused(tmp_path):
    mlp = (model := tiny.build("qwen2", **SIZES)).model.layers[1].mlp
    mlp.up_proj = quant.Linear.from_checkpoint(*MAKERS["awq"](N=96, K=64)[:2])
    with pytest.raises(UnsupportedError, match=r"does not describe model\.layers\.1\.mlp\.up_proj"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    model.config.quantization_config = mlp.up_proj.quantization_config
    model.save_pretrained(tmp_path)
    check_logits(load(tmp_path), model)


def test_low_bit_tensors_never_load_as_plain_ones(tmp_path):
    (plain := tiny.build("llama", **SIZES)).save_pretrained(tmp_path / "first")
    load(tmp_path / "first", quantize="fp8").save_pretrained(folder := tmp_path / "second")
    with pytest.raises(ArgumentError, match=r"layers\.0\.mlp\.down_proj\.weight is a low-bit tensor"):
        load(folder, config=plain.config)
    tensors = load_file(folder / "model.safetensors")
    write(folder, {key: x.clone() for key, x in tensors.items() if key != "model.layers.1.mlp.up_proj.weight_scale"})
    with pytest.raises(ArgumentError, match=r"layers\.1\.mlp\.up_proj\. .*'weight_scale'"):
        load(folder)
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items() if "scale" not in key}
    write(folder, tensors, quantization_config=None)
    with pytest.raises(ArgumentError, match=r"down_proj\.weight is a low-bit tensor.*no quantization_config"):
        load(folder)
    write(folder, tensors, quantization_config={"quant_method": "novel"})
    with pytest.raises(UnsupportedError, match=r"down_proj\.weight is a low-bit tensor.*'novel'"):
        load(folder)


@pytest.mark.parametrize(("format", "quantize"), [(None, None), ("awq", None), (None, "fp8")])
def test_an_adapter_on_all_linear_layers_is_saved_and_loaded(tmp_path, format, quantize):
    peft = pytest.importorskip("peft")
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    lowbit_checkpoint(base, format) if format else tiny.build("qwen2").save_pretrained(base)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    (model := peft.get_peft_model(load(base, quantize=quantize), config).eval()).save_pretrained(adapter)
    assert sum("lora_A" in name for name, _ in model.named_parameters()) == 2 * 7
    check_logits(again := ferrule.from_pretrained(adapter, quantize=quantize, device_map="cpu"), model)
    again.save_pretrained(tmp_path / "again")
    check_logits(peft.PeftModel.from_pretrained(load(base, quantize=quantize), tmp_path / "again"), model)


def test_the_forward_leaves_low_bit_layers_unfused(tmp_path, monkeypatch):
    monkeypatch.setattr("ferrule.models.fused_layers.runs_on_torch", lambda tensor: False)
    _, plain = lowbit_checkpoint(tmp_path / "first", "awq")
    check_logits(model := load(tmp_path / "first"), reference_of(tmp_path / "first", plain))
    assert model.ferrule.summary()["forward"] == Counts(0, {NOT_PLAIN: 1})


def test_options_are_transformers(tmp_path, monkeypatch):
    lowbit_checkpoint(tmp_path / "inner", "awq")
    monkeypatch.setattr(transformers.utils, "is_accelerate_available", lambda: False)
    model = load(tmp_path, subfolder="inner", dtype=torch.bfloat16, attn_implementation="eager", rms_norm_eps=0.25)
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert model.model.norm.variance_epsilon == 0.25 and model(**batch(model)).logits.dtype == torch.bfloat16
    config = transformers.AutoConfig.from_pretrained(tmp_path / "inner")
    assert type(load(tmp_path / "inner", config=config).model.layers[0].mlp.up_proj) is quant.Linear
    assert config.quantization_config["quant_method"] == "awq"


def test_a_low_bit_head_unties_the_embedding(tmp_path):
    tensors, _ = lowbit_checkpoint(tmp_path / "first", "gptq")
    head, _, weight = MAKERS["gptq"](N=101, K=64)
    write(tmp_path / "first", tensors | {f"lm_head.{name}": each for name, each in head.items()})
    model = load(tmp_path / "first")
    assert_close(model.lm_head.dequantize(), weight.float())
    assert check_generation(model) == Counts(1)
    check_saving(model, tmp_path / "second")


def test_a_device_map_counts_the_low_bit_layers(tmp_path):
    pytest.importorskip("accelerate")
    lowbit_checkpoint(tmp_path, "awq")
    options = {"device_map": "auto", "max_memory": {"cpu": 70_000}, "offload_folder": tmp_path / "offload"}
    spread = ferrule.from_pretrained(tmp_path, **options)
    assert set(spread.hf_device_map.values()) == {"cpu", "disk"}
    check_logits(spread, load(tmp_path))
    assert check_generation(spread).fell_back == 1


def test_configs_that_name_layers_or_lie_in_another_file(tmp_path):
    tensors, _ = lowbit_checkpoint(tmp_path, "modelopt")
    write(tmp_path, tensors, quantization_config=None)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert type(load(tmp_path).model.layers[0].mlp.up_proj) is quant.Linear

    tensors, _ = lowbit_checkpoint(tmp_path, "fp8_channel")
    config, weight_only = MAKERS["fp8_channel"]()[1], MAKERS["fp8_weight_only"]()[1]["config_groups"]["group_0"]
    config["config_groups"]["group_1"] = weight_only | {"targets": ["re:.*down_proj"]}
    write(tmp_path, tensors, quantization_config=config | {"quant_method": "Compressed-Tensors"})
    mlp = load(tmp_path).model.layers[0].mlp
    assert [list(each.quantization_config["config_groups"]) for each in (mlp.up_proj, mlp.down_proj)] == [
        ["group_0"],
        ["group_1"],
    ]

    tensors, _ = lowbit_checkpoint(tmp_path, "gptq")
    overrides = {"group_size": 8, "dynamic": {r"+:.*\.layers\.": {"group_size": 32}}}
    write(tmp_path, tensors, quantization_config=MAKERS["gptq"]()[1] | overrides)
    assert load(tmp_path).model.layers[0].mlp.up_proj.quantization_config["group_size"] == 32


def test_bad_checkpoints_and_options_are_refused(tmp_path):
    tensors, _ = lowbit_checkpoint(tmp_path, "awq")
    with pytest.raises(ArgumentError, match="quantized already"):
        load(tmp_path, quantize="int4")
    with pytest.raises(ArgumentError, match="int4"):
        load(tmp_path, quantize="int3")
    with pytest.raises(OperandError, match=r"gate_proj is \[96, 64\] in the checkpoint, but \[80, 64\]"):
        load(tmp_path, intermediate_size=80)
    for lost, error in (("mlp.up_proj.scales", ArgumentError), ("self_attn.q_proj.bias", OperandError)):
        write(tmp_path, {name: each for name, each in tensors.items() if not name.endswith(lost)})
        with pytest.raises(error, match=f"layers.0.{lost.rpartition('.')[0]}"):
            load(tmp_path)
    write(tmp_path, tensors | {"model.embed_tokens.weight_scale": torch.ones(1)})
    with pytest.raises(UnsupportedError, match="embed_tokens"):
        load(tmp_path)

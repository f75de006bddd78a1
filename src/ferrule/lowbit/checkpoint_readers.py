"""A reader for each `quant_method`. It turns a config, and the sizes of a layer's tensors, into a Schema."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ferrule.errors import ArgumentError, FerruleError, OperandError, UnsupportedError
from ferrule.lowbit import nibbles
from ferrule.lowbit.activation_formats import Activations
from ferrule.lowbit.checkpoint_schema import (
    OWNER,
    Field,
    Schema,
    Tensors,
    block_size,
    group_size,
    option,
    required,
    section,
    sizes_of,
)
from ferrule.lowbit.weight_formats import ByteWeight, FP4Weight, Int4Weight
from ferrule.quant.checks import FLOATS, INDICES, check_tensor
from ferrule.triton_api.host_math import cdiv

Config = Mapping[str, Any]
_E4M3 = torch.float8_e4m3fn
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_WORDS = (torch.int32,)
_FP32 = (torch.float32,)
_BOOLS = (True, False)


def _first_of(tensors: Tensors, *names: str) -> str:
    return next((name for name in names if name in tensors), names[0])


def _bytes(tensors: Tensors, dtype: torch.dtype, scales: Field, block: tuple[int, int] | str) -> Schema:
    """`block` may also be "tensor" or "channel"."""
    N, K = sizes_of(tensors, "weight", 2)
    how = f"by {block}" if isinstance(block, str) else f"in blocks of {list(block)}"
    rows, columns = {"tensor": (N, K), "channel": (1, K)}[block] if isinstance(block, str) else block
    if (grid := (cdiv(N, rows), cdiv(K, columns))) != (1, 1):
        scales = replace(scales, shape=grid)
    fields = Field("weight", "data", (dtype,), (N, K)), scales
    return Schema(f"{'FP8' if dtype == _E4M3 else 'int8'} {how}", ByteWeight((N, K), block), fields)


def _with(schema: Schema, *fields: Field) -> Schema:
    return replace(schema, fields=schema.fields + fields)


def _fp8(tensors: Tensors, config: Config) -> Schema:
    option(config, "fmt", ["e4m3"], "e4m3")
    ue8m0 = option(config, "scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
    block = None if config.get("weight_block_size") is None else block_size(config, "weight_block_size")
    name = "weight_scale_inv" if block else _first_of(tensors, "weight_scale_inv", "weight_scale")
    schema = _bytes(tensors, _E4M3, Field(name, "scales", FLOATS + _E8M0 if ue8m0 else FLOATS, None), block or "tensor")
    if option(config, "activation_scheme", ["dynamic", "static"], "dynamic") == "static":
        scale = Field(_first_of(tensors, "input_scale", "activation_scale"), "input_scale", FLOATS, None)
        return replace(_with(schema, scale), activations=Activations(_E4M3, "tensor"))
    per, size = ("group", block[1]) if block else ("row", 0)
    return replace(schema, activations=Activations(_E4M3, per, size, power_of_two=ue8m0))


def _int4(method: str, N: int, K: int, size: int, *fields: Field) -> Schema:
    return Schema(f"{method} int4 with group_size {size}", Int4Weight((N, K), size), fields)


def _awq(tensors: Tensors, config: Config) -> Schema:
    option(config, "bits", [4], config.get("w_bit", 4))
    for key in ("version", "format"):  # transformers writes either
        option(config, key, ["gemm"], "gemm")
    K, words = sizes_of(tensors, "qweight", 2)
    N, size = 8 * words, group_size(config, K, config.get("q_group_size", 128))
    restore = partial(nibbles.to_awq_weight, in_features=K)
    data = Field("qweight", "data", _WORDS, (K, words), nibbles.from_awq_weight, restore)
    scales = Field("scales", "scales", FLOATS, (cdiv(K, size), N), torch.t, torch.t)
    zeros = Field("qzeros", "zeros", _WORDS, (cdiv(K, size), words), nibbles.from_awq_order, nibbles.to_awq_order)
    schema = _int4("AWQ", N, K, size, data, scales)
    return _with(schema, zeros) if option(config, "zero_point", _BOOLS, True) or "qzeros" in tensors else schema


def _gptq(tensors: Tensors, config: Config) -> Schema:
    option(config, "bits", [4])
    option(config, "is_marlin_format", [False], False)
    if config.get("dynamic"):
        raise UnsupportedError(f"{OWNER}: the config's 'dynamic' overrides layers by name. Apply it, and leave it out.")
    key = "format" if config.get("checkpoint_format") is None else "checkpoint_format"
    bias = int(option(config, key, ["gptq", "gptq_v2"], "gptq") == "gptq")  # v1 stores each zero less one
    words, N = sizes_of(tensors, "qweight", 2)
    K = 8 * words
    size = group_size(config, K, 128)
    count = cdiv(K, size)
    data = Field("qweight", "data", _WORDS, (words, N), torch.t, torch.t)
    scales = Field("scales", "scales", FLOATS, (count, N), torch.t, torch.t)
    repack, restore = partial(nibbles.add, amount=bias), partial(nibbles.add, amount=-bias)
    zeros = Field("qzeros", "zeros", _WORDS, (count, cdiv(N, 8)), repack, restore)
    schema = _int4("GPTQ", N, K, size, data, scales, zeros)
    if option(config, "desc_act", _BOOLS, False) or "g_idx" in tensors:
        return _with(schema, Field("g_idx", "groups", INDICES, (K,), values=range(count)))
    return schema


def _nvfp4(name: str, N: int, K: int, global_scale: Field) -> Schema:
    data = Field(name, "data", (torch.uint8,), (N, cdiv(K, 2)))
    scales = Field("weight_scale", "scales", (_E4M3,), (N, cdiv(K, 16)), last_byte=0x7E)
    return Schema("NVFP4", FP4Weight((N, K), "nvfp4"), (data, scales, global_scale))


def _with_fp4_input_scale(schema: Schema, tensors: Tensors, name: str) -> Schema:
    """Only `state_dict` uses this scale: matmul multiplies FP4 weights by 16-bit activations."""
    return _with(schema, Field(name, "fp4_input_scale", _FP32, None)) if name in tensors else schema


def _modelopt(tensors: Tensors, config: Config) -> Schema:
    config = section("the config's quantization", config.get("quantization", config))
    option(config, "quant_algo", ["nvfp4"])
    option(config, "group_size", [16], 16)
    N, pairs = sizes_of(tensors, "weight", 2)
    schema = _nvfp4("weight", N, 2 * pairs, Field("weight_scale_2", "multiplier", _FP32, None))
    return _with_fp4_input_scale(schema, tensors, "input_scale")


def _mxfp4(tensors: Tensors, config: Config) -> Schema:
    if len(names := [name for name in tensors if str(name).endswith("blocks")]) != 1:
        raise ArgumentError(
            f"{OWNER}: MXFP4 needs the tensors of one projection, such as 'down_proj_blocks' and 'down_proj_scales', "
            f"but there are {list(tensors)}."
        )
    stem = names[0].removesuffix("blocks")
    *rows, count, _ = sizes_of(tensors, names[0], 3, 4)
    data = Field(names[0], "data", (torch.uint8,), (*rows, count, 16))
    scales = Field(f"{stem}scales", "scales", _E8M0, (*rows, count), last_byte=0xFE)
    return _with_bias(Schema("MXFP4", FP4Weight((*rows, 32 * count), "mxfp4"), (data, scales)), tensors, f"{stem}bias")


def _weight_shape(tensors: Tensors) -> tuple[int, int, Field]:
    check_tensor(OWNER, "weight_shape", shape := required(tensors, "weight_shape"), INDICES)
    if shape.shape != (2,) or shape.is_meta or shape.min() < 1:
        raise OperandError(f"{OWNER}: 'weight_shape' must hold two positive sizes, but is {shape}.")
    N, K = shape.tolist()
    return N, K, Field("weight_shape", "shape", INDICES, (2,), values=(N, K))


def _packed_int4(tensors: Tensors, weights: Config) -> Schema:
    option(weights, "type", ["int"], "int")
    option(weights, "num_bits", [4])
    N, K, shape = _weight_shape(tensors)
    size = group_size(weights, K) if option(weights, "strategy", ["group", "channel"], "group") == "group" else K
    count = cdiv(K, size)
    data = Field("weight_packed", "data", _WORDS, (N, cdiv(K, 8)))
    fields = [data, Field("weight_scale", "scales", FLOATS, (N, count)), shape]
    if not option(weights, "symmetric", _BOOLS, True):
        fields.append(Field("weight_zero_point", "zeros", _WORDS, (cdiv(N, 8), count), torch.t, torch.t))
    if "weight_g_idx" in tensors or str(weights.get("actorder")).lower() in ("group", "true"):
        fields.append(Field("weight_g_idx", "groups", INDICES, (K,), values=range(count)))
    return _int4("compressed-tensors", N, K, size, *fields)


def _packed_nvfp4(tensors: Tensors, weights: Config) -> Schema:
    for key, value in (("type", "float"), ("num_bits", 4), ("group_size", 16), ("symmetric", True)):
        option(weights, key, [value], value)
    divisor = Field("weight_global_scale", "divisor", _FP32, None)
    if "weight_shape" in tensors:  # needed only for an odd K
        N, K, shape = _weight_shape(tensors)
        schema = _with(_nvfp4("weight_packed", N, K, divisor), shape)
    else:
        N, pairs = sizes_of(tensors, "weight_packed", 2)
        schema = _nvfp4("weight_packed", N, 2 * pairs, divisor)
    return _with_fp4_input_scale(schema, tensors, "input_global_scale")


def _byte_dtype(arguments: Config, types: list[str]) -> torch.dtype:
    option(arguments, "num_bits", [8], 8)
    return _E4M3 if option(arguments, "type", types, types[0]) == "float" else torch.int8


def _with_activations(schema: Schema, inputs: Config) -> Schema:
    dtype = _byte_dtype(inputs, ["int", "float"])
    symmetric = option(inputs, "symmetric", _BOOLS if dtype == torch.int8 else [True], True)
    dynamic = option(inputs, "dynamic", _BOOLS, False)
    per = option(inputs, "strategy", ["tensor", "token", "group"] if dynamic else ["tensor"], "tensor")
    size = group_size(inputs, schema.weight.shape[-1]) if per == "group" else 0
    if not dynamic:
        schema = _with(schema, Field("input_scale", "input_scale", FLOATS, None))
        if not symmetric:
            schema = _with(schema, Field("input_zero_point", "input_zero", (torch.int8, torch.int32), None))
    return replace(schema, activations=Activations(dtype, "row" if per == "token" else per, size, symmetric))


def _config_group(tensors: Tensors, group: Config, default_format: Any) -> Schema:
    byte_types = {"float-quantized": ["float"], "int-quantized": ["int"], "naive-quantized": ["int", "float"]}
    format = option(group, "format", [*byte_types, "pack-quantized", "nvfp4-pack-quantized"], default_format)
    option(group, "output_activations", [None])
    weights = section("a config group's weights", group.get("weights"))
    if format == "nvfp4-pack-quantized":
        return _packed_nvfp4(tensors, weights)
    if format == "pack-quantized":
        schema = _packed_int4(tensors, weights)
    else:
        option(weights, "symmetric", [True], True)
        strategy = option(weights, "strategy", ["tensor", "channel", "block"], "tensor")
        block = block_size(weights, "block_structure") if strategy == "block" else strategy
        scales = Field("weight_scale", "scales", FLOATS, None)
        schema = _bytes(tensors, _byte_dtype(weights, byte_types[format]), scales, block)
    inputs = group.get("input_activations")
    return schema if inputs is None else _with_activations(schema, section("input_activations", inputs))


def _compressed_tensors(tensors: Tensors, config: Config) -> Schema:
    """The layer's name is unknown, so its config group is the one that fits its tensors."""
    if config.get("transform_config"):
        raise UnsupportedError(f"{OWNER}: the config has a transform_config, but ferrule applies no transforms.")
    option(section("sparsity_config", config.get("sparsity_config") or {}), "format", ["dense"], "dense")
    groups = section("the config's config_groups", config.get("config_groups"))
    fitting: dict[Schema, str] = {}
    refusals = []
    for name, group in groups.items():
        try:
            schema = _config_group(tensors, section(name, group), config.get("format"))
            _with_bias(schema, tensors, "bias").check(tensors)
            fitting[schema] = name
        except FerruleError as error:
            if len(groups) == 1:
                raise
            refusals.append(f"\n  {name}: {str(error).removeprefix(f'{OWNER}: ')}")
    if not fitting:
        raise OperandError(f"{OWNER}: none of the {len(groups)} config_groups fits the tensors.{''.join(refusals)}")
    if len(fitting) > 1:
        raise ArgumentError(f"{OWNER}: the config_groups {list(fitting.values())} all fit. Pass only this layer's.")
    return next(iter(fitting))


def _with_bias(schema: Schema, tensors: Tensors, name: str) -> Schema:
    if name not in tensors or any(field.role == "bias" for field in schema.fields):
        return schema
    return _with(schema, Field(name, "bias", FLOATS, schema.weight.shape[:-1]))


_READERS = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def _default_method(config: Config) -> str | None:
    """ModelOpt's own file names no method."""
    return "modelopt" if "quantization" in config or "quant_algo" in config else None


def has_reader(config: Config) -> bool:
    return str(config.get("quant_method") or _default_method(config)).lower() in _READERS


def read_schema(tensors: Tensors, config: Config) -> Schema:
    """Raises unless the tensors are exactly those that the config describes."""
    tensors, config = section("tensors", tensors), section("quantization_config", config)
    reader = _READERS[option(config, "quant_method", _READERS, _default_method(config))]
    schema = _with_bias(reader(tensors, config), tensors, "bias")
    schema.check(tensors)
    return schema

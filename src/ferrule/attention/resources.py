"""Whether a config of the portable kernel fits a GPU. An estimate shortlists configs, and their binaries decide."""

from typing import Any

import torch

from ferrule.attention import variants
from ferrule.attention.kernel_groups import Widening
from ferrule.attention.online_softmax import FP_FUSION, padded
from ferrule.attention.portable_kernel import attend
from ferrule.attention.problem import FP8_DTYPES, Problem
from ferrule.codegen.dtypes import short_name
from ferrule.compiler.compilation import Compilation
from ferrule.hardware.properties import Properties
from ferrule.hardware.runtime import parse_target
from ferrule.launch import layers
from ferrule.launch.launcher import make_request
from ferrule.quant.codes import converts_fp8
from ferrule.symbolic.proxies import SymbolicTensor
from ferrule.symbolic.symbols import is_symbol, mapped
from ferrule.triton_api import Config, MockTensor, OutOfResources

Arguments = dict[str, Any]  # of the portable kernel, by name, with its launch options
_TENSOR_MEMORY_COLUMNS = 512


def shared_memory(device: Properties) -> int:
    """The interpreter has no limit. A target whose limit is unknown is planned for as the smallest GPU."""
    return 1 << 20 if device.vendor == "cpu" else device.shared_memory or 64 << 10


def _columns(arguments: Arguments) -> tuple[int, int, int]:
    """Padded widths: of a query, of a value, and of all that is loaded for one key."""
    head = padded(arguments["FIRST"]) + (arguments["REST"] and padded(arguments["REST"]))
    value = padded(arguments["VALUE"])
    return head, value, head + (0 if arguments["LATENT"] else value)


def _mma_bytes(arguments: Arguments) -> int:
    return int(arguments["q" if arguments["q"].dtype.itemsize > 1 else "out"].dtype.itemsize)


def is_promising(arguments: Arguments, config: Config, device: Properties) -> bool:
    """Whether the config is likely to fit the shared memory, and not to spill registers."""
    rows, wide, stored = arguments["ROWS"], _mma_bytes(arguments), arguments["k"].dtype.itemsize
    keys, (head, value, columns) = config.kwargs["KEYS"], _columns(arguments)
    # Keys that are converted or rotated pass through registers, and then through shared memory again.
    reworked = stored != wide or arguments["ROPE"]
    plain = not reworked and wide == 2 and head <= 128 and arguments["mask"] is None and not arguments["GAP"]
    built_in = all(isinstance(mod, str) for mod in (*arguments["SCORE_MODS"], *arguments["MASK_MODS"]))
    if config.maxnreg and (device.vendor != "nvidia" or not plain or not built_in):
        return False
    # Page ids that are not read ahead take one stage of the pipeline.
    buffers = config.num_stages - (rows < 64 or (arguments["PAGE"] > 0 and not config.kwargs["AHEAD"]))
    # With tcgen05, MLA's keys are copied once more to serve as values.
    copied = reworked or (arguments["LATENT"] and rows >= 64 and any(map(device.matches, ("sm_100f", "sm_110f"))))
    shared = rows * (head + keys) * wide + keys * columns * (max(buffers, 1) * stored + copied * wide)
    # In 32-bit registers: the accumulator, and the block that passes through.
    registers = rows * value + keys * columns * (wide == 4 or reworked or rows < 64) // (4 // wide)
    return bool(shared + 2048 <= shared_memory(device) and registers // (32 * config.num_warps) <= 176)


def has_room_to_spare(arguments: Arguments, config: Config, device: Properties) -> bool:
    """Whether a config of one stage would fit with all its operands in shared memory twice, so needs no compile."""
    rows, keys, (head, value, columns) = arguments["ROWS"], config.kwargs["KEYS"], _columns(arguments)
    operands = (rows * (head + keys) + keys * columns) * _mma_bytes(arguments)
    return bool(max(2 * operands, 4 * rows * value) <= shared_memory(device))


def shortage(arguments: Arguments, config: Config, device: Properties) -> str:
    """The device limit that the config's binary exceeds, as text, or "". The binary is compiled but not loaded."""
    if device.shared_memory is None:
        return ""
    request = make_request(attend, (), arguments | config.all_kwargs(), parse_target(device.architecture))
    if not request.on_disk():
        layers.node_of(attend, layers.JIT).check_frozen(request)
    try:
        binary = Compilation(request).finish()
    except OutOfResources as error:
        return f"{error.required} of {error.name}, where {device} has {error.limit}"
    assert binary is not None
    if binary.metadata.shared > device.shared_memory:
        return f"{binary.metadata.shared} bytes of shared memory, where {device} has {device.shared_memory}"
    if (columns := getattr(binary.metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
        return f"{columns} columns of tensor memory, where {device} has {_TENSOR_MEMORY_COLUMNS}"
    return ""


def aligned(arguments: Arguments) -> Arguments:
    """The same call on tensors whose addresses and strides are all multiples of 16 bytes."""
    tensors = {name: MockTensor(value.dtype) for name, value in arguments.items() if hasattr(value, "data_ptr")}
    return arguments | tensors | {"UNIT": max(16 // arguments["k"].dtype.itemsize, 8)}


def without_symbols(arguments: Arguments) -> Arguments:
    """An export's call, with stand-ins for its tensors and sizes. The kernel specializes on none of the sizes."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, SymbolicTensor):
            return MockTensor(value.dtype)
        return value.node.kind(0) if is_symbol(value) else value

    return {name: mapped(stand_in, value) for name, value in arguments.items()}


def widening_for(problem: Problem, rows: int, is_even: bool, device: Properties) -> Widening:
    """`is_even` says whether each head of the values starts at an even address. It changes no result."""
    in_hardware = converts_fp8(device)
    is_plain = problem.parts[1] == 0 and problem.mma_dtype.itemsize == 2
    halves = problem.kv_dtype in FP8_DTYPES and rows <= 32 and is_plain and (in_hardware or device.vendor == "cpu")
    pairs = halves and is_even and problem.value_dim in (64, 128, 256)
    return Widening(halves, pairs, pairs and in_hardware)


def usual_arguments(problem: Problem, rows: int, device: Properties) -> Arguments:
    """The kernel's arguments for a future run on aligned tensors, with the default options and no user's mods."""
    as_bytes, pdl = problem.kv_dtype in FP8_DTYPES and not converts_fp8(device), "pdl" in device.features
    cache = MockTensor(torch.uint8 if as_bytes else problem.kv_dtype)
    q = cache if problem.q_dtype in FP8_DTYPES else MockTensor(problem.q_dtype)
    return aligned(
        dict.fromkeys((parameter.name for parameter in attend.params if not parameter.is_constexpr), 0)
        | dict.fromkeys(("scale", "out_scale", "lse_scale", "share"), 1.0)
        | dict.fromkeys(("sinks", "prefix_out", "prefix_lse", "block_table", "kv_lens", "own_table"))
        | dict.fromkeys(("lse", "partials"), MockTensor(torch.float32))
        | {"q": q, "q_rest": q if problem.is_latent else None, "k": cache, "v": cache, "rest_scale": None}
        | {"out": MockTensor(problem.out_dtype), "table": MockTensor(torch.int32)}
        | {"mask": MockTensor(torch.uint8) if problem.mask == "custom" else None}
        | problem.head_shape._asdict()
        | widening_for(problem, rows, True, device)._asdict()
        | variants.variant_of(problem._replace(variant="")).kernel_arguments()
        | {"FP8": short_name(problem.kv_dtype) if as_bytes else "", "WIDE": False, "ALIKE": True}
        | {"REQUESTS": 0, "PDL": pdl, "ROWS": rows, **({"launch_pdl": True} if pdl else {}), **FP_FUSION}
    )

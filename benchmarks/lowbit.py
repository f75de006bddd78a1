"""Suite `lowbit`: `quant.Linear` beside Humming for 4 bits, and beside `torch._scaled_mm` for FP8."""

import copy
import functools
import importlib
import importlib.util
import itertools
import json
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

import ferrule
from benchmarks.device import bytes_per_us
from benchmarks.lowbit_checkpoints import CHECKPOINTS
from benchmarks.matmul import LLAMA
from benchmarks.replays import replay_medians
from benchmarks.session import Session
from ferrule import quant
from ferrule.gemm.quantized import GroupScales
from ferrule.lowbit.products import packed_of

MODELS = {
    "8B": LLAMA,
    "70B": {"qkv": (10240, 8192), "output": (8192, 8192), "gate and up": (57344, 8192), "down": (8192, 28672)},
}
ROWS = (1, 16, 64, 256, 1024, 4096)
HUMMING = {
    "NVFP4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "MXFP4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "int4": {"dtype": "int4", "group_size": 128},
}
# A graph multiplies by this many bytes of weights, in up to 8 layers, so that its own launch does not count.
_BYTES_OF_A_GRAPH, _CHECKED_ROWS = 240e6, 64


def _humming(format: str, N: int, K: int) -> Callable:
    layer = importlib.import_module("humming.layer").HummingLayer(
        shape_n=N, shape_k=K, weight_config=dict(HUMMING[format]), torch_dtype=torch.bfloat16
    )
    layer.cuda().load_from_unquantized(weight := torch.randn(N, K, device="cuda", dtype=torch.bfloat16) / K**0.5)
    layer.transform()
    # Its own choices for these rows. By default it would compile those for all others too, for minutes.
    choose = functools.partial(importlib.import_module("humming.tune").get_heuristics_config, layer.humming_config)
    configs = [[fewer, M, choose(M)] for fewer, M in itertools.pairwise((0, *ROWS))]
    layer = functools.partial(layer, tuning_config=json.dumps(configs))
    _check(layer(x := torch.randn(_CHECKED_ROWS, K).to(weight)), x, weight, 0.2)
    return layer


def _check(found: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, tolerance: float) -> float:
    """Of the last rows. Returns the relative error."""
    expected = x[-_CHECKED_ROWS:].float() @ weight.float().T
    if not (error := float((found[-_CHECKED_ROWS:] - expected).norm() / expected.norm())) < tolerance:
        raise AssertionError(f"the relative error is {error}")
    return error


def _time(contenders: dict[str, Sequence[Callable]], M: int) -> dict[str, float]:
    """Each contender has a call for each copy of the weight."""
    copies = len(contenders["ferrule"]) if M <= 256 else 1
    calls = {name: lambda at, each=each: each[at]() for name, each in contenders.items()}
    return replay_medians(calls, [(at,) for at in range(copies)])


def _copies(format: str, N: int, K: int) -> tuple[list[quant.Linear], int]:
    """Layers with equal weights at different addresses, and the bytes of one."""
    layer = quant.Linear.from_checkpoint(*(checkpoint := CHECKPOINTS[format](N, K)))
    size = sum(each.nbytes for each in checkpoint[0].values())
    return [layer, *(copy.deepcopy(layer) for _ in range(min(int(_BYTES_OF_A_GRAPH // size), 7)))], size


def _four_bits(format: str, N: int, K: int, session: Session) -> Callable[[int], tuple[dict[str, float], int]]:
    layers, size = _copies(format, N, K)
    weight = layers[0].dequantize(torch.bfloat16)
    peers = [_humming(format, N, K) for _ in layers] if session.peers and importlib.util.find_spec("humming") else []

    def measure(M: int) -> tuple[dict[str, float], int]:
        x = torch.randn(M, K, device="cuda", dtype=torch.bfloat16)
        _check(layers[0](x), x, weight, 5e-3)
        contenders = {"ferrule": layers, "humming": peers}
        if M >= 1024 and session.peers:
            contenders["eager"] = [functools.partial(F.linear, weight=weight)]
        bound = {name: [functools.partial(call, x) for call in each] for name, each in contenders.items() if each}
        return _time(bound, M), size

    return measure


def _eight_bits(format: str, N: int, K: int, session: Session) -> Callable[[int], tuple[dict[str, float], int]]:
    """Both sides get quantized activations."""
    layers, size = _copies(format, N, K)
    packed, weight = [packed_of(layer) for layer in layers], layers[0].dequantize()
    activations = packed[0].activations

    def measure(M: int) -> tuple[dict[str, float], int]:
        codes, scales = activations.quantize(torch.randn(M, K, device="cuda", dtype=torch.bfloat16), {})
        x, padded = activations.dequantize(codes, scales, torch.float32), codes
        ours, theirs = scales, scales
        if activations.per == "group":  # cuBLAS takes only multiples of four rows
            ours, theirs = GroupScales(scales), scales.T
            padded = F.pad(codes.view(torch.uint8), (0, 0, 0, -M % 4)).view(codes.dtype)
        contenders = {
            "ferrule": [functools.partial(ferrule.matmul, codes, each.weight, scale_a=ours) for each in packed]
        }
        error = _check(contenders["ferrule"][0](), x, weight, 2.5e-3)
        if session.peers:
            of_b = [
                each.weight.row_scales[None] if each.weight.scales is None else each.weight.scales.T for each in packed
            ]
            contenders["eager"] = [
                functools.partial(torch._scaled_mm, padded, each.weight.data.T, theirs, scale, out_dtype=torch.bfloat16)
                for each, scale in zip(packed, of_b, strict=True)
            ]
            if error > 1.05 * (peers_error := _check(contenders["eager"][0]()[:M], x, weight, 1e-2)):
                raise AssertionError(f"the error is {error}, but that of _scaled_mm {peers_error}")
        return _time(contenders, M), size

    return measure


def _products(format: str, model: str, session: Session) -> None:
    ratios, peer = [], "humming" if format in HUMMING else "eager"
    for name, (N, K) in MODELS[model].items():
        measure = (_four_bits if format in HUMMING else _eight_bits)(format, N, K, session)
        for M in ROWS:
            with session.attempt(case := f"{format}, {model} {name} [{N}, {K}], M = {M}"), torch.no_grad():
                times, size = measure(M)
                own = times.pop("ferrule")
                session.row(case, "us", own, floor=size / bytes_per_us() if M <= 16 else None, peers=times)
                ratios += [own / times[peer]] if peer in times else []
    if ratios:
        text = (
            f"geometric mean {statistics.geometric_mean(ratios):.3f}x, worst {max(ratios):.3f}x, of {len(ratios)} cases"
        )
        session.note(f"Over {peer}'s time, {format}, {model}", text)


def _loading(session: Session) -> None:
    """The 32 decoder layers of an 8B model, from tensors that are on the GPU."""
    for format, make in CHECKPOINTS.items():
        checkpoints = [make(N, K) for N, K in LLAMA.values()]
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        layers = [quant.Linear.from_checkpoint(*each) for each in 32 * checkpoints]
        torch.cuda.synchronize()
        session.row(f"{format}, repacking 8B's layers", "s", time.perf_counter() - start)
        peak = torch.cuda.max_memory_allocated() - before
        one = sum(tensor.nbytes for tensors, _ in checkpoints for tensor in tensors.values())
        session.row(f"{format}, repacking's peak memory", "MiB", peak / 2**20, peers={"33 layers": 33 * one / 2**20})
        del layers


PARTS = {
    **{
        f"{format}, {model}": functools.partial(_products, format, model)
        for format in (*HUMMING, "FP8 by row", "FP8 by block")
        for model in MODELS
    },
    "loading": _loading,
}

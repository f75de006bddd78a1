"""Suite `matmul`: products beside cuBLAS, and quantizing against the memory floor."""

import functools
import itertools
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import ferrule
from benchmarks.device import backward_of, bytes_per_us, device_medians, in_a_graph, summary
from benchmarks.host import call_medians
from benchmarks.session import Session
from ferrule import quant

# The [N, K] weights of a Llama-8B layer.
LLAMA = {"qkv": (6144, 4096), "output": (4096, 4096), "gate and up": (28672, 4096), "down": (4096, 14336)}
# The spaces were not chosen on these, nor on their numbers of rows.
OTHER = {"Qwen2-7B up": (18944, 3584), "Qwen2-7B down": (3584, 18944), "a shard of 70B's qkv": (1280, 8192)}


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _weight(*shape: int) -> torch.Tensor:
    return _random(*shape) / shape[-1] ** 0.5


def _compare(session: Session, case: str, ours: Callable, eager: Callable, expected: torch.Tensor) -> float:
    """Returns ferrule's time over eager's, or 1 without peers. `expected` is in float64."""
    for _ in range(2):  # The second call takes the path that is timed.
        torch.testing.assert_close((result := ours()).double(), expected, rtol=2**-7, atol=2**-7)
        result.fill_(torch.nan)
        del result
    times = device_medians({"ferrule": ours, **({"eager": eager} if session.peers else {})}, ())
    session.row(case, "us", own := times.pop("ferrule"), peers=times)
    return own / times.get("eager", own)


def _linear(a: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return ferrule.matmul(a, w.T)


def _plain(a: torch.Tensor, w: torch.Tensor) -> tuple:
    return functools.partial(ferrule.matmul, a, w.T), functools.partial(F.linear, a, w), a.double() @ w.double().T


def _fused(a: torch.Tensor, w: torch.Tensor) -> tuple:
    bias = _random(len(w))
    ours = functools.partial(ferrule.matmul, a, w.T, bias=bias, epilogue=silu)
    return ours, lambda: F.silu(F.linear(a, w, bias)), F.silu(a.double() @ w.double().T + bias)


def _fp4(a: torch.Tensor, w: torch.Tensor) -> tuple:
    scale = quant.fp4_global_scale(w)
    packed = quant.FP4Tensor(*quant.fp4_quantize(w, scale), scale).T
    expected = a.double() @ packed.dequantize().double()
    return functools.partial(ferrule.matmul, a, packed), functools.partial(F.linear, a, w), expected


def _mxfp4_beside_fp16(a: torch.Tensor, w: torch.Tensor) -> tuple:
    a, packed = a.half(), quant.FP4Tensor(*quant.fp4_quantize(w, format="mxfp4")).T
    expected = a.double() @ packed.dequantize().double()
    return functools.partial(ferrule.matmul, a, packed), functools.partial(F.linear, a, w.half()), expected


def _normed(a: torch.Tensor, w: torch.Tensor) -> tuple:
    """The gains are powers of two, so that the check holds the same roundings as the others."""
    gain, K = 2.0 ** torch.randint(-1, 1, a.shape[-1:]).to(a), a.shape[-1:]
    ours = functools.partial(ferrule.matmul, a, w.T, prologue=ferrule.ops.rms_norm, prologue_operands=(gain, 1e-6))
    expected = F.rms_norm(a.double(), K, gain.double(), 1e-6) @ w.double().T
    return ours, lambda: F.linear(F.rms_norm(a, K, gain, 1e-6), w), expected


def _gradients(a: torch.Tensor, w: torch.Tensor) -> tuple:
    """A graph of the whole backward is timed, and the weight's gradient checked."""
    grad = _random(len(a), len(w)) / len(a) ** 0.5
    ours, eager = (in_a_graph(functools.partial(backward_of, each, (a, w), grad)) for each in (_linear, F.linear))
    return lambda: ours()[1], eager, grad.double().T @ a.double()


def _fp8(a: torch.Tensor, w: torch.Tensor) -> tuple:
    (a, scale_a), (w, scale_w) = (quant.fp8_quantize(x, per="row") for x in (a, w))
    ours = functools.partial(ferrule.matmul, a, w.T, scale_a=scale_a, scale_b=scale_w.T)
    eager = functools.partial(torch._scaled_mm, a, w.T, scale_a, scale_w.T, out_dtype=torch.bfloat16)
    return ours, eager, (a.double() * scale_a) @ (w.double() * scale_w).T


def _layers(kind: str, contest: Callable, layers: dict, row_counts: tuple[int, ...], session: Session) -> None:
    ratios = []
    for M, (layer, (N, K)) in itertools.product(row_counts, layers.items()):
        case = f"{kind.partition(',')[0]}, {layer} [{N}, {K}], M = {M}"
        with session.attempt(case):
            ratios.append(_compare(session, case, *contest(_random(M, K), _weight(N, K))))
    if session.peers:
        mean = statistics.geometric_mean(ratios)
        text = f"geometric mean {mean:.3f}x, best {min(ratios):.3f}x, worst {max(ratios):.3f}x, of {len(ratios)} cases"
        session.note(f"Over eager's time, {kind}", text)


def _experts(session: Session) -> None:
    experts, N, K = 32, 4096, 2048
    w = _weight(experts, N, K).mT
    for tokens in (64, 8192):
        a = _random(tokens, K)
        counts = torch.multinomial(torch.rand(experts), tokens, replacement=True).bincount(minlength=experts)
        offsets = counts.cumsum(0).to("cuda", torch.int32)
        expected = torch.cat([x.double() @ each.double() for x, each in zip(a.split(counts.tolist()), w, strict=True)])
        ours = functools.partial(ferrule.matmul, a, w, offsets=offsets)
        eager = functools.partial(torch._grouped_mm, a, w, offs=offsets)
        _compare(session, f"bf16, {experts} experts [{N}, {K}], {tokens} tokens", ours, eager, expected)


def _quantizing(session: Session) -> None:
    ratios = []
    for shape in ((8192, 8192), LLAMA["gate and up"], OTHER["Qwen2-7B down"]):
        x = _random(*shape)
        scale = quant.fp4_global_scale(x)
        # Each call, the way back, and the format's typical relative error.
        kinds = {
            "NVFP4": (
                quant.fp4_quantize,
                {"global_scale": scale},
                functools.partial(quant.fp4_dequantize, global_scale=scale),
                0.11,
            ),
            "MXFP4": (quant.fp4_quantize, {"format": "mxfp4"}, quant.fp4_dequantize, 0.13),
            "FP8 per row": (quant.fp8_quantize, {"per": "row"}, lambda data, scales: data.float() * scales, 0.03),
            "FP8 per tensor": (quant.fp8_quantize, {}, lambda data, scales: data.float() * scales, 0.03),
        }
        for name, (function, options, restore, error) in kinds.items():
            parts = function(x, **options)
            if not (restore(*parts) - x).norm() < error * x.float().norm():
                raise AssertionError(f"{name} is further than {error} from its input")
            # A tensor's scale is known only once all of it was read.
            moved = x.nbytes * (2 if name == "FP8 per tensor" else 1) + sum(part.nbytes for part in parts)
            time = device_medians({"ferrule": functools.partial(function, **options)}, (x,))["ferrule"]
            ratios.append(time / (floor := moved / bytes_per_us()))
            session.row(f"quantize bf16 {list(shape)} to {name}", "us", time, floor=floor)
    session.note("Over the floor, quantizing", summary(ratios))


def _uncaptured_gradients(a: torch.Tensor, w: torch.Tensor) -> list[Callable]:
    return [backward_of(each, (a, w), _random(len(a), len(w))) for each in (_linear, F.linear)]


def _host_times(session: Session) -> None:
    for kind, contest in (("bf16", _plain), ("bias and SiLU", _fused), ("both gradients", _uncaptured_gradients)):
        ours, eager, *_ = contest(_random(16, 1024), _weight(1024, 1024))
        ours()
        contenders = {"ferrule": ours, **({"eager": eager} if session.peers else {})}
        times = call_medians(contenders)
        session.row(f"host time, {kind} [1024, 1024], M = 16", "us", times.pop("ferrule"), peers=times)


_PRODUCTS = {
    "bf16, Llama-8B": (_plain, LLAMA, (1, 16, 256, 4096)),
    "bf16, other sizes": (_plain, OTHER, (7, 48, 1000)),
    "bias and SiLU": (_fused, {name: LLAMA[name] for name in ("output", "gate and up")}, (16, 256, 4096)),
    "NVFP4 weights, Llama-8B": (_fp4, LLAMA, (1, 16)),
    "NVFP4 weights, other sizes": (_fp4, OTHER, (12,)),
    "MXFP4 weights beside fp16": (_mxfp4_beside_fp16, {"output": LLAMA["output"]}, (1, 16, 256)),
    "RMS norm as the prologue": (_normed, {name: LLAMA[name] for name in ("qkv", "gate and up")}, (1, 16)),
    "both gradients": (_gradients, {name: LLAMA[name] for name in ("output", "down")}, (4096,)),
    "FP8 scaled per row": (_fp8, {"qkv": LLAMA["qkv"]}, (16, 4096)),
}
PARTS = {
    **{kind: functools.partial(_layers, kind, *terms) for kind, terms in _PRODUCTS.items()},
    "experts": _experts,
    "quantizing": _quantizing,
    "host": _host_times,
}

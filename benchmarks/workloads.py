"""The kernels that get tuned, undecorated so that every library compiles the same source."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton.language as tl

Values = dict[str, int]


def matmul(a, b, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    columns = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        inner = start + tl.arange(0, BK)
        left = tl.load(a + rows * K + inner[None, :], (rows < M) & (inner[None, :] < K), 0.0)
        right = tl.load(b + inner[:, None] * N + columns, (inner[:, None] < K) & (columns < N), 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * N + columns, total, (rows < M) & (columns < N))


def row_sum(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    partial = tl.zeros((BM, BN), tl.float32)
    for start in range(0, N, BN):
        columns = start + tl.arange(0, BN)[None, :]
        partial += tl.load(x + rows[:, None] * N + columns, (rows[:, None] < M) & (columns < N), 0.0).to(tl.float32)
    tl.store(out + rows, tl.sum(partial, 1), rows < M)


def column_sum(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    columns = tl.program_id(0) * BN + tl.arange(0, BN)
    partial = tl.zeros((BM, BN), tl.float32)
    for start in range(0, M, BM):
        rows = start + tl.arange(0, BM)[:, None]
        partial += tl.load(x + rows * N + columns[None, :], (rows < M) & (columns[None, :] < N), 0.0).to(tl.float32)
    tl.store(out + columns, tl.sum(partial, 0), columns < N)


def causal_attention(q, k, v, out, L, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    first = tl.program_id(0) * BM
    queries = (first + tl.arange(0, BM))[:, None]
    head = tl.program_id(1) * L * D + tl.arange(0, D)[None, :]
    asked = tl.load(q + head + queries * D, queries < L, 0.0)
    peak = tl.full((BM,), -float("inf"), tl.float32)
    mass = tl.zeros((BM,), tl.float32)
    mixed = tl.zeros((BM, D), tl.float32)
    for start in range(0, tl.minimum(first + BM, L), BN):
        keys = start + tl.arange(0, BN)
        tile = head + keys[:, None] * D
        scores = tl.dot(asked, tl.trans(tl.load(k + tile, keys[:, None] < L, 0.0))) * scale
        scores = tl.where(keys[None, :] <= queries, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        fade = tl.exp(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(asked.dtype), tl.load(v + tile, keys[:, None] < L, 0.0), mixed * fade[:, None])
        peak = higher
    tl.store(out + head + queries * D, mixed / mass[:, None], queries < L)


def require_close(name: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float = 0.02) -> None:
    """Sums cancel, so each element may be off by `tolerance` of its own size plus its row's typical size."""
    got, expected = got.float(), expected.float()
    squares = expected.square()
    typical = squares.mean(-1, keepdim=True).maximum(squares.mean()).sqrt()
    error = (got - expected).abs() / (expected.abs() + typical)
    if wrong := error.numel() - int((error <= tolerance).sum()):
        raise AssertionError(f"{name} has {wrong} of {error.numel()} elements wrong, by up to {error.max():.3g}")


@dataclass(frozen=True)
class Problem:
    """One shape of a workload, with its data."""

    args: tuple
    grid: Callable[[dict], tuple]
    out: torch.Tensor
    reference: Callable[[], torch.Tensor]

    def launch(self, kernel, **values: int):
        return kernel[self.grid](*self.args, **values)

    def check(self) -> None:
        require_close("The output", self.out, self.reference())


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


def matmul_problem(m: int) -> Problem:
    n = k = 4096
    a, b = _random(m, k), _random(k, n)
    out = a.new_full((m, n), torch.nan)
    return Problem(
        (a, b, out, m, n, k),
        lambda meta: (_blocks(m, meta["BM"]), _blocks(n, meta["BN"])),
        out,
        lambda: a.float() @ b.float(),
    )


def _reduction_problem(m: int) -> Problem:
    n = 8192
    x, out = _random(m, n), torch.full((m,), torch.nan, device="cuda")
    return Problem((x, out, m, n), lambda meta: (_blocks(m, meta["BM"]),), out, lambda: x.sum(1, dtype=torch.float32))


def _columns_problem(m: int) -> Problem:
    n = 14336
    x, out = _random(m, n), torch.full((n,), torch.nan, device="cuda")
    return Problem((x, out, m, n), lambda meta: (_blocks(n, meta["BN"]),), out, lambda: x.sum(0, dtype=torch.float32))


def _attention_problem(length: int) -> Problem:
    heads, width = 32, 64
    q, k, v = (_random(1, heads, length, width) for _ in range(3))
    out = torch.full_like(q, torch.nan)
    return Problem(
        (q, k, v, out, length, width**-0.5, width),
        lambda meta: (_blocks(length, meta["BM"]), heads),
        out,
        lambda: torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True),
    )


@dataclass(frozen=True)
class Workload:
    source: Callable
    space: dict[str, list[int]]
    key: list[str]  # The first is the one that `sizes` varies.
    problem: Callable[[int], Problem]
    sizes: tuple[int, int]  # The one tuned from cold, then the new shape.

    def all_values(self) -> list[Values]:
        return [dict(zip(self.space, point, strict=True)) for point in itertools.product(*self.space.values())]

    def configs(self, library) -> list:
        configs = []
        for values in self.all_values():
            options = {name: values.pop(name) for name in ("num_warps", "num_stages") if name in values}
            configs.append(library.Config(values, **options))
        return configs

    def values_of(self, config) -> Values:
        everything = config.all_kwargs()
        return {name: everything[name] for name in self.space}


WORKLOADS = {
    "matmul": Workload(
        matmul,
        {"BM": [32, 64, 128], "BN": [32, 64, 128, 256], "BK": [32, 64, 128], "num_warps": [4, 8], "num_stages": [3, 4]},
        ["M", "N", "K"],
        matmul_problem,
        (4096, 256),
    ),
    "reduction": Workload(
        row_sum,
        {"BM": [1, 2, 4, 8], "BN": [256, 1024, 4096], "num_warps": [4, 8]},
        ["M", "N"],
        _reduction_problem,
        (8192, 1024),
    ),
    "attention": Workload(
        causal_attention,
        {"BM": [64, 128], "BN": [32, 64, 128], "num_stages": [2, 3, 4]},
        ["L"],
        _attention_problem,
        (4096, 1024),
    ),
    # A kernel and sizes that played no part in making the tuner quick.
    "columns": Workload(
        column_sum,
        {"BM": [32, 64, 128], "BN": [32, 64, 128], "num_warps": [4, 8]},
        ["M", "N"],
        _columns_problem,
        (3000, 777),
    ),
}

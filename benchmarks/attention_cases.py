"""The batches of the suite `attention`, and how each contender is asked for them."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch

LATENT, POSITIONAL = 512, 64
WORKSPACE_BYTES = 256 << 20


def _skewed(longest: list[int], others: int) -> tuple[int, ...]:
    return (*longest, *random.Random(0).choices(range(16, 1500), k=others))


@dataclass(frozen=True)
class Case:
    kind: str  # "decode", "prefill" or "MLA"
    lengths: tuple[int, ...]
    heads: tuple[int, int] = (32, 8)
    dims: int = 128
    page: int = 16


def _alike(kind: str, requests: int, length: int, note: str = "", **options) -> tuple[str, Case]:
    return f"{kind} {requests} x {length}{note}", Case(kind, (length,) * requests, **options)


CASES = dict(
    [
        *(_alike("decode", *size) for size in [(1, 1024), (1, 32768), (16, 4096), (64, 4096), (256, 1024)]),
        ("decode skewed: 32768, 16384 and 62 under 1500", Case("decode", _skewed([32768, 16384], 62))),
        _alike("MLA", 64, 4096, ", 16 heads", heads=(16, 1)),
        _alike("MLA", 4, 8192, ", 16 heads", heads=(16, 1)),
        _alike("MLA", 128, 2048, ", 128 heads", heads=(128, 1)),
        *(_alike("prefill", *size) for size in [(8, 1024), (4, 4096), (1, 16384)]),
        ("prefill skewed: 8192 and 15 under 1500", Case("prefill", _skewed([8192], 15))),
        *(_alike("prefill", *size, ", pages of 64", page=64) for size in [(8, 1024), (4, 4096), (1, 16384)]),
        ("prefill skewed: 8192 and 15 under 1500, pages of 64", Case("prefill", _skewed([8192], 15), page=64)),
        # Sizes that played no part in choosing the configs.
        _alike("decode", 23, 3001, ", 28/4 heads", heads=(28, 4)),
        _alike("prefill", 3, 2900, ", 28/4 heads", heads=(28, 4)),
    ]
)


class Data:
    """bf16, with the pages in random order."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device)

        def ints(values) -> torch.Tensor:
            return torch.tensor(list(values), dtype=torch.int32, device=device)

        self.case, self.device, (q_heads, kv_heads) = case, device, case.heads
        queries = case.lengths if case.kind == "prefill" else (1,) * len(case.lengths)
        pages = [-(-length // case.page) for length in case.lengths]
        self.qo_indptr, self.kv_indptr = (ints([0, *itertools.accumulate(counts)]) for counts in (queries, pages))
        self.indices = torch.randperm(sum(pages), device=device).int()
        self.lengths, self.last = ints(case.lengths), ints((length - 1) % case.page + 1 for length in case.lengths)
        if case.kind == "MLA":
            self.scale = 192**-0.5
            self.operands = (
                *(noise(sum(queries), q_heads, dims) for dims in (LATENT, POSITIONAL)),
                *(noise(sum(pages), case.page, dims) for dims in (LATENT, POSITIONAL)),
            )
        else:
            self.scale = case.dims**-0.5
            self.operands = (
                noise(sum(queries), q_heads, case.dims),
                noise(sum(pages), 2, case.page, kv_heads, case.dims),
            )

    def planned(self, library: ModuleType, **options) -> Callable[[], torch.Tensor]:
        """The same calls serve ferrule.attention and flashinfer."""
        case, dtype = self.case, torch.bfloat16
        workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)
        paging = self.kv_indptr, self.indices
        if case.kind == "MLA":
            wrapper = library.BatchMLAPagedAttentionWrapper(workspace, **options)
            sizes = case.heads[0], LATENT, POSITIONAL, case.page
            wrapper.plan(self.qo_indptr, *paging, self.lengths, *sizes, False, self.scale, dtype, dtype)
        elif case.kind == "decode":
            wrapper = library.BatchDecodeWithPagedKVCacheWrapper(workspace, **options)
            wrapper.plan(*paging, self.last, *case.heads, case.dims, case.page, q_data_type=dtype)
        else:
            wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, **options)
            wrapper.plan(
                self.qo_indptr, *paging, self.last, *case.heads, case.dims, case.page, causal=True, q_data_type=dtype
            )
        return lambda: wrapper.run(*self.operands)

    def _tokens(self, pool: torch.Tensor, request: int) -> torch.Tensor:
        start, end = self.kv_indptr[request : request + 2].tolist()
        return pool[self.indices[start:end].long()].flatten(0, 1)[: self.case.lengths[request]]

    def _keys_and_values(self, request: int) -> tuple[torch.Tensor, ...]:
        """As [heads, tokens, dims]."""
        if self.case.kind == "MLA":
            latent, positional = (self._tokens(pool, request)[None] for pool in self.operands[2:])
            return torch.cat([latent, positional], -1), latent
        return tuple(self._tokens(pool, request).transpose(0, 1) for pool in self.operands[1].unbind(1))

    def spot_checks(self) -> tuple[list[int], torch.Tensor]:
        """Some rows of the output, and their values in float64."""
        q = torch.cat(self.operands[:2], -1) if self.case.kind == "MLA" else self.operands[0]
        rows, values, starts = [], [], self.qo_indptr.tolist()
        for request in sorted({0, len(starts) // 3, len(starts) - 2} - {len(starts) - 1}):
            k, v = (x.double() for x in self._keys_and_values(request))
            first, last = starts[request], starts[request + 1] - 1
            for row in sorted({first, (first + last) // 2, last}):
                seen = k.shape[1] - (last - row)
                weights = (q[row].double().unflatten(0, (len(k), -1)) @ k[:, :seen].mT * self.scale).softmax(-1)
                rows.append(row)
                values.append((weights @ v[:, :seen]).flatten(0, 1))
        return rows, torch.stack(values)

    def dense(self) -> Callable[[], torch.Tensor] | None:
        """PyTorch's attention, which takes no pages: it is given dense copies, and only requests of one length."""
        requests = len(self.case.lengths)
        if self.case.kind == "MLA" or len(set(self.case.lengths)) > 1:
            return None
        k, v = (torch.stack(each) for each in zip(*map(self._keys_and_values, range(requests)), strict=True))
        q, causal = self.operands[0].unflatten(0, (requests, -1)).transpose(1, 2), self.case.kind == "prefill"
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return lambda: sdpa(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)

    def flops(self) -> int:
        return sum(2 * length**2 * self.case.heads[0] * self.case.dims for length in self.case.lengths)

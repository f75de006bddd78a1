"""Batches for every mode, each with its data, its calls and its float64 answer. The GPU tests use them too."""

import dataclasses
import functools
import itertools
import math
import random

import torch

from ferrule import attention

from . import reference

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
TOLERANCES = {HALF: 3e-3, BRAIN: 2e-2, SINGLE: 2e-5}
WRAPPERS = {
    "decode": "BatchDecodeWithPagedKVCacheWrapper",
    "paged": "BatchPrefillWithPagedKVCacheWrapper",
    "ragged": "BatchPrefillWithRaggedKVCacheWrapper",
    "mla": "BatchMLAPagedAttentionWrapper",
}


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str
    lengths: tuple  # of each request: its queries and its keys
    heads: tuple = (4, 2)
    dims: tuple = (16, 16)  # of the keys and values; for MLA, the latent and the positional
    page: int = 4
    layout: str = "NHD"
    form: str = "tuple"  # or "joined"; with a page size of 1, "bare tuple" and "bare joined" lack that axis
    dtype: torch.dtype = HALF
    kv_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    mask: str = "none"  # or "causal", "bool", "packed", "items"
    positions: str = "NONE"
    rope: tuple = (1.0, 1e4)
    window: int = -1
    cap: float | None = None
    sm_scale: float | None = None
    scales: tuple = (1.0, 1.0, 1.0)  # of q, k and v; for MLA, the last two are of ckv and kpe
    split: int | None = None
    seed: int = 0
    sinks: bool = False

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


def indptr(counts, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)


class Batch:
    """Pages are in random order, and every slot that no request uses holds NaN."""

    def __init__(self, case, device="cpu", pages=None):
        self.case, self.device = case, device
        self.chance, self.noise = random.Random(case.seed), torch.Generator(device).manual_seed(case.seed)
        self.queries, self.keys = ([pair[side] for pair in case.lengths] for side in (0, 1))
        is_mla = case.kind == "mla"
        self.q = self._random(sum(self.queries), case.heads[0], sum(case.dims) if is_mla else case.dims[0]).to(
            case.dtype
        )
        self.k, self.v = (
            self._random(sum(self.keys), case.heads[1], dims).to(case.kv_dtype or case.dtype) for dims in case.dims
        )
        self.masks = [self._random(*pair) > 0 for pair in case.lengths] if case.mask in ("bool", "packed") else None
        self.items = [self._items(keys) for keys in self.keys] if case.mask == "items" else None
        self.sinks = (3 * self._random(case.heads[0])).to(case.out_dtype or case.dtype) if case.sinks else None
        if case.kind != "ragged":
            self._fill_pages(pages)

    def _random(self, *shape):
        return torch.randn(shape, generator=self.noise, device=self.device)

    def _ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def _items(self, keys):
        prefix, places = self.chance.randint(0, keys // 2), []
        while prefix + len(places) < keys:
            places += range(self.chance.randint(1, 2 + keys // 8))
        return prefix, places[: keys - prefix]

    def _fill_pages(self, pages):
        size = self.case.page
        counts = [-(-keys // size) for keys in self.keys]
        pages = pages or sum(counts) + 2
        order = self.chance.sample(range(1, pages), sum(counts))  # page 0 stays NaN
        self.kv_indptr, self.indices = indptr(counts, self.device), self._ints(order)
        self.last = self._ints([(keys - 1) % size + 1 if keys else 0 for keys in self.keys])
        slots = torch.cat(
            [size * start + torch.arange(keys) for start, keys in zip(indptr(counts), self.keys, strict=False)]
        )
        places = (self.indices[slots // size] * size + slots.to(self.device) % size).long()
        self.pools = []
        for tokens in (self.k, self.v):
            pool = torch.full((pages * size, *tokens.shape[1:]), math.nan, device=self.device)
            pool[places] = tokens.float()
            self.pools.append(pool.to(tokens.dtype).unflatten(0, (pages, size)))

    def operands(self):
        case = self.case
        if case.kind == "mla":
            return *(part.contiguous() for part in self.q.split(case.dims, -1)), *(pool[:, :, 0] for pool in self.pools)
        if case.kind == "ragged":
            return self.q, *(x if case.layout == "NHD" else x.transpose(0, 1).contiguous() for x in (self.k, self.v))
        pools = [pool if case.layout == "NHD" else pool.transpose(1, 2).contiguous() for pool in self.pools]
        if case.form.startswith("bare"):
            pools = [pool[:, 0] for pool in self.pools]
        return self.q, tuple(pools) if case.form.endswith("tuple") else torch.stack(pools, 1)

    def _mask_options(self):
        if self.masks is not None:
            flat = torch.cat([mask.flatten() for mask in self.masks])
            if self.case.mask == "bool":
                return {"custom_mask": flat}
            sizes = indptr([mask.numel() for mask in self.masks])
            return {"packed_custom_mask": attention.segment_packbits(flat, sizes, "little")[0]}
        if self.items is None:
            return {"causal": self.case.mask == "causal"}
        row = max(len(places) for _, places in self.items) + 1
        rows = [[*places, *[0] * (row - len(places))] for _, places in self.items]
        return {
            "causal": True,
            "prefix_len_ptr": self._ints([prefix for prefix, _ in self.items], torch.uint32),
            "token_pos_in_items_ptr": self._ints(rows, torch.uint16).flatten(),
            "token_pos_in_items_len": row,
            "max_item_len_ptr": self._ints(list(map(max, rows)), torch.uint16),
        }

    def plan_arguments(self):
        case, qo_indptr = self.case, indptr(self.queries, self.device)
        options = {"q_data_type": case.dtype, "kv_data_type": case.kv_dtype or case.dtype}
        options |= {"fixed_split_size": case.split} if case.split else {}
        if case.kind == "mla":
            sizes = self._ints(self.keys), case.heads[0], *case.dims, case.page, case.mask == "causal", self.sm_scale
            return (qo_indptr, self.kv_indptr, self.indices, *sizes), options
        options |= {"pos_encoding_mode": case.positions, "window_left": case.window, "logits_soft_cap": case.cap}
        options |= {"sm_scale": case.sm_scale, "rope_scale": case.rope[0], "rope_theta": case.rope[1]}
        options |= {"o_data_type": case.out_dtype or case.dtype}
        if case.kind == "decode":
            options |= {"q_len_per_req": self.queries[0]} if self.queries[0] > 1 else {}
            return (self.kv_indptr, self.indices, self.last, *case.heads, case.dims[0], case.page), options
        options |= {"head_dim_vo": case.dims[1], **self._mask_options()}
        if case.kind == "ragged":
            return (qo_indptr, indptr(self.keys, self.device), *case.heads, case.dims[0]), options
        return (qo_indptr, self.kv_indptr, self.indices, self.last, *case.heads, case.dims[0], case.page), options

    def scale_options(self):
        names = (None, "ckv_scale", "kpe_scale") if self.case.kind == "mla" else ("q_scale", "k_scale", "v_scale")
        return {name: scale for name, scale in zip(names, self.case.scales, strict=True) if name and scale != 1}

    @property
    def sm_scale(self):
        return self.case.sm_scale or self.q.shape[-1] ** -0.5

    def wrapper(self, library=attention, workspace=1 << 20, **options):
        """Its workspace is dirty."""
        buffer = torch.full((workspace,), 255, dtype=torch.uint8, device=self.device)
        layout = () if self.case.kind == "mla" else (self.case.layout,)
        return getattr(library, WRAPPERS[self.case.kind])(buffer, *layout, **options)

    def plan(self, wrapper, **more):
        args, options = self.plan_arguments()
        wrapper.plan(*args, **options | more)
        return wrapper

    def run(self, wrapper, **options):
        options |= {"sinks": self.sinks} if self.case.sinks else {}
        return wrapper.run(*self.operands(), return_lse=True, **self.scale_options(), **options)

    def expected(self, variant=None):
        case, results = self.case, []
        q_scale, k_scale, v_scale = case.scales
        pieces = zip(self.q.split(self.queries), self.k.split(self.keys), self.v.split(self.keys), strict=True)
        for request, (q, k, v) in enumerate(pieces):
            k, v = k.double() * k_scale, v.double() * v_scale
            if case.kind == "mla":
                k, v, q_scale = torch.cat([k, v], -1), k, 1
            found = reference.attention(
                *(q.double() * q_scale, k, v, self.sm_scale),
                causal=case.mask == "causal" or case.kind == "decode",
                mask=self.masks and self.masks[request],
                items=self.items and self.items[request],
                window=case.window,
                cap=case.cap,
                positions=case.positions,
                rope=case.rope,
                sinks=self.sinks,
                variant=variant and functools.partial(variant, request),
            )
            results.append(found)
        return [torch.cat(each) for each in zip(*results, strict=True)]

    def require(self, out, lse, expected=None):
        right_out, right_lse = (x.double() for x in expected or self.expected())
        case = self.case
        tolerance = max(TOLERANCES.get(case.dtype, 0), TOLERANCES[case.out_dtype or case.dtype]) * max(
            1, math.prod(case.scales)
        )
        assert (out.dtype, lse.dtype) == (case.out_dtype or case.dtype, SINGLE)
        torch.testing.assert_close(out.double(), right_out, atol=tolerance * max(1, *case.scales), rtol=tolerance)
        # Only RoPE rounds the queries and keys again.
        tolerance = 4 * tolerance if case.positions == "ROPE_LLAMA" else 1e-4
        torch.testing.assert_close(lse.double(), right_lse, atol=tolerance, rtol=1e-5)


def check(case, backend, device="cpu", **options):
    batch = Batch(case, device)
    wrapper = batch.plan(batch.wrapper(backend=backend, workspace=1 << (20 if device == "cpu" else 28), **options))
    batch.require(*batch.run(wrapper))
    return wrapper


def modes(grow=1, dims=16):
    """A case for each mode, by name. `grow` multiplies the lengths."""

    def lengths(*pairs):
        return tuple((queries if queries < 2 else queries * grow, keys * grow) for queries, keys in pairs)

    decode = Case("decode", lengths((1, 70), (1, 0), (1, 5)), heads=(2, 1), dims=(dims, dims))
    paged = decode.but(kind="paged", lengths=lengths((9, 70), (0, 3), (5, 2), (1, 0)), mask="causal")
    ragged, mla = paged.but(kind="ragged"), paged.but(kind="mla", heads=(3, 1), dims=(2 * dims, 16))
    one = decode.but(lengths=lengths((1, 37)))
    return {
        "decode": decode.but(heads=(4, 2)),
        "decode, split": decode.but(lengths=lengths((1, 300), (1, 20)), dtype=BRAIN, layout="HND", form="joined"),
        "decode, a fixed split": decode.but(split=5, page=5),
        "decode, several queries": decode.but(lengths=((3, 66 * grow), (3, 2)), window=8),
        "decode, RoPE": decode.but(positions="ROPE_LLAMA", rope=(2.0, 5e5)),
        "decode, ALiBi": decode.but(positions="ALIBI", heads=(3, 1), split=8),
        "decode, a window and a cap": decode.but(window=9, cap=1.5, sm_scale=0.7),
        "decode, FP8": decode.but(kv_dtype=E4M3, scales=(1.5, 0.5, 2.0), split=8),
        "decode, float32": decode.but(dtype=SINGLE),
        "28/4 heads of 72": one.but(heads=(28, 4), dims=(72, 72), page=5),
        "40/8 heads of 80": one.but(heads=(40, 8), dims=(80, 80), page=1, form="bare tuple"),
        "heads of 96": one.but(dims=(96, 96), page=1, form="bare joined", layout="HND", positions="ROPE_LLAMA"),
        "heads of 256": one.but(dims=(256, 256), page=512),
        "heads of 7": one.but(dims=(7, 7), form="joined"),
        "prefill": paged.but(mask="none", layout="HND"),
        "prefill, causal": paged.but(heads=(6, 2), dtype=BRAIN, form="joined"),
        "prefill, large tiles": paged.but(lengths=lengths((40, 200)), heads=(4, 1), window=150, split=32),
        "prefill, a bool mask": paged.but(mask="bool", window=30),
        "prefill, a packed mask": paged.but(mask="packed", split=8),
        "prefill, items": paged.but(mask="items", lengths=lengths((40, 90), (6, 6)), heads=(4, 1)),
        "prefill, items in a window": paged.but(mask="items", window=20, positions="ROPE_LLAMA", split=3),
        "prefill, a window to the left only": paged.but(mask="none", window=3),
        "prefill, ALiBi": paged.but(positions="ALIBI", mask="none", out_dtype=SINGLE),
        "prefill, ALiBi and a cap": paged.but(positions="ALIBI", cap=4.0),
        "prefill, FP8": paged.but(kv_dtype=E5M2, dtype=BRAIN, scales=(0.5, 3.0, 0.25)),
        "ragged": ragged.but(dims=(dims * 3 // 2, dims), split=32),
        "ragged, HND and RoPE": ragged.but(layout="HND", positions="ROPE_LLAMA", heads=(2, 2)),
        "ragged, items in FP8": ragged.but(mask="items", kv_dtype=E4M3, scales=(1.0, 0.5, 2.0), positions="ALIBI"),
        "decode, sinks": decode.but(sinks=True, split=8, positions="ALIBI"),
        "prefill, sinks and FP8 queries": paged.but(sinks=True, dtype=E4M3, out_dtype=BRAIN, scales=(0.5, 1.5, 1.0)),
        "MLA, sinks": mla.but(sinks=True),
        "MLA": mla.but(split=8),
        "MLA, FP8": mla.but(mask="none", kv_dtype=E4M3, scales=(1.0, 0.5, 2.0), page=1),
    }


def random_case(seed):
    chance = random.Random(seed)
    pick, kind = chance.choice, chance.choice(list(WRAPPERS))
    each = pick([1, 1, 3])
    lengths = [
        (each if kind == "decode" else pick([0, 1, 2, 7, 20]), pick([0, 1, 15, 16, 65, 140]))
        for _ in range(pick([1, 3]))
    ]
    dims, group, kv_heads = pick([2, 16, 24, 40]), pick([1, 3, 8]), pick([1, 2])
    case = Case(kind, tuple(lengths), (group * kv_heads, kv_heads), (dims, dims), pick([1, 3, 16]), seed=seed)
    case = case.but(dtype=pick([HALF, BRAIN, SINGLE]), kv_dtype=pick([None, None, E4M3, E5M2]))
    case = case.but(scales=pick([(1.0, 1.0, 1.0), (0.5, 1.5, 2.0)]), split=pick([None, 40 // case.page + 1]))
    if kind == "mla":
        return case.but(heads=(group, 1), dims=(dims, 8), mask=pick(["none", "causal"]))
    case = case.but(layout=pick(["NHD", "HND"]), positions=pick(["NONE", "ROPE_LLAMA", "ALIBI"]))
    case = case.but(window=pick([-1, -1, 0, 10, 70]), cap=pick([None, 3.0]), form=pick(["tuple", "joined"]))
    return case if kind == "decode" else case.but(mask=pick(["none", "causal", "bool", "packed", "items"]))

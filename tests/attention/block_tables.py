"""Checks of `attention.paged`, on any device and back end."""

import math
import random

import torch
import triton
import triton.language as tl

from ferrule import attention

from .cases import BRAIN, E4M3, HALF, SINGLE, Batch, Case, indptr

UNUSED = 2**30  # in each entry of a block table that must not be followed


class Tabled(Batch):
    """A batch of the kind "decode" has no `q_indptr`."""

    def __init__(self, case, device="cpu", pages=None, width=None, index=torch.int32):
        super().__init__(case, device, pages)
        starts, indices = self.kv_indptr.tolist(), self.indices.cpu()
        width = width or max(-(-keys // case.page) for keys in self.keys) + 1
        table = torch.full((len(self.keys), width), UNUSED, dtype=index)
        for request, (queries, keys) in enumerate(case.lengths):
            first = max(keys - queries - case.window, 0) // case.page if case.window >= 0 else 0
            used = indices[starts[request] + first : starts[request + 1]]
            table[request, first : first + len(used) * bool(queries)] = used if queries else 0
        q_indptr = None if case.kind == "decode" else indptr(self.queries, device).to(index)
        self.tensors = [self.q, *self.operands()[1], table.to(device), self._ints(self.keys, index), q_indptr]

    def options(self):
        case = self.case
        options = {"kv_layout": case.layout, "causal": case.mask == "causal", "window_left": case.window}
        options |= {"logits_soft_cap": case.cap, "pos_encoding_mode": case.positions, "sm_scale": case.sm_scale}
        options |= {"rope_scale": case.rope[0], "rope_theta": case.rope[1], "o_data_type": case.out_dtype}
        return options | self.scale_options() | {"sinks": self.sinks, "return_lse": True}

    def attend(self, **options):
        return attention.paged(*self.tensors, **self.options() | options)


def check(case, backend, device="cpu", **options):
    batch = Tabled(case, device, **options)
    batch.require(*batch.attend(backend=backend))


def modes(grow=1, dims=16):
    def lengths(*pairs):
        return tuple((queries if queries < 2 else queries * grow, keys * grow) for queries, keys in pairs)

    decode = Case("decode", lengths((1, 20), (1, 0), (1, 300), (1, 1)), (2, 1), (dims, dims), page=16, dtype=BRAIN)
    mixed = decode.but(kind="paged", lengths=lengths((9, 70), (0, 3), (5, 2), (1, 0), (1, 290)), mask="causal")
    return {
        "decode": decode.but(heads=(4, 2)),
        "decode, pages of 1 in a window with sinks": decode.but(page=1, window=140, sinks=True, form="bare tuple"),
        "decode, FP8 queries": decode.but(dtype=E4M3, out_dtype=HALF, scales=(1.5, 0.5, 2.0), layout="HND"),
        "decode, ALiBi and a large group": decode.but(heads=(40, 1), positions="ALIBI", page=5),
        "mixed": mixed,
        "mixed, large tiles with sinks and a cap": mixed.but(heads=(8, 1), sinks=True, cap=3.0, window=200),
        "mixed, RoPE and no mask": mixed.but(mask="none", positions="ROPE_LLAMA", kv_dtype=E4M3, page=3),
    }


def random_case(seed):
    pick = random.Random(seed).choice
    kind, group, kv_heads = pick(["decode", "paged"]), pick([1, 3, 8]), pick([1, 2])
    queries = [1] if kind == "decode" else [0, 1, 2, 7, 20]
    lengths = tuple((pick(queries), pick([0, 1, 15, 16, 65, 140, 400])) for _ in range(pick([1, 3])))
    case = Case(kind, lengths, (group * kv_heads, kv_heads), pick([(16, 16), (24, 16)]), pick([1, 3, 16]), seed=seed)
    case = case.but(dtype=pick([HALF, BRAIN, SINGLE]), kv_dtype=pick([None, None, E4M3]), layout=pick(["NHD", "HND"]))
    case = case.but(window=pick([-1, -1, 0, 10, 150]), cap=pick([None, 3.0]), sinks=pick([False, True]))
    return case.but(mask=pick(["none", "causal"]), positions=pick(["NONE", "NONE", "ROPE_LLAMA", "ALIBI"]))


def sharing_a_prefix(case, prefix, backend, device="cpu"):
    """Gives the result of the same batch with the prefix's pages in each row of its table. An idle request has none."""
    pages = prefix // case.page
    batch = Tabled(case.but(lengths=tuple((rows, keys and keys + prefix) for rows, keys in case.lengths)), device)
    q, k, v, table, kv_lens, q_indptr = batch.tensors
    for tokens in (batch.k, batch.v):
        first, *others = (each for each in tokens.split(batch.keys) if len(each))
        for each in others:
            each[:prefix] = first[:prefix]
    own = table[:, pages:], (kv_lens - prefix).clamp(min=0), q_indptr
    for shared in ((table[0, :pages], prefix), (table[0], kv_lens.new_tensor([prefix]))):
        batch.require(*attention.paged(q, k, v, *own, shared_prefix=shared, backend=backend, **batch.options()))


def replaying(kind, backend, device, capture, grow=1, dims=16):
    """`capture` takes a call on idle requests, and returns what repeats its launches. Rows past the batch are zero."""
    steps = [((1, 20), (1, 0), (1, 3)), ((1, 0), (1, 400), (1, 130))]
    if kind == "paged":
        steps = [((9, 9), (0, 0), (9, 30)), ((1, 400), (3, 17), (0, 5))]
    case, sizes = Case(kind, (), (4, 1), (dims, dims), 16, dtype=BRAIN, mask="causal"), (40 * grow, 25 * grow)
    lengths = [tuple((rows if rows < 2 else rows * grow, keys * grow) for rows, keys in step) for step in steps]
    batches = [Tabled(case.but(lengths=each, seed=seed), device, *sizes) for seed, each in enumerate(lengths)]
    static = [x if x is None else torch.zeros_like(x) for x in batches[0].tensors]
    out, lse = attention.paged(*static, return_lse=True, backend=backend)
    assert not out.any()
    replay = capture(lambda: attention.paged(*static, out=out, lse=lse, backend=backend))
    for batch in (*batches, batches[0]):
        for kept, fresh in zip(static, batch.tensors, strict=True):
            if kept is not None:
                kept[: len(fresh)] = fresh
        out.fill_(math.nan)
        replay()
        batch.require(out[: len(batch.q)], lse[: len(batch.q)])
        assert not out[len(batch.q) :].any() and (lse[len(batch.q) :] == -math.inf).all()


def with_tensor_scales(case, backend, device="cpu"):
    """The second call repeats the first one's launches, and must see the new values."""
    batch, scales = Tabled(case.but(sm_scale=0.2), device), torch.ones(2, device=device)
    batch.attend(backend=backend, sm_scale=scales[0], v_scale=scales[1:])
    scales.copy_(torch.tensor([0.2, 4.0]))
    out, lse = batch.attend(backend=backend, sm_scale=scales[0], v_scale=scales[1:])
    batch.require(out / 4, lse)
    batch.require(*batch.attend(backend=backend, sm_scale=0.025, q_scale=2.0, k_scale=scales[1]))


def decoding_fp8(kv_dtype, backend, device="cpu"):
    """Queries far outside float16's range, and then values at an odd address, which must change no bit."""
    for size in (2.0**-40, 2.0**40):
        case = Case("decode", ((1, 150), (1, 3)), (4, 1), (64, 64), 16, dtype=BRAIN, kv_dtype=kv_dtype)
        batch = Tabled(case.but(sm_scale=0.125 / size), device)
        batch.q *= size
        out, lse = batch.attend(backend=backend)
        batch.require(out, lse)
    v = batch.tensors[2]
    batch.tensors[2] = v.new_empty(v.numel() + 1)[1:].view_as(v).copy_(v)
    assert torch.equal(batch.attend(backend=backend)[0], out)


@triton.jit
def _biased(score, request, head, position, key, biases, step):
    return score * (1 + 0.25 * request) + tl.load(biases + key) * head


@triton.jit
def _dilated(request, head, position, key, biases, step):
    return (position + head - key) % step == 0


VARIANT = attention.CustomVariant(_biased, _dilated)


def with_a_variant(case, backend, device="cpu"):
    """Through `paged` and through a wrapper. The biases end with the longest request's keys."""
    batch = Tabled(case, device)
    biases = torch.linspace(-1, 1, max(batch.keys), device=device)
    heads = torch.arange(case.heads[0], device=device)[:, None, None]

    def reference(request, scores, positions, keys):
        scores = scores * (1 + 0.25 * request) + biases[keys] * heads
        return scores.masked_fill((positions + heads - keys) % 3 != 0, -math.inf)

    expected = batch.expected(reference)
    batch.require(*batch.attend(variant=VARIANT, variant_args=(biases, 3), backend=backend), expected)
    wrapper = batch.plan(batch.wrapper(backend=backend, workspace=1 << 24), variant=VARIANT)
    batch.require(*batch.run(wrapper, variant_args=(biases, 3)), expected)

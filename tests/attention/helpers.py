"""Checks of the small operations, on any device and back end."""

import math

import torch

from ferrule import attention

from . import reference
from .cases import BRAIN, E4M3, HALF, Batch, Case, indptr


def noise(*shape, device, dtype=HALF):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def merging(device, backend):
    """States over pieces of the keys merge into the state over all. One piece is empty, and its values are NaN."""
    q, k, v = (noise(count, 3, dims, device=device) for count, dims in ((5, 8), (40, 8), (40, 24)))
    pieces = [
        reference.attention(q, *piece, 0.5) for piece in zip(*(x.split([3] * 9 + [0, 13]) for x in (k, v)), strict=True)
    ]
    outs, lses = (torch.stack(each, 1).float() for each in zip(*pieces, strict=True))
    outs[:, 9] = math.nan
    right = [x.float() for x in reference.attention(q, k, v, 0.5)]
    torch.testing.assert_close(attention.merge_states(outs, lses, backend=backend), right)

    most = attention.merge_states(outs[:, :10], lses[:, :10], backend=backend)
    torch.testing.assert_close(attention.merge_state(*most, outs[:, 10], lses[:, 10], backend=backend), right)
    mask, before = (
        torch.tensor([True, False, True, True, False], device=device),
        (outs[:, 10].clone(), lses[:, 10].clone()),
    )
    attention.merge_state_in_place(outs[:, 10], lses[:, 10], *most, mask, backend=backend)
    for got, merged, old in zip((outs[:, 10], lses[:, 10]), right, before, strict=True):
        torch.testing.assert_close(got[mask], merged[mask])
        assert torch.equal(got[~mask], old[~mask])

    empty = outs[:, 9].to(BRAIN), lses[:, 9]
    for out, lse in (
        attention.merge_state(*empty, *empty, backend=backend),
        attention.merge_states(outs[:, :0].to(BRAIN), lses[:, :0], backend=backend),
    ):
        assert out.dtype == BRAIN and not out.any() and (lse == -math.inf).all()


def appending(device, backend, **changes):
    """Appending every token to a cache of NaN gives the cache that the reference builds."""
    batch = Batch(Case("paged", ((5, 5), (0, 0), (6, 6)), dims=(24, 24)).but(**changes), device)
    right = batch.operands()[1:] if batch.case.kind != "mla" else batch.operands()[2:]
    pools = right[0] if isinstance(right[0], tuple) else right
    blank = [torch.full(pool.shape, math.nan, device=device).to(pool.dtype) for pool in pools]
    lengths = attention.get_seq_lens(batch.kv_indptr, batch.last, batch.case.page)
    places = attention.get_batch_indices_positions(attention.get_indptr(lengths), lengths, 12)  # with one of padding
    tokens, scales = (
        [torch.cat([x.float(), x[:1].float()]).to(x.dtype) for x in (batch.k, batch.v)],
        batch.scale_options(),
    )
    if scales:
        tokens = [x.to(HALF) * scale for x, scale in zip(tokens, scales.values(), strict=True)]
    table = batch.indices, batch.kv_indptr, batch.last
    if batch.case.kind == "mla":
        attention.append_paged_mla_kv_cache(
            *(x[:, 0] for x in tokens), *places, *blank, *table, **scales, backend=backend
        )
    else:
        cache = tuple(blank) if len(blank) == 2 else blank[0]
        attention.append_paged_kv_cache(*tokens, *places, cache, *table, batch.case.layout, **scales, backend=backend)
    assert all(map(same_bits, blank, pools)) and blank[0]._version


APPENDS = [
    {},
    {"form": "joined", "layout": "HND", "dtype": BRAIN},
    {"form": "bare joined", "page": 1, "kv_dtype": E4M3},
    {"kv_dtype": E4M3, "scales": (1.0, 0.5, 4.0)},
    {"kind": "mla", "heads": (1, 1), "dims": (32, 8), "kv_dtype": torch.float8_e5m2, "scales": (1.0, 2.0, 0.25)},
]


def rotary(device, backend, dims=None, interleave=False):
    q, k = (
        noise(5, 3, 24, device=device, dtype=torch.float32),
        noise(5, 2, 48, device=device, dtype=torch.float32)[..., :24],
    )
    starts, offsets = indptr([2, 0, 3], device), torch.tensor([7, 1, 100_000], device=device)
    places, options = torch.tensor([7, 8, 100_000, 100_001, 100_002], device=device), (dims, interleave, 2.0, 5e5)
    right = [reference.rotated(x, places, 2.0, 5e5, dims, interleave).float() for x in (q, k)]
    width = dims or 24
    angles = (
        torch.arange(100_003, dtype=torch.float64)[:, None] / 2 * 5e5 ** (-torch.arange(0, width, 2).double() / width)
    )
    table = torch.cat([angles.cos(), angles.sin()], 1).to(device, torch.float32)
    calls = {
        "apply_rope": lambda q, k: (q, k, starts, offsets, *options),
        "apply_rope_pos_ids": lambda q, k: (q, k, places.int(), *options),
        "apply_rope_with_cos_sin_cache": lambda q, k: (places, q.flatten(1), k.flatten(1), 24, table, not interleave),
    }
    for name, arguments in calls.items():
        copies = q.clone(), k.clone()
        assert getattr(attention, f"{name}_inplace")(*arguments(*copies), backend=backend) is None
        for got in (copies, getattr(attention, name)(*arguments(q, k), backend=backend)):
            torch.testing.assert_close([x.view(5, -1, 24) for x in got], right, atol=4e-4, rtol=0)

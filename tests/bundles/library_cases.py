"""Library operators that have a way of their own to export. Each case is as in `cases.py`."""

import torch

from ferrule import attention, ops, quant
from tests.ops import philox

HALF = torch.float16


def _integers(new, values, dtype=torch.int64):
    return new.place(torch.as_tensor(values).to(dtype))


def flipping(new):
    calls = [new(3, 4, 8), new(5, 2, 16), new(1, 3, 1), new(6, 2, 5).permute(2, 1, 0), new(2, 0, 3)]
    return (lambda x: ops.flip(x, (0, 2))), [(x,) for x in calls]


def sorting(new):
    calls = [new(3, 8), new(2, 256), new(1, 257), new(1100, 2).T, new(1, 2100), new(2, 1), new(0, 4)]
    return (lambda x: tuple(ops.sort(x, descending=True))), [(x,) for x in calls]


def selecting(new):
    return (lambda x: tuple(ops.topk(x, 3, 1))), [(x,) for x in (new(2, 8, 2), new(1, 600, 2), new(3, 3, 1))]


def summing_in_order(new):
    def call(rows, width, count):
        return new(rows, width), _integers(new, torch.arange(count) * 5 % rows - 1), new(count, width)

    sizes = [(9, 16, 12), (4, 3, 300), (3, 1, 1), (4, 3, 0)]
    return (lambda x, index, values: ops.index_put(x, (index,), values, True)), [call(*each) for each in sizes]


def _loss(x, weight, bias, target, softcap):
    return ops.linear_cross_entropy(x, weight, target, bias=bias, softcap=softcap, reduction="none")


def a_linear_loss(new):
    def call(tokens, width, classes, softcap):
        target = _integers(new, torch.where(torch.arange(tokens) == 1, -100, torch.arange(tokens) * 7 % classes))
        return new(tokens, width), new(classes, width), new(classes), target, softcap

    return _loss, [call(4, 16, 32, 5.0), call(120, 8, 11, 9.0), call(17, 3, 1, 2.0), call(0, 4, 4, 1.0)]


def _layouts(scales):
    tiled = quant.tile_scales(scales)
    return (
        tiled,
        quant.untile_scales(tiled, *scales.shape),
        quant.shuffle_scales(scales),
        quant.interleave_halves(scales),
    )


def laying_out_scales(new):
    def scales(rows, columns):
        return _integers(new, torch.arange(rows * columns).view(rows, columns) % 251, torch.uint8)

    return _layouts, [(scales(32, 6),), (scales(160, 4),), (scales(128, 1),)]


def _rope(q, k, indptr, offsets):
    return attention.apply_rope(q, k, indptr, offsets, backend="triton")


def rotating_requests(new):
    def call(tokens, indptr, offsets):
        return new(tokens, 2, 16), new(tokens, 1, 16), *(_integers(new, x, torch.int32) for x in (indptr, offsets))

    return _rope, [call(5, [0, 2, 5], [3, 9]), call(9, [1, 1, 3, 3, 4, 7], [1, 2, 3, 4, 5]), call(2, [0], [])]


def _paged(q, k, v, block_table, kv_lens):
    return attention.paged(q, k, v, block_table, kv_lens, backend="triton")


def attending_to_pages(new):
    def call(lengths, width):
        pages = len(lengths) * width
        table = _integers(new, torch.arange(pages).flip(0).view(-1, width), torch.int32)
        k, v = new(2, pages, 16, 2, 32, dtype=HALF)
        return new(len(lengths), 4, 32, dtype=HALF), k, v, table, _integers(new, lengths, torch.int32)

    return _paged, [call([5, 150], 10), call([170, 1, 33], 12)]


def _prefill(q, k, v):
    return attention.single_prefill_with_kv_cache(q, k, v, causal=True, backend="triton")


def attending_for_one_request(new):
    return _prefill, [(new(n, 4, 32, dtype=HALF), *new(2, keys, 2, 32, dtype=HALF)) for n, keys in ((3, 20), (5, 70))]


def noisy(x, p):
    return ops.dropout(x, p), ops.dropout(x, p)


def keys(seed, offset, count):
    words = philox.stream(seed, 2 * (offset + count))[2 * offset :]
    return [int(low) | int(high) << 32 for low, high in words.reshape(-1, 2)]


def noise(x, p, seed, offset):
    """What `noisy` gives for this random state."""
    return [philox.dropped(key, x, p) for key in keys(seed, offset, 2)]


CASES = [flipping, sorting, selecting, summing_in_order, a_linear_loss, laying_out_scales, rotating_requests]
CASES += [attending_to_pages, attending_for_one_request]

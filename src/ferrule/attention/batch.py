"""The requests of one plan, read to the host and checked.

A plan's time goes to the overhead of each NumPy and PyTorch call, so the usual loops are in csrc/planning.c. The others
make few calls, and prefer the methods that are written in C: `argmax` to `max`, and slices to `np.diff`.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ferrule.attention import _planning
from ferrule.attention.problem import MAX_INDEX, Problem, whole_number
from ferrule.errors import ArgumentError

Ints = NDArray[np.int64]
MAX_KEYS = MAX_INDEX // 2
_NOTHING = np.zeros(0, np.int64)
# More page ids than this are checked where they are. Copying them from the GPU and back would take longer.
_MOST_FETCHED_IDS = 1 << 16


class Batch(NamedTuple):
    query_starts: Ints  # one more than there are requests
    key_counts: Ints
    first_pages: Ints  # indices into `page_ids`, or each request's first key if ragged
    page_ids: Any = _NOTHING  # an array or a tensor, which may be the caller's: only the plan's table has a copy
    pages_needed: int = 0  # one more than the last page, or key, that is read
    mask: torch.Tensor | None = None  # packed
    mask_starts: Ints = _NOTHING
    prefixes: Ints = _NOTHING
    item_starts: Ints = _NOTHING  # for each query, the first key past the prefix that it sees

    @property
    def query_counts(self) -> Ints:
        return _steps(self.query_starts)

    @property
    def queries(self) -> int:
        return self.query_starts.item(-1)


def _steps(starts: Ints) -> Ints:
    return starts[1:] - starts[:-1]


def largest(values: NDArray[Any]) -> int:
    """0 if there are none."""
    return values.item(values.argmax()) if len(values) else 0


def _least(values: Ints) -> int:
    return values.item(values.argmin()) if len(values) else 0


def _reject(name: str, values: Ints, wrong: NDArray[np.bool_], rule: str) -> None:
    if wrong.any():
        place = int(wrong.argmax())
        raise ArgumentError(f"{name}[{place}] is {values[place]}, but {rule}.")


def _view_ints(name: str, value: Any, count: int | None = None) -> NDArray[Any]:
    values = None
    if type(value) is np.ndarray:
        values = value
    elif isinstance(value, torch.Tensor):
        if value.is_meta:
            raise ArgumentError(f"{name} is on the meta device, and so has no values to read.")
        if not ((dtype := value.dtype).is_floating_point or dtype.is_complex):
            values = (value if value.is_cpu else value.cpu()).numpy()
    elif isinstance(value, list | tuple | np.ndarray):
        with contextlib.suppress(ValueError):  # lists of unequal depth
            values = np.asarray(value)
    if values is not None and values.ndim == 0 and count == 1:
        values = values[None]
    if values is None or values.ndim != 1 or (values.dtype.kind not in "iu" and values.size):
        found = f"{value.dtype} of shape {list(value.shape)}" if hasattr(value, "dtype") else f"{value!r:.60}"
        raise ArgumentError(f"{name} must be a vector of integers, not {found}.")
    if count is not None and len(values) != count:
        raise ArgumentError(f"{name} has {len(values)} entries, but there are {count} requests.")
    return values


def fetch_together(device: torch.device, *values: Any) -> list[Any]:
    """The values, with the short int32 vectors on this GPU as arrays. One copy brings them all, and so waits once."""
    found, vectors, places, index = list(values), [], [], device.index
    for at, x in enumerate(values):
        is_here = isinstance(x, torch.Tensor) and x.is_cuda and x.get_device() == index
        if is_here and x.dtype is torch.int32 and x.ndim == 1 and (size := x.numel()) <= _MOST_FETCHED_IDS:
            vectors.append(x)
            places.append((at, size))
    if vectors:
        joined, end = (torch.cat(vectors) if len(vectors) > 1 else vectors[0]).cpu().numpy(), 0
        for at, size in places:
            found[at] = joined[end : (end := end + size)]
    return found


def read_ints(name: str, value: Any, count: int | None = None) -> Ints:
    """A copy, so that the caller may change the original."""
    return _view_ints(name, value, count).astype(np.int64)


def read_indptr(
    name: str, value: Any, count: int | None = None, *, from_zero: bool = False, spare: bool = False
) -> Ints:
    """With `spare`, entries past those of the `count` requests are ignored, as in a buffer for the largest batch."""
    starts = read_ints(name, value)
    if spare and count is not None:
        starts = starts[: count + 1]
    if not len(starts) or (count is not None and len(starts) != count + 1):
        wanted = "at least one" if count is None else f"{count + 1} for {count} requests"
        raise ArgumentError(f"{name} has {len(starts)} entries, but needs {wanted}.")
    if not _planning.ascends(starts, MAX_INDEX):
        _reject(name, starts, np.diff(starts, prepend=0) < 0, "it must not be negative or less than the entry before")
        _reject(name, starts, starts > MAX_INDEX, f"the limit is {MAX_INDEX}")
    if from_zero and starts[0]:
        raise ArgumentError(f"{name} must start at 0, not {starts[0]}.")
    return starts


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """For consecutive segments of these lengths: each element's segment, and its index in that segment."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (np.add.accumulate(counts) - counts)[owners]


def ragged(query_starts: Ints, starts: Ints) -> Batch:
    return _within_limits(Batch(query_starts, _steps(starts), starts[:-1], pages_needed=int(starts[-1])))


def _within_limits(batch: Batch) -> Batch:
    if largest(batch.key_counts) > MAX_KEYS or batch.queries > MAX_KEYS:
        for what, counts in (("keys", batch.key_counts), ("queries", batch.query_counts)):
            if largest(counts) > MAX_KEYS:
                raise ArgumentError(f"Request {counts.argmax()} has {counts.max()} {what}. The limit is {MAX_KEYS}.")
    return batch


def paged(query_starts: Ints, starts: Ints, key_counts: Ints, indices: Any, name: str, num_pages: Any) -> Batch:
    """`name` is the name of the `indices` argument, for errors."""
    ids, first, end, stays = indices, starts.item(0), starts.item(-1), False
    if isinstance(ids, torch.Tensor) and ids.is_cuda and ids.ndim == 1:
        ids = ids[:end] if ids.shape[0] > end else ids
        stays = end - first > _MOST_FETCHED_IDS and ids.dtype in (torch.int32, torch.int64)
    ids = ids if stays else _view_ints(name, ids)[:end]
    if end > ids.shape[0]:
        raise ArgumentError(f"{name} has {len(ids)} entries, but the requests' pages end at {end}.")
    limit = MAX_INDEX if num_pages is None else whole_number("num_pages", num_pages, 0)
    used: Any = ids[first:] if first else ids
    least, most = torch.stack(used.aminmax()).tolist() if stays else (_least(used), largest(used))
    if end > first and (least < 0 or most >= limit):
        ids = read_ints(name, ids)
        wrong = ((ids < 0) | (ids >= limit)) & (np.arange(end) >= first)
        _reject(name, ids, wrong, f"a page id must be from 0 to {limit - 1}")
    return _within_limits(Batch(query_starts, key_counts, starts[:-1], ids, most + 1 if end > first else 0))


def from_block_table(
    problem: Problem, block_table: torch.Tensor, kv_lens: Any, q_indptr: Any, tokens: int, pages: int, owner: str = ""
) -> Batch:
    """The rows of q past the last request count as one more request, which has no keys. `owner` starts each error."""
    (requests, width), size = block_table.shape, problem.page_size
    starts = np.arange(requests + 1) if q_indptr is None else read_indptr("q_indptr", q_indptr, from_zero=True)
    _reject("q_indptr", starts, starts > tokens, f"q has {tokens} rows")
    first_pages, queries = np.arange(requests + 1) * width, np.diff(starts)
    keys = whole_lengths(first_pages, f"{owner}kv_lens", kv_lens, size) * (queries > 0)
    first = np.maximum(keys - queries - problem.window, 0) if problem.window >= 0 else 0 * keys
    ids, entries = block_table.cpu().numpy().astype(np.int64), np.arange(width)
    used = (entries >= first[:, None] // size) & (entries * size < keys[:, None])
    if len(strays := np.argwhere(used & ((ids < 0) | (ids >= pages)))):
        row, entry = strays[0]
        raise ArgumentError(
            f"{owner}block_table[{row}, {entry}] is {ids[row, entry]}, but the cache has {pages} pages."
        )
    return Batch(np.append(starts, tokens), np.append(keys, 0), first_pages, block_table.reshape(-1).long())


def lengths_from_last_pages(starts: Ints, name: str, last: Ints, page_size: int) -> Ints:
    lengths = np.empty(len(last), np.int64)
    if (wrong := _planning.count_keys(starts, last, page_size, lengths)) >= 0:
        _reject(name, last, np.arange(len(last)) == wrong, f"a last page holds from 1 to page_size = {page_size} keys")
    return lengths


def whole_lengths(starts: Ints, name: str, lengths: Any, page_size: int) -> Ints:
    counts, room = read_ints(name, lengths, len(starts) - 1), _steps(starts) * page_size
    if _least(counts) < 0 or np.count_nonzero(counts > room):
        wrong = (counts < 0) | (counts > room)
        _reject(name, counts, wrong, "it must be a number of keys that the request's pages can hold")
    return counts


def check_lengths(batch: Batch, seq_lens: Any) -> None:
    if seq_lens is not None:
        given = read_ints("seq_lens", seq_lens, len(batch.key_counts))
        _reject("seq_lens", given, given != batch.key_counts, "the page table gives another length")


def pack_segments(bits: torch.Tensor, counts: Ints, bitorder: str) -> tuple[torch.Tensor, Ints]:
    """Each segment starts on a new byte. Gives the bytes, and where each segment starts in them."""
    starts = np.concatenate([[0], np.cumsum(-(-counts // 8))])
    padded = torch.zeros(8 * int(starts[-1]), dtype=torch.uint8, device=bits.device)
    for start, segment in zip(starts.tolist(), bits.split(counts.tolist()), strict=False):
        padded[8 * start : 8 * start + len(segment)] = segment
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (padded.view(-1, 8) << (shifts if bitorder == "little" else 7 - shifts)).sum(1, dtype=torch.uint8), starts


def with_mask(batch: Batch, custom_mask: Any, packed_custom_mask: Any, device: torch.device) -> Batch:
    """The packed form overrides the other."""
    counts, is_packed = batch.query_counts * batch.key_counts, packed_custom_mask is not None
    starts = np.concatenate([[0], np.cumsum(-(-counts // 8))])
    if starts[-1] > MAX_INDEX:
        raise ArgumentError(f"The packed mask would take {starts[-1]} bytes. The limit is {MAX_INDEX}.")
    name, mask = ("packed_custom_mask", packed_custom_mask) if is_packed else ("custom_mask", custom_mask)
    dtype, size = (torch.uint8, starts[-1]) if is_packed else (torch.bool, counts.sum())
    if not isinstance(mask, torch.Tensor) or mask.dtype != dtype or mask.numel() != size:
        found = f"{mask.numel()} of {mask.dtype}" if isinstance(mask, torch.Tensor) else f"a {type(mask).__name__}"
        raise ArgumentError(f"{name} must have {size} elements of {dtype} for these lengths, not {found}.")
    flat = mask.reshape(-1)
    packed = flat.to(device, copy=True) if is_packed else pack_segments(flat, counts, "little")[0].to(device)
    return batch._replace(mask=packed, mask_starts=starts)


def with_items(
    batch: Batch, prefix_len_ptr: Any, token_pos_in_items_ptr: Any, row: Any, max_item_len_ptr: Any
) -> Batch:
    requests, row = len(batch.key_counts), whole_number("token_pos_in_items_len", row, 0)
    prefixes = read_ints("prefix_len_ptr", prefix_len_ptr, requests)
    _reject("prefix_len_ptr", prefixes, (prefixes < 0) | (prefixes > MAX_KEYS), f"it must be from 0 to {MAX_KEYS}")
    places = read_ints("token_pos_in_items_ptr", token_pos_in_items_ptr)
    after = batch.key_counts - prefixes
    if after.max(initial=0) > row or ((np.arange(requests) * row + after)[after > 0] > len(places)).any():
        raise ArgumentError(
            f"token_pos_in_items_ptr has {len(places)} entries in rows of token_pos_in_items_len = {row}, "
            f"but there are {requests} requests with up to {after.max()} tokens after the prefix."
        )
    owners, queries = spread(batch.query_counts)
    positions = queries + (batch.key_counts - batch.query_counts)[owners]
    offsets = positions - prefixes[owners]
    inside = offsets >= 0
    depths = np.zeros_like(offsets)
    depths[inside] = places[(owners * row + offsets)[inside]]
    if (depths < 0).any():
        raise ArgumentError(f"token_pos_in_items_ptr has the negative entry {depths.min()}.")
    if max_item_len_ptr is not None:
        longest = read_ints("max_item_len_ptr", max_item_len_ptr, requests)
        short = np.bincount(owners[depths > longest[owners]], minlength=requests) > 0
        _reject("max_item_len_ptr", longest, short, "that request has a longer item")
    return batch._replace(prefixes=prefixes, item_starts=np.where(inside, np.maximum(positions - depths + 1, 0), 0))

"""Making the index vectors and packed masks that attention takes."""

import numpy as np
import torch

from ferrule.attention.batch import pack_segments, read_indptr
from ferrule.attention.problem import one_of, whole_number
from ferrule.attention.tensor_checks import expect, integers, tensor
from ferrule.errors import OperandError
from ferrule.op.torch_states import untraced


def get_indptr(x: torch.Tensor) -> torch.Tensor:
    """Where each of these lengths starts, and where the last ends, in x's dtype."""
    return torch.nn.functional.pad(integers("x", x).cumsum(0, dtype=x.dtype), (1, 0))


def read_starts(name: str, indptr: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    starts = integers(name, indptr, None, device)
    if not starts.shape[0]:
        raise OperandError(f"{name} needs an entry for each request and one more, but is empty.")
    return starts


def get_seq_lens(kv_indptr: torch.Tensor, kv_last_page_len: torch.Tensor, page_size: int) -> torch.Tensor:
    """Each request's number of keys."""
    pages = read_starts("kv_indptr", kv_indptr).diff()
    last = integers("kv_last_page_len", kv_last_page_len, len(pages), pages.device)
    return torch.where(pages > 0, (pages - 1) * whole_number("page_size", page_size) + last, 0)


def place_tokens(indptr: torch.Tensor, offsets: torch.Tensor, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's request, or -1, and its position from that request's offset. Nothing is read to the host."""
    each = torch.arange(tokens, dtype=indptr.dtype, device=indptr.device)
    requests = torch.searchsorted(indptr[1:-1], each, right=True, out_int32=True)
    firsts = torch.nn.functional.pad(offsets, (0, 1))[requests]  # padded for a batch of none
    return torch.where((each >= indptr[0]) & (each < indptr[-1]), requests, -1), firsts + each - indptr[requests]


def get_batch_indices_positions(
    append_indptr: torch.Tensor,
    seq_lens: torch.Tensor,
    nnz: int,
    batch_indices: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """For `append_paged_kv_cache`. `seq_lens` include the new tokens. Those past `append_indptr` are padding."""
    starts = read_starts("append_indptr", append_indptr)
    tokens = whole_number("nnz", nnz.item() if isinstance(nnz, torch.Tensor) and nnz.numel() == 1 else nnz, 0)
    for name, given in (("batch_indices", batch_indices), ("positions", positions)):
        if given is not None:
            expect(name, given, (tokens,), torch.int32, starts.device)
    earlier = integers("seq_lens", seq_lens, len(starts) - 1, starts.device) - starts.diff()
    requests, places = place_tokens(starts, earlier, tokens)
    return (
        requests if batch_indices is None else batch_indices.copy_(requests),
        places.int() if positions is None else positions.copy_(places),
    )


@untraced
def segment_packbits(x: torch.Tensor, indptr: torch.Tensor, bitorder: str = "big") -> tuple[torch.Tensor, torch.Tensor]:
    """Packs each segment of a vector into bytes of its own. Also gives their indptr. Masks need `bitorder="little"`."""
    starts = read_indptr("indptr", indptr)
    if starts[-1] > len(tensor("x", x, 1)):
        raise OperandError(f"indptr ends at {starts[-1]}, but x has {len(x)} elements.")
    bits = x[int(starts[0]) : int(starts[-1])] != 0
    packed, ends = pack_segments(bits, np.diff(starts), one_of("bitorder", bitorder, ("big", "little")))
    return packed, torch.from_numpy(ends).to(
        x.device, indptr.dtype if isinstance(indptr, torch.Tensor) else torch.int64
    )


def packbits(x: torch.Tensor, bitorder: str = "big") -> torch.Tensor:
    """Packs a tensor's elements, in order, eight to a byte."""
    return segment_packbits(tensor("x", x).reshape(-1), torch.tensor([0, x.numel()], device="cpu"), bitorder)[0]

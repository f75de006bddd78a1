"""The operands of `attention.paged`, and the checks of them that read no data."""

from collections import namedtuple
from dataclasses import dataclass
from typing import Any

import torch

from ferrule.attention import custom_variant, tensor_checks
from ferrule.attention.backend_choice import read_backend
from ferrule.attention.batch import MAX_KEYS
from ferrule.attention.problem import FP8_DTYPES, MAX_INDEX, Problem, read_layout, read_problem, whole_number
from ferrule.attention.tensor_checks import Style, expect, require_dense_heads, tensor
from ferrule.errors import ArgumentError, OperandError
from ferrule.op.inference import Inferred, New
from ferrule.quant.checks import FLOATS
from ferrule.symbolic.symbols import pinned

NAME = "attention.paged"
Inputs = namedtuple("Inputs", "q k_cache v_cache block_table kv_lens q_indptr sinks prefix_pages prefix_len")
NAMES = (*Inputs._fields, *custom_variant.ARGUMENT_NAMES, "scale", "v_scale", "options", "out", "lse")
VARIANT_ARGS, SCALE, OPTIONS, OUT = len(Inputs._fields), *map(NAMES.index, ("scale", "options", "out"))
# A call passes these as a plain tuple, which is keyed natively.
Options = namedtuple(
    "Options",
    "causal kv_layout window_left logits_soft_cap pos_encoding_mode rope_scale rope_theta o_data_type "
    "variant wants_lse lse_base lse_layout disable_split_kv enable_pdl backend",
)
_INTEGERS = torch.int32, torch.int64


@dataclass
class PagedCall(Inferred):
    tensors: Inputs
    problem: Problem
    style: Style
    views: tuple[torch.Tensor, torch.Tensor]  # of the keys and the values, as NHD
    backend: str
    may_split: bool


def _index_tensor(name: str, value: Any, rank: int, rows: Any, device: torch.device) -> None:
    shape = tensor(name, value, rank, dtypes=_INTEGERS).shape
    expect(name, value, shape if rows is None else (rows, *shape[1:]), None, device)
    require_dense_heads(name, value)


def _check_batch(given: Inputs, problem: Problem, device: torch.device) -> None:
    _index_tensor("block_table", given.block_table, 2, None, device)
    (requests, width), tokens = given.block_table.shape, given.q.shape[0]
    _index_tensor("kv_lens", given.kv_lens, 1, requests, device)
    if given.q_indptr is not None:
        _index_tensor("q_indptr", given.q_indptr, 1, requests + 1, device)
    elif tokens != requests:
        raise OperandError(f"Without q_indptr each of the {requests} requests has one query, but q has {tokens} rows.")
    sizes = {
        "elements that block_table spans": (requests * given.block_table.stride(0) + width, MAX_INDEX),
        "keys that a row of block_table has room for": (width * problem.page_size, MAX_KEYS),
        "queries and requests, times the query heads": ((tokens + requests) * problem.q_heads, MAX_KEYS),
        "pages in the cache": (given.k_cache.shape[0], MAX_INDEX),
    }
    if given.prefix_pages is not None:
        _check_prefix(given, problem, device)
        sizes["keys that shared_prefix has room for"] = given.prefix_pages.shape[0] * problem.page_size, MAX_KEYS
    for what, (size, limit) in sizes.items():
        if size > limit:
            raise OperandError(f"There are {size} {what}. The limit is {limit}.")


def _check_prefix(given: Inputs, problem: Problem, device: torch.device) -> None:
    _index_tensor("shared_prefix's page ids", given.prefix_pages, 1, None, device)
    length = tensor("shared_prefix's length", given.prefix_len, 0, 1, dtypes=_INTEGERS)
    expect("shared_prefix's length", length, (1,) * length.ndim, None, device)
    if problem.window >= 0 or problem.positions != "NONE" or problem.variant:
        raise ArgumentError(
            "A shared prefix is the same for all queries, but window_left, pos_encoding_mode and a variant depend on "
            "their positions. Put the prefix's pages in each row of block_table instead."
        )


def _read_problem(given: Inputs, options: Options, views: tuple[torch.Tensor, torch.Tensor]) -> Problem:
    q, (k, v) = given.q, views
    if k.dtype != q.dtype and (q.dtype in FP8_DTYPES or k.dtype not in FP8_DTYPES):
        raise OperandError(f"k_cache is {k.dtype}, but must be {q.dtype} like q{', or FP8' * (q.dtype in FLOATS)}.")
    expect("k_cache", given.k_cache, (*given.k_cache.shape[:-1], q.shape[2]), None, q.device)
    expect("v_cache", given.v_cache, (*given.k_cache.shape[:-1], v.shape[3]), k.dtype, q.device)
    require_dense_heads("k_cache", k)
    require_dense_heads("v_cache", v)
    names = "window_left", "logits_soft_cap", "pos_encoding_mode", "rope_scale", "rope_theta", "o_data_type"
    keywords = {name: getattr(options, name) for name in names} | {"q_data_type": q.dtype, "kv_data_type": k.dtype}
    keywords["variant"] = custom_variant.find_variant(options.variant) if options.variant else None
    # A single query sees all keys, and the kernel without a mask is the quicker.
    mask = "causal" if options.causal and given.q_indptr is not None else "none"
    sizes = pinned("a head count, head dim or page size", (*q.shape[1:], *k.shape[1:3], v.shape[3]))
    q_heads, head_dim, page, kv_heads, value_dim = map(int, sizes)
    heads, dims = (q_heads, kv_heads), (head_dim, value_dim)
    return read_problem(heads, dims, whole_number("The page size", page), options.kv_layout, mask, keywords)


def check(values: tuple[Any, ...]) -> PagedCall:
    given, options = Inputs(*values[:VARIANT_ARGS]), Options(*values[OPTIONS])
    for name, option in options._asdict().items():
        if isinstance(option, torch.Tensor):
            raise ArgumentError(f"{NAME}: {name} cannot be a tensor, since reading it would wait for the GPU.")
    q, layout = tensor("q", given.q, 3, dtypes=(*FLOATS, *FP8_DTYPES)), read_layout(options.kv_layout)
    views = tensor_checks.paged_views(
        tensor("k_cache", given.k_cache, 3, 4), tensor("v_cache", given.v_cache, 3, 4), layout
    )
    problem = _read_problem(given, options, views)
    _check_batch(given, problem, q.device)
    tensor_checks.check_sinks(problem, given.sinks, q.device)
    custom_variant.check_arguments(problem.variant, values[VARIANT_ARGS:SCALE], q.device)
    for name, scale in zip(("The scores' scale", "v_scale"), values[SCALE:OPTIONS], strict=True):
        if isinstance(scale, torch.Tensor):
            expect(name, scale, (1,) * scale.ndim, torch.float32, q.device)
    pdl = None if options.enable_pdl is None else bool(options.enable_pdl)
    style = Style(options.wants_lse, *tensor_checks.read_lse_form(options.lse_base, options.lse_layout), pdl)
    out, lse = (*values[OUT:], None)[:2]
    tensor_checks.check_results(problem, out, lse, q.shape[0], style, q.device)
    outputs = list(
        map(New, tensor_checks.result_shapes(problem, q.shape[0], style), (problem.out_dtype, torch.float32))
    )
    facts = given, problem, style, views, read_backend(options.backend), not options.disable_split_kv
    return PagedCall(NAME, NAMES[: len(values)], values, q.device, outputs[: len(values) - OUT], *facts)

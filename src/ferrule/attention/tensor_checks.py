"""The forms of a KV cache, and the checks of `run`'s tensors against its plan."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

import torch

from ferrule.attention.problem import OWNER, Problem, one_of
from ferrule.errors import OperandError
from ferrule.quant.checks import FLOATS, check_tensor
from ferrule.symbolic.symbols import select, some


class Style(NamedTuple):
    """The options of `run` that decide what is launched. Warm calls pass a plain tuple, which is keyed natively."""

    wants_lse: bool
    natural_lse: bool = False
    heads_first_lse: bool = False
    pdl: bool | None = None


def read_lse_form(lse_base: Any, lse_layout: Any) -> tuple[bool, bool]:
    """Whether the logarithms are natural, and whether the heads come first."""
    return one_of("lse_base", lse_base, ("log2", "ln")) == "ln", one_of("lse_layout", lse_layout, ("NH", "HN")) == "HN"


def tensor(name: str, value: Any, *ranks: int, dtypes: Collection[torch.dtype] | None = None) -> torch.Tensor:
    check_tensor(OWNER, name, value, dtypes)
    if ranks and value.ndim not in ranks:
        raise OperandError(
            f"{name} must have {' or '.join(map(str, ranks))} axes, but has the shape {list(value.shape)}."
        )
    return cast(torch.Tensor, value)


def floats(name: str, value: Any, *ranks: int) -> torch.Tensor:
    return tensor(name, value, *ranks, dtypes=FLOATS)


def integers(name: str, value: Any, count: int | None = None, device: torch.device | None = None) -> torch.Tensor:
    """A dense vector of integers, on its own device."""
    found = tensor(name, value, 1, dtypes=(torch.int32, torch.int64))
    expect(name, found, found.shape if count is None else (count,), None, device or found.device)
    return found.contiguous()


def expect(name: str, value: Any, shape: Sequence[int], dtype: torch.dtype | None, device: torch.device) -> None:
    found = tensor(name, value)
    if tuple(found.shape) != tuple(shape):
        raise OperandError(f"{name} must have the shape {list(shape)}, not {list(found.shape)}.")
    if dtype is not None and found.dtype != dtype:
        raise OperandError(f"{name} must be {dtype}, not {found.dtype}.")
    if found.device != device:
        raise OperandError(f"{name} must be on {device}, not {found.device}.")


def require_dense_heads(name: str, value: torch.Tensor) -> None:
    if (value.shape[-1] > 1) & (value.stride(-1) != 1) & (value.numel() > 0):
        raise OperandError(f"The last axis of {name} must have the stride 1, not {value.stride(-1)}.")


def require_writable(name: str, value: torch.Tensor) -> None:
    repeats = some((size > 1) & (stride == 0) for size, stride in zip(value.shape, value.stride(), strict=True))
    if repeats & (value.numel() > 0):
        raise OperandError(f"{name} is expanded, so several of its elements share memory. Pass one that is not.")


def members(paged_kv_cache: Any) -> tuple[Any, Any]:
    """The keys and values, or one tensor with both and None."""
    if not isinstance(paged_kv_cache, tuple):
        return paged_kv_cache, None
    if len(paged_kv_cache) != 2 or paged_kv_cache[1] is None:
        raise OperandError("A paged_kv_cache that is a tuple must be a pair of tensors: the keys and the values.")
    return paged_kv_cache


def paged_views(k: Any, v: Any, layout: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and the values, each as [pages, slots, heads, dims]."""
    if v is None:
        if isinstance(k, list):
            raise OperandError("paged_kv_cache must be a tensor or a tuple of two, not a list.")
        if tensor("paged_kv_cache", k, 4, 5).shape[1] != 2:
            raise OperandError(f"Axis 1 of paged_kv_cache holds the keys and values, but its shape is {list(k.shape)}.")
        k, v = k[:, 0], k[:, 1]
    keys, values = (tensor(f"paged_kv_cache[{index}]", each, 3, 4) for index, each in enumerate((k, v)))

    def view(x: torch.Tensor) -> torch.Tensor:
        return x[:, None] if x.ndim == 3 else x.transpose(1, 2) if layout == "HND" else x

    return view(keys), view(values)


def latent_views(ckv_cache: Any, kpe_cache: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor("ckv_cache", ckv_cache, 3)[:, :, None], tensor("kpe_cache", kpe_cache, 3)[:, :, None]


def cache_views(problem: Problem, k: Any, v: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A ragged key counts as a page of one token. For MLA the views are the latent and the positional cache."""
    if problem.is_latent:
        return latent_views(k, v)
    if problem.page_size:
        return paged_views(k, v, problem.layout)
    keys, values = tensor("k", k, 3), tensor("v", v, 3)
    if problem.layout == "HND":
        keys, values = keys.transpose(0, 1), values.transpose(0, 1)
    return keys[:, None], values[:, None]


def check_cache(problem: Problem, views: tuple[torch.Tensor, ...], pages_needed: int, device: torch.device) -> None:
    names = ("ckv_cache", "kpe_cache") if problem.is_latent else ("k", "v")
    if problem.page_size and not problem.is_latent:
        names = ("paged_kv_cache's keys", "paged_kv_cache's values")
    for name, view, dims in zip(
        names, views, (problem.head_dim, problem.positional_dim or problem.value_dim), strict=True
    ):
        planned = {"page size": problem.page_size or 1, "number of KV heads": problem.kv_heads, "head dim": dims}
        for (what, size), found in zip(planned.items(), view.shape[1:], strict=True):
            if found != size:
                raise OperandError(f"In {name} as {problem.layout} the {what} is {found}, but the plan has {size}.")
        if view.shape[0] < pages_needed:
            unit = "pages" if problem.page_size else "tokens"
            present = f"There are {view.shape[0]} {unit} in {name}"
            raise OperandError(f"{present}, but the plan reads number {pages_needed - 1}.")
        if view.dtype != problem.kv_dtype:
            raise OperandError(
                f"The dtype of {name} is {view.dtype}, but the plan's kv_data_type is {problem.kv_dtype}."
            )
        expect(name, view, view.shape, None, device)
        require_dense_heads(name, view)


def check_queries(problem: Problem, q: Any, q_rest: Any, rows: int, padded: bool, device: torch.device) -> None:
    """If `padded`, there may be more rows than were planned."""
    parts = {"q_nope": (q, problem.head_dim), "q_pe": (q_rest, problem.positional_dim)}
    for name, (part, dims) in (parts if problem.is_latent else {"q": (q, problem.head_dim)}).items():
        if tensor(name, part, 3).dtype != problem.q_dtype:
            raise OperandError(f"{name} is {part.dtype}, but the plan's q_data_type is {problem.q_dtype}.")
        expect(
            name,
            part,
            (select(q.shape[0] < rows, rows, q.shape[0]) if padded else rows, problem.q_heads, dims),
            None,
            device,
        )


def check_sinks(problem: Problem, sinks: Any, device: torch.device) -> None:
    if sinks is not None:
        expect("sinks", floats("sinks", sinks), (problem.q_heads,), None, device)
        require_dense_heads("sinks", sinks)


def result_shapes(problem: Problem, rows: int, style: Style) -> tuple[tuple[int, ...], tuple[int, ...]]:
    heads = problem.q_heads
    return (rows, heads, problem.value_dim), (heads, rows) if style.heads_first_lse else (rows, heads)


def check_results(problem: Problem, out: Any, lse: Any, rows: int, style: Style, device: torch.device) -> None:
    shapes, dtypes = result_shapes(problem, rows, style), (problem.out_dtype, torch.float32)
    for name, given, shape, dtype in zip(("out", "lse"), (out, lse), shapes, dtypes, strict=True):
        if given is not None:
            expect(name, given, shape, dtype, device)
            require_writable(name, given)
    if out is not None:
        require_dense_heads("out", out)

"""Normalizes a checked call to a GEMM problem: M, N, K, and strides over as few batch axes as possible."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ferrule.gemm import epilogues
from ferrule.gemm.inference import FIXED_INPUTS, PROLOGUE_OPERANDS, GemmOptions, GemmResult, is_library_epilogue
from ferrule.gemm.prologues import rms_weighted
from ferrule.gemm.quantized import Quantization
from ferrule.op.layout import Ints, View, contiguous_strides, expanded_strides, normalize
from ferrule.op.recording import is_exporting
from ferrule.quant.layouts import TILE_ROWS, padded_shape
from ferrule.quant.tensor import BLOCKS
from ferrule.symbolic.symbols import is_symbol
from ferrule.triton_api.host_math import cdiv

_ROLES = {
    "global_scale": epilogues.DIVISOR,
    "scale_a": epilogues.SCALE,
    "scale_b": epilogues.SCALE,
    "bias": epilogues.BIAS,
}


class Matrices(NamedTuple):
    dtype: torch.dtype
    strides: Ints  # of the batch axes, rows and columns. An axis of size 1 has stride 0


class Extra(NamedTuple):
    """A scale, the bias, or an operand of the prologue or epilogue. epilogues.py has the roles and forms."""

    position: int  # among the inputs
    role: int
    form: int
    strides: Ints


class Packing(NamedTuple):
    block: int
    tile_rows: int
    scale_width: int
    start_row: int


class Prologue(NamedTuple):
    operands: tuple[Extra, ...]  # their columns run along K
    is_norm: bool


class GemmProblem(NamedTuple):
    M: int
    N: int
    K: int
    sizes: Ints  # of the batch axes
    a: Matrices
    b: Matrices
    out: Matrices
    extras: tuple[Extra, ...]
    constants: Ints  # the positions of the epilogue's constexpr operands
    packing: Packing | None
    grouped: bool
    split_k: int | None
    allows_tf32: bool
    invariant: bool
    prologue: Prologue | None
    has_foreign_epilogue: bool  # one that is not the library's, and so may call what Gluon refuses
    # These are for a QuantizedWeight.
    quantization: Quantization | None
    scale_dtype: torch.dtype | None
    has_zeros: bool
    has_block_scales_a: bool

    @property
    def has_4_bits(self) -> bool:
        return bool(self.packing or (self.quantization and self.quantization.is_repacked))


def _with_axis(view: View, before_end: int) -> View:
    """Inserts an axis of size 1, with `before_end` axes after it."""
    at = max(len(view.shape) - before_end, 0)
    return View((*view.shape[:at], 1, *view.shape[at:]), (*view.strides[:at], 0, *view.strides[at:]))


def _as_matrices(name: str, view: View, inputs: dict[str, Any], packed: bool) -> View:
    """Reshapes an input's view so that its last two axes are rows and columns."""
    if name == "a" or name.startswith(("scale_", "prologue_")):
        return view
    if name == "b":
        if packed:
            strides = contiguous_strides(view.shape)
            return View((*view.shape[:-2], *view.shape[:-3:-1]), (*strides[:-2], *strides[:-3:-1]))
        return view if len(view.shape) > 1 else _with_axis(view, 0)
    if name == "global_scale":
        if inputs[name].numel() == 1:
            return View((), ())
        if len(view.shape) > 1:  # one for each column
            return view
        ones = inputs["b"].ndim - 1
        return View((*view.shape, *[1] * ones), (*view.strides, *[0] * ones))
    view = view if inputs["b"].ndim > 1 else _with_axis(view, 0)
    lacks_rows = inputs["a"].ndim == 1 or (name == "bias" and inputs["offsets"] is not None)
    return _with_axis(view, 1) if lacks_rows else view


def _merged(batch: Ints, M: int, strides: dict[str, Ints]) -> tuple[Ints, int, dict[str, Ints]]:
    """Coalesces the batch axes, and folds the last one into M if b is broadcast along it."""
    layout = normalize(batch, [each[:-2] for each in strides.values()], list(strides).index("out"))
    count = 0 if layout.sizes == (1,) else len(layout.sizes)
    sizes = layout.sizes[:count][::-1]
    strides = {
        name: (*outer[:count][::-1], *each[-2:])
        for (name, each), outer in zip(strides.items(), layout.strides, strict=True)
    }
    others = {name: each for name, each in strides.items() if name != "b"}
    if sizes and not strides["b"][-3] and (M == 1 or all(each[-3] == each[-2] * M for each in others.values())):
        strides = {
            name: (*each[:-3], each[-3 if M == 1 and name != "b" else -2], each[-1]) for name, each in strides.items()
        }
        return sizes[:-1], M * sizes[-1], strides
    return sizes, M, strides


def _extra(position: int, name: str, strides: Ints | None) -> Extra:
    role = _ROLES.get(name, epilogues.OPERAND).value
    if strides is None:
        return Extra(position, role, epilogues.BY_VALUE.value, (0,))
    # An export takes no branch on a stride, which may be nonzero.
    along_rows, along_columns = (bool((is_symbol(each) and is_exporting()) or each) for each in strides[-2:])
    form = along_rows * epilogues.ALONG_ROWS.value + along_columns * epilogues.ALONG_COLUMNS.value
    return Extra(position, role, form, strides)


def _spread(view: View, shape: Ints, kept: bool) -> Ints:
    """The view's strides, broadcast to `shape`. Unless `kept`, an axis of size 1 gets stride 0."""
    return tuple(
        stride if kept or size != 1 else 0 for size, stride in zip(shape, expanded_strides(view, shape), strict=True)
    )


def describe(
    epilogue: Any,
    prologue: Any,
    options: GemmOptions,
    inputs: dict[str, Any],
    out: Any,
    result: GemmResult,
    allows_tf32: bool,
    invariant: bool,
    spread: Callable[[View, Ints, bool], Ints] | None = None,
) -> GemmProblem:
    """The result must not be empty. For symbolic sizes, `spread` gives the strides and no axes are coalesced."""
    grouped, packing = inputs["offsets"] is not None, None
    if options.packing:
        length, start_row, layout = options.packing
        block, tile_rows = BLOCKS[inputs["block_scales"].dtype], TILE_ROWS[layout]
        packing = Packing(block, tile_rows, padded_shape(0, cdiv(length, block), tile_rows)[1], start_row)
    quantization = Quantization(*options.quantization) if options.quantization else None
    is_packed, scales = bool(packing or quantization), inputs["block_scales"] if quantization else None
    constants = tuple(range(len(inputs) - result.constant_count, len(inputs)))
    extras = [
        (position, name)
        for position, name in enumerate(inputs)
        if inputs[name] is not None and position not in constants and (name in _ROLES or name not in FIXED_INPUTS)
    ]
    of_prologue = [(FIXED_INPUTS.index(name), name) for name in PROLOGUE_OPERANDS if inputs[name] is not None]
    named = {name: inputs[name] for name in ("a", "b", *(name for _, name in (*extras, *of_prologue)))}
    views = {name: View(tuple(x.shape), x.stride()) for name, x in named.items() if isinstance(x, torch.Tensor)}
    views["out"] = View(result.shape, contiguous_strides(result.shape) if out is None else out.stride())
    strides = {}
    for name, given in views.items():
        view = _as_matrices(name, given, inputs, is_packed)
        shape = (*result.batch, *(1, 1, *view.shape)[-2:])
        strides[name] = (spread or _spread)(view, shape, is_packed and name == "b")
    sizes, M = result.batch, result.M
    if not (grouped or spread):
        sizes, M, strides = _merged(sizes, M, strides)
    of_epilogue, operands = (
        tuple(_extra(at, name, strides.get(name)) for at, name in x) for x in (extras, of_prologue)
    )
    return GemmProblem(
        M,
        result.N,
        result.K,
        sizes,
        Matrices(inputs["a"].dtype, strides["a"]),
        Matrices(inputs["b"].dtype, strides["b"]),
        Matrices(result.dtype, strides["out"]),
        of_epilogue,
        constants,
        packing,
        grouped,
        options.split_k and int(options.split_k),
        allows_tf32,
        invariant,
        None if prologue is None else Prologue(operands, prologue is rms_weighted),
        epilogue is not None and not is_library_epilogue(epilogue),
        quantization,
        None if scales is None else scales.dtype,
        *(inputs[name] is not None for name in ("block_zeros", "block_scales_a")),
    )

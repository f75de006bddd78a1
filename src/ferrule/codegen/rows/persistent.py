"""Persistent reductions: a program keeps whole rows in registers, so one pass may hold any number of reductions.

The function takes `mask`, `length` and the inputs, as [rows, length] blocks or ones that broadcast to that. It reduces
with the helpers in `within_blocks.py`, and returns a value for each output. An output that is summed down the columns
makes it a mixed-order reduction: each program loops over rows and keeps partial sums, which a second launch adds up.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
import triton.language as tl

from ferrule.codegen import emit, pdl
from ferrule.codegen.dtypes import fp8_as_bytes
from ferrule.codegen.emit import OutputSpec, Parameter
from ferrule.codegen.rows import chunking, forms, planner, shifting, tiling
from ferrule.codegen.rows.axes import Rows, index_strides, rows_of
from ferrule.codegen.rows.emit import OffsetWriter
from ferrule.codegen.rows.forms import RowForm
from ferrule.codegen.rows.places import locate, run_from
from ferrule.codegen.rows.states import tupled
from ferrule.codegen.rows.tiling import Tiling
from ferrule.codegen.rows.within_blocks import sum_partials, widened
from ferrule.codegen.walks import offset_of, round_down, unravel
from ferrule.errors import OperandError, UnsupportedError
from ferrule.hardware import properties
from ferrule.kernel.decorators import jit
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.op.layout import Ints, View, broadcast, contiguous_strides, expanded_strides
from ferrule.op.recording import is_exporting
from ferrule.symbolic.symbols import maximum, minimum, node_of, pinned, select
from ferrule.triton_api import JITFunction
from ferrule.triton_api.host_math import cdiv

# What an output has a value for. A number stands for each group of that many elements, a power of two.
Domain = Literal["elements", "rows", "columns"] | int
_CHUNKED = r"at|along|in_row|mask|(x|y|total)\d+"
_HELPERS = (locate, run_from, offset_of, round_down, unravel, tupled, widened)
_SHIFTING = (shifting.head_of, shifting.lane_offsets, shifting.in_length, shifting.covering, shifting.interior)
# Tall and narrow, so that the partial sums take one step, in many programs.
_SUMMED_HEIGHT, _SUMMED_WIDTH = 512, 8


class Features(NamedTuple):
    """What a function may ask for beyond whole rows of its inputs."""

    cut: bool = False  # it reduces no row, so a row of any length is cut into blocks
    batch_rank: int = 0  # the leading axes that sums down the columns keep
    # After the inputs, it takes an element's row-major index over each of these sets of axes.
    indices: tuple[tuple[int, ...], ...] = ()
    tables: tuple[int, ...] = ()  # the inputs that it takes unread, for `look_up`
    # Which rows may be held in several blocks, for a function that `chunking.function_in_chunks` can rewrite.
    chunked: Literal["never", "unaligned", "always"] = "never"
    few_warps: bool = False  # for a function that waits on reductions, and has registers to spare


class _Spec(NamedTuple):
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    form: RowForm  # has a pattern for each input that is a tensor, then for each output and each index
    numbers: tuple[str, ...]


@jit(do_not_specialize=["programs"])
def sum_columns(
    outputs: tl.tuple, partials: tl.tuple, programs: tl.tensor, length: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    if PDL:
        tl.extra.cuda.gdc_wait()
    at = run_from(tl.program_id(0), WIDTH)
    for index in tl.static_range(len(outputs)):
        if tl.program_id(1) == index:
            tl.store(outputs[index] + at, sum_partials(partials[index], programs, length, at, HEIGHT), at < length)


def _parameter(value: Any) -> Parameter:
    if isinstance(value, torch.Tensor):
        return Parameter(value.dtype, negated=value.is_neg())
    if value is None:
        return Parameter(None)
    return Parameter(torch.float32 if node_of(value).kind is float else torch.int64, by_value=True)


def _repeated(shape: Ints, strides: Sequence[Ints], rank: int) -> Ints | None:
    """The strides of an input whose long rows recur along some axis. Visited together, they are read from the cache."""
    axes = [axis for axis in range(len(shape) - rank) if shape[axis] != 1]
    if len(axes) < 2 or shape[-1] < tiling.CUT_BLOCK:
        return None
    return next((x for x in strides if x[-1] == 1 and len({bool(x[axis] == 0) for axis in axes}) == 2), None)


class _Writer(OffsetWriter):
    def __init__(self, spec: _Spec, domains: Sequence[Domain], features: Features) -> None:
        super().__init__(spec.form)
        self._spec, self._domains, self._features = spec, domains, features
        self._tensors = [at for at, each in enumerate(spec.inputs) if each.dtype and not each.by_value]

    def _row_starts(self, tensor: int) -> str:
        return f"offset_of(across, {self.strides(tensor)[0]}, 0)[:, None]"

    def _unread(self, tensor: int) -> str:
        """The offsets of a table or an index: one for each row if they are constant along it."""
        is_constant = set(self.form.patterns[tensor][: self.form.along_rank]) == {0}
        return self._row_starts(tensor) if is_constant else self.offsets(tensor, vectors=True)

    def _reads(self, shared: bool, shifted_mask: str = "mask") -> list[str]:
        """An input that all rows share is read before the loop, and one that is constant along a row once for it."""
        found, rank = [], self.form.along_rank
        for tensor, position in enumerate(self._tensors):
            if position in self._features.tables:
                found += [f"x{position} = in{position} + {self._unread(tensor)}, is_row"] * (not shared)
                continue
            mask = shifted_mask if tensor in self.form.shifted else "mask"
            pattern, place = self.form.patterns[tensor], f"{self.offsets(tensor, vectors=True)}, {mask}, mask"
            is_shared = set(pattern[rank:]) == {0} != set(pattern[:rank]) and tensor not in self.form.shifted
            if is_shared:
                place = f"{self.offsets(tensor, vectors=True)}, in_row, in_row"
            elif set(pattern[:rank]) == {0}:
                place = f"{self._row_starts(tensor)}, is_row, is_row"
            if is_shared == shared:
                options = emit.storage_options(self._spec.inputs[position])
                found.append(f"x{position} = widened(read(in{position}, {place}{options}))")
        return found

    def _in_chunks(self, *texts: str) -> list[str]:
        return [each for text in texts for each in chunking.copies(text, _CHUNKED, self.form.chunks)]

    def _row_reads(self) -> list[str]:
        if not self.form.shifted:
            return self._in_chunks(*self._reads(shared=False))
        whole = self._reads(False, f"covering(row, at, ends, {self.form.vector})")
        again = [f"    {each}" for each in self._reads(shared=False) if each not in whole]
        return [*self._in_chunks(*whole), "if has_last:", *self._in_chunks(*again)]

    def _writes(self, index: int) -> list[str]:
        if len(self._tensors) + index in self.form.shifted:
            whole = f"interior(row, at, ends, {self.form.vector})"
            ends = enumerate(self._in_chunks(self._write(index, f"mask & ~{whole}")))
            return self._in_chunks(self._write(index, whole)) + [x for at, x in ends if at not in self.form.filled]
        return self._in_chunks(self._write(index, "mask"))[: 1 if self._domains[index] == "rows" else None]

    def _write(self, index: int, mask: str) -> str:
        domain, output, tensor = self._domains[index], self._spec.outputs[index], len(self._tensors) + index
        if domain == "columns":
            # Idle lanes are never stored, and a tile of one row lies wholly inside.
            return f"total{index} += (y{index} if ROWS == 1 else tl.where(is_row, y{index}, 0)).to(total{index}.dtype)"
        if domain == "elements":
            place = f"{self.offsets(tensor, vectors=True)}, {mask}"
        elif domain == "rows":
            place = f"{self._row_starts(tensor)}, is_row"
        else:
            group = f"tl.arange(0, BLOCK // {domain})[None, :]"
            place = f"{self._row_starts(tensor)} + {group}, is_row & ({group} < length // {domain})"
        assert output.dtype
        value = emit.written(f"y{index}", output, OutputSpec(index, (), (output.dtype,), False))
        return f"write(out{index}, {place}, {value})"

    def render(self, name: str) -> str:
        spec, outputs = self._spec, range(len(self._domains))
        names = emit.operand_names(len(spec.inputs) + len(outputs), len(outputs))
        values = [f"x{at}" if at in self._tensors else f"in{at}" for at in range(len(spec.inputs))]
        values += map(self._unread, range(len(self._tensors) + len(outputs), len(spec.form.patterns)))
        chunks = range(self.form.chunks)
        arguments = ", ".join(self._in_chunks(", ".join(["in_row.broadcast_to(ROWS, BLOCK)", "length", *values])))
        return emit.fill(
            "rows/persistent",
            name=name,
            unspecialized=[*(f"in{at}" for at, each in enumerate(spec.inputs) if each.by_value), *spec.numbers],
            parameters=[
                *map(emit.declared, names, (*spec.inputs, *spec.outputs)),
                *(f"{each}: {emit.number_type(each, spec.form.index_bits)}" for each in spec.numbers),
            ],
            form=spec.form,
            head=self.shifted_head,
            features=self._features,
            divisors=self.divisors(),
            summed=[index for index in outputs if self._domains[index] == "columns"],
            shared_reads=self._in_chunks(*self._reads(shared=True)),
            statements=[
                *self._in_chunks("mask = is_row & in_row"),
                *self._row_reads(),
                f"returned = tupled(function({arguments}))",
                *(f"y{at}_{chunk} = returned[{chunk * len(outputs) + at}]" for chunk in chunks for at in outputs),
                *itertools.chain(*map(self._writes, outputs)),
            ],
        )


class PersistentReduction:
    """`name` is as for a hand-written operator. It has no backward, and no CPU back end but the interpreter."""

    def __init__(
        self, name: str, function: JITFunction, domains: Sequence[Domain], features: Features | None = None,
        *, fp_fusion: bool = True,
    ) -> None:  # fmt: skip
        self._fp_fusion, self._features = fp_fusion, features or Features()
        self._function, self._domains, self._is_mixed = function, tuple(domains), "columns" in domains
        self._group = max((each for each in domains if isinstance(each, int)), default=1)
        self._operator, self._kernel = Handwritten(name, self._launch), functools.cache(self._build)

    @property
    def longest(self) -> int:
        """The most elements in a row that is not cut."""
        return tiling.LONGEST_WHOLE if self._is_mixed else tiling.LONGEST_KEPT

    def __call__(self, dtypes: Sequence[torch.dtype], rank: int, *inputs: Any) -> list[torch.Tensor]:
        """A row is the last `rank` axes. The first input has the whole shape. Others are tensors, numbers or None."""
        name, shape = self._operator.name, tuple(inputs[0].shape)
        if any(broadcast(shape, tuple(x.shape)) != shape for x in inputs if isinstance(x, torch.Tensor)):
            raise OperandError(f"{name}: every input must broadcast to the first one's shape, {shape}.")
        if not math.prod(shape):
            raise UnsupportedError(f"{name} takes no empty tensor, but the shape is {shape}.")
        leading, length = shape[:-rank], math.prod(shape[-rank:])
        if length > self.longest or length % self._group:
            limit = f"up to {self.longest} elements, in whole groups of {self._group}"
            raise UnsupportedError(f"{name} takes rows of {limit}, not of {length}.")
        shapes = {"elements": shape, "rows": (*leading, *[1] * rank), "columns": shape[-rank:]}
        outputs = [
            New((*leading, length // domain) if isinstance(domain, int) else shapes[domain], dtype)
            for domain, dtype in zip(self._domains, dtypes, strict=True)
        ]
        return self._operator(outputs, *inputs, rank)

    def fill(self, outputs: Sequence[torch.Tensor], rank: int, *inputs: Any) -> None:
        """As a call, with no checks of shapes. Sums of columns, and a row's groups, must be contiguous."""
        self._operator(outputs, *inputs, rank)

    def _build(self, spec: _Spec) -> JITFunction:
        name = f"{self._function.__name__.lstrip('_')}_{'mixed' if self._is_mixed else 'persistent'}"
        chunks = spec.form.chunks
        function = chunking.function_in_chunks(self._function, chunks) if chunks > 1 else self._function
        visible = {"function": function, **{helper.__name__: helper for helper in _HELPERS + _SHIFTING}}
        return emit.define(name, _Writer(spec, self._domains, self._features).render(name), visible)

    def _tile(
        self, tensors: Sequence[torch.Tensor], rank: int, length: int, form: RowForm, by_row: bool
    ) -> tuple[Tiling, int, int]:
        """As `tiling.tile_persistent` gives."""
        features, shape, chunks = self._features, tuple(tensors[0].shape), form.chunks
        streamed = sum(x.element_size() for x in tensors if x.ndim == len(shape) and tuple(x.shape) == shape)
        if features.cut:
            tile, stages, resident = tiling.tile_cut(length, streamed, by_row, self._is_mixed)
        elif chunks > 1:
            tile, stages, resident = tiling.tile_chunks(length, chunks, streamed, self._is_mixed, bool(form.shifted))
        else:
            sums = self._domains.count("columns")
            tile, stages, resident = tiling.tile_persistent(length, self._group, streamed, features.few_warps, sums)
        # A tile with idle lanes has fewer bytes in flight.
        is_sparse = features.few_warps and resident == 2 and chunks == 1 and 4 * length <= 3 * tile.block
        if self._is_mixed and (resident == 1 or is_sparse):
            buffered = sum(each.element_size() for each in tensors if each.ndim > rank and each.shape[-1] > 1) or 1
            room = properties.device(tensors[0].device).shared_memory or 0
            stages = max(stages, tiling.deep_stages(tile.rows * tile.block * chunks * buffered, room // resident))
        return tile, stages, resident

    def _shifted(self, rows: Rows, form: RowForm, inputs: Sequence[Any], tile: Tiling) -> RowForm:
        """The form with shifted rows, where that suits the function and the tile."""
        features, length = self._features, rows.along.sizes[0]
        read = [at not in features.tables for at, each in enumerate(inputs) if isinstance(each, torch.Tensor)]
        itemsizes = [inputs[0].element_size() * each for each in (*read, *[True] * (len(form.patterns) - len(read)))]
        new = forms.with_shifts(rows, form, itemsizes, 0)
        # Only a short row gains from a block that is twice as long.
        fits = features.cut or length <= tiling.LINE_LENGTH or length + new.slack <= tile.block * form.chunks
        sizes, strides = rows.across.sizes, rows.across.strides[0]
        in_step = not self._is_mixed or all(strides[at + 1] == strides[at] * sizes[at] for at in range(len(sizes) - 1))
        return new if new.shifted and self._group == 1 and fits and in_step else form

    def _launch(self, *values: Any) -> None:
        outputs, (*inputs, rank) = values[: len(self._domains)], values[len(self._domains) :]
        shape, device = tuple(inputs[0].shape), inputs[0].device
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        strides = [expanded_strides(View(tuple(each.shape), each.stride()), shape) for each in tensors]
        for domain, output in zip(self._domains, outputs, strict=True):
            across = (0,) * (len(shape) - rank) if domain == "columns" else output.stride()[: len(shape) - rank]
            strides.append(output.stride() if domain == "elements" else (*across, *[0] * rank))
        features, dims = self._features, tuple(range(len(shape) - rank, len(shape)))
        strides += [index_strides(shape, axes) for axes in features.indices]
        # A batch's rows must be consecutive.
        guide = contiguous_strides(shape) if features.batch_rank else _repeated(shape, strides[: len(tensors)], rank)
        rows = rows_of(shape, strides, dims, 0, by_index=True, across=guide)
        count, length = math.prod(rows.across.sizes), math.prod(rows.along.sizes)
        # With enough batches, a program sums whole columns by itself, and needs no second launch.
        batches, processors = math.prod(shape[: features.batch_rank]), planner.processors_of(device)
        is_final = features.cut and features.batch_rank > 0 and bool(batches * length >= 4 * processors * tiling.TILE)
        by_row = features.cut and (is_final or count == 1)
        is_chunked = features.chunked == "always" or (features.chunked == "unaligned" and length % 4 != 0)
        chunks = tiling.chunks_of(count, length, self._is_mixed) if is_chunked else 1
        form = RowForm(len(rows.along.sizes), forms.patterns_of(rows, True), False, 1, 64, False, chunks=chunks)
        tile, stages, resident = self._tile(tensors, rank, length, form, by_row)
        # Longer vectors for a narrower tensor would give it another layout than the first input's.
        form = forms.with_vectors(rows, form, [tensors[0].element_size()] * len(strides), tile, may_peel=False)
        if not (is_final or is_exporting()) and count * length >= tiling.LARGE:
            form = self._shifted(rows, form, inputs, tile)
            tile, stages, resident = self._tile(tensors, rank, length + form.slack, form, by_row)
        filled = tuple(chunk for chunk in range(bool(form.shifted), chunks - 1) if (chunk + 1) * tile.block <= length)
        form = form._replace(filled=filled, index_bits=planner.index_bits(rows, tile))
        numbers = forms.numbers_of(rows, form := pinned("the kernel's form", form))
        # Each block of the columns, in each batch, has `programs` programs.
        blocks = cdiv(length + form.slack, tile.block) if features.cut else 1
        numbers |= {"batches": batches} if features.batch_rank else {}
        programs, written, sums = cdiv(count // batches, tile.rows), list(outputs), {}
        if is_final:
            programs = 1
        elif self._is_mixed:
            programs = minimum(programs, maximum(resident * processors // (blocks * batches), 1))
            length, period = batches * length, form.period
            programs = select(programs > period, programs // period * period, period)
            sums = {at: each for at, each in enumerate(outputs) if self._domains[at] == "columns"}
            is_wide = any(each.dtype == torch.float64 for each in (*tensors, *outputs))
            for at, each in sums.items():
                written[at] = each.new_empty((programs, length), dtype=torch.float64 if is_wide else torch.float32)
        spec = _Spec(tuple(map(_parameter, inputs)), tuple(map(_parameter, written)), form, tuple(numbers))
        options = {"enable_fp_fusion": self._fp_fusion, **pdl.options(device)}
        arguments = *map(fp8_as_bytes, (*inputs, *written)), *numbers.values(), tile.rows, tile.block, stages
        asserting = {"sanitize_overflow": False} if features.tables else {}  # `debug` would check every sum too
        self._kernel(spec)[(programs * blocks * batches,)](*arguments, num_warps=tile.num_warps, **options, **asserting)
        if sums:
            partials, tile_shape = tuple(written[at] for at in sums), (_SUMMED_HEIGHT, _SUMMED_WIDTH)
            sum_columns[(cdiv(length, _SUMMED_WIDTH), len(sums))](
                tuple(sums.values()), partials, programs, length, *tile_shape, **options
            )

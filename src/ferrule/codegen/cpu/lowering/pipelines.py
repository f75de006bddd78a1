"""The Halide pipeline of each kind of kernel, and its built-in schedule. tile_loop.c handles threads and caches."""

from collections.abc import Callable, Mapping
from typing import Any

import halide as hl

from ferrule.codegen.cpu.kernel_specs import BLOCK, ROW_LANES, Combining, KernelSpec, named
from ferrule.codegen.cpu.lowering import formats
from ferrule.codegen.cpu.lowering.operations import evaluate
from ferrule.codegen.cpu.lowering.ports import Func, HalideParameters, define, values_of
from ferrule.codegen.cpu.lowering.reals import Expr
from ferrule.triton_api.graphs import Graph

# A scan restarts every block, so that rounding errors do not pile up along a row. Several blocks are interleaved.
_SCAN_BLOCK, _SCAN_CHAINS = 256, 8
# This many vectors of a row are combined with each other first. That does not depend on the accumulator, and often
# folds away the parts of a state that start as constants.
_GROUP = 2
# From this row length on, a group's vectors lie far apart, since memory serves several streams faster than one.
_STREAMED = 16384

State = list[Expr]
# Maps (x, y) to the values, by name, that the elementwise graph reads from earlier stages.
Earlier = Callable[[Expr, Expr], Mapping[str, Expr]]


class _Builder:
    def __init__(self, kernel: KernelSpec, vector: int) -> None:
        self.kernel, self.tile = kernel, HalideParameters(kernel)
        self.x, self.y = hl.Var("x"), hl.Var("y")
        self.vector, self.lanes = vector, vector * kernel.schedule.vectors
        self.is_builtin = not kernel.schedule.autoscheduler
        self.has_vectors = self.is_builtin and self.lanes > 0

    def _vectorize(self, stage: Any, variable: Any, lanes: int) -> None:
        if self.has_vectors:
            stage.vectorize(variable, lanes, hl.TailStrategy.GuardWithIf)

    def _rooted(self, func: Func) -> Func:
        return func.compute_root() if self.is_builtin else func

    def _transposed(self, image: Any) -> Func:
        """The tile of an input that is contiguous along y, transposed in registers one block at a time."""
        x, y, within_x, within_y = self.x, self.y, hl.Var("within_x"), hl.Var("within_y")
        loaded = define(hl.Func("loaded"), (x, y), [image[x, y]])
        turned = define(hl.Func("turned"), (x, y), values_of(loaded, x, y))
        staged = define(hl.Func("staged"), (x, y), values_of(turned, x, y)).compute_root()
        staged.tile(x, y, within_x, within_y, BLOCK, BLOCK, hl.TailStrategy.ShiftInwards)
        staged.reorder(within_x, within_y, y, x).vectorize(within_x).unroll(within_y)
        loaded.compute_at(staged, y).reorder_storage(y, x).vectorize(y).unroll(x)
        turned.compute_at(staged, y).vectorize(y).unroll(x)
        return staged

    def elementwise(self, graph: Graph, earlier: Earlier = lambda x, y: {}) -> None:
        tile, x, y, axis = self.tile, self.x, self.y, self.kernel.vector_axis
        ports, func = tile.written(graph.output_types()), hl.Func("elements")
        for port in self.kernel.ports:
            if port.pattern == (None, 1) and self.has_vectors and not axis:
                tile.sources[port.name] = self._transposed(tile.sources[port.name])
        known = dict(earlier(x, y))
        aliases = {port.name: port.alias for port in self.kernel.ports if port.alias}
        if aliases:  # Halide assumes no aliasing, so an aliased input is read from the output, in an update
            define(func, (x, y), [hl.undef(hl.UInt(8 * port.itemsize)) for port in ports])
            before = dict(zip((port.name for port in ports), values_of(func, x, y), strict=True))
            for node in graph.nodes:
                if node.operation == "input" and node.detail in aliases:
                    known[str(node.detail)] = formats.from_storage(before[aliases[str(node.detail)]], node.dtype)
        values = evaluate(graph, tile.reader(x, y, known))
        define(func, (x, y), [formats.to_storage(values[port.name]) for port in ports])
        tile.publish(func, ports, tile.width)
        if not self.has_vectors:
            return
        along, other = (y, x) if axis else (x, y)
        if aliases:
            self._vectorize(func.update().reorder(along, other), along, min(self.lanes, 2 * self.vector))
            return
        func.reorder(along, other)
        for lanes in dict.fromkeys((self.lanes, self.vector)):  # the last vector overlaps the one before it
            is_long = (tile.height if axis else tile.width) >= lanes
            func.specialize(is_long).vectorize(along, lanes, hl.TailStrategy.ShiftInwards)

    def _mapped(self, combining: Combining, x: Expr, y: Expr) -> State:
        read = self.tile.reader(x, y)
        if combining.map:
            return list(evaluate(combining.map, read).values())
        return [read(name, dtype) for name, dtype in combining.identity.output_types().items()]

    def _identity(self, combining: Combining) -> State:
        return list(evaluate(combining.identity, self.tile.reader(0, 0)).values())

    def _combined(self, combining: Combining, left: State, right: State) -> State:
        known = named("left", left) | named("right", right)
        return list(evaluate(combining.combine, self.tile.reader(0, 0, known)).values())

    def _fold_across(self, combining: Combining) -> State:
        """Reduces with vectors across the rows: each lane accumulates one row."""
        y, along = self.y, hl.RDom([hl.Range(0, self.tile.width)], "along")
        total = define(hl.Func("total"), (y,), self._identity(combining))
        fresh = self._mapped(combining, along.x, y)
        define(total, (y,), self._combined(combining, values_of(total, y), fresh), along.x)
        self._vectorize(self._rooted(total), y, self.vector)
        if self.has_vectors:
            self._vectorize(total.update().reorder(y, along.x), y, min(self.lanes, 2 * self.vector))
        return values_of(total, y)

    def _fold_along(self, combining: Combining) -> State:
        """Reduces with vectors along a row of at least ROW_LANES elements. The lanes then combine as a tree."""
        lane, y, width = hl.Var("lane"), self.y, self.tile.width
        running = define(hl.Func("running"), (lane, y), self._identity(combining))
        before, stride = values_of(running, lane, y), ROW_LANES * _GROUP
        steps = hl.RDom([hl.Range(0, width / stride)], "steps")
        is_long = width >= _STREAMED
        start, apart = steps.x * hl.select(is_long, 1, _GROUP), hl.select(is_long, width / stride, 1)
        group = [self._mapped(combining, (start + at * apart) * ROW_LANES + lane, y) for at in range(_GROUP)]
        while len(group) > 1:
            group = [self._combined(combining, *pair) for pair in zip(group[::2], group[1::2], strict=True)]
        define(running, (lane, y), self._combined(combining, before, group[0]), steps.x)
        # The tail goes one vector at a time. The last vector ends at the row's end, so its repeated lanes are masked.
        last = hl.RDom([hl.Range(0, (width % stride + ROW_LANES - 1) / ROW_LANES)], "last")
        wanted = width / stride * stride + last.x * ROW_LANES
        position = hl.min(wanted, width - ROW_LANES) + lane
        after = self._combined(combining, before, self._mapped(combining, position, y))
        define(running, (lane, y), [hl.select(position >= wanted, *pair) for pair in zip(after, before, strict=True)])

        levels, count = [running], ROW_LANES
        while count := count // 2:
            halves = values_of(levels[-1], lane, y), values_of(levels[-1], lane + count, y)
            levels.append(define(hl.Func(f"tree{count}"), (lane, y), self._combined(combining, *halves)))
        total = self._rooted(levels.pop())
        for depth, level in enumerate(levels if self.is_builtin else ()):
            level.compute_at(total, y).bound(lane, 0, ROW_LANES >> depth)
        if self.has_vectors:
            for stage in (*levels, running.update(0).reorder(lane, steps.x), running.update(1).reorder(lane, last.x)):
                stage.vectorize(lane)
        return values_of(total, 0, y)

    def reduction(self, combining: Combining) -> Earlier:
        tile, x, y = self.tile, self.x, self.y
        state = (self._fold_across if self.kernel.vector_axis else self._fold_along)(combining)
        values = named("merged", state)
        if combining.finalize:
            values = evaluate(combining.finalize, tile.reader(0, y, named("state", state)))
        if not values:  # the outputs do not depend on the rows' results
            return lambda x, y: {}
        finished = self._rooted(define(hl.Func("finished"), (y,), list(values.values())))
        self._vectorize(finished, y, self.vector)

        def results(x: Expr, y: Expr) -> dict[str, Expr]:
            return dict(zip(values, values_of(finished, y), strict=True))

        if ports := tile.written(values):
            stored = [formats.to_storage(results(x, y)[port.name]) for port in ports]
            tile.publish(rows := define(hl.Func("rows"), (x, y), stored), ports, 1)
            self._vectorize(rows, y, self.vector)
        return results

    def scan(self, combining: Combining) -> Earlier:
        x, y, width, across = self.x, self.y, self.tile.width, self.kernel.vector_axis
        blocks, chains = (width + _SCAN_BLOCK - 1) / _SCAN_BLOCK, 1 if across else _SCAN_CHAINS
        ranges = (0, hl.min(blocks, chains)), (1, hl.min(width, _SCAN_BLOCK) - 1), (0, (blocks + chains - 1) / chains)
        along = hl.RDom([hl.Range(*each) for each in ranges], "along")
        position = (along.z * chains + along.x) * _SCAN_BLOCK + along.y
        along.where(position < width)
        position = hl.unsafe_promise_clamped(position, 1, width - 1)
        local = define(hl.Func("local"), (x, y), self._mapped(combining, x, y))
        neighbours = values_of(local, position - 1, y), values_of(local, position, y)
        define(local, (position, y), self._combined(combining, *neighbours))

        block = hl.RDom([hl.Range(1, blocks - 1)], "block")
        carried = define(hl.Func("carried"), (x, y), self._identity(combining))
        ends = values_of(local, hl.clamp(block.x * _SCAN_BLOCK - 1, 0, width - 1), y)
        define(carried, (block.x, y), self._combined(combining, values_of(carried, block.x - 1, y), ends))
        for func, loops in ((local, (along.x, along.y, along.z)), (carried, (block.x,))):
            self._rooted(func)
            if across and self.has_vectors:
                self._vectorize(func.reorder_storage(y, x).reorder(y, x), y, self.lanes)
                self._vectorize(func.update().reorder(y, *loops), y, self.lanes)
        if self.has_vectors and not across:
            self._vectorize(local, x, self.lanes)
            local.update().unscheduled()

        def so_far(x: Expr, y: Expr) -> dict[str, Expr]:
            own = values_of(local, x, y)
            joined = self._combined(combining, values_of(carried, x / _SCAN_BLOCK, y), own)
            return named("reduced", [hl.select(x < _SCAN_BLOCK, *pair) for pair in zip(own, joined, strict=True)])

        return so_far


def build(kernel: KernelSpec, vector: int) -> tuple[Any, list[Any]]:
    """The pipeline and its inputs. `vector` is the SIMD width in floats. An autoscheduler gets it unscheduled."""
    builder, (elementwise, combining) = _Builder(kernel, vector), kernel.program
    earlier = [(builder.scan if combining.is_scan else builder.reduction)(combining)] if combining else []
    if elementwise:
        builder.elementwise(elementwise, *earlier)
    return hl.Pipeline(builder.tile.outputs), builder.tile.arguments()

"""A kernel's parameters in Halide: the size of its tile, and the buffers behind its ports."""

from collections.abc import Mapping
from typing import Any

import halide as hl

from ferrule.codegen.cpu.kernel_specs import KernelSpec, Port
from ferrule.codegen.cpu.lowering import formats
from ferrule.codegen.cpu.lowering.operations import Inputs
from ferrule.codegen.cpu.lowering.reals import Expr, Real, unsigned
from ferrule.triton_api.graphs import bits_of

Func = Any


class HalideParameters:
    """The entry point takes the width, the height, and then a buffer for each port that is no alias, in their order."""

    def __init__(self, kernel: KernelSpec) -> None:
        self.kernel, self.ports = kernel, {port.name: port for port in kernel.ports}
        self.width, self.height = hl.Param(hl.Int(32), "width"), hl.Param(hl.Int(32), "height")
        for extent, estimate in zip((self.width, self.height), kernel.schedule.estimates, strict=True):
            extent.set_estimate(estimate)
        self.images = {port.name: self._image(port) for port in kernel.ports if port.role != "write" and not port.alias}
        self.outputs: list[Func] = []
        # The Func to read for each input: its buffer, unless the schedule stages it.
        self.sources: dict[str, Any] = dict(self.images)

    def _describe(self, buffer: Any, pattern: tuple[int | None, ...], extents: tuple[Any, ...]) -> None:
        for axis, stride in enumerate(pattern):
            buffer.dim(axis).set_stride(hl.Expr(1) if stride == 1 else hl.Expr())
        for axis, extent in enumerate(extents):
            estimate = extent if isinstance(extent, int) else self.kernel.schedule.estimates[axis]
            buffer.dim(axis).set_bounds(0, extent).set_estimate(0, estimate)

    def _image(self, port: Port) -> Any:
        if port.role == "counter":  # its value at the tile's corner, and its two strides
            image = hl.ImageParam(hl.UInt(64), 2, port.name)
            self._describe(image, (1, None), (3, 1))
            return image
        image = hl.ImageParam(hl.UInt(8 * port.itemsize), 2, port.name)
        x, y = port.pattern
        self._describe(image, port.pattern, (1 if x == 0 else self.width, 1 if y == 0 else self.height))
        return image

    def reader(self, x: Expr, y: Expr, known: Mapping[str, Expr] | None = None) -> Inputs:
        """A function that reads each input at (x, y)."""

        def read(name: str, dtype: str) -> Expr:
            if known and name in known:
                return known[name]
            port, source = self.ports[name], self.sources[name]
            if port.role == "counter":
                kind = hl.UInt(bits_of(dtype))
                start, along, across = (hl.cast(kind, source[at, 0]) for at in range(3))
                along = along if port.pattern[0] is None else port.pattern[0]
                return start + hl.cast(kind, x) * along + hl.cast(kind, y) * across
            stored = source[0 if port.pattern[0] == 0 else x, 0 if port.pattern[1] == 0 else y]
            return formats.from_storage(hl.cast(hl.UInt(8 * port.itemsize), stored), dtype)

        return read

    def written(self, names: Any) -> list[Port]:
        return [port for port in self.kernel.ports if port.role == "write" and port.name in names]

    def publish(self, func: Func, ports: list[Port], width: Any) -> None:
        """Makes `func` an output that writes these ports, which must come after the ports of earlier outputs."""
        for buffer, port in zip(func.output_buffers(), ports, strict=True):
            self._describe(buffer, port.pattern, (width, self.height) if port is ports[0] else ())  # the rest match it
        self.outputs.append(func)

    def arguments(self) -> list[Any]:
        return [self.width, self.height, *self.images.values()]


def define(func: Func, coords: tuple[Any, ...], values: list[Expr], over: Any = None) -> Func:
    """A definition, or an update that reads all its old values before it writes any.

    An update runs for each step of the variable `over`, even if its values do not depend on that.
    """
    if func.defined():
        # Halide 21 misses a dependency between tuple elements inside an intrinsic, such as strict arithmetic, and would
        # store them one by one. It does see this read, and only LLVM can tell that the read is never selected.
        never, first = Real.from_bits(unsigned(32, 0)) > 1, values_of(func, *coords)[0]
        values = [values[0], *(hl.select(never, hl.cast(each.type(), first), each) for each in values[1:])]
        if over is not None:
            values[0] = hl.select(never, hl.cast(values[0].type(), over), values[0])
    func[coords] = tuple(values) if len(values) > 1 else values[0]
    return func


def values_of(func: Func, *coords: Any) -> list[Expr]:
    reference = func[coords]
    return [hl.Expr(reference[at]) for at in range(func.outputs())] if func.outputs() > 1 else [hl.Expr(reference)]

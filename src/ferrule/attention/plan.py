"""A planned batch, which can be run on any tensors that suit it."""

import itertools
from typing import Any

import torch

from ferrule.attention import launches, operands, tiling, tracing
from ferrule.attention.choice import choose
from ferrule.attention.layout import Request
from ferrule.attention.operands import Style
from ferrule.attention.plain import attend_plainly
from ferrule.attention.table import Frame
from ferrule.errors import ArgumentError
from ferrule.hardware import properties
from ferrule.launch import plans, signature
from ferrule.launch.layers import Table, native

_NAMES = ("q", "q_rest", "k", "v", "scale", "rest_scale", "out_scale", "style", "out", "lse")
_KINDS = bytes(signature.CONSTEXPR if name == "style" else signature.INFERRED for name in _NAMES)
_SLOTS: tuple[plans.Slot, ...] = tuple(False if name == "style" else None for name in _NAMES)
_POSITIONS = {name: place for place, name in enumerate(_NAMES)}


class Plan(Table):
    """Recipes by the layouts of `run`'s tensors, as for a generated operator. Only each layout's first call is checked.

    `native.run_operands` takes the operands in the order of `_NAMES`, and gives the output and the LSE.
    `wrapper` is the number by which traced graphs know the plan's owner.
    """

    def __init__(
        self, wrapper: int, request: Request, frame: Frame, backend: str, held: launches.Held, graphs: bool
    ) -> None:
        super().__init__(None, _NAMES, _POSITIONS, _KINDS, (None,) * len(_NAMES), len(_NAMES) - 2, ())
        self.problem, self.batch, self.frame, self.device = request.problem, request.batch, frame, held[1].device
        self.key_alignment()
        self.ignore_gradients()
        self._wrapper, self._workspace = wrapper, held[0]
        self._launcher = _Launcher(request, frame, backend, held, graphs)

    @staticmethod
    def fingerprint(value: Any) -> None:
        """What the extension cannot read gets no recipe."""

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        q, q_rest, k, v, _, rest_scale, _, options, out, lse = args
        problem, device, style = self.problem, self.device, Style(*options)
        if torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack():  # torch.export, without Dynamo
            return tracing.record(self._wrapper, problem, args[:4], out, lse, args[4:7], style)
        operands.check_queries(problem, q, q_rest, self.batch.queries, self._launcher.graphs, device)
        views = operands.cache_views(problem, k, v)
        operands.check_cache(problem, views, self.batch.pages_needed, device)
        operands.check_results(problem, out, lse, len(q), style, device)

        models, allocators = [], []
        shapes, dtypes = operands.result_shapes(problem, len(q), style), (problem.out_dtype, torch.float32)
        for given, shape, dtype in zip((out, lse), shapes, dtypes, strict=True):
            models.append(torch.empty(shape, device="meta") if given is None else given)
            allocate, conditions = plans.allocator(shape, models[-1].stride(), dtype, device)
            allocators.append(allocate if given is None else None)
        if not style.wants_lse:  # The kernels take any pointer to floats then, so that they need no second binary.
            allocators[1] = itertools.repeat(self._workspace).__next__
        launch = self._launcher.launch_for((q, q_rest, k, v), views, models, style, rest_scale)
        recipe = plans.Recipe(launch, (None,) * (len(_NAMES) - 1), (), _SLOTS, tuple(allocators), tuple(conditions))
        self.remember(key, native.Entry(recipe, ()))
        return native.run_recipe(recipe, args)


class _Launcher:
    """Apart from the plan, whose recipes refer to it: a cycle would keep the table until a garbage collection."""

    def __init__(self, request: Request, frame: Frame, backend: str, held: launches.Held, graphs: bool) -> None:
        self.problem, self.batch, self.frame, self.graphs = request.problem, request.batch, frame, graphs
        self._asked, self._held, self._device = backend, held, properties.device(held[1])

    def launch_for(
        self, inputs: tuple[Any, ...], views: tuple[Any, Any], results: list[Any], style: Style, rest_scale: Any
    ) -> launches.Launch:
        if self.frame.backend == "torch":
            return self._plain(style)
        q, q_rest, k, v = inputs
        if any(part is not None and part.stride(2) != 1 for part in (q, q_rest)):
            dense = self.launch_for((_dense(q), _dense(q_rest), k, v), views, results, style, rest_scale)
            return lambda q, q_rest, *others: dense(_dense(q), _dense(q_rest), *others)
        geometry = launches.Geometry(q, q_rest, *views, results[0], k.stride(1) if v is None else None)
        lse_strides = results[1].stride()[:: -1 if style.heads_first_lse else 1] if style.wants_lse else None
        backend = self.frame.backend
        if backend == "hopper" and (oddity := _oddity(inputs, geometry, rest_scale)):
            # The portable kernel can follow a plan that was made for Hopper's.
            backend = choose(self.problem, 128, self._device, self.graphs, oddity, backend=self._asked)
        facts = self.problem, self.frame, self._held, geometry, lse_strides, style, self._device
        return launches.prepare(backend, *facts)

    def _plain(self, style: Style) -> launches.Launch:
        if style.pdl:
            raise ArgumentError("enable_pdl is True, but the back end 'torch' has no such launches. Leave it at None.")
        problem, batch, alone = self.problem, self.batch, self.frame.load == tiling.UNTUNED
        lse_scale = 1.0 if style.natural_lse else launches.LOG2_E

        def launch(
            q: Any, q_rest: Any, k: Any, v: Any, scale: float, rest: Any, out_scale: float, out: Any, lse: Any
        ) -> None:
            lse = None if not style.wants_lse else lse.T if style.heads_first_lse else lse
            tensors = q, q_rest, *operands.cache_views(problem, k, v), out, lse
            attend_plainly(problem, batch, alone, tensors, (scale, rest or 1.0, out_scale, lse_scale))

        return launch


def _oddity(inputs: tuple[Any, ...], geometry: launches.Geometry, rest_scale: Any) -> str:
    """What keeps Hopper's kernel from these arguments."""
    if rest_scale is not None:
        return "ckv_scale and kpe_scale must be equal"
    if geometry.unit == 1 or any(each is not None and each.data_ptr() % 16 for each in inputs):
        return "each head of each tensor must start at a multiple of 16 bytes"
    return ""


def _dense(x: Any) -> Any:
    return x if x is None else x.new_empty(x.shape).copy_(x.detach())

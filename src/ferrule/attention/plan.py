"""A planned batch, as an operator that can be run on any tensors that suit it."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from ferrule.attention import custom_op, custom_variant, kernel_arguments, kernel_configs, tensor_checks
from ferrule.attention.backend_choice import choose
from ferrule.attention.batch import Batch
from ferrule.attention.kernel_arguments import Launches, Operands
from ferrule.attention.plan_sizing import Request, workspace_bytes
from ferrule.attention.plan_table import Frame, pages_at
from ferrule.attention.problem import OWNER
from ferrule.attention.tensor_checks import Style
from ferrule.attention.torch_backend import attend_in_torch
from ferrule.attention.variants import LOG2_E
from ferrule.errors import ArgumentError
from ferrule.hardware import properties
from ferrule.launch import signature
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.definition import Definition, Planning
from ferrule.op.inference import Inferred, New
from ferrule.symbolic.trace import Inexpressible, active
from ferrule.triton_api import OutOfResources

Held = tuple[Any, torch.Tensor | None]  # the workspace and the packed mask

_NAMES = (
    *("q", "q_pe", "the cache", "the cache of values", "scale", "rest_scale", "out_scale", "the plan's table"),
    *("sinks", *custom_variant.ARGUMENT_NAMES, "style", "out", "lse"),
)
_KINDS = bytes(signature.CONSTEXPR if name == "style" else signature.INFERRED for name in _NAMES)
_TABLE, _SINKS, _STYLE, _OUT = map(_NAMES.index, ("the plan's table", "sinks", "style", "out"))


@dataclass
class Run(Inferred):
    style: Style
    views: tuple[torch.Tensor, torch.Tensor]  # of the keys and the values


class BatchPlan(Definition[Run]):
    """`native.run_operands` takes the operands in the order of `_NAMES`, and gives the output and perhaps the LSE.

    `wrapper` is the number by which traced graphs know the plan's owner. In an export, `held` has no workspace.
    A later batch with the same launches takes it over, and with it the launch plans: see `serves`.
    """

    name = OWNER

    def __init__(
        self, wrapper: int, request: Request, frame: Frame, backend: str, held: Held, device: torch.device, graphs: bool
    ) -> None:
        super().__init__(_NAMES, {}, _KINDS, (None,) * len(_NAMES), _OUT)
        self.key_alignment()
        self.request, self.problem, self.frame = request, request.problem, frame
        self.held_tensors, self.device = held, device
        self._wrapper, self._asked, self._graphs = wrapper, backend, graphs
        self._too_large = ""  # why Hopper's kernel does not fit the GPU
        self._fewest_pages = math.inf  # of any cache that a launch plan was made for

    def over(self, table: torch.Tensor, mask: torch.Tensor | None = None) -> "BatchPlan":
        """For an export, whose function is passed these tensors."""
        return BatchPlan(self._wrapper, self.request, self.frame, self._asked, (None, mask), table.device, self._graphs)

    def serves(self, request: Request) -> bool:
        """Whether the checks that the launch plans have passed hold for a batch with the same frame and queries."""
        fits = request.batch.pages_needed <= self._fewest_pages
        return fits and request.batch.mask is self.held_tensors[1] and self.frame.backend != "torch"

    @property
    def batch(self) -> Batch:
        return self.request.batch

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if custom_op.RUN.needs_dispatcher(args):
            tensor_checks.tensor("q", args[0], 3)
            style, (out, lse) = Style(*args[_STYLE]), args[_OUT:]
            scales, more = args[4:_TABLE], args[_SINKS:_STYLE]
            results = custom_op.call(self._wrapper, self.problem, args[:4], out, lse, scales, style, more)
            return results if style.wants_lse else results[0]
        try:
            return super().resolve(key, args, kwargs)
        except OutOfResources as error:
            if self.frame.backend != "hopper" or self._too_large:
                raise
            self._too_large = f"its binary needs {error.required} of {error.name}, where the limit is {error.limit}"
        return super().resolve(key, args, kwargs)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return args if Style(*args[_STYLE]).wants_lse else args[:-1]

    def infer(self, values: tuple[Any, ...]) -> Run:
        (q, q_rest, k, v), (out, lse) = values[:4], (*values, None)[_OUT : _OUT + 2]
        problem, device, style = self.problem, self.device, Style(*values[_STYLE])
        tensor_checks.check_queries(problem, q, q_rest, self.batch.queries, self._graphs, device)
        views = tensor_checks.cache_views(problem, k, v)
        tensor_checks.check_cache(problem, views, self.batch.pages_needed, device)
        tensor_checks.check_results(problem, out, lse, q.shape[0], style, device)
        tensor_checks.check_sinks(problem, values[_SINKS], device)
        custom_variant.check_arguments(problem.variant, values[_SINKS + 1 : _STYLE], device)
        if not active():
            self._fewest_pages = min(self._fewest_pages, *map(len, views))
        outputs = map(New, tensor_checks.result_shapes(problem, q.shape[0], style), (problem.out_dtype, torch.float32))
        return Run(OWNER, _NAMES[: len(values)], values, device, list(outputs)[: len(values) - _OUT], style, views)

    def aliasable(self, call: Run, output: int) -> Collection[int]:
        """`out` may be the queries, row for row."""
        queries = enumerate(call.inputs[:2] if output == 0 else ())
        return [at for at, each in queries if each is not None and tuple(each.shape) == call.outputs[0].shape]

    def generalizes(self, call: Run) -> bool:
        return False  # the sizes are the batch's

    def fallback_plans(self, call: Run) -> list[list[Planning]]:
        def refuse(plan: LaunchPlan, operands: list[Value]) -> None:
            raise Inexpressible("attention is exported only for the strides and the alignment of its examples")

        return [[refuse]]

    def plan(self, call: Run, shrink: int, plan: LaunchPlan, operands: list[Value]) -> None:
        if self.frame.backend == "torch":
            return self._plan_in_torch(call.style, plan, operands)
        q, q_rest, k, v, _, rest_scale = call.values[:6]
        q, operands[0] = kernel_arguments.with_dense_heads(plan, q, operands[0])
        q_rest, operands[1] = kernel_arguments.with_dense_heads(plan, q_rest, operands[1])
        out, *lse = (new if given is None else given for given, new in zip(call.given, call.outputs, strict=True))
        geometry = kernel_arguments.Geometry(q, q_rest, *call.views, out, k.stride(1) if v is None else None)
        lse_strides = kernel_arguments.strides_of(lse[0])[:: -1 if call.style.heads_first_lse else 1] if lse else None
        backend, device = self.frame.backend, properties.device(self.device)
        if backend == "hopper" and (
            refusal := self._too_large or kernel_arguments.hopper_refusal((q, q_rest, k, v), geometry, rest_scale)
        ):
            # The portable kernel can follow a plan that was made for Hopper's.
            backend = choose(self.problem, 128, device, self._graphs, refusal, backend=self._asked)
        workspace, mask = self.held_tensors
        if workspace is None:
            floats = workspace_bytes(self.problem, self.frame) // 4 + 1
            workspace = plan.allocate((floats,), (1,), torch.float32, self.device)
        results = (*operands[_OUT:], workspace)[:2]
        sinks = None if call.values[_SINKS] is None else operands[_SINKS]
        passed = Operands(*operands[:_TABLE], *results, workspace, operands[_TABLE], mask, sinks)  # type: ignore[call-arg]
        variant_args = tuple(operands[at] for at in range(_SINKS + 1, _STYLE) if call.values[at] is not None)
        launches = Launches(backend, self.problem, self.frame, geometry, lse_strides, call.style, device, variant_args)
        return kernel_arguments.add_launches(plan, passed, launches)

    def _plan_in_torch(self, style: Style, plan: LaunchPlan, operands: list[Value]) -> None:
        if style.pdl:
            raise ArgumentError("enable_pdl is True, but the back end 'torch' has no such launches. Leave it at None.")
        if active():
            raise Inexpressible("attention's back end 'torch' has no kernel. Make the wrapper with backend='triton'")
        run = functools.partial(_run_in_torch, self.request, self.frame, style)
        plan.call(run, *operands[: _SINKS + 1], *operands[_OUT:])


def _run_in_torch(request: Request, frame: Frame, style: Style, *operands: Any) -> None:
    q, q_rest, k, v, scale, rest_scale, out_scale, table, sinks, out, *results = operands
    lse: Any = None if not results else results[0].T if style.heads_first_lse else results[0]
    tensors = q, q_rest, *tensor_checks.cache_views(request.problem, k, v), out, lse
    scales = scale, rest_scale or 1.0, out_scale, 1.0 if style.natural_lse else LOG2_E.value
    page_ids, alone = table[pages_at(request.problem, frame) :], frame.load == kernel_configs.UNTUNED
    attend_in_torch(request.problem, request.batch, page_ids, alone, tensors, scales, sinks)

"""What the wrappers share: the workspace, the latest plan, and the way from `run` to it."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.attention import custom_op, tensor_checks
from ferrule.attention.backend_choice import choose, read_backend
from ferrule.attention.cuda_graphs import GraphState
from ferrule.attention.plan import BatchPlan
from ferrule.attention.plan_sizing import Request, lay_out, workspace_bytes
from ferrule.attention.plan_table import Frame, write_table
from ferrule.attention.problem import Problem, positive, read_layout, read_window, refuse_unsupported
from ferrule.attention.tensor_checks import Style
from ferrule.backends.dispatcher import Explanation
from ferrule.errors import ArgumentError, OperandError
from ferrule.hardware import properties
from ferrule.launch.layers import native
from ferrule.op.torch_states import untraced

_Options = ParamSpec("_Options")
_Wrapper = TypeVar("_Wrapper", bound="Wrapper")
_PLAIN, _WITH_LSE = tuple(Style(False)), tuple(Style(True))
_RECENT_PLANS = 16
# Of the scores, of their positional part if that differs, and of the output.
Scales = tuple[float, float | None, float]


class PlanArguments(NamedTuple):
    """The arguments of `plan`, checked."""

    request: Request
    copied: dict[str, Any]  # what graph mode copies into the caller's buffers
    non_blocking: bool = True
    declared: Any = None  # what `run` holds its own arguments to


def _as_floats(buffer: Any) -> torch.Tensor:
    workspace = tensor_checks.tensor("float_workspace_buffer", buffer)
    if not workspace.is_contiguous() or workspace.device.type not in ("cpu", "cuda"):
        raise OperandError("float_workspace_buffer must be contiguous, and on the CPU or a GPU.")
    skipped = -workspace.data_ptr() % 16
    if workspace.nbytes < skipped + 4:
        return torch.empty(0, dtype=torch.float32, device=workspace.device)
    aligned = workspace.detach().view(-1).view(torch.uint8)[skipped:]
    return aligned[: len(aligned) // 4 * 4].view(torch.float32)


def _require_window(problem: Problem, window_left: Any) -> None:
    if read_window(window_left) != problem.window:
        raise ArgumentError(f"window_left is {window_left}, but the plan has {problem.window}.")


class Wrapper:
    run: Callable[..., Any]
    _one_binary = False  # see `lay_out`

    def __init__(
        self, workspace: Any, kv_layout: Any, backend: Any, buffers: dict[str, tuple[str, Any]] | None
    ) -> None:
        self._workspace, self._layout, self._backend_name = (
            _as_floats(workspace),
            read_layout(kv_layout),
            read_backend(backend),
        )
        self.device = self._workspace.device
        self._on_gpu = self.device.type == "cuda"
        self._graphs = None if buffers is None else GraphState(buffers, self.device)
        self._plan: BatchPlan | None = None
        self._table: Any = None
        self._recent_plans: dict[Any, BatchPlan] = {}  # by all that their launches depend on
        self._problem: Problem | None = None  # apart from the plan, so that a traced `run` depends on no batch
        self._captured: dict[int, Any] = {}  # the tables and masks that CUDA graphs read, kept past later plans
        self._declared: Any = None
        self._usual_scales: Scales = 1.0, None, 1.0
        self._number = custom_op.register(self)

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._graphs is not None

    @property
    def resolved_backend(self) -> str:
        """The back end of the latest plan."""
        return self._planned().frame.backend

    @property
    def plan_tensors(self) -> tuple[torch.Tensor, ...]:
        """The latest plan's table, and its mask if it has one. An exported `run` takes them as parameters."""
        return tuple(each for each in (self._table, self._planned().held_tensors[1]) if each is not None)

    def _over(self, plan_tensors: Sequence[torch.Tensor]) -> "Wrapper":
        """For an export: a copy with the same plan, in these tensors."""
        other = copy.copy(self)
        other._plan, other._table, other._graphs = self._planned().over(*plan_tensors), plan_tensors[0], None
        return other

    def explain(self) -> Explanation:
        """Why the latest plan has its back end, and not another."""
        plan = self._planned()
        rows = plan.frame.machine.rows if plan.frame.backend != "hopper" else 128
        found: Explanation = choose.explain(
            plan.problem, rows, properties.device(self.device), self.is_cuda_graph_enabled, backend=self._backend_name
        )
        return found

    def run_return_lse(self, *args: Any, **options: Any) -> Any:
        return self.run(*args, return_lse=True, **options)

    def reset_workspace_buffer(self, float_workspace_buffer: torch.Tensor, int_workspace_buffer: Any = None) -> None:
        """Takes another workspace, and drops the plan. ferrule needs no buffer of integers."""
        workspace = _as_floats(float_workspace_buffer)
        if self._graphs or workspace.device != self.device:
            raise ArgumentError("A workspace cannot be replaced with use_cuda_graph, or by one on another device.")
        self._workspace, self._plan, self._problem = workspace, None, None
        self._recent_plans = {}

    def _planned(self) -> BatchPlan:
        if self._plan is None:
            raise ArgumentError(f"{type(self).__name__} has no plan. Call plan() first.")
        return self._plan

    def _workspace_size(self, request: Request) -> tuple[int, int]:
        if self._graphs:
            frame, _ = self._graphs.frame_for(request, self._backend_name, math.inf)
        else:
            frame, _ = lay_out(request, self._backend_name, self.device, math.inf, False, self._one_binary)
        return workspace_bytes(request.problem, frame), 0

    def _adopt(self, arguments: PlanArguments) -> None:
        request, copied, non_blocking, declared = arguments
        room = self._workspace.nbytes
        if self._graphs:
            request, frame, table = self._graphs.adopt(request, self._backend_name, room, copied)
        else:
            frame, schedule = lay_out(request, self._backend_name, self.device, room, False, self._one_binary)
            if (needed := workspace_bytes(request.problem, frame)) > room:
                raise ArgumentError(
                    f"With a fixed or batch-invariant split, this plan needs {needed} bytes of float_workspace_buffer, "
                    f"which has {room}. Pass a larger one, or a larger fixed_split_size."
                )
            table = write_table(request.problem, request.batch, schedule, frame, self.device)
        self._install(request, frame, table, declared)
        if not non_blocking and self._on_gpu:
            torch.cuda.current_stream(self.device).synchronize()

    def _install(self, request: Request, frame: Frame, table: torch.Tensor, declared: Any = None) -> None:
        key = request.problem, request.batch.queries, frame._replace(pages=0)
        if (plan := self._recent_plans.pop(key, None)) and plan.serves(request):
            plan.request, plan.frame = request, frame
        else:
            held = self._workspace, request.batch.mask
            plan = BatchPlan(
                self._number, request, frame, self._backend_name, held, self.device, self._graphs is not None
            )
        if request.batch.mask is None or self._graphs:
            self._recent_plans[key] = plan
        if len(self._recent_plans) > _RECENT_PLANS:
            del self._recent_plans[next(iter(self._recent_plans))]
        self._plan, self._table = plan, table
        self._problem, self._declared = request.problem, declared
        self._usual_scales = request.problem.sm_scale, None, 1.0

    def _scales(self, q_scale: Any, k_scale: Any, v_scale: Any) -> Scales:
        if q_scale is None and k_scale is None and v_scale is None:
            return self._usual_scales
        scale = self._usual_scales[0] * positive("q_scale", q_scale, 1.0) * positive("k_scale", k_scale, 1.0)
        return scale, None, positive("v_scale", v_scale, 1.0)

    def _style(
        self, wants_lse: bool, pdl: Any, window_left: Any, others: dict[str, Any], base: Any = "log2", axes: Any = "NH"
    ) -> tuple[Any, ...]:
        if others:
            refuse_unsupported(**others)
        if window_left is not None and (problem := self._problem) and window_left != problem.window:
            _require_window(problem, window_left)
        if pdl is None and base == "log2" and axes == "NH":
            return _WITH_LSE if wants_lse else _PLAIN
        return bool(wants_lse), *tensor_checks.read_lse_form(base, axes), pdl if pdl is None else bool(pdl)

    def _run(
        self,
        q: Any,
        q_rest: Any,
        k: Any,
        v: Any,
        out: Any = None,
        lse: Any = None,
        scales: Scales | None = None,
        style: tuple[Any, ...] = _PLAIN,
        more: tuple[Any, ...] = custom_op.NO_MORE,
    ) -> tuple[torch.Tensor, Any]:
        """A `run` with the usual options comes straight here, since each Python call adds to its host time.

        `more` has the sinks, and then the variant's arguments.
        """
        scale, rest_scale, out_scale = scales = scales or self._usual_scales
        if is_dynamo_compiling():
            problem = self._problem or self._planned().problem
            return custom_op.call(self._number, problem, (q, q_rest, k, v), out, lse, scales, Style(*style), more)
        plan = self._plan or self._planned()
        results = native.run_operands(
            plan, q, q_rest, k, v, scale, rest_scale, out_scale, self._table, *more, style, out, lse
        )
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            self._note_capture(plan, q, k, v)
        return results if style[0] else (results, None)

    def _note_capture(self, plan: BatchPlan, q: Any, k: Any, v: Any) -> None:
        if graphs := self._graphs:
            graphs.captured_queries = min(graphs.captured_queries, len(q))
            graphs.captured_cache = min(graphs.captured_cache, *map(len, tensor_checks.cache_views(plan.problem, k, v)))
        else:
            self._captured[id(self._table)] = self._table, plan.held_tensors


def plan_methods(
    read: Callable[Concatenate[_Wrapper, _Options], PlanArguments],
) -> tuple[Callable[Concatenate[_Wrapper, _Options], None], Callable[Concatenate[_Wrapper, _Options], tuple[int, int]]]:
    """`plan` and `workspace_size`, which both take the arguments of `read`."""

    def plan(self: _Wrapper, /, *args: _Options.args, **kwargs: _Options.kwargs) -> None:
        """Checks a batch and schedules it, for any number of runs."""
        self._adopt(read(self, *args, **kwargs))

    def workspace_size(self: _Wrapper, /, *args: _Options.args, **kwargs: _Options.kwargs) -> tuple[int, int]:
        """The bytes of float workspace with which this plan is split freely, and 0 for those of integers."""
        return self._workspace_size(read(self, *args, **kwargs).request)

    read.__qualname__ = read.__qualname__.replace("_read", "plan")  # for Python's errors about missing arguments
    for method in (plan, workspace_size):
        vars(method)["__wrapped__"] = read  # for help() and inspect.signature
    return untraced(plan), untraced(workspace_size)

"""The launches of `attention.paged`. They follow from the tensors' sizes alone, so they hold for any lengths."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from ferrule.attention import device_schedule, kernel_arguments, kernel_configs, schedule, tensor_checks, variants
from ferrule.attention.backend_choice import choose
from ferrule.attention.batch import from_block_table
from ferrule.attention.block_table_checks import OPTIONS, OUT, SCALE, VARIANT_ARGS, Inputs, PagedCall
from ferrule.attention.kernel_arguments import Geometry, Launches, Operands
from ferrule.attention.kernel_groups import Paging
from ferrule.attention.online_softmax import FP_FUSION
from ferrule.attention.plan_sizing import NEVER, workspace_bytes
from ferrule.attention.plan_table import Frame, pages_at, upload_words
from ferrule.attention.problem import Problem
from ferrule.attention.tensor_checks import Style
from ferrule.attention.torch_backend import attend_in_torch
from ferrule.attention.variants import LOG2_E
from ferrule.errors import ArgumentError
from ferrule.hardware import properties
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.inference import New
from ferrule.op.recording import is_exporting
from ferrule.settings import current
from ferrule.symbolic.symbols import is_symbol, maximum, minimum, select, typical_value
from ferrule.triton_api.host_math import cdiv

# Up to this many requests, each program of a decoding step finds its own work item, which saves a launch. The smaller
# block needs no reduction across warps. Larger tiles use wgmma, which ptxas serializes in a kernel with an assertion.
_REQUEST_BLOCKS, _MOST_UNSCHEDULED_ROWS = (32, 256), 32
_CHECKERS = 1024  # the programs that check a few long requests


class _Requests(NamedTuple):
    """A block table, with its lengths and `q_indptr` as values of the plan. Sizes may be symbols."""

    block_table: Value
    kv_lens: Value
    q_indptr: Value | None
    count: Any
    queries: Any  # of each request, or with `q_indptr` of all
    width: Any
    row_stride: Any
    pages: Any  # of the cache


def _typical_rows(problem: Problem, requests: _Requests) -> int:
    """With `q_indptr`, one request may have nearly all queries. Too small a tile costs more than too large a one."""
    if requests.q_indptr is None:
        rows = requests.queries * problem.group
    else:
        rows = NEVER if current().batch_invariant else (requests.queries - requests.count + 1) * problem.group
    return next((size for size in (16, 32, 64) if rows <= size), 128)


def _frame(
    problem: Problem, requests: _Requests, backend: str, machine: schedule.Machine, may_split: bool
) -> tuple[Frame, Paging, Any]:
    """A frame with room for any lengths, the kernels' `Paging`, and the number of tiles.

    The table's section for multi-item scoring has one word, in which the schedule counts its work items.
    """
    rows, capacity = requests.queries * problem.group, requests.width * problem.page_size
    if requests.q_indptr is None:
        tiles, tile_rows = requests.count * cdiv(rows, machine.rows), int(minimum(rows, machine.rows))
    else:
        tiles, tile_rows = rows // machine.rows + requests.count + 1, machine.rows
    longest = capacity
    if problem.window >= 0 and requests.q_indptr is None:
        longest = minimum(capacity, problem.window + 1)
    elif problem.window >= 0 and problem.mask == "causal":
        longest = minimum(capacity, problem.window + 1 + cdiv(tile_rows - 1, problem.group))
    shortest = schedule.shortest_split(tile_rows) if may_split and not current().batch_invariant else NEVER
    extras = minimum(tiles * maximum(cdiv(longest, shortest) - 1, 0), schedule.most_splits(problem, machine))
    merges = minimum(tiles, extras)
    many_parts = tile_rows <= _MOST_UNSCHEDULED_ROWS or bool(extras > 8 * tiles)
    sizes = tiles + extras, merges, merges + extras, 1, 0
    # The host never learns the lengths, so a tuning could not tell for which ones its winner holds.
    frame = Frame(backend, machine, tile_rows, None, *sizes, kernel_configs.UNTUNED, many_parts)
    batch = requests.count, requests.queries, requests.row_stride, capacity, requests.pages
    return frame, Paging(*batch, problem.kv_heads / machine.width, shortest, extras, frame.merges_at, merges), tiles


def _write_constants(words: np.ndarray, table: torch.Tensor, start: int) -> None:
    table[start : start + len(words)] = upload_words(words, table.device)


def _add_pass(
    plan: LaunchPlan, call: PagedCall, requests: _Requests, operands: Operands, launches: Launches, refusal: str
) -> None:
    """Schedules the requests, attends and merges. `launches` and `operands` lack what follows from the schedule."""
    problem, device = launches.problem, launches.device
    typical = _typical_rows(problem, requests)
    backend = choose(problem, typical, device, True, refusal, backend=call.backend)
    machine = kernel_configs.machine_for(backend, problem, typical, device)
    # An export serves only calls that are planned like an example, so its plan must change at few batch sizes.
    if requests.q_indptr is None and not is_exporting() and requests.count > 0:
        machine = kernel_configs.filled(problem, requests.count, machine, device)
    frame, paging, tiles = _frame(problem, requests, backend, machine, call.may_split)
    table = plan.allocate((pages_at(problem, frame),), (1,), torch.int32, call.device)
    partials = plan.allocate((workspace_bytes(problem, frame) // 4 + 1,), (1,), torch.float32, call.device)
    variant = variants.variant_of(problem)
    if len(variant.constants):
        plan.call(functools.partial(_write_constants, variant.constants), table, frame.constants_at)

    request_block = 0
    is_small = requests.q_indptr is None and machine.rows <= _MOST_UNSCHEDULED_ROWS and not current().batch_invariant
    if is_small and tiles == requests.count:
        request_block = next((size for size in _REQUEST_BLOCKS if requests.count <= size), 0)
    if request_block and kernel_configs.is_crowded(problem, requests.count, machine, device):
        # The kernel for the smaller block takes too many registers for a fourth program.
        frame, request_block = frame._replace(load=kernel_configs.CROWDED), _REQUEST_BLOCKS[-1]
    if not request_block:
        overlap, mods = kernel_arguments.pdl_options(launches.style, device), variant.kernel_arguments()
        chunks = cdiv(requests.width, int(device_schedule.CHECKED_PAGES.value))
        lanes = maximum(minimum(chunks, _CHECKERS // maximum(requests.count, 1)), 1)
        plan.launch(
            device_schedule.schedule_batch,
            (cdiv(tiles, int(device_schedule.OWN_TILES.value)) + requests.count * lanes,),
            *(table, *requests[:3], mods["mask_args"], *paging, tiles, frame.items_at, lanes, mods["MASK_MODS"]),
            *(problem.group, machine.rows, problem.page_size, machine.in_waves, bool(overlap)),
            **overlap | device_schedule.ASSERTIONS | FP_FUSION,
        )
    operands = operands._replace(
        lse=operands.lse or partials,
        partials=partials,
        table=table,
        block_table=requests.block_table,
        kv_lens=requests.kv_lens if request_block else None,
        own_table=table if request_block else None,
    )
    launches = launches._replace(backend=backend, frame=frame, paging=paging, request_block=request_block)
    kernel_arguments.add_launches(plan, operands, launches)


def add_steps(call: PagedCall, plan: LaunchPlan, operands: list[Value], refusal: str) -> None:
    """`refusal` is why Hopper's kernel cannot run, if that is known already."""
    given, problem, device = call.tensors, call.problem, properties.device(call.device)
    if is_symbol(device.multiprocessors):  # in an export. The schedule is right for any count
        device = dataclasses.replace(device, multiprocessors=typical_value(device.multiprocessors))
    values = Inputs(*(None if x is None else value for x, value in zip(given, operands, strict=False)))
    scale, out_scale = problem.sm_scale if call.values[SCALE] is None else operands[SCALE], operands[OPTIONS - 1]
    out, lse = (*operands[OUT:], None)[:2]
    if choose(problem, 128, device, False, backend=call.backend) == "torch":
        if call.style.pdl:
            raise ArgumentError("enable_pdl is True, but the back end 'torch' has no such launches. Leave it at None.")
        run = functools.partial(_run_in_torch, problem, call.style, current().batch_invariant)
        plan.call(run, tuple(values), scale, out_scale, out, lse)
        return

    q, q_value = kernel_arguments.with_dense_heads(plan, given.q, values.q)
    passed = Operands(q_value, None, values.k_cache, values.v_cache, scale, None, out_scale, out, lse, None, None)
    results = [new if x is None else x for x, new in zip(call.given, call.outputs, strict=True)]
    geometry = Geometry(q, None, *call.views, results[0], None)
    refusal = refusal or kernel_arguments.hopper_refusal((given.q, *call.views), geometry)
    variant_args = tuple(operands[at] for at in range(VARIANT_ARGS, SCALE) if call.values[at] is not None)
    launches = Launches("", problem, None, geometry, None, call.style, device, variant_args)  # type: ignore[arg-type]
    tokens, (count, width), pages = q.shape[0], given.block_table.shape, given.k_cache.shape[0]
    if given.prefix_pages is not None:
        # All queries attend to the prefix as one request, so that its keys are read once for each tile of the batch.
        states = New(call.outputs[0].shape, problem.out_dtype), New((tokens, problem.q_heads), torch.float32)
        state = [plan.allocate(x.shape, kernel_arguments.strides_of(x), x.dtype, call.device) for x in states]
        whole = _Requests(
            values.prefix_pages, values.prefix_len, None, 1, tokens, given.prefix_pages.shape[0], 0, pages
        )
        over_prefix = launches._replace(
            problem=problem._replace(mask="none"),
            geometry=Geometry(q, None, *call.views, states[0], None),
            lse_strides=(problem.q_heads, 1),
            style=Style(True, pdl=call.style.pdl),
        )
        _add_pass(plan, call, whole, passed._replace(out=state[0], lse=state[1]), over_prefix, refusal)
        passed = passed._replace(prefix_out=state[0], prefix_lse=state[1])
    if lse:
        strides = kernel_arguments.strides_of(results[1])
        launches = launches._replace(lse_strides=strides[:: -1 if call.style.heads_first_lse else 1])
    queries, row_stride = 1 if given.q_indptr is None else tokens, select(count > 1, given.block_table.stride(0), 0)
    requests = _Requests(values.block_table, values.kv_lens, values.q_indptr, count, queries, width, row_stride, pages)
    _add_pass(plan, call, requests, passed._replace(sinks=values.sinks), launches, refusal)


def _run_in_torch(
    problem: Problem, style: Style, invariant: bool, inputs: Any, scale: Any, out_scale: Any, out: Any, lse: Any
) -> None:
    given, prefix, scale, out_scale = Inputs(*inputs), None, float(scale), float(out_scale)
    q, views = given.q, tensor_checks.paged_views(given.k_cache, given.v_cache, problem.layout)
    batch = from_block_table(problem, given.block_table, given.kv_lens, given.q_indptr, len(q), len(views[0]))
    if given.prefix_pages is not None:
        table = given.prefix_pages[None], given.prefix_len.view(1), [0, len(q)]
        whole = from_block_table(problem, *table, len(q), len(views[0]), "shared_prefix's ")
        prefix = out.new_empty(out.shape, dtype=torch.float32), out.new_empty(out.shape[:2], dtype=torch.float32)
        scales = scale, 1.0, out_scale, LOG2_E.value
        attend_in_torch(
            problem._replace(mask="none"), whole, whole.page_ids, invariant, (q, None, *views, *prefix), scales
        )
    tensors = q, None, *views, out, lse.T if lse is not None and style.heads_first_lse else lse
    scales = scale, 1.0, out_scale, 1.0 if style.natural_lse else LOG2_E.value
    attend_in_torch(problem, batch, batch.page_ids, invariant, tensors, scales, given.sinks, prefix)

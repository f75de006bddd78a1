"""Parts of the suite `serving`: the wrappers' planning, and attention over a block table beside its floor."""

import functools
from collections.abc import Callable
from types import ModuleType

import torch

from benchmarks import device, host
from benchmarks.attention import TOLERANCE
from benchmarks.attention_cases import CASES, WORKSPACE_BYTES, Case, Data
from benchmarks.peers import flashinfer
from benchmarks.replays import replay_medians
from benchmarks.session import Session
from ferrule import attention

HEADS, DIMS, DTYPE = (32, 8), 128, torch.bfloat16
STEPS = 16
# Requests, their keys, the page size and their queries.
PLANS = {
    "decode 4 x 512": (4, 512, 16, 1),
    "decode 32 x 8192": (32, 8192, 16, 1),
    "decode 48 x 2048, pages of 1": (48, 2048, 1, 1),
    "decode 10,000 x 200": (10_000, 200, 16, 1),
    "prefill 8 x 1024": (8, 1024, 16, 1024),
}
DECODES = {
    "decode 1 x 256": Case("decode", (256,)),
    "decode 4 x 512": Case("decode", (512,) * 4),
    "decode 32 x 8192": Case("decode", (8192,) * 32),
    **{name: case for name, case in CASES.items() if case.kind == "decode" and case.heads == HEADS},
}
PREFILLS = {name: CASES[name] for name in ("prefill 8 x 1024", "prefill skewed: 8192 and 15 under 1500")}
# A graph has a call for each of several layers, as a model's step does. Each has its own cache, so none is in L2.
# Together they are as large as the floor's copy, since a replay's start and the flush before it have a fixed cost.
MOST_LAYERS, LAYERS_BYTES = 16, device.COPIED_BYTES


def _planner(library: ModuleType, sizes: tuple[int, ...], place: str) -> Callable[[int], None]:
    """A function that plans a step. The requests grow by a key in each, and the page ids are on the GPU."""
    requests, keys, page, queries = sizes
    workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
    ids = torch.randperm(requests * -(-(keys + STEPS) // page), device="cuda").int()
    ramp, steps = torch.arange(requests + 1, dtype=torch.int32, device=place), []
    for length in range(keys, keys + STEPS):
        pages, last = -(-length // page), ramp.new_full((requests,), (length - 1) % page + 1)
        steps.append((ramp * pages, ids[: requests * pages], last, *HEADS, DIMS, page))
    if queries == 1:
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        return lambda step: wrapper.plan(*steps[step], q_data_type=DTYPE)
    backend = "auto" if library is attention else "fa2"  # which FlashInfer has just built for decoding
    wrapper, starts = library.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend), ramp * queries
    return lambda step: wrapper.plan(starts, *steps[step], causal=True, q_data_type=DTYPE)


def _plan_each_step(plan: Callable[[int], None], steps: int, _: int) -> None:
    """A burst of the usual length would take too long."""
    for step in range(steps):
        plan(step)


def _planning(session: Session) -> None:
    libraries = {"ferrule": attention} | ({"flashinfer": peer} if (peer := flashinfer(session)) else {})
    for name, sizes in PLANS.items():
        for place, where in (("cuda", "GPU"), ("cpu", "host")):
            planners = {who: _planner(library, sizes, place) for who, library in libraries.items()}
            steps = STEPS if sizes[0] < 1000 else 1
            bursts = {who: functools.partial(_plan_each_step, plan, steps) for who, plan in planners.items()}
            times = {who: us * host.CALLS / steps for who, us in host.burst_medians(bursts).items()}
            session.row(f"plan, {name}, lengths on the {where}", "us", times.pop("ferrule"), peers=times)


def _block_table(data: Data) -> torch.Tensor:
    rows = data.indices.split(data.kv_indptr.diff().tolist())
    return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=-1)


def _paged(data: Data) -> Callable[[], torch.Tensor]:
    table, q_indptr = _block_table(data), data.qo_indptr if data.case.kind == "prefill" else None
    return lambda: attention.paged(data.operands[0], *data.operands[1].unbind(1), table, data.lengths, q_indptr)


def _require_close(name: str, found: torch.Tensor, right: torch.Tensor) -> None:
    error = ((found.double() - right).norm(dim=(1, 2)) / right.norm(dim=(1, 2))).max()
    if not error < TOLERANCE:
        raise AssertionError(f"{name} is off by {error:.3g}")


def _device_time(session: Session, name: str, case: Case, cache_dtype: torch.dtype = DTYPE) -> None:
    data = Data(case)
    q, cache = data.operands = data.operands[0], data.operands[1].to(cache_dtype)
    layers = [cache, *(cache.clone() for _ in range(1, min(MOST_LAYERS, LAYERS_BYTES // cache.nbytes)))]
    contenders = {"ferrule": _paged(data)}
    if cache_dtype == DTYPE:
        contenders["wrapper"] = data.planned(attention)
        if peer := flashinfer(session):
            contenders["flashinfer"] = data.planned(peer, **{"use_tensor_cores": True} if case.kind == "decode" else {})
    data.operands = q, cache.to(DTYPE)
    rows, right = data.spot_checks()

    def on_layer(call: Callable, layer: torch.Tensor) -> torch.Tensor:
        data.operands = q, layer
        return call()

    for who, call in contenders.items():
        _require_close(who, on_layer(call, cache)[rows], right)
    calls = {who: functools.partial(on_layer, call) for who, call in contenders.items()}
    times = replay_medians(calls, [(layer,) for layer in layers])
    # Prefill is bound by its products, so its floor is the time that cuBLAS takes for as many.
    floor = device.floor_us((q, cache), q) if case.kind == "decode" else data.flops() / _flops_per_us()
    session.row(f"block table, {name}", "us", times.pop("ferrule"), floor=floor, peers=times)


@functools.cache
def _flops_per_us() -> float:
    x = torch.randn(8192, 8192, dtype=DTYPE, device="cuda")
    return 2 * len(x) ** 3 / device.device_us(lambda: x @ x)


def _decode(session: Session) -> None:
    for name, case in DECODES.items():
        _device_time(session, name, case)
    _device_time(session, "decode 32 x 8192, FP8 cache", Case("decode", (8192,) * 32), torch.float8_e4m3fn)


def _prefill(session: Session) -> None:
    for name, case in PREFILLS.items():
        _device_time(session, name, case)


def _shared_prefix(session: Session) -> None:
    """Beside the same batch with the prefix's pages in each row of its table."""
    requests, prefix, own = 64, 8192, 256
    data = Data(Case("decode", (prefix, *(own,) * requests)))
    (q, cache), table, lengths = data.operands, _block_table(data), data.lengths[1:]
    operands, rows = (q[1:], *cache.unbind(1)), table[1:, : own // cache.shape[2]]
    shared, whole = (table[0], data.lengths[0]), (torch.cat([table[0].expand(requests, -1), rows], 1), lengths + prefix)
    calls = {
        "ferrule": lambda: attention.paged(*operands, rows, lengths, shared_prefix=shared),
        "unshared": lambda: attention.paged(*operands, *whole),
    }
    _require_close("the shared prefix", calls["ferrule"](), calls["unshared"]().double())
    times = replay_medians(calls, [()])
    name = f"block table, decode {requests} x {own} after a shared {prefix}"
    session.row(name, "us", times.pop("ferrule"), floor=device.floor_us((q, cache), q), peers=times)


def _host_time(session: Session) -> None:
    data = Data(DECODES["decode 4 x 512"])
    operands = data.operands[0], *data.operands[1].unbind(1), _block_table(data), data.lengths
    calls = {"ferrule": lambda: attention.paged(*operands), "wrapper": data.planned(attention)}
    times = host.call_medians(calls)
    session.row("host, block table, decode 4 x 512", "us", times.pop("ferrule"), peers=times)


PARTS = {
    "planning": _planning,
    "block table, decode": _decode,
    "block table, prefill": _prefill,
    "block table, shared prefix": _shared_prefix,
    "block table, host": _host_time,
}

"""The trial of `background` mode: a matmul called as a server would call it, with a new length each time."""

import gc
import random
import time
from collections.abc import Callable

import torch

import ferrule
from benchmarks.workloads import WORKLOADS, matmul_problem, require_close

CALLS = 500
LONGEST = 4096
PAUSE_S = 0.003
CONVERGENCE_CAP_S = 30


def bucket(length: int) -> int:
    return 1 << (length - 1).bit_length()


def served_lengths() -> list[int]:
    return random.Random(0).choices(range(1, LONGEST + 1), k=CALLS)


class CollectorClock:
    """Adds up the time that Python's garbage collector takes. It stops every thread, whichever one it runs on."""

    def __init__(self) -> None:
        self.seconds = self._started = 0.0
        gc.callbacks.append(self._note)

    def _note(self, phase: str, _: dict) -> None:
        if phase == "start":
            self._started = time.perf_counter()
        else:
            self.seconds += time.perf_counter() - self._started


def serve(mode: str) -> Callable[[], dict]:
    ferrule.settings(mode=mode)
    workload = WORKLOADS["matmul"]
    kernel = ferrule.autotune(workload.configs(ferrule), workload.key, strategy="log")(ferrule.jit(workload.source))
    whole = matmul_problem(LONGEST)
    a, b, out, _, n, k = whole.args
    expected = whole.reference()
    collector = CollectorClock()

    def request(m: int) -> dict:
        def grid(meta: dict) -> tuple[int, int]:
            return ferrule.cdiv(m, meta["BM"]), ferrule.cdiv(n, meta["BN"])

        args = (a[:m], b, out[:m].fill_(torch.nan), m, n, k)
        torch.cuda.synchronize()
        time.sleep(PAUSE_S)
        before, busy, start = collector.seconds, time.thread_time(), time.perf_counter()
        kernel[grid](*args)
        returned = time.perf_counter()
        shares = {"working": time.thread_time() - busy, "collecting": collector.seconds - before}
        torch.cuda.synchronize()
        done = time.perf_counter()
        require_close(f"The output at M={m}", out[:m], expected[:m])
        return {"length": m, "host": returned - start, "total": done - start, **shares}

    def winners() -> dict[int, dict]:
        return {bucket(key[0]): workload.values_of(config) for key, config in list(kernel.cache.items())}

    def measure() -> dict:
        lengths = served_lengths()
        calls = [request(m) for m in lengths]
        later, chance, start = [], random.Random(1), time.monotonic()
        while time.monotonic() - start < CONVERGENCE_CAP_S:
            settled = winners()
            unsettled = [m for m in lengths if bucket(m) not in settled]
            if not unsettled:
                break
            later += [request(m) for m in chance.choices(unsettled, k=10)]
            # A rare bucket gets calls too, so that its binaries compile while the others are timed.
            one_each = {bucket(m): m for m in chance.sample(unsettled, len(unsettled))}
            later += [request(m) for m in one_each.values()]
        return {"calls": calls, "later": later, "seconds": time.monotonic() - start, "winners": winners()}

    return measure

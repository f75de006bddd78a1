"""Tables of launch plans. A plan serves one cache key or, if it is general, many sizes of one kind of call."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ferrule.launch import signature
from ferrule.launch.layers import MAX_ENTRIES, Table, native
from ferrule.launch.plans import LaunchPlan
from ferrule.log import logger
from ferrule.op.recording import FunctionRecording
from ferrule.settings import current, guard
from ferrule.symbolic.trace import Inexpressible
from ferrule.torch_api.autograd import DUAL_LEVEL, FORWARD_AD
from ferrule.triton_api.guards import watch

MAX_PLANS_OF_A_KIND = 64
# A recording costs as much as planning some dozens of keys. So past this many misses of a kind, recordings are rare.
PATIENCE = 32
# After a recording fails, the next is likely to fail too, so it waits for this many misses.
_PAUSE = 256
_records_at_once = contextvars.ContextVar("records_at_once", default=False)


@contextlib.contextmanager
def expecting_new_sizes() -> Iterator[None]:
    """Records a general plan on a kind's first miss, so that the second size already finds it."""
    token = _records_at_once.set(True)
    try:
        yield
    finally:
        _records_at_once.reset(token)


def state_guards() -> tuple[Any, ...]:
    """On the settings, and on forward mode, since a cache key does not tell dual tensors from others."""
    return guard(current()), watch(FORWARD_AD, DUAL_LEVEL)


def new_plan(operand_count: int) -> LaunchPlan:
    plan = LaunchPlan(operand_count)
    plan.conditions.append((torch.get_default_dtype, torch.get_default_dtype()))
    return plan


@dataclass
class _Misses:
    count: int = 0
    next_recording: int = 0


def _kind_of(key: bytes) -> bytes:
    """The key's kind, or empty bytes for a call that no general plan can serve."""
    return key[: 8 * memoryview(key).cast("q")[-1]]


class PlanCache(Table, native.Operator):
    """Calling it runs the plan for the operands, or else `resolve`. csrc/operators.c describes the keys."""

    def __init__(
        self, names: Sequence[str], keywords: dict[str, int], kinds: bytes, defaults: Sequence[Any], inputs: int
    ) -> None:
        super().__init__(self, tuple(names), keywords, kinds, tuple(defaults), inputs, ())
        self.operand_names, self.kinds = tuple(names), kinds
        self._misses: dict[bytes, _Misses] = {}  # by kind

    @staticmethod
    def fingerprint(value: Any) -> tuple[Any, ...] | None:
        """For an operand that the C extension cannot read: None, or its part of the key and then any address range.

        Without a range, that part belongs to the call's kind.
        """
        return None

    def remember_for_kind(self, key: bytes, entry: native.Entry) -> bool:
        """Keeps a general plan's entry for the key's kind. False if the call has no kind."""
        if kind := _kind_of(key):
            if len(general := self.general()) >= MAX_ENTRIES:
                general.clear()
            general[kind] = [entry, *general.get(kind, ())][:MAX_PLANS_OF_A_KIND]
        return bool(kind)

    def generalize(self, key: bytes, record: Callable[[], native.Entry]) -> bool:
        """Counts a miss, and records a general plan from a kind's second miss on. False if none is expected."""
        if not (kind := _kind_of(key)):
            return False
        if len(self._misses) >= MAX_ENTRIES:
            self._misses.clear()
        misses = self._misses.setdefault(kind, _Misses())
        misses.count += 1
        if misses.count == 1 and not _records_at_once.get():
            return True
        if misses.count < misses.next_recording:
            return False
        misses.next_recording = misses.count + (1 if misses.count < PATIENCE else PATIENCE)
        try:
            return self.remember_for_kind(key, record())
        except (Inexpressible, Exception) as reason:  # the call itself has run, so later ones can run unrecorded
            logger.debug("%s has no general plan: %s", getattr(self, "name", "An operator"), reason)
            misses.next_recording = misses.count + _PAUSE
            return False


class RecordedFunction(PlanCache):
    """A function that launches kernels and calls operators. Later calls repeat those steps, with none of its Python.

    It may depend only on its arguments, the settings and the grad mode. If it cannot be recorded, it is simply called.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        count: int,
        constants: Collection[int] | None = None,
        outputs: int = 0,
        sizes: Collection[int] = (),
    ) -> None:
        """The cache key has the values of the `constants`. By default they are all but the tensors and the floats.

        It also has the overlaps of the last `outputs` operands, for `check`. Pass those by `native.run_operands`.
        The `sizes` are ints that the function may compute with, and that a general plan takes as it does a shape.
        """
        declared = dict.fromkeys(constants or (), signature.CONSTEXPR) | dict.fromkeys(sizes, signature.SIZE)
        kinds = bytes(declared.get(at, signature.INFERRED) for at in range(count))
        super().__init__(list(map(str, range(count))), {}, kinds, [None] * count, count - outputs)
        if constants is None:
            self.key_constants()
        self.name, self.function, self._constants, self._sizes = name, function, constants, sizes

    def check(self, operands: Sequence[Any]) -> None:
        """May refuse a call. It runs on a miss, and its branches become conditions of a general plan."""

    def _record(self, operands: Sequence[Any]) -> native.Plan:
        varying = (float,) if self._constants is None else (bool, int, float)
        numbers = [at for at, x in enumerate(operands) if type(x) in varying and self.kinds[at] == signature.INFERRED]
        with (recording := FunctionRecording(operands, numbers, self._sizes)).activated():
            self.check(recording.values)
            plan = recording.record(self.function)
            plan.conditions.append((torch.is_grad_enabled, torch.is_grad_enabled()))
            return plan.assemble(recording.program)

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.check(args)
        guards, result = (guard(current()),), self.function(*args)
        if key is not None and not self.generalize(key, lambda: native.Entry(self._record(args), guards)):
            plan = LaunchPlan(len(args))
            plan.result = plan.call(self.function, *plan.operands)
            self.remember(key, native.Entry(plan.assemble(), guards))
        return result

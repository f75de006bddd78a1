"""A decision that is kept must be the one that the checks would give now."""

import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import logging
import math
import os
import random
import sys
import threading
import weakref
from types import ModuleType, SimpleNamespace

import numpy
import pytest
import torch
from torch._subclasses import FakeTensorMode

import ferrule
from ferrule import cdiv
from ferrule.launch import layers

X = torch.ones(4)
Pair = collections.namedtuple("Pair", "first second")
Mask = enum.IntEnum("Mask", "NONE CAUSAL")


@dataclasses.dataclass(frozen=True)
class Plan:
    size: object


class LoosePlan(Plan):
    def __init__(self, fits):
        super().__init__(1)
        self.fits = fits


def judged_by(check):
    """A function that says whether the check accepts its arguments."""

    @ferrule.dispatch
    def judge(a=None, b=None): ...

    judge.register("yes", check=check)(lambda a=None, b=None: True)
    judge.register("no")(lambda a=None, b=None: False)
    return judge


def random_tensor(rng):
    base = torch.zeros(40, dtype=rng.choice([torch.float32, torch.int32, torch.float16]))
    shape, strides = rng.choice(
        [((), ()), ((2,), (1,)), ((2,), (2,)), ((2, 3), (3, 1)), ((2, 3), (1, 2)), ((0,), (1,))]
    )
    tensor = base.as_strided(shape, strides, rng.choice([0, 1, 2]))
    if tensor.is_floating_point() and rng.random() < 0.3:
        tensor = torch.nn.Parameter(tensor, rng.random() < 0.5) if rng.random() < 0.5 else tensor.requires_grad_()
    if rng.random() < 0.2:
        tensor.mark = rng.choice([True, False, "a", torch.int8, torch.uint8])
    return tensor


def random_value(rng, depth=0):
    if rng.random() < 0.3:
        return random_tensor(rng)
    if depth < 2 and rng.random() < 0.35:
        items = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        return rng.choice(
            [items, tuple(items), dict(zip(rng.sample("pq", 2), items, strict=False)), Plan(tuple(items))]
        )
    return rng.choice(
        [
            *(
                None,
                True,
                False,
                0,
                1,
                2,
                -1,
                1.0,
                0.0,
                -0.0,
                1 << 70,
                1 << 71,
                "",
                "a",
                "a\0",
                "abcdefgh",
                "abcdefghi",
            ),
            *(torch.float16, torch.bfloat16, torch.device("cpu"), torch.device("cuda", 1), Mask.NONE, Mask.CAUSAL),
            *(int, float, Pair(1, 2), (1, 2), torch.Size([1, 2]), numpy.int64(1), numpy.int64(2), b"a", frozenset([1])),
        ]
    )


def portrait(value):
    """All that a check may read."""
    if isinstance(value, torch.Tensor):
        facts = value.shape, value.stride(), value.dtype, value.device, value.requires_grad, value.data_ptr() % 16
        return repr((type(value), facts, getattr(value, "mark", None)))
    if isinstance(value, tuple | list | dict | Plan):
        items = value.items() if isinstance(value, dict) else value.size if isinstance(value, Plan) else value
        return repr((type(value), [portrait(item) for item in items]))
    return repr((type(value), value))


@pytest.mark.parametrize("seed", range(3))
def test_calls_share_a_decision_only_if_no_check_could_tell_them_apart(seed, decided, warnings_logged):
    def whole(a, b):
        return portrait(a), portrait(b), isinstance(a, torch.Tensor) and a is b, torch.is_grad_enabled()

    # Behind a cache, the set does not count as something that the check reads.
    rng, judged = random.Random(seed), set()
    note = functools.cache(judged.add)
    judge = judged_by(lambda a, b: note(whole(a, b)))
    for _ in range(1500):
        a = random_value(rng)
        b = a if rng.random() < 0.1 else random_value(rng) if rng.random() < 0.2 else None
        a, b = (a, b) if rng.random() < 0.8 else (b, a)
        with torch.set_grad_enabled(rng.random() < 0.9):
            judge(a, b) if rng.random() < 0.8 else judge(b=b, a=a)
            assert whole(a, b) in judged
    assert len(decided) < 1200 and not warnings_logged()


def test_what_no_check_names_is_not_in_the_key(decided):
    judge = judged_by(lambda a: a.T.is_contiguous() and a.data_ptr() & 15 == 0 and ferrule.device(a).vendor == "cpu")
    assert all(judge(torch.ones(1, 4), step) for step in (1, 2.5, "three", object(), lambda: 0))
    assert len(decided) == 1


def test_a_tensor_is_told_from_its_twin():
    judge = judged_by(lambda a, b: a is b)
    assert [judge(X, X), judge(X, X.clone()), judge(X, X)] == [True, False, True]


def marked(value):
    tensor = X.clone()
    tensor.mark = value
    return tensor


PACKED, PACKED_IDS = {X}, {id(X)}
MEMORY = torch.zeros(512, dtype=torch.int8)
ALIGNED = MEMORY[-MEMORY.data_ptr() % 128 :]


@pytest.mark.parametrize(
    "check, accepted, refused, cause",
    [
        (lambda a: a.max() < 1, X - 1, X, "a tensor's max"),
        (lambda a: a.tolist()[0] == 0, X - 1, X, "a tensor's tolist"),
        (lambda a: a.storage_offset() == 0, MEMORY[:4], MEMORY[16:20], "a tensor's storage_offset"),
        (lambda a: a.data_ptr() % 128 == 0, ALIGNED[:4], ALIGNED[16:20], "16-byte alignment"),
        (lambda a: (a.data_ptr() >> 4) % 8 == 0, ALIGNED[:4], ALIGNED[16:20], "16-byte alignment"),
        (lambda a: math.gcd(a.data_ptr(), 128) == 128, ALIGNED[:4], ALIGNED[16:20], "16-byte alignment"),
        (lambda a, name="mark": getattr(a, name)[0] == 1, marked([1]), marked([2]), "whose name <lambda> computes"),
        (lambda a: a in PACKED, X, X.clone(), "a tensor that is no argument"),
        (lambda a: id(a) in PACKED_IDS, X, X.clone(), "an object's id"),
        (lambda a: a.fits, LoosePlan(True), LoosePlan(False), "of type LoosePlan"),
        (lambda a: a.mark[0] == 1, marked([1]), marked([2]), "a tensor's mark"),
        (lambda a: a.fits, SimpleNamespace(fits=True), SimpleNamespace(fits=False), "of type SimpleNamespace"),
        (lambda a: a.size.fits, Plan(SimpleNamespace(fits=True)), Plan(SimpleNamespace(fits=False)), "SimpleNamespace"),
    ],
)
def test_a_check_that_reads_more_than_the_key_is_asked_every_time(check, accepted, refused, cause, warnings_logged):
    judge = judged_by(check)
    assert [judge(accepted), judge(refused), judge(accepted)] == [True, False, True]
    [warning] = warnings_logged()
    assert cause in warning


LIMIT = 4


def within_limit(tensor):
    return len(tensor) <= LIMIT


def test_a_change_to_what_a_check_takes_from_outside_is_seen(monkeypatch, decided):
    enabled, options, table = True, SimpleNamespace(fast=True), {}
    judge = judged_by(lambda a: enabled and options.fast and not table.get("off") and within_limit(a))
    assert judge(X) and judge(X) and len(decided) == 1
    for holder, name, value in ((globals(), "LIMIT", 3), (vars(options), "fast", False), (table, "off", True)):
        with monkeypatch.context() as patch:
            patch.setitem(holder, name, value)
            assert not judge(X)
        assert judge(X)
    enabled = False
    assert not judge(X)


def is_on(holder):
    return holder.on


def imports_its_switch():
    import a_switch

    return a_switch.on


def followed(monkeypatch):
    """Checks that accept, each with what makes it refuse."""

    class Base:
        on = True

        @property
        def also_on(self):
            return self.on

    class Derived(Base): ...

    def off(holder):
        return lambda: setattr(holder, "on", False)

    listed, members, table, inner = [], set(), {torch.float32: True}, SimpleNamespace(on=True)
    yield lambda: not listed, lambda: listed.append(1)
    yield lambda a: a.dtype not in members, lambda: members.add(torch.float32)
    yield lambda a: table[a.dtype], lambda: table.update({torch.float32: False})
    yield lambda: is_on(inner), off(inner)
    yield functools.partial(is_on, bound := SimpleNamespace(on=True)), off(bound)
    default = SimpleNamespace(on=True)
    yield lambda holder=default: holder.on, off(default)
    yield lambda: getattr(bare, "on", True), off(bare := SimpleNamespace())
    yield lambda: nested[0].size[0].on, off((nested := (Plan([SimpleNamespace(on=True)]),))[0].size[0])
    yield lambda: instance.also_on, off(instance := Derived())
    yield lambda: Derived.on, off(Base)
    monkeypatch.setitem(sys.modules, "a_switch", module := ModuleType("a_switch"))
    module.on = True
    yield imports_its_switch, off(module)


def test_state_is_followed_wherever_a_check_finds_it(monkeypatch, decided, warnings_logged):
    for at, (check, change) in enumerate(followed(monkeypatch)):
        judge = judged_by(check)
        assert judge(X) and judge(X), at
        change()
        assert not judge(X) and not judge(X) and len(decided) == 2 * (at + 1), at
    assert not warnings_logged()


def test_defaults_and_the_classes_of_arguments_are_followed():
    class Kind:
        on = True

    options = SimpleNamespace(on=True)
    judge = ferrule.dispatch(lambda kind, options=options: None)
    judge.register("yes", check=lambda kind, options: kind.on and options.on)(lambda kind, options: True)
    judge.register("no")(lambda kind, options: False)
    for Kind.on, options.on in ((True, True), (False, True), (True, True), (True, False)):
        assert judge(Kind) == (Kind.on and options.on)


def test_state_that_cannot_be_followed_is_read_every_time(monkeypatch):
    @dataclasses.dataclass(slots=True)
    class Slotted:
        on: bool = True

    slotted, local, variable, lazy = Slotted(), threading.local(), contextvars.ContextVar("on"), ModuleType("lazy")
    lazy.__getattr__ = lambda name: "SLOW" not in os.environ
    # Importing PyTorch's OpInfos forbids setting its flags.
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True)
    for check, change in (
        (lambda: slotted.on, lambda: setattr(slotted, "on", False)),
        (lambda: variable.get(True), lambda: variable.set(False)),
        (lambda: lazy.on, lambda: monkeypatch.setenv("SLOW", "1")),
        (lambda: torch.backends.cudnn.enabled, lambda: monkeypatch.setattr(torch.backends.cudnn, "enabled", False)),
    ):
        judge = judged_by(check)
        assert judge(X)
        change()
        assert not judge(X)
    judge, answers, local.on = judged_by(lambda: getattr(local, "on", False)), [], True
    assert judge(X)
    (thread := threading.Thread(target=lambda: answers.append(judge(X)))).start()
    thread.join()
    assert answers == [False]


def test_a_librarys_state_is_read_every_time(tmp_path, request, warnings_logged):
    request.addfinalizer(lambda: torch.set_anomaly_enabled(False))
    name, thread, flag = threading.current_thread().name, threading.current_thread, tmp_path / "flag"
    request.addfinalizer(lambda: setattr(thread(), "name", name))
    flag.write_text("on")
    path = str(flag)
    for check, change, cause in (
        (lambda: not torch.is_anomaly_enabled(), lambda: torch.set_anomaly_enabled(True), "torch.is_anomaly_enabled()"),
        (lambda: thread().name == name, lambda: setattr(thread(), "name", "other"), "thread()"),
        (lambda: read_flag(path) == "on", lambda: flag.write_text("off"), "open"),
    ):
        judge = judged_by(check)
        assert judge(X)
        change()
        assert not judge(X) and cause in warnings_logged()[-1]


def test_an_extensions_function_is_asked_every_time(decided, warnings_logged):
    bucket = layers.native.log_bucket
    judge = judged_by(lambda a: bucket(abs, len(a)) == 4)
    assert judge(X) and judge(X) and len(decided) == 2 and "log_bucket" in warnings_logged()[0]


def read_flag(path):
    with open(path) as file:
        return file.read()


def test_a_check_of_the_current_gpu_follows_it(standin):
    standin.capabilities[1] = 8, 0
    judge = judged_by(lambda: ferrule.device().architecture == "sm_90")
    assert judge(X)
    standin.set_device(1)
    assert not judge(X)


def test_an_ordinary_check_is_asked_once(decided, warnings_logged):
    logger, dtypes, pair, hopper = logging.getLogger("ops"), {torch.float32}, Pair(1, 8), ferrule.device("sm_90")

    def check(a, b):
        logger.debug("checking %s", b.name)
        in_range = pair.first <= cdiv(math.prod(a.shape), 2) <= pair.second and not hasattr(a.device, "shuffled")
        return a.dtype in dtypes and in_range and b is Mask.NONE and "tma" in hopper.features and Plan(1).size == 1

    judge = judged_by(check)
    assert judge(X, Mask.NONE) and judge(X, Mask.NONE) and len(decided) == 1 and not warnings_logged()


def test_a_check_may_be_an_object_with_state():
    class Limit:
        def __call__(self, a):
            return len(a) <= self.most

    judge = judged_by(limit := Limit())
    for limit.most in (4, 3, 4):
        assert judge(X) == (limit.most == 4)


def test_the_environment_and_torchs_modes_are_seen(monkeypatch):
    judge = judged_by(lambda: "SLOW" not in os.environ)
    assert judge(X)
    monkeypatch.setenv("SLOW", "1")
    assert not judge(X)
    judge = judged_by(lambda: not torch.are_deterministic_algorithms_enabled())
    assert judge(X)
    torch._C._set_deterministic_algorithms(True)
    try:
        assert not judge(X)
    finally:
        torch._C._set_deterministic_algorithms(False)


def test_a_later_back_end_is_seen():
    function = ferrule.dispatch(lambda x: None, rank=lambda names: names[::-1])
    for name in "ab":
        function.register(name)(lambda x, name=name: name)
        assert function(X) == name


def test_unusual_tensors_are_judged_quietly(capfd):
    judge = judged_by(lambda a: a.shape[0] == 4)
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(X)
    for tensor in (X.to_sparse(), X.to("meta"), fake):
        assert judge(tensor, tensor)
    assert not judge(torch.ones(3).to_sparse())
    assert torch.vmap(lambda row: row * judge(row))(torch.ones(2, 4)).sum() == 8
    assert capfd.readouterr().err == ""


def test_meta_tensors_are_held_to_the_current_device(standin):
    standin.capabilities[1] = 8, 0
    on_hopper = ferrule.dispatch(lambda x: None)
    on_hopper.register("yes", targets="sm_90")(lambda x: True)
    on_hopper.register("no")(lambda x: False)
    assert on_hopper(X.to("meta"))
    standin.set_device(1)
    assert not on_hopper(X.to("meta"))


def test_the_table_is_bounded_and_keeps_no_argument(monkeypatch):
    monkeypatch.setattr(layers, "MAX_ENTRIES", 50)
    judge, text = judged_by(lambda a, b: a.data_ptr() % 16 == 0), "".join(["never", "interned"])
    gc.disable()
    try:
        references = sys.getrefcount(text)
        for size in range(120):
            tensor = torch.ones(size)
            judge(tensor, [text, Plan(tensor)]), judge(tensor, b=[text], backend="no")
            alive = weakref.ref(tensor)
            del tensor
            assert alive() is None
        assert sys.getrefcount(text) == references
    finally:
        gc.enable()
    assert 0 < judge._decisions.size() <= 50


def test_threads_get_their_own_answers(monkeypatch):
    monkeypatch.setattr(layers, "MAX_ENTRIES", 8)
    judge, wrong, interval = judged_by(lambda a: a.size % 3 == 0), [], sys.getswitchinterval()

    def work(seed):
        sizes = random.Random(seed).choices(range(12), k=1000)
        wrong.append(sum(judge(Plan(size), X) != (size % 3 == 0) for size in sizes))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    sys.setswitchinterval(1e-5)
    try:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    assert wrong == [0] * 4

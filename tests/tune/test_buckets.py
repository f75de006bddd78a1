import functools
import math
import random

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule.errors import SettingError
from ferrule.tune.buckets import align32, function_digest, log

from .rig import Rig, blocks, count, single, smallest


@triton.jit
def two_keys(out, m, n, BLOCK: tl.constexpr):
    tl.store(out, 1.0)


def sweeps(rig, *calls):
    """Whether each call tuned."""
    return [bool((rig(torch.zeros(1), *call), rig.take())[1]) for call in calls]


def test_buckets_hold_their_values():
    generator = random.Random(0)
    for _ in range(2000):
        n = generator.randint(1, 2 ** generator.randint(1, 70))
        assert n <= log(n) < 2 * n and log(n).bit_count() == 1 and log(-n) == -log(n)
        assert all(0 <= align32(value) - value < 32 and align32(value) % 32 == 0 for value in (n, -n))


@pytest.mark.parametrize(
    ("value", "logged", "aligned"),
    [
        (0, 0, 0),
        (-33, -64, -32),
        (0.3, 0.5, 32),
        (np.int64(33), 64, 64),
        (np.float32(3), 4.0, 32),
        (True, True, True),
        (None, None, None),
        ("a", "a", "a"),
        (math.inf, math.inf, math.inf),
        (torch.Size([3, 33]), (4, 64), (32, 64)),
    ],
)
def test_unusual_values(value, logged, aligned):
    assert repr((log(value), align32(value))) == repr((logged, aligned))


@pytest.mark.parametrize(
    ("strategy", "tuned"),
    [
        ("default", [True, True, True, True, True]),
        ("log", [True, False, False, False, True]),
        ("align32", [True, False, False, True, True]),
        (lambda value: abs(value) // 1000, [True, False, False, False, False]),
        (["log", "default"], [True, False, True, False, True]),
        ({"n": "log"}, [True, True, False, True, True]),
    ],
)
def test_a_bucket_is_tuned_once_and_remembered(strategy, tuned):
    calls = [(65, 65), (70, 65), (65, 70), (128, 65), (0, -5)]
    make = functools.partial(Rig, two_keys, grid=single, key=["m", "n"], strategy=strategy)
    assert sweeps(make(), *calls) == tuned
    assert not any(sweeps(make(), *reversed(calls)))


def test_registered_strategy():
    ferrule.register_strategy("parity")(lambda value: value % 2)
    rig = Rig(two_keys, grid=single, strategy="parity")
    assert sweeps(rig, (0, 2), (0, 4), (0, 5)) == [True, False, True]
    with pytest.raises(SettingError, match="name of its own"):
        ferrule.register_strategy("log", abs)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [("lgo", "Did you mean 'log'"), (["log", "log"], "2 entries"), ({"m": "log"}, "'m'"), (3, "3 is not a strategy")],
)
def test_mistakes_are_named(strategy, message):
    with pytest.raises(SettingError, match=message):
        Rig(strategy=strategy)


def test_a_function_is_known_by_its_code_and_numbers_not_its_address():
    class Step:
        def __init__(self, size):
            self.size = size

        def __call__(self, value):
            return value // self.size

    def divide(size, value):
        return value // size

    makers = [Step, lambda n: Step(n).__call__, lambda n: functools.partial(divide, n), lambda n: lambda v, k=n: v // k]
    for make in makers:
        first, again, other = make(8), make(8), make(16)
        assert function_digest(first) == function_digest(again) != function_digest(other)


def dividing(configs, arguments, **kwargs):
    return [config for config in configs if arguments["n"] % config.kwargs["BLOCK"] == 0]


def test_a_buckets_winner_must_pass_pruning():
    for restarted in (False, True):
        rig = Rig(strategy="log", prune_configs_by={"early_config_prune": dividing})
        assert [rig.run(n) for n in (128, 96, 80, 128, 96)] == [64, 32, 16, 64, 32]
        assert rig.take() == ([] if restarted else [16, 32, 64, 16, 32])


def test_a_value_with_one_config_does_not_decide_for_its_bucket():
    rig = Rig(strategy="log", prune_configs_by={"early_config_prune": dividing})
    assert [rig.run(n) for n in (80, 128, 80)] == [16, 64, 16]


def test_a_neighbours_winner_must_pass_pruning():
    rig = Rig(prune_configs_by={"early_config_prune": dividing})
    assert rig.run(128) == 64
    with ferrule.settings(mode="frozen"):
        assert [rig.run(192), rig.run(96)] == [64, 16]


def test_a_neighbours_winner_must_leave_a_grid_that_fits(standin):
    rig = Rig(count, blocks(16, 64), smallest, grid=lambda meta: (1, meta["n"] // meta["BLOCK"]))
    out = standin.tensor(1)
    assert rig(out, out, 1024) == 16
    with ferrule.settings(mode="frozen"):
        assert rig(out, out, 2**21) == 64


def lengths(seed):
    return random.Random(seed).sample(range(2, 4096), 500)


def test_random_lengths_cost_few_sweeps_and_a_restart_none(warnings_logged, trials):
    rig = Rig(two_keys, blocks(16, 32), grid=single, key=["m", "n"], verify=False)
    assert 32 <= sum(sweeps(rig, *((7, n) for n in lengths(0)))) <= 32 + 12
    [warning] = warnings_logged()
    assert "'n' keeps changing" in warning and len(rig.kernel.cache) < 50
    trials.clear()
    rig = Rig(two_keys, blocks(16, 32), grid=single, key=["m", "n"], verify=False)
    sweeps(rig, *((7, n) for n in lengths(0)[:40] + [n for n in lengths(1)[:40] if n > 64]))
    assert trials == []
    with ferrule.settings(max_key_values=100):
        assert sweeps(Rig(two_keys, blocks(16, 32), grid=single, key=["m", "n"]), (7, 4097), (7, 4098)) == [True, True]


def test_a_shape_that_keeps_changing_is_bucketed_too(warnings_logged):
    with ferrule.settings(max_key_values=3):
        rig = Rig(two_keys, grid=single)
        assert sum(sweeps(rig, *((0, (5, n)) for n in range(100, 120)))) == 3
    assert len(warnings_logged()) == 1
    with ferrule.settings(mode="frozen", on_miss="raise"):
        assert sweeps(Rig(two_keys, grid=single), (0, (7, 125))) == [False]


def test_a_config_added_to_a_bucket_meets_its_winner_at_one_size():
    def rig(*sizes):
        return Rig(configs=blocks(*sizes), cost=lambda meta: meta["n"] * (1000 + meta["BLOCK"]), strategy="log")

    assert rig(64, 128).run(1024) == 64
    later = rig(64, 128, 256)
    assert later.run(513) == 64  # every config is twice as fast at this size
    assert later.take() == [64, 256]

import dataclasses
import logging
import os
import random
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest

import ferrule
from ferrule.log import logger
from ferrule.settings import Settings


@pytest.fixture
def read_environment(monkeypatch):
    """The settings of a new process with these variables."""

    def read(**variables):
        for name, text in variables.items():
            monkeypatch.setenv(name, text)
        return sys.modules["ferrule.settings"]._from_environment()

    return read


def test_a_change_takes_effect_at_once_and_a_block_undoes_only_its_own():
    try:
        change = ferrule.settings(mode="frozen")
        assert ferrule.settings().mode == "frozen"
        with pytest.raises(KeyError), change, ferrule.settings(mode="background") as inner:
            ferrule.settings(max_spills=1)
            assert inner.mode == "background"
            raise KeyError
        assert (ferrule.settings().mode, ferrule.settings().max_spills) == ("tune", 1)
    finally:
        ferrule.settings(max_spills=64)


@pytest.mark.parametrize("seed", range(20))
def test_each_setting_has_the_value_of_the_latest_call_that_has_not_ended(seed):
    rng, defaults = random.Random(seed), {"max_spills": 64, "max_key_values": 32}
    calls, blocks, kept = [defaults], [], []
    try:
        for value in range(100, 160):
            changes = dict.fromkeys(rng.sample(list(defaults), rng.randint(1, 2)), value)
            action = rng.choice(["plain", "plain, with its result kept", "enter", "enter", "exit", "exit", "drop"])
            if action == "exit" and blocks:
                block, ended = blocks.pop(rng.randrange(len(blocks)))
                block.__exit__(None, None, None)
                calls.remove(ended)
            elif action == "drop":
                kept.clear()
            elif action != "exit":
                calls.append(changes)
                kept.append(ferrule.settings(**changes))
                if action == "enter":
                    kept[-1].__enter__()
                    blocks.append((kept.pop(), changes))
                elif action == "plain":
                    kept.pop()
            expected = {name: each for call in calls for name, each in call.items()}
            assert {name: getattr(ferrule.settings(), name) for name in defaults} == expected
    finally:
        ferrule.settings(**defaults)


def test_many_plain_calls_within_a_block_leave_nothing_behind():
    with ferrule.settings(max_spills=1):
        tracemalloc.start()
        for _ in range(2000):
            ferrule.settings(max_spills=64)
        grown = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/settings.py")])
        tracemalloc.stop()
    assert sum(trace.size for trace in grown.traces) < 20_000 and ferrule.settings().max_spills == 64


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_blocks_end_in_a_child_that_is_forked_while_other_threads_change_settings():
    stop = threading.Event()

    def churn():
        while not stop.wait(0.0001):
            with ferrule.settings(verify=False):
                pass

    threads = [threading.Thread(target=churn) for _ in range(2)]
    [thread.start() for thread in threads]
    statuses = []
    for _ in range(5):
        with ferrule.settings(mode="frozen"):
            child, inside = os.fork(), ferrule.settings().mode
        if not child:
            os._exit((inside, ferrule.settings().mode) != ("frozen", "tune"))
        statuses.append(os.waitpid(child, 0)[1])
    stop.set()
    [thread.join() for thread in threads]
    assert statuses == [0] * 5 and ferrule.settings().verify


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("mode", " Frozen ", "frozen"),
        ("verify", "off", False),
        ("retune", "1", True),
        ("compile_workers", "3", 3),
        ("compile_deadline", "2.5", 2.5),
        ("snapshot_budget", "1.5GiB", 3 << 29),
        ("snapshot_budget", "0", 0),
        ("cache_dir", "~/kernels", Path.home() / "kernels"),
        ("cache_dir", " ~/my kernels\r\n", Path.home() / "my kernels"),
        ("cache_dir", "\t/data/c \r", Path("/data/c")),
        ("cache_dir", "here", Path.cwd() / "here"),
        ("db_url", "sqlite://", "sqlite://"),
    ],
)
def test_variables_and_arguments_agree(read_environment, name, text, value):
    assert getattr(read_environment(**{f"FERRULE_{name.upper()}": text}), name) == value
    for given in (text, value):
        with ferrule.settings(**{name: given}) as settings:
            assert getattr(settings, name) == value


@pytest.mark.parametrize("field", dataclasses.fields(Settings), ids=lambda field: field.name)
def test_every_setting_takes_its_default_and_refuses_a_list(field):
    with ferrule.settings(**{field.name: field.default}) as settings:
        assert getattr(settings, field.name) == field.default
    with pytest.raises(ferrule.FerruleError, match=f"The setting {field.name} must be"):
        ferrule.settings(**{field.name: []})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("mode", value) for value in ("fast", None)),
        *(("compile_workers", value) for value in (0, -1, 1.5, True)),
        *(("compile_deadline", value) for value in (0, float("nan"), float("inf"), True)),
        *(("snapshot_budget", value) for value in (-1, "lots")),
        *(("cache_dir", value) for value in ("", " ", "a\0b", "~nobody-by-this-name/c")),
        ("verify", 2),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(name, value):
    before = repr(ferrule.settings())
    with pytest.raises(ValueError, match=f"{name} must be") as caught:
        ferrule.settings(max_spills=1, **{name: value})
    assert repr(value) in str(caught.value) and repr(ferrule.settings()) == before


def test_a_bad_url_is_not_repeated():
    with pytest.raises(ValueError, match="must be an SQLAlchemy URL") as caught:
        ferrule.settings(db_url="me:hunter2@host")
    assert "hunter2" not in str(caught.value)


def test_misspellings_get_a_suggestion(read_environment, warnings_logged):
    with pytest.raises(ValueError, match="Did you mean 'cache_dir'"):
        ferrule.settings(cachedir="x")
    assert read_environment(FERRULE_DBURL="x", FERRULE_MODE="").mode == "tune"
    assert ["Did you mean 'FERRULE_DB_URL'" in warning for warning in warnings_logged()] == [True]


def test_assigning_is_refused():
    with pytest.raises(ValueError, match=r"ferrule\.settings\(mode=\.\.\.\)"):
        ferrule.settings().mode = "frozen"


def test_the_programs_own_log_level_comes_back(caplog):
    with caplog.at_level(logging.ERROR, "ferrule"):
        with ferrule.settings(log_level="info"), ferrule.settings(log_level="debug"):
            assert logger.level == logging.DEBUG
        assert logger.level == logging.ERROR


def test_the_log_level_works_with_and_without_the_programs_own_logging(run_python):
    source = """
        import logging, ferrule
        ferrule.settings()
        logging.getLogger("ferrule").info("first")
        logging.getLogger("ferrule").debug("hidden")
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("ferrule").info("second")
    """
    assert run_python(source, FERRULE_LOG_LEVEL="info").stderr == "first\nferrule: second\n"

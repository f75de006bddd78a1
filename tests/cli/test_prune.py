import json
import time

import pytest

from ferrule.store import pruning
from ferrule.store.catalog import opened
from ferrule.store.database import Database
from ferrule.store.tuning_results import ResultFilter
from tests.cli.commands import as_json, command, refuse, succeed
from tests.store.results import A100, history, problem, store, stored
from tests.store.test_format import load


def aged(days, result=None, **identity):
    store({problem(**identity): result or history()}, updated=time.time() - days * 86400)


def left():
    return sorted(f"{key.family.kernel} {key.family.code}" for key in stored())


@pytest.fixture
def workload_of(tmp_path):
    """A function that writes a workload of one kernel."""

    def write(kernel, code):
        header = {"format": "ferrule workload", "version": 1}
        variant = {"variant": "v", "kernel": kernel, "code": code, "program": "p", "obstacle": "", "tuning": None}
        call = {"args": [], "kwargs": {}, "storages": [], "grid": [1]}
        lines = header, {"program": "p", "objects": [{}]}, variant | call
        (path := tmp_path / f"{code}.workload").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return path

    return write


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "--stale-code --workload FILE"),
        (["--kernel", "*", "--dry-run"], "Nothing was pruned"),
        (["--older-than", "0", "--workload", "w"], "only serves --stale-code"),
        (["--older-than", "nan"], "not a number of days"),
        (["--older-than", "-1"], "not a number of days"),
        (["--triton-before", "new"], "'new' is not a version"),
    ],
)
def test_without_a_sound_selector_nothing_goes(options, words):
    aged(99, code="a")
    assert words in refuse("db", "prune", *options, status=2) and left() == ["matmul a"]


def test_triton_versions_compare_as_numbers(db_url):
    for version in ("3.6.0", "3.9.1+git1a2b", "3.10", "3.10.0", "3.10.0rc1", "4.0.0", "unknown"):
        aged(0, code=version, triton=version)
    arguments, before = ("db", "prune", "--triton-before", "3.10.0"), left()
    assert as_json(*arguments, "--older-than", 1)["results"] == as_json(*arguments, "--device", "A100")["results"] == 0
    planned = as_json(*arguments, "--dry-run")
    assert [item["code"] for item in planned["deleted"]] == ["3.6.0", "3.9.1+git1a2b"] and left() == before
    assert (planned["results"], planned["timings"]) == (2, 4) and as_json(*arguments) == {**planned, "dry_run": False}
    assert sorted(set(before) - set(left())) == ["matmul 3.6.0", "matmul 3.9.1+git1a2b"]
    with Database(db_url).engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM ferrule_timings").scalar() == 10


def test_later_code_alone_is_only_a_suspicion():
    aged(99, code="a")
    aged(1, code="b")
    done = command("db", "prune", "--stale-code")
    assert "Suspected, but kept" in done.out and "another kernel of the same name" in done.out
    assert done.status == 0 and "--older-than" in done.err and left() == ["matmul a", "matmul b"]


def test_workloads_vouch_for_their_code(db_url, workload_of):
    for days, code in enumerate(["edited", "live", "twin", "stale"]):
        aged(days, code=code)
        aged(days, code=code, kernel="unrecorded")
    before = left()
    options = "--workload", workload_of("matmul", "live"), "--workload", workload_of("matmul", "twin")
    outcome = as_json("db", "prune", "--stale-code", *options)
    assert set(before) - set(left()) == {"matmul stale"}
    assert [item["reason"] for item in outcome["deleted"]] == ["code live came later, and a workload uses that"]
    assert [item["code"] for item in outcome["kept"]] == ["edited", "live", "stale", "twin"]
    succeed("db", "prune", "--stale-code", *options, "--older-than", 0)
    assert left() == ["matmul live", "matmul twin", "unrecorded edited"]


def test_an_age_limit_vouches_for_recent_code():
    for days, code in [(0, "latest"), (10, "recent"), (50, "stale"), (60, "revived")]:
        aged(days, code=code)
    aged(5, code="revived", triton="3.7.0")
    aged(99, code="elsewhere", device=A100)
    aged(99, code="settled", kernel="other")
    aged(0, history(None), code="unfinished", kernel="other")
    before = left()
    out = succeed("db", "prune", "--stale-code", "--older-than", 30)
    assert set(before) - set(left()) == {"matmul stale"} and len(left()) == len(before) - 1
    assert "stale" in out.partition("Suspected")[0] and "Deleted 1 result, 2 timings and 0 expired leases" in out


def test_selectors_add_up():
    for days, code, triton in [(0, "latest", "3.8.0"), (2, "stale", "3.8.0"), (0, "latest", "3.6.0")]:
        aged(days, code=code, triton=triton)
    succeed("db", "prune", "--stale-code", "--triton-before", "3.8", "--older-than", 0)
    assert left() == ["matmul latest"]


def test_age_alone_takes_whole_families():
    aged(50, code="a", size=1)
    aged(1, code="a", size=2)
    aged(50, code="b")
    aged(50, code="b", kernel="other")
    succeed("db", "prune", "--older-than", 30, "--kernel", "mat*")
    assert left() == ["matmul a", "matmul a", "other b"]


def test_expired_leases_go_and_others_stay(db_url):
    database = Database(db_url)
    for size, seconds in [(1, -1), (2, 600)]:
        assert database.claim(problem(size), "holder", seconds, lambda holder: False)
    counts = [as_json("db", "prune", "--stale-code", *extra)["leases"] for extra in (["--dry-run"], [], [])]
    assert counts == [1, 1, 0] and not database.claim(problem(2), "another", 1, lambda holder: False)


def test_what_is_written_after_the_verdict_stays(db_url):
    aged(50, size=1)
    with opened(db_url) as catalog:
        verdicts = pruning.judge(catalog.tallies(ResultFilter()), pruning.Rules(older_than_days=30))
        aged(0, size=2)
        assert pruning.carry_out(catalog, verdicts, dry_run=False).results == 1
    assert list(stored()) == [problem(2)]


def test_a_bad_workload_stops_everything(tmp_path):
    aged(99, code="a")
    (tmp_path / "bad").write_text("{")
    assert "bad" in refuse("db", "prune", "--stale-code", "--triton-before", 9, "--workload", tmp_path / "bad")
    assert left() == ["matmul a"]


def test_a_database_from_before_leases_can_be_pruned(cache_dir):
    cache_dir.mkdir()
    load(1, cache_dir / "tuning.db")
    assert as_json("db", "prune", "--triton-before", 4)["timings"] == 6 and not stored()

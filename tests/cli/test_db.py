import io
import json
import random
import sys
import threading
import time
import types

import pytest

import ferrule
from ferrule.store import catalog, result_merge
from ferrule.store.current import current_store
from ferrule.store.database import Database
from ferrule.store.records import History, Problem, Timing
from ferrule.store.tuning_results import ResultFilter
from tests.cli.commands import as_json, command, refuse, succeed
from tests.store.results import (
    A100,
    config,
    exported,
    family,
    history,
    problem,
    random_history,
    random_problem,
    random_results,
    store,
    stored,
)
from tests.tune.rig import Rig

MIXED = history(64, {16: "failed", 32: 20.0, 64: 10.0, 128: "rejected"})
SOME = {
    problem(1024): MIXED,
    problem(128): history(32),
    problem(kernel="softmax", device=A100): history(),
    problem(kernel="soft_max"): history(None),
}


@pytest.fixture
def file_of(tmp_path):
    def write(results, name="results.json"):
        (tmp_path / name).write_text(exported(results))
        return tmp_path / name

    return write


def test_list(db_url):
    store(SOME)
    lines = [" ".join(line.split()) for line in succeed("db", "list").splitlines()]
    assert lines[0].startswith("matmul on NVIDIA H100") and lines[1:4] == [
        "id key winner us configs updated",
        f"{problem(128).id[:10]} M=128 float16 BLOCK=32 num_warps=4 20.00 2 2023-11-14",
        f"{problem(1024).id[:10]} M=1024 float16 BLOCK=64 num_warps=4 10.00 4 2023-11-14",
    ]
    _, second, third, _ = as_json("db", "list")
    assert third["winner"] is None and second == {
        "id": problem().id,
        "kernel": "matmul",
        "code": family().code,
        "device": family().device,
        "compiler": family().compiler,
        "timer": "events",
        "key": {"M": 1024},
        "buckets": {},
        "constants": {},
        "dtypes": {"a": "torch.float16"},
        "subset": "",
        "configs": 4,
        "updated": "2023-11-14T22:13:20Z",
        "winner": {"config": {"BLOCK": 64, "num_warps": 4}, "search": "search", "checked": "peers", "median_us": 10.0},
    }


def test_filters(db_url, file_of):
    store(SOME)
    for options, kernels in [
        (["--kernel", "soft"], set()),
        (["--kernel", "SOFTMAX"], set()),
        (["--kernel", "soft%"], set()),
        (["--kernel", "soft*"], {"softmax", "soft_max"}),
        (["--kernel", "*_m[a-z]?", "--kernel", "matmul"], {"soft_max", "matmul"}),
        (["--kernel", "soft*", "--device", "h100"], {"soft_max"}),
    ]:
        assert {item["kernel"] for item in as_json("db", "list", *options)} == kernels
        differing = json.loads(command("db", "diff", file_of({}), "--json", *options).out)
        assert {item["kernel"] for item in differing} == kernels
    assert "no results for the kernel 'soft'" in command("db", "list", "--kernel", "soft").err
    assert succeed("db", "export", "-", "--device", "sm_80") == exported({p: SOME[p] for p in list(SOME)[2:3]})


def test_show(db_url):
    store({**SOME, problem(kernel="decade"): history()})
    lines = [" ".join(line.split()) for line in succeed("db", "show", problem().id[:6]).splitlines()]
    assert "key M=1024" in lines and lines[-4:] == [
        "BLOCK=64 num_warps=4 winner 1.00x 10.00 9.500 11.00 24",
        "BLOCK=32 num_warps=4 timed 2.00x 20.00 19.50 21.00 24",
        "BLOCK=16 num_warps=4 failed - - - - 0 why it is failed",
        "BLOCK=128 num_warps=4 rejected - - - - 0 why it is rejected",
    ]
    [shown] = as_json("db", "show", problem().id)
    assert [timing["config"]["BLOCK"] for timing in shown["timings"]] == [64, 32, 16, 128]
    assert [len(as_json("db", "show", *what)) for what in (["matmul"], ["decade"], ["*", "--device", "A100"])] == [
        2,
        1,
        1,
    ]
    assert "no results for the kernel 'abcdef'" in refuse("db", "show", "abcdef")


def test_stored_text_cannot_steer_the_terminal(file_of):
    store({problem(kernel="[red]\x1b[2J"): History(None, {"{}": Timing("{}", "failed", reason="one\ntwo")})})
    for arguments in (["list"], ["show", "*"], ["diff", file_of({})], ["prune", "--older-than", "0", "--dry-run"]):
        out = command("db", *arguments).out
        assert "[red]\\x1b[2J" in out and "\x1b" not in out and "\ntwo" not in out


def test_equal_contents_give_equal_bytes_and_come_back_exactly(db_url, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_PAGE", 35)
    rng = random.Random(0)
    results = random_results(rng, 140)
    store(dict(rng.sample(list(results.items()), len(results))), updated=rng.random())
    written = as_json("db", "export", file := tmp_path / "out.json")
    assert file.read_text() == exported(results)
    assert (written["results"], written["timings"]) == (len(results), sum(len(h.timings) for h in results.values()))
    with ferrule.settings(db_url=f"sqlite:///{tmp_path}/other.db"):
        assert as_json("db", "import", file)["added"] == len(results)
        assert succeed("db", "export", "-") == file.read_text()
    other = Database(tmp_path / "other.db")
    assert all(other.history(problem) == history for problem, history in results.items())
    for arguments in (["list"], ["show", "*"]):
        assert len(as_json("db", *arguments)) == len(results) and succeed("db", *arguments)


def test_winners_only_keeps_what_a_launch_needs():
    store({**SOME, Problem.of_crashes(family()): history(None, {8: "fatal", 4: "interrupted"})})
    assert succeed("db", "export", "-", "--winners-only", "--device", "H100") == exported(
        {
            problem(1024): history(64, {64: 10.0, 128: "rejected"}),
            problem(128): history(32, {32: 20.0}),
            Problem.of_crashes(family()): history(None, {8: "fatal"}),
        }
    )


def test_an_imported_winner_spares_another_machine_the_tuning(db_url, tmp_path):
    with ferrule.settings(db_url=None, cache_dir=tmp_path / "first"):
        assert Rig().run(40) == 64
        succeed("db", "export", tmp_path / "out.json")
    succeed("db", "import", tmp_path / "out.json")
    rig = Rig()
    assert rig.run(40) == 64 and not rig.take()


def merged_by_hand(ours, theirs, replace):
    expected = dict(ours)
    for key, new in theirs.items():
        old = ours.get(key, History(None, {}))
        condemned = [text for text, timing in old.timings.items() if timing.status in ("rejected", "fatal")]
        takes = new.winner and (replace or (not old.winner and new.winner.config not in condemned))
        timings = {**old.timings, **{text: t for text, t in new.timings.items() if replace or text not in old.timings}}
        for text in old.timings.keys() & new.timings.keys():
            sides = {timing.status: timing for timing in (old.timings[text], new.timings[text])}
            if sides.keys() == {"timed", "rejected"}:
                timings[text] = sides["rejected"]
        expected[key] = History(new.winner if takes else old.winner, timings)
    return expected


@pytest.mark.parametrize("replace", [False, True])
def test_import_merges_and_stamps_what_it_changes(db_url, file_of, replace, monkeypatch):
    rng, configs = random.Random(replace), list(map(config, range(4)))
    keys = [random_problem(rng) for _ in range(200)]
    ours, theirs = ({key: random_history(rng, configs) for key in rng.sample(keys, 150)} for _ in range(2))
    store(ours, updated=1.7e9)
    monkeypatch.setattr(result_merge, "time", types.SimpleNamespace(time=lambda: 1.7e9 + 0.001))  # a coarse clock
    arguments = "db", "import", file_of(theirs), *["--replace"] * replace
    outcome, expected = as_json(*arguments), merged_by_hand(ours, theirs, replace)
    assert (after := stored()) == expected
    touched = {key for key in expected if expected[key] != ours.get(key)}
    assert {key for key in after if after[key].updated != 1.7e9} == touched
    assert len({after[key].updated for key in touched}) == len(touched) == outcome["added"] + outcome["changed"]
    assert (outcome["added"], outcome["unchanged"]) == (len(theirs.keys() - ours), len(theirs) - len(touched))
    assert as_json(*arguments)["unchanged"] == len(theirs)
    assert all(history.updated == after[key].updated for key, history in stored().items())


def test_import_says_whose_winner_stands(file_of, monkeypatch):
    store({problem(): history(64)})
    file = file_of({problem(): history(32), problem(kernel="other"): history()})
    out = succeed("db", "import", file, "--kernel", "matmul")
    assert "winners of 1 result. The database's were kept; --replace takes" in out and stored() == {
        problem(): history()
    }
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(file.read_bytes())))
    assert "The file's were taken" in succeed("db", "import", "-", "--replace") and stored()[problem()] == history(32)


def test_a_fault_at_the_end_of_a_file_undoes_all_of_it(db_url, file_of):
    store(SOME)
    file = file_of({problem(size): history(32) for size in range(200)})
    file.write_text(file.read_text().replace('"M":199', '"M":NaN'))
    message = refuse("db", "import", file, "--replace")
    assert (
        f"{file} is damaged at line" in message and "results[199].key" in message and "Nothing was imported" in message
    )
    assert stored() == SOME and {history.updated for history in stored().values()} == {1.7e9}


@pytest.mark.services
def test_a_machines_copy_of_a_server_sees_an_import(postgres, file_of, cache_dir):
    with ferrule.settings(db_url=postgres.new_database()):
        store({problem(): history(64)})
        assert current_store().read_family(family()).winners == {problem(): history(64).winner}
        succeed("db", "import", "--replace", file_of({problem(): history(32, {32: 1.0})}))
        current_store().read_family(family())
    assert stored(cache_dir / "tuning.db") == {problem(): history(32, {32: 1.0, 64: 10.0})}


@pytest.mark.services
def test_import_merges_with_a_result_that_arrives_meanwhile(postgres, file_of):
    with ferrule.settings(db_url=(url := postgres.new_database())), catalog.opened(url, create=True) as rival:
        outcomes, file = [], file_of({problem(): history(32, {16: 1.0, 32: 1.0})})
        importer = threading.Thread(target=lambda: outcomes.append(command("db", "import", file)))

        def results():
            yield from ((problem(size), history(64)) for size in range(1024, 1024 + 64))  # one whole batch
            importer.start()
            while importer.is_alive() and not postgres.execute(url, "SELECT 1 FROM pg_locks WHERE NOT granted"):
                time.sleep(0.01)

        result_merge.merge(rival, results(), replace=False)
        importer.join()
        assert outcomes[0].status == 0 and stored()[problem()] == history(64, {16: 1.0, 32: 20.0, 64: 10.0})


def test_diff(db_url, file_of):
    same = {problem(0): MIXED}
    old = {**same, problem(1): history(), problem(3): history(64), problem(4): history()}
    new = {**same, problem(2): history(), problem(3): history(32), problem(4): history(64, {32: 25.0, 64: 10.0})}
    store(old)
    done = command("db", "diff", file := file_of(new))
    assert done.status == 1 and [line[:1] + line[13:] for line in done.out.splitlines()[1:5]] == [
        "- M=1 float16: BLOCK=64 num_warps=4 (10.00 us)",
        "+ M=2 float16: BLOCK=64 num_warps=4 (10.00 us)",
        "~ M=3 float16: BLOCK=64 num_warps=4 (10.00 us) -> BLOCK=32 num_warps=4 (20.00 us)",
        "~ M=4 float16: BLOCK=64 num_warps=4 (10.00 us), same winner, 1 timing changed",
    ]
    changes = json.loads(command("db", "diff", file, "--json", "--winners-only").out)
    assert [item["change"] for item in changes] == ["removed", "added", "winner"]
    assert [changes[2][side]["config"]["BLOCK"] for side in ("old", "new")] == [64, 32]
    assert "agree" in succeed("db", "diff", file_of(old)) and as_json("db", "diff", file_of(old)) == []


def test_diff_of_two_files_in_any_order(file_of, cache_dir):
    rng = random.Random(0)
    old = random_results(rng, 80)
    new = {key: rng.choice([old[key], random_history(rng)]) for key in list(old)[20:]} | random_results(rng, 20)
    document = json.loads(exported(new))
    rng.shuffle(document["results"])
    (second := file_of({}, "new.json")).write_text(json.dumps(document))
    found = [item["id"] for item in json.loads(command("db", "diff", file_of(old), second, "--json").out)]
    assert sorted(found) == sorted(key.id for key in old | new if old.get(key) != new.get(key))
    assert not cache_dir.exists()


def test_a_reader_that_pauses_does_not_keep_a_tuner_from_writing(db_url):
    store({problem(size): history() for size in range(100)})
    with catalog.opened(db_url) as opened:
        results = opened.results(ResultFilter())
        next(results)
        Database(db_url).record(problem(99), [], history(32).winner, fresh=True, seen=history().winner)
        assert dict(results)[problem(99)] == history(32, {})

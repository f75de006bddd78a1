"""Processes that share a store end with one winner for each key, and only one of them tunes it."""

import json
import os
import signal
import threading
import time

import pytest
import sqlalchemy

import ferrule
from benchmarks.ranks import BLOCKS, Ranks
from ferrule.store import leases
from ferrule.store.current import current_store
from ferrule.store.database import Database
from ferrule.store.records import Family, Problem, Timing, Winner

from .rig import Rig, blocks, largest, smallest
from .test_modes import until

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
PROBLEM = Problem(Family("kernel", "code", "device", "compiler", "clock"), "{}", "{}", "{}", "{}")


def committed(url):
    """Each key's winning block."""
    database = Database(url)
    rows = database._read(sqlalchemy.text("SELECT key, winner FROM ferrule_problems"))
    database.engine.dispose()
    return {json.loads(key)["n"]: json.loads(winner)["BLOCK"] for key, winner in rows if winner}


def wait_for(condition):
    give_up = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.01)


def test_sixteen_cold_processes_agree_on_fifty_keys(db_url, tmp_path):
    ranks = Ranks(16, 50, tmp_path)
    assert ranks.join() == [0] * 16 and ranks.warnings() == []
    assert ranks.winners() == {key: {block} for key, block in committed(db_url).items()}
    assert len(ranks.winners()) == 50 and ranks.trials() <= 1.2 * 50 * len(BLOCKS)
    assert set(committed(db_url).values()) == set(BLOCKS)  # noise did decide


def test_killed_processes_and_a_crash_of_the_server_lose_nothing(db_url, tmp_path, request):
    ranks = Ranks(16, 50, tmp_path)
    wait_for(lambda: len(ranks.winners()) >= 8)
    for process in ranks.processes[:4]:
        process.kill()
    before = committed(db_url)
    if db_url.startswith("postgresql"):
        (server := request.getfixturevalue("postgres")).crash()
        server.start()
    assert ranks.join() == [-signal.SIGKILL] * 4 + [0] * 12
    assert before and committed(db_url).items() >= before.items() and len(ranks.winners()) == 50
    assert all(ranks.winners()[key] >= {block} for key, block in before.items())


class Holder(threading.Thread):
    """Stands for another process, which is in the middle of a sweep until it is told to go on."""

    def __init__(self, monkeypatch, cost=smallest):
        super().__init__(daemon=True)
        self.began, self.may_end, self._cost = threading.Event(), threading.Event(), cost
        # Threads of one process take turns at timing, and processes do not.
        monkeypatch.setattr("ferrule.tune.coordination._timing", Unlocked())
        monkeypatch.setattr("ferrule.tune.crash_log._watching", Unlocked())
        self.start()
        assert self.began.wait(60)

    def _timed(self, meta):
        self.began.set()
        assert self.may_end.wait(60)
        return self._cost(meta)

    def run(self):
        self.block = Rig(cost=self._timed).run(40)

    def finish(self):
        self.may_end.set()
        self.join()
        return self.block


class Unlocked:
    def __enter__(self): ...

    def __exit__(self, *exception): ...

    def is_mine(self):
        return False


def test_a_waiter_takes_the_holders_winner_though_that_outlasts_a_lease(db_url, monkeypatch, caplog):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 2.0)
    monkeypatch.setattr(leases, "_keeper", leases._Keeper())
    holder, rig = Holder(monkeypatch), Rig(cost=largest)
    threading.Timer(2.6, holder.may_end.set).start()
    with ferrule.settings(log_level="info"):
        assert (rig.run(40), rig.take(), holder.finish()) == (16, [], 16)
    assert "another process" in caplog.text


def test_the_wait_is_bounded_and_the_first_to_finish_decides(db_url, monkeypatch, warnings_logged):
    holder, rig = Holder(monkeypatch), Rig(cost=largest)
    with ferrule.settings(lease_wait=0.05):
        assert rig.run(40) == 64
    assert holder.finish() == 64 and committed(db_url) == {40: 64}
    [warning] = warnings_logged()
    assert "lease_wait" in warning and '"n":40' in warning


def test_a_winner_that_failed_here_is_not_taken_over(monkeypatch):
    holder = Holder(monkeypatch, cost=lambda meta: float("inf") if meta["BLOCK"] == 64 else meta["BLOCK"])
    with ferrule.settings(lease_wait=0.05):
        assert Rig(cost=largest).run(40) == 64
    assert holder.finish() == 16


def test_another_key_does_not_wait(monkeypatch, warnings_logged):
    holder = Holder(monkeypatch)
    with ferrule.settings(lease_wait=5):
        assert Rig().run(41) == 64
    assert holder.finish() == 16 and not warnings_logged()


def test_ranks_that_retune_together_tune_once(monkeypatch):
    assert Rig().run(40) == 64
    with ferrule.settings(retune=True):
        holder, rig = Holder(monkeypatch), Rig(cost=largest)
        threading.Timer(0.3, holder.may_end.set).start()
        assert (rig.run(40), rig.take(), holder.finish()) == (16, [], 16)


@pytest.mark.parametrize(("added", "winner"), [(8, 64), (128, 128)])
def test_programs_with_other_configs_keep_their_winners_in_a_bucket(added, winner):
    def run(n, *more):
        rig = Rig(configs=blocks(16, 32, 64, *more), cost=lambda meta: meta["n"] * (1 + largest(meta)), strategy="log")
        return rig.run(n)

    assert [run(33), run(63, added), run(33), run(63, added)] == [64, winner] * 2


def test_a_retune_that_is_interrupted_leaves_the_old_winner(db_url):
    def cost(meta):
        if len(rig.timed) == 2:
            raise KeyboardInterrupt
        return smallest(meta)

    assert Rig().run(40) == 64
    with ferrule.settings(retune=True), pytest.raises(KeyboardInterrupt):
        (rig := Rig(cost=cost)).run(40)
    assert committed(db_url) == {40: 64}


def test_of_two_retunes_the_first_to_finish_decides(db_url, monkeypatch):
    assert Rig(cost=lambda meta: abs(meta["BLOCK"] - 33)).run(40) == 32
    with ferrule.settings(retune=True, lease_wait=0.05):
        holder = Holder(monkeypatch)
        assert (Rig().run(40), holder.finish()) == (64, 64)
    assert committed(db_url) == {40: 64}


def test_a_retune_reaches_an_automatic_bucket():
    with ferrule.settings(max_key_values=2):
        assert list(map(Rig().run, (40, 41, 42))) == [64] * 3
        with ferrule.settings(retune=True):
            assert list(map(Rig(cost=smallest).run, (40, 41, 42))) == [16] * 3
        assert Rig().run(42) == 16


@pytest.mark.parametrize("saved_earlier", [False, True])
def test_a_winner_that_the_second_to_finish_found_wrong_does_not_stand(saved_earlier):
    store, first, second = current_store(), Winner('{"A":1}', "search", ""), Winner('{"A":2}', "search", "")
    verdicts = [Timing(first.config, "rejected")]
    store.record(PROBLEM, [], first)
    if saved_earlier:
        store.record(PROBLEM, [verdicts.pop()])
    assert store.record(PROBLEM, verdicts, second) == second
    assert store.read_family(PROBLEM.family).verdicts == {PROBLEM: [Timing(first.config, "rejected")]}


def test_a_process_that_can_start_no_thread_still_takes_a_lease(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(leases, "_keeper", leases._Keeper())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    lease = leases.Lease(current_store(), PROBLEM)
    assert lease.claim()
    lease.release()


def test_a_forked_child_keeps_a_database_that_is_in_memory():
    with ferrule.settings(db_url="sqlite://"):
        current_store().record(PROBLEM, [], winner := Winner("{}", "search", ""))
        if (child := os.fork()) == 0:
            os._exit(int(current_store().latest(PROBLEM).winner != winner))
    assert os.waitpid(child, 0)[1] == 0


def test_in_the_background_calls_go_on_and_then_take_the_holders_winner(monkeypatch):
    holder, rig = Holder(monkeypatch, cost=lambda meta: abs(meta["BLOCK"] - 32)), Rig(cost=largest)
    with ferrule.settings(mode="background"):
        assert [rig.run(40) for _ in range(8)] == [16] * 8
        holder.may_end.set()
        until(lambda: rig.kernel.cache, lambda: rig.run(40))
        assert (rig.run(40), rig.take(), holder.finish()) == (32, [], 32)


def test_nobody_waits_for_a_background_sweep_whose_calls_have_stopped(stored, warnings_logged):
    with ferrule.settings(mode="background"):
        stalled = Rig(cost=smallest)
        until(lambda: stalled.timed, lambda: stalled.run(40))
    assert len(stored("SELECT * FROM ferrule_leases")) == 1
    with ferrule.settings(lease_wait=1):
        winner = Rig(cost=lambda meta: 1e-9 if meta["BLOCK"] == 64 else 1).run(40)
    with ferrule.settings(mode="background"):
        until(lambda: stalled.kernel.cache, lambda: stalled.run(40))
        assert stalled.run(40) == winner and not warnings_logged()


def test_a_background_lease_is_not_renewed_for_ever(monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.1)
    monkeypatch.setattr(leases, "_keeper", leases._Keeper())
    with ferrule.settings(lease_wait=0.1):
        stalled, other = (leases.Lease(current_store(), PROBLEM, background=True) for _ in range(2))
        assert stalled.claim()
        wait_for(other.claim)
    stalled.release()
    other.release()


def test_a_fork_waits_for_a_thread_that_is_inside_sqlite():
    """The child would inherit SQLite's own locks, held by a thread that it does not have."""
    inside, left = threading.Event(), []

    def linger(database):
        inside.set()
        time.sleep(0.2)
        left.append(True)

    threading.Thread(target=current_store().client.attempt, args=("read", linger, None)).start()
    assert inside.wait(60)
    if (child := os.fork()) == 0:
        os._exit(0 if left and leases.Lease(current_store(), PROBLEM).claim() else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_holder_on_another_machine_is_replaced_when_its_lease_expires(db_url):
    store, lease = current_store(), leases.Lease(current_store(), PROBLEM)
    assert store.claim(PROBLEM, "elsewhere 1 0", 3600, leases.has_ended) and not lease.claim()
    store.renew(["elsewhere 1 0"], 0.05)
    wait_for(lease.claim)
    store.release(PROBLEM, "elsewhere 1 0")  # it was only slow, and must not end the new lease
    assert not store.claim(PROBLEM, "elsewhere 2 0", 1, leases.has_ended)
    lease.release()
    assert store.claim(PROBLEM, "elsewhere 2 0", 1, leases.has_ended)


def test_a_holder_that_died_on_this_machine_is_replaced_at_once(db_url):
    current_store().open()
    if (child := os.fork()) == 0:
        os._exit(int(not leases.Lease(current_store(), PROBLEM).claim()))
    assert os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT).si_status == 0  # it stays a zombie
    lease = leases.Lease(current_store(), PROBLEM)
    assert lease.claim()
    lease.release()
    os.waitpid(child, 0)


def test_a_sweep_that_raises_gives_up_its_lease(db_url, warnings_logged):
    with pytest.raises(ZeroDivisionError):
        Rig(cost=lambda meta: 1 / 0).run(40)
    with ferrule.settings(lease_wait=0.5):
        assert Rig().run(40) == 64
    assert not warnings_logged()

"""The cache folder on a network file system, by a made-up table of mounts."""

import contextlib
import os
import socket
import sqlite3

import pytest

from ferrule.cli.doctor import _Notice, _store
from ferrule.store import folder, mounts
from tests.store.test_store import restart, trials


@pytest.fixture
def mount(tmp_path, monkeypatch):
    def mount(*lines, host="node1"):
        (table := tmp_path / "mounts").write_text("".join(f"source {line} 0 0\n" for line in ("/ ext4 rw", *lines)))
        monkeypatch.setattr(mounts, "_TABLE", table)
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        folder._safe_to_lock.cache_clear()
        restart()

    return mount


@pytest.mark.parametrize(
    ("lines", "is_local"),
    [
        (["{} nfs4 rw,vers=4.2,local_lock=none"], False),
        (["{} nfs rw,vers=3,nolock,local_lock=all"], True),
        (["{} nfs4 rw,local_lock=flock"], False),
        (["{} nfs4 rw,local_lock=posix"], True),
        (["{} lustre rw,flock"], False),
        (["{} lustre rw,localflock"], True),
        (["{} fuse.sshfs rw"], True),
        (["{} fuse rw"], True),
        (["{} fuse.geesefs rw"], True),
        (["{} fuse.glusterfs rw"], False),
        (["{} fuseblk rw"], False),
        (["{} autofs rw", "{} nfs rw,nolock"], True),
        (["{}/cache xfs rw", "{} nfs rw,nolock"], False),
        (["{}/ca nfs rw,nolock"], False),
    ],
)
def test_the_innermost_mount_decides(mount, tmp_path, lines, is_local):
    (home := tmp_path / "my home").mkdir()
    (tmp_path / "link").symlink_to(home)
    mount(*(line.format(str(home).replace(" ", r"\040")) for line in lines))
    assert mounts.has_local_locks(tmp_path / "link/cache/ferrule", "posix") == is_local


def test_machines_that_cannot_see_each_others_locks_write_no_common_file(mount, cache_dir):
    assert trials(100) == 3
    before = (cache_dir / "tuning.db").read_bytes()
    for host, size, expected in [("node1", 50, 3), ("node2", 20, 3), ("node1", 50, 0), ("node1", 20, 3)]:
        mount(f"{cache_dir} nfs rw,nolock", host=host)
        assert (trials(100), trials(size)) == (0, expected)
    assert (cache_dir / "tuning.db").read_bytes() == before
    assert sorted(path.name for path in (cache_dir / "hosts/node2").iterdir()) == ["trials", "tuning.db"]


def test_results_outlive_a_host_name(mount, cache_dir):
    for host, expected in [("pod-a", 3), ("pod-b", 0), ("pod-c", 0)]:
        mount(f"{cache_dir} lustre rw,localflock", host=host)
        assert trials(100) == expected
    assert [path.name for path in cache_dir.iterdir()] == ["hosts"]


def test_a_read_only_folder_serves_the_latest_results(mount, cache_dir, monkeypatch):
    mount(f"{cache_dir} beegfs rw")
    trials(100)
    monkeypatch.setattr(os, "access", lambda *arguments: False)
    mount(f"{cache_dir} beegfs ro", host="node2")
    assert folder.local_file() == cache_dir / "hosts/node1/tuning.db"


def test_a_database_in_the_middle_of_a_write_is_not_copied(mount, cache_dir):
    trials(100)
    (cache_dir / "tuning.db-journal").touch()
    mount(f"{cache_dir} nfs rw,nolock")
    assert not folder.local_file().exists()


def test_a_copy_can_be_written_and_is_made_only_once(mount, cache_dir):
    trials(100)
    (cache_dir / "tuning.db").chmod(0o444)
    mount(f"{cache_dir} nfs rw,nolock")
    assert folder.local_file().stat().st_mode & 0o200
    folder.local_file().unlink()  # as the doctor advises for a corrupt one
    mount(f"{cache_dir} nfs rw,nolock")
    assert trials(100) == 3


def test_where_only_flock_is_local_the_database_is_shared(mount, cache_dir):
    mount(f"{cache_dir} nfs4 rw,local_lock=flock")
    assert (folder.local_file(), folder.cache_folder()) == (cache_dir / "tuning.db", cache_dir / "hosts/node1")


def test_the_doctor_says_that_machines_tune_apart(mount, cache_dir):
    mount(f"{cache_dir} nfs rw,nolock")
    with pytest.raises(_Notice, match="each has its own database"):
        _store()


def test_the_journal_needs_no_shared_memory(cache_dir):
    trials()
    with contextlib.closing(sqlite3.connect(cache_dir / "tuning.db")) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("delete",)

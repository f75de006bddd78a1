"""A damaged or unwritable Triton cache costs one warning, never the launch."""

import os

import pytest

import ferrule
from ferrule.triton_api import disk_cache

from .helpers import scale

pytestmark = pytest.mark.versions


@pytest.mark.parametrize("name", ["scale.cubin", "scale.json", "__grp__scale.json"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_truncated_file(twins, standin, x, name, fraction, warnings_logged, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    disk_cache.prepare_disk_cache()  # or the substitute for an earlier test's folder would stay in use
    twins.stock()[(2,)](x, 64, 0.5)
    (expected,) = standin.take()
    (path,) = (tmp_path / "triton").glob(f"*/{name}")
    os.truncate(path, int(path.stat().st_size * fraction))

    # Neither a warm call nor a second kernel warns again.
    for kernel in (twins.kernel, twins.kernel, ferrule.jit(scale)):
        kernel[(2,)](x, 64, 0.5)
    assert standin.take() == [expected] * 3
    assert len(warnings_logged()) == 1


def test_unwritable_folder(twins, standin, x, warnings_logged, monkeypatch, tmp_path):
    # Permissions do not stop root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "triton"))
    for count in (64, 64, 65):
        twins.kernel[(2,)](x, count, 0.5)
    assert [launch.parameters[1][0] for launch in standin.take()] == [64, 64, 65]
    (warning,) = warnings_logged()
    assert str(tmp_path / "file") in warning


def test_a_read_only_folder_still_gives_its_binaries(twins, standin, x, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", folder := str(tmp_path / "triton"))
    twins.stock()[(2,)](x, 64, 0.5)
    monkeypatch.setitem(disk_cache._writable, folder, False)
    with ferrule.settings(mode="frozen", on_compile="raise"):
        twins.kernel[(2,)](x, 64, 0.5)
    first, second = standin.take()
    assert first == second and disk_cache.prepare_disk_cache() != folder

import subprocess
import sys


def test_two_ranks(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.op.ranks", str(tmp_path / "rendezvous")]
    options = {"cwd": pytestconfig.rootpath, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        for rank in ranks:
            printed = rank.communicate(timeout=240)[0]
            assert rank.returncode == 0 and "done" in printed, printed
    finally:
        for rank in ranks:
            rank.kill()

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap

import pytest
from typer.testing import CliRunner

import ferrule
from ferrule import cli

RUN = ("-m", "ferrule", "run")
NO_KERNELS = "ferrule: this process launched no Triton kernel.\n"
TUNES = """
import torch, triton
from tests.kernel.helpers import Bench, launch, tuned

kernel = tuned(bench := Bench(), autotune=triton.autotune, jit=triton.jit)
"""
INTROSPECTS = """
import atexit, pickle, sys, threading
import neighbour

class Point: ...

def report(when):
    print(when, sys.argv, pickle.loads(pickle.dumps(Point)) is Point, vars(sys.modules["__main__"]) is globals())

print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__), type(__builtins__))
print(sys.path[0], sorted(globals()), sys.stdin.read())
report("now")
atexit.register(report, "at exit")
threading.Thread(target=lambda: (threading.main_thread().join(), report("in a thread"))).start()
sys.exit(3)
"""


def python(*arguments, folder):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, input="typed", capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize("program", [["app/__main__.py"], ["-m", "app"], ["app"]])
def test_a_program_sees_what_it_would_under_python(tmp_path, program):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(INTROSPECTS)
    (tmp_path / ("" if "-m" in program else "app") / "neighbour.py").touch()
    arguments = [*program, "--help", "-m", "--", "--version", "", "a b"]
    expected, done = python(*arguments, folder=tmp_path), python(*RUN, *arguments, folder=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (3, expected.stdout, NO_KERNELS)


@pytest.mark.parametrize(
    "source",
    [
        "def fail():\n    raise ValueError('no') from KeyError(1)\nfail()",
        "def broken(:",
        "import os, signal, time\nos.kill(os.getpid(), signal.SIGINT) or time.sleep(60)",
    ],
)
def test_a_failure_is_reported_as_python_reports_it(run_python, source):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children ignore it
    try:
        expected, done = run_python(source, check=False), run_python(source, via=RUN, check=False)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (done.returncode, done.stderr) == (expected.returncode, expected.stderr + NO_KERNELS)
    assert done.returncode


def test_the_table_says_what_each_kernel_chose_and_why(run_python):
    source = """
        launch(kernel, bench)
        launch(tuned(bench, autotune=triton.autotune, jit=triton.jit), bench, 50)
        print("output")
    """
    done = run_python(TUNES + textwrap.dedent(source), via=RUN)
    head, _, *rows = (re.split(r"\s{2,}", line.strip()) for line in done.stderr.splitlines())
    assert done.stdout == "output\n" and head == ["kernel", "key", "winner", "source", "seconds", "path"]
    winner = "BLOCK=32 num_warps=4 num_stages=3"
    assert [(*row[:4], row[5]) for row in rows] == [
        ("add_one", "n=100 float32", winner, "tuned", "interpreter"),
        ("add_one", "n=50 float32", winner, "tuned", "interpreter"),
    ]
    assert re.search(r"n=100 float32 .* store ", run_python(TUNES + "launch(kernel, bench)", via=RUN).stderr)


def test_children_of_multiprocessing_are_patched_and_show_no_table(run_python):
    source = """
        import multiprocessing, os, sys

        def work(n):
            launch(kernel, bench, n)  # Triton itself refuses CPU tensors
            return n

        if __name__ == "__main__":
            if os.fork() == 0:
                sys.exit()
            os.wait()
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(work, [len(method)]), flush=True)
    """
    done = run_python(TUNES + textwrap.dedent(source), via=RUN)
    assert (done.stdout, done.stderr) == ("[4]\n[5]\n", NO_KERNELS)


def test_a_terminal_shows_progress_and_gets_its_cursor_back_after_ctrl_c(tmp_path, pytestconfig):
    source = """
        import os, signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        launch(kernel, bench)
        kernel.do_bench = lambda call, quantiles: os.kill(os.getpid(), signal.SIGINT) or time.sleep(60)
        launch(kernel, bench, 50)
    """
    (script := tmp_path / "program.py").write_text(TUNES + textwrap.dedent(source))
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(pytestconfig.rootpath)]))
    environment = {**os.environ, "PYTHONPATH": path, "TERM": "xterm", "COLUMNS": "150"}
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen([sys.executable, *RUN, script], stderr=theirs, env=environment) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
    before, _, after = shown.partition(b"Traceback")
    assert process.returncode == -signal.SIGINT
    assert b"tuning add_one" in before and before.rfind(b"\x1b[?25h") > before.rfind(b"\x1b[?25l") >= 0
    assert b"KeyboardInterrupt" in after and b"BLOCK=32" in after


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "missing.py does not exist"),
        (["-m", "no_such_module"], "there is no module named 'no_such_module'"),
        (["-m", "script.py"], "there is no module named"),
        ([], "Missing argument"),
        (["--recrod", "file", "script.py"], "No such option"),
        (["python3", "script.py"], "leave out python3"),
        ([sys.executable, "-m", "module"], "leave out"),
    ],
)
def test_a_wrong_name_is_a_usage_error(monkeypatch, arguments, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = CliRunner().invoke(cli.app, ["run", *arguments])
    assert result.exit_code == 2 and message in result.output


def test_warming_needs_a_gpu(monkeypatch):
    monkeypatch.setattr("ferrule.triton_api.driver.active", lambda: None)
    result = CliRunner().invoke(cli.app, ["run", "--warm", "serve.workload", __file__])
    assert result.exit_code == 1 and "Leave it out" in result.output


def test_a_bad_variable_stops_the_program_before_it_starts(run_python):
    done = run_python("print('ran')", via=RUN, check=False, FERRULE_MODE="fast")
    assert (done.returncode, done.stdout) == (2, "") and "FERRULE_MODE must be one of" in done.stderr


def test_the_version():
    assert CliRunner().invoke(cli.app, ["--version"]).output == f"ferrule {ferrule.__version__}\n"

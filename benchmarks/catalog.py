"""A database with a million timings: a look-up, and each command's time and memory beside those for a tenth of it.

No GPU is needed. Each command runs once, in a new process, so its figures include Python's start.
"""

import contextlib
import random
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import sqlalchemy as sql

import ferrule
from benchmarks.session import Session
from ferrule.store import engines
from ferrule.store.current import current_store
from ferrule.store.database import Database
from ferrule.store.records import Family, History, Problem, Timing, Winner, to_json

CONFIGS = [
    to_json({"BK": k, "BM": m, "BN": n, "num_ctas": 1, "num_stages": stages, "num_warps": warps})
    for k in (32, 64, 128)
    for m in (32, 64, 128)
    for n in (32, 64, 128, 256)
    for stages in (3, 4)
    for warps in (4, 8)
]
KEYS_PER_KERNEL = 50
LOOK_UPS = 300
LOOK_UP_LIMIT_US = 5000

# The peak that wait4 reports would include this process's, which has torch loaded.
_MEASURED = """
import atexit, os, pathlib, re, sys
os.environ["FERRULE_DB_URL"] = sys.stdin.read()
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1], file=sys.stderr))
from ferrule.cli import main
main()
"""


def _problem(index: int) -> Problem:
    """One kernel in ten is of an older Triton, for `prune` to find."""
    kernel, key = divmod(index, KEYS_PER_KERNEL)
    compiler = f"triton 3.{7 if kernel % 10 else 6}.0 0123456789abcdef"
    family = Family(f"kernel_{kernel}", f"{kernel:032x}", "NVIDIA H100 80GB HBM3 (sm_90, 132 SMs)", compiler, "events")
    return Problem(family, to_json({"K": 4096, "M": 64 * (key + 1), "N": 4096}), "{}", '{"a":"torch.float16"}', "{}")


def _history(index: int) -> History:
    rng = random.Random(index)
    times = {config: 10 + rng.expovariate(0.05) for config in CONFIGS}
    timings = {config: Timing(config, "timed", us, 0.97 * us, 1.05 * us, 24) for config, us in times.items()}
    return History(Winner(min(times, key=times.get), "5ea2c4", "peers"), timings, 1.7e9 + index)


def fill(url: str, timings: int) -> list[Problem]:
    problems = [_problem(index) for index in range(-(-timings // len(CONFIGS)))]
    database = Database(url)
    for start in range(0, len(problems), 200):
        database.overwrite({p: _history(index) for index, p in enumerate(problems[start : start + 200], start)})
    if database.engine.name == "postgresql":  # as autovacuum would have by the time a real one is this large
        with database.engine.begin() as connection:
            connection.exec_driver_sql("ANALYZE ferrule_problems, ferrule_timings")
    database.engine.dispose()
    return problems


@contextlib.contextmanager
def empty_database(server: str | None) -> Iterator[str]:
    """On a server it is a schema of its own, so that the results which are there come to no harm."""
    if server is None:
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/tuning.db"
        return
    name, engine = f"ferrule_benchmark_{secrets.token_hex(4)}", engines.create_engine(server)
    with engine.begin() as connection:
        connection.execute(sql.schema.CreateSchema(name))
    try:
        yield engine.url.update_query_dict({"options": f"-csearch_path={name}"}).render_as_string(hide_password=False)
    finally:
        with engine.begin() as connection:
            connection.execute(sql.schema.DropSchema(name, cascade=True))
        engine.dispose()


def _median_us(look_up: Callable[[Problem], History], problems: list[Problem]) -> float:
    times = []
    for problem in problems:
        start = time.perf_counter()
        history = look_up(problem)
        times.append(time.perf_counter() - start)
        assert history.winner and len(history.timings) == len(CONFIGS)
    return 1e6 * statistics.median(times)


def look_ups(url: str, problems: list[Problem], folder: Path) -> dict[str, float]:
    """The store is asked as a launch asks it: after it has met the kernel, which fills the local copy of a server."""
    families = {problem.family for problem in problems[:: len(problems) // 10 or 1]}
    near = random.Random(1).choices([problem for problem in problems if problem.family in families], k=LOOK_UPS)
    database = Database(url)
    found = {"Database.history": _median_us(database.history, random.Random(2).choices(problems, k=LOOK_UPS))}
    database.engine.dispose()
    with ferrule.settings(db_url=url, cache_dir=folder, disable_caches=False):
        for family in families:
            current_store().read_family(family)
        found["the store's history"] = _median_us(current_store().history, near)
    return found


def _run(url: str, *arguments: object) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MiB."""
    command, start = [sys.executable, "-c", _MEASURED, *map(str, arguments)], time.perf_counter()
    done = subprocess.run(command, input=url, text=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - start, int(done.stderr.split()[-1]) / 1024


def commands(url: str, empty: str, problems: list[Problem], folder: Path) -> dict[str, tuple[float, float]]:
    file = folder / "results.json"
    return {
        "db list": _run(url, "db", "list"),
        "db list, one kernel": _run(url, "db", "list", "--kernel", problems[0].family.kernel),
        "db show, one key": _run(url, "db", "show", problems[-1].id),
        "db export": _run(url, "db", "export", file),
        "db import": _run(empty, "db", "import", file),
        "db diff": _run(empty, "db", "diff", file),  # whose status also checks the two before it
        "report": _run(url, "report", "-o", folder / "report.html"),
        "db prune, a tenth": _run(url, "db", "prune", "--triton-before", "3.7"),
    }


def measure(session: Session, kind: str, server: str | None, timings: int = 1_000_000) -> None:
    """On the PostgreSQL at `server`, or else on SQLite."""
    costs = {}
    for size in (timings // 10, timings):
        with (
            empty_database(server) as url,
            empty_database(server) as empty,
            tempfile.TemporaryDirectory() as folder,
        ):
            problems = fill(url, size)
            for name, us in look_ups(url, problems, Path(folder)).items():
                session.row(case := f"{kind}, {size:,} timings: {name}", "us", us)
                if us > LOOK_UP_LIMIT_US:
                    session.fail(case, f"{us:.0f} us is over the limit of {LOOK_UP_LIMIT_US} us")
            costs[size] = commands(url, empty, problems, Path(folder))
    for name in costs[timings]:
        for size in costs:
            session.row(f"{kind}, {size:,} timings: {name}", "s", costs[size][name][0])
    peaks = (f"{name} {' and '.join(f'{costs[size][name][1]:.0f}' for size in costs)}" for name in costs[timings])
    session.note(f"{kind}, peak memory in MiB at the two sizes", "; ".join(peaks))

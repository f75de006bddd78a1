"""Real servers and programs that some tests need. Each test run starts its own."""

import glob
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import ferrule


def pytest_addoption(parser):
    parser.addoption("--require-services", action="store_true", help="fail, not skip, without a service")


@pytest.fixture(scope="session")
def lacking(pytestconfig):
    """A function that ends a test for want of a service."""
    return lambda what: (pytest.fail if pytestconfig.getoption("require_services") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def gpt2(lacking):
    """The name of the model, once its real weights are at hand."""
    name = "openai-community/gpt2"
    try:
        import transformers
    except ImportError:
        lacking("transformers, from the `services` extra")
    try:
        transformers.AutoTokenizer.from_pretrained(name)
        transformers.utils.cached_file(name, "model.safetensors")
    except OSError as error:
        lacking(f"the weights of {name}: {error}")
    return name


class Postgres:
    """A server on a free local port, which asks for a password."""

    password = "c0rrect-h0rse"

    @staticmethod
    def programs():
        found = [shutil.which("initdb"), *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"), reverse=True)]
        return next((Path(path).resolve().parent for path in found if path), None)

    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="ferrule-postgres-"))
        self._user = {"user": (me := pwd.getpwnam("nobody")).pw_uid, "group": me.pw_gid} if os.geteuid() == 0 else {}
        self._numbers = itertools.count()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        (self._folder / "password").write_text(self.password)
        if self._user:  # the server refuses to run as root
            os.chown(self._folder, self._user["user"], self._user["group"])
        options = ["--username=tuner", "--auth=password", "--pwfile=password", "--no-sync", "-EUTF8", "--locale=C"]
        subprocess.run(
            [self.programs() / "initdb", *options, "data"],
            cwd=self._folder,
            check=True,
            capture_output=True,
            **self._user,
        )
        self._server = None
        self.start()

    def url(self, database="postgres", user="tuner"):
        return f"postgresql://{user}:{self.password}@127.0.0.1:{self.port}/{database}"

    def execute(self, url, statement):
        import psycopg

        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        name = f"store_{next(self._numbers)}"
        self.execute(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        import psycopg

        if self._server:
            return
        command = [self.programs() / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        command.append("-F")  # the machine does not crash, only the server
        with (self._folder / "log").open("a") as log:
            self._server = subprocess.Popen(command, cwd=self._folder, stderr=log, **self._user)
        give_up = time.monotonic() + 120
        while True:
            try:
                self.execute(self.url(), "SELECT 1")
                return
            except psycopg.OperationalError:
                assert self._server.poll() is None and time.monotonic() < give_up, (self._folder / "log").read_text()
                time.sleep(0.05)

    def crash(self):
        """Stop with no checkpoint, so that the next start has to recover."""
        if self._server:
            self._server.send_signal(signal.SIGQUIT)
            self._server.wait()
            self._server = None

    def remove(self):
        self.crash()
        shutil.rmtree(self._folder)


@pytest.fixture(scope="session")
def _postgres(lacking):
    try:
        import psycopg  # noqa: F401
    except ImportError:
        lacking("psycopg, from the `postgres` extra")
    if not Postgres.programs():
        lacking("PostgreSQL's initdb and postgres")
    server = Postgres()
    yield server
    server.remove()


@pytest.fixture
def postgres(_postgres):
    """The server, running whatever an earlier test did to it."""
    _postgres.start()
    return _postgres


@pytest.fixture(params=["local", pytest.param("postgresql", marks=pytest.mark.services)])
def either_store(request):
    """The file in the cache folder, or an empty database on a server."""
    on_server = request.param == "postgresql"
    with ferrule.settings(db_url=request.getfixturevalue("postgres").new_database() if on_server else None):
        yield


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.services)])
def db_url(request, tmp_path, monkeypatch):
    """An empty database of each kind, in force for this process and those that it starts."""
    on_server = request.param == "postgresql"
    url = request.getfixturevalue("postgres").new_database() if on_server else f"sqlite:///{tmp_path}/shared.db"
    monkeypatch.setenv("FERRULE_DB_URL", url)
    with ferrule.settings(db_url=url):
        yield url

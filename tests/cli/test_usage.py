"""What all commands share: their help, and how they end when nobody takes their output."""

import errno
import io
import re
import sys

import pytest
import typer.main

from ferrule.cli import app
from ferrule.cli.doctor import _CHECKS

from .commands import succeed


def commands(group=None, path=()):
    """Each command's words, with the command."""
    group = group or typer.main.get_command(app)
    yield path, group
    for name, each in getattr(group, "commands", {}).items():
        yield from commands(each, (*path, name))


@pytest.mark.parametrize("words", [" ".join(path) for path, _ in commands()])
def test_help(words):
    text = succeed(*words.split(), "--help")
    assert text == succeed(*words.split(), "-h") and text.startswith(f"Usage: ferrule {words}")
    assert "[[" not in text.partition("\n")[0]


def test_the_docs_have_every_command_and_option(pytestconfig):
    docs = "".join(page.read_text() for page in (pytestconfig.rootpath / "docs").rglob("*.md"))
    names = {" ".join(path) for path, _ in commands()}
    names |= {option.opts[0] for _, each in commands() for option in each.params if option.opts[0].startswith("-")}
    assert "db prune" in names and "--ops-device" in names
    assert [name for name in names if not re.search(rf"{name}(?![\w-])", docs)] == []


@pytest.mark.parametrize(("code", "status"), [(errno.EPIPE, 141), (errno.ENOSPC, 1)])
@pytest.mark.parametrize("words", ["doctor", "warm empty --target sm_90", "tune empty"])
def test_output_that_cannot_be_written(monkeypatch, capsys, tmp_path, words, code, status):
    class Failing(io.StringIO):
        def write(self, text):
            raise OSError(code, "it failed")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").write_text('{"format": "ferrule workload", "version": 1}\n')
    monkeypatch.setattr("ferrule.cli.doctor._CHECKS", _CHECKS[:1])
    monkeypatch.setattr(sys, "stdout", Failing())
    with pytest.raises(SystemExit) as ending:
        app(words.split(), prog_name="ferrule")
    assert ending.value.code == status
    assert capsys.readouterr().err == ("" if code == errno.EPIPE else "ferrule: Cannot write the output: it failed.\n")

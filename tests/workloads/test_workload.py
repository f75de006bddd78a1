"""Workloads written by earlier releases must go on opening. A sample is never edited."""

import codecs
import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import ferrule
from ferrule import cli
from ferrule.hardware.runtime import CPU
from ferrule.store.json_files import FormatError
from ferrule.workloads import workload
from ferrule.workloads.replay import Programs
from ferrule.workloads.workload import Workload

from .kernels import cover, doubler

SAMPLES = Path(__file__).parent / "samples"
TEXT = (SAMPLES / "version_1.jsonl").read_text()
HEADER, *LINES = TEXT.splitlines()


@pytest.mark.versions
@pytest.mark.parametrize("version", range(1, workload.VERSION + 1))
def test_a_sample_opens_whole(version):
    found = Workload.read(sample := SAMPLES / f"version_{version}.jsonl")
    assert [variant.kernel for variant in found.variants.values()] == ["kernel", "double", "gather", "negate_flat"]
    warmed = ferrule.warm(sample, target="sm_90")
    assert (warmed.binaries, warmed.failures) == (4, ("fill: it was not recorded: a Handle cannot be written as text",))
    call, configs = Programs(found.programs).replay(list(found.variants.values())[2]).call(CPU)
    for config in configs.values():
        table, rows, out, _ = call.args
        out.zero_()
        call.launch(config)
        assert rows.tolist() == list(range(1, 11)) and torch.equal(out, table[:10])


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.rstrip().encode(),
        (TEXT + "\n\n" + "\n".join(LINES)).encode(),
    ],
    ids=["BOM and CRLF", "UTF-16", "no last newline", "repeats"],
)
def test_files_as_editors_save_them(file, data):
    file.write_bytes(data)
    assert Workload.read(file) == Workload.read(SAMPLES / "version_1.jsonl")


@pytest.mark.parametrize("end", ["", '\n{"variant":"cut sh'])
def test_adding_after_an_unfinished_line(file, recording, end):
    file.write_text(TEXT.rstrip() + end)
    with recording():
        doubler()[cover](x := torch.ones(3), x, 3)
    assert len(Workload.read(file).variants) == 5 and file.read_text().startswith(TEXT)


def changed(line, **changes):
    return "\n".join([HEADER, *LINES[: line - 2], json.dumps({**json.loads(LINES[line - 2]), **changes}), ""])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("print('hello')\n", "is not a file of the format 'ferrule workload'"),
        ('{"format": "ferrule results", "version": 1}', "but 'ferrule results'"),
        (TEXT.replace('"version": 1', '"version": 99'), "version 99"),
        (f"{HEADER}\n{{nonsense\n", "damaged at line 2"),
        (f"{HEADER}\n[]\n", "line 2: it is neither"),
        (f"{HEADER}\n{'[' * 100_000}\n", "nested too deeply"),
        (f"{HEADER}\n{LINES[1]}\n", "line 2: its program"),
        (changed(3, args=5), "line 3: 'args'"),
        (changed(5, tuning={}), "line 5: 'shown'"),
        ("\udcff", "is not text"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_by_name_and_left_alone(file, text, complaint):
    file.write_bytes(data := text.encode(errors="surrogateescape"))
    for command in (["warm", str(file)], ["tune", str(file)], ["run", "--record", str(file), __file__]):
        result = CliRunner().invoke(cli.app, command)
        assert (result.exit_code, type(result.exception)) == (1, SystemExit)
        assert str(file) in result.output and complaint in result.output
    assert file.read_bytes() == data


def test_a_missing_or_huge_file(file, monkeypatch):
    with pytest.raises(FormatError, match="No such file"):
        ferrule.warm(file, target="sm_90")
    monkeypatch.setattr(workload, "MAX_BYTES", 100)
    with pytest.raises(FormatError, match="larger than the limit"):
        Workload.read(SAMPLES / "version_1.jsonl")


def test_a_damaged_program_spoils_only_its_own_kernel(file):
    file.write_text(TEXT.replace("def gather(", "def gather(("))
    warmed = ferrule.warm(file, target="sm_90")
    assert warmed.binaries == 3 and warmed.failures[-1].startswith("gather: it cannot be rebuilt")

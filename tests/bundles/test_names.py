"""An export's C++ compiles, or else its names are refused."""

import shutil
import subprocess

import pytest
import triton

import ferrule
from ferrule import log
from ferrule.errors import ExportError

from .kernels import exports, meta, scale

SMALL = exports[3]


@pytest.mark.parametrize("name", ["select", "EOF", "FILE", "alloca", "typeof", "ferrule_queue"])
def test_a_bundle_name_that_is_taken_is_refused(name, tmp_path):
    with pytest.raises(ExportError, match=f"'{name}' cannot name a bundle"):
        ferrule.export(SMALL, tmp_path / "bundle", targets="sm_90", name=name)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("bundle", "name"), [("kernels", "EOF"), ("kernels", "offsetof"), ("pthread", "create"), ("dynamic", "cast")]
)
def test_a_function_name_that_is_taken_is_refused(bundle, name, tmp_path):
    with pytest.raises(ExportError, match=f"'{name}' cannot name a function.*{bundle}_{name}"):
        ferrule.export({"fine": SMALL, name: SMALL}, tmp_path / "bundle", targets="sm_90", name=bundle)


def test_names_that_only_look_taken_keep_their_spelling(tmp_path):
    def run(EOF, errno, queue, int, inputs):
        scale[(triton.cdiv(errno + queue + int, 256),)](EOF, inputs, 0.125, 256)

    example = ferrule.Example(run, meta(1024), 2, 3, 5, 1024)
    functions = dict.fromkeys(["select", "FILE", "stdin"], example)
    folder = ferrule.export(functions, tmp_path / "bundle", targets="sm_90", name="log").folder
    calls = "".join(f"log::{name}(nullptr, nullptr, 2, 3, 5, 1024);" for name in functions)
    (folder / "host.cpp").write_text(f"#include <log/log.hpp>\nint main() {{ {calls} }}")
    command = ["c++", "-fsyntax-only", "-Iinclude", '-DFERRULE_BUNDLE_FOLDER="."', "host.cpp", "src/programs.cpp"]
    compiled = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


@pytest.mark.parametrize("compiler", [None, shutil.which("false")])
def test_without_a_working_compiler_the_export_warns(compiler, tmp_path, monkeypatch, caplog):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **more: compiler if name.endswith("++") else which(name, **more))
    monkeypatch.setattr(log, "_warned", {})
    assert ferrule.export(SMALL, tmp_path / "bundle", targets="sm_90").binaries
    assert "names were not checked" in caplog.text

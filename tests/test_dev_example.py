"""The programs of `./dev example`, which are the first that a user runs."""

import re
import runpy

import pytest

import ferrule


@pytest.mark.parametrize(
    ("name", "needs", "verdict"),
    [
        ("fused_function", "halide", "gradients agree"),
        ("generate", "transformers", r" (\d+) of \1 tokens are the same"),
    ],
)
def test_the_example_agrees_with_pytorch(pytestconfig, capsys, warnings_logged, name, needs, verdict):
    pytest.importorskip(needs)
    assert f"examples/{name}.py\n" in (pytestconfig.rootpath / "dev").read_text()
    with ferrule.settings(cpu_backend="auto"):
        runpy.run_path(str(pytestconfig.rootpath / "examples" / f"{name}.py"), run_name="__main__")
    assert re.search(verdict, capsys.readouterr().out) and warnings_logged() == []

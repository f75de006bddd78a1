"""The commands of the deployment guide, as they stand there, on a real PostgreSQL and the stand-in driver."""

import os
import re
import subprocess
import sys

import pytest

from tests.standin import real_driver_exists

from .test_offline import customize

pytestmark = [pytest.mark.services, pytest.mark.skipif(real_driver_exists(), reason="needs the stand-in driver")]

# `ferrule` is the command itself, on a stand-in GPU everywhere but on the build machine.
COMMAND = """#!{python}
import sys
if "--target" not in sys.argv:
    import tests.workloads.on_the_standin
from ferrule.cli import main
main()
"""
PROGRAM = """
import triton, triton.language as tl
from tests.workloads.on_the_standin import standin

@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32, 64)], ["n"])
@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 1.0, at < n)

loads, launches = [], standin.launch_count
triton.knobs.runtime.kernel_load_end_hook.add(lambda *_: loads.append(1))
for n in (100, 128):
    fill[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](standin.tensor(n), n)
print("served:", standin.launch_count - launches, "launches,", len(loads), "loads")
"""


def test_the_guide(postgres, tmp_path, monkeypatch, pytestconfig):
    trials = 'import sys\nif "ferrule.workloads.trial_process" in sys.orig_argv: import tests.workloads.on_the_standin'
    customize(tmp_path, monkeypatch, pytestconfig, trials)
    (tmp_path / "ferrule").write_text(COMMAND.format(python=sys.executable))
    (tmp_path / "ferrule").chmod(0o755)
    (tmp_path / "serve.py").write_text(PROGRAM)
    guide = (pytestconfig.rootpath / "docs/deployment.md").read_text()
    script = "".join(re.findall("```sh\n(.*?)```", guide, re.DOTALL)).replace("=warn", "=raise")
    script, count = re.subn(r"postgresql://\S+", postgres.new_database(), script)
    assert count == 1
    environment = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    assert re.findall("served: (.*)", output) == ["2 launches, 2 loads", "2 launches, 0 loads"]
    assert "2 tuned" in output and "sm_90: 2 binaries, 2 of them compiled" in output
    written = "".join((tmp_path / name).read_text() for name in ("report.html", "results.json", "serve.workload"))
    assert written.count("Stand-in GPU") >= 3 and postgres.password not in output + written

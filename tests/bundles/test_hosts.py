"""C++ programs on the stand-in driver: from a bundle under AddressSanitizer, and lazily through Python."""

import contextvars
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

import ferrule
from tests.standin import Launch, Pointer, library

from . import kernels

pytestmark = pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("c++")), reason="needs CMake and C++")
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
MEMORY, STREAM = 0x200000000000, 0x5000
SANITIZED = "-fsanitize=address,undefined -fno-sanitize-recover=all -Wall -Wextra -Werror"
PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(host CXX)
add_subdirectory("{root}/examples/export" example)
add_executable(host "{root}/tests/bundles/host.cpp")
{lines}
"""
# The host exits while the first is being traced. That has to end first, and the second must not begin.
EXITS_EARLY = """
import os
import ferrule, tests.bundles.lazily
from ferrule.bundles import lazy

def first():
    open(os.environ["BEGUN"], "w").close()
    lazy._ending.wait()
    print("finished", flush=True)

def second():
    print("too-late", flush=True)

exports = [ferrule.Example(first), ferrule.Example(second)]
"""


def run(*command, check=True, **variables):
    environment = {**os.environ, **variables}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, timeout=240)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr
    return done


def on_standin(*command, path=(), **variables):
    search = os.pathsep.join(map(str, [*path, *filter(None, [os.environ.get("PYTHONPATH")]), ROOT]))
    return run(*command, LD_LIBRARY_PATH=str(library.build().parent), PYTHONPATH=search, **variables)


def build(folder, lines, *options):
    (folder / "CMakeLists.txt").write_text(PROJECT.format(root=ROOT, lines=lines))
    run("cmake", "-S", folder, "-B", folder / "build", *options)
    run("cmake", "--build", folder / "build", "--parallel", 2)
    return folder / "build" / "host"


def steps(output):
    """Each with its launches, and its other lines."""
    found = {}
    for name, *lines in (part.splitlines() for part in output.split("== ")[1:]):
        launches = [Launch.parse(line) for line in lines if line.startswith('{"binary"')]
        found[name] = launches, "\n".join(line for line in lines if not line.startswith('{"binary"'))
    return found


def by_triton(standin):
    """What host.cpp calls "everything", and the scratch that Triton asks for."""
    asked, floats, standin.streams[0] = [], Pointer(MEMORY), STREAM

    def allocate(size, alignment, stream):
        asked.append(f"scratch {size} {alignment} {int(stream == STREAM)}")
        return Pointer(MEMORY + (1 << 19))

    def launch():
        triton.set_allocator(allocate)
        inferred = True, -7, -(2**40) - 1, 2**64 - 3, 0.125, (9, 0.1), None
        integers = 127, -30000, -2000000001, -(2**63) + 1, False, 255, 65535, 4000000001, 2**63 + 1
        kernels.scalars[(3, 2)](floats, *inferred, *integers, 0.1, 1.00390626, 0.1, 0.1)
        kernels.scratching[(5,)](floats, 80, 32)
        halves = TensorDescriptor(Pointer(MEMORY, torch.float16), [20, 104], [128, 1], [16, 32], "nan")
        kernels.described[(4,)](halves, 3, TensorDescriptor(Pointer(MEMORY + 4 * 4096), [104], [1], [32]))
        kernels.clustered(floats, 1000)

    contextvars.copy_context().run(launch)
    return standin.take(), "\n".join(asked)


def check_warm_calls(found, standin):
    assert found["everything"] == by_triton(standin)
    assert len(found["everything"][0]) == 4 and found["everything"][1].startswith("scratch")
    assert found["too large"] == (
        [],
        "error 4: scalars cannot run this call: scalars: i8 must fit in 8 bits (it is 128).",
    )
    assert not found["no allocator"][0] and "but its queue has no allocator" in found["no allocator"][1]
    sizes = sorted(int.from_bytes(launch.parameters[1], "little") for launch in found["threads"][0])
    assert sizes == sorted([*range(1000, 1025)] * 4)


@pytest.mark.versions
def test_a_bundle_passes_tritons_bytes_under_the_sanitizers(standin, tmp_path):
    ferrule.export(kernels.exports, tmp_path / "first", targets="sm_90")
    moved = (tmp_path / "first").rename(tmp_path / "another place")
    lines = f'find_package(kernels CONFIG REQUIRED PATHS "{moved}")\ntarget_link_libraries(host kernels::kernels)'
    host = build(tmp_path, lines, f"-DCMAKE_CXX_FLAGS={SANITIZED}")
    found = steps(on_standin(host, STANDIN_SECOND_NAME="Another").stdout)
    check_warm_calls(found, standin)
    [second], _ = found["second device"]
    assert (second.device, second.parameters) == (1, found["everything"][0][0].parameters)
    assert found["at a thread's end"] == ([found["everything"][0][2]] * 2, "")
    assert found["no such device"] == ([], "error 6: Cannot open cuda:2: invalid device ordinal.")
    assert found["from C"][1] == "status 0, released 1\nerror 4: described: source must have 2 dimension(s), not 1."

    standin.set_version(13010)  # whose flaw newer Tritons mend in small descriptors
    assert steps(on_standin(host, STANDIN_VERSION="13010").stdout)["everything"] == by_triton(standin)

    newer = steps(on_standin(host, STANDIN_SECOND_CAPABILITY="103").stdout)["second device"]
    assert (
        newer == ([], newer[1]) and "has binaries for sm_90, but cuda:1 is a Stand-in GPU (sm_103, 132 SMs)" in newer[1]
    )

    record = json.loads((moved / "manifest.json").read_text())["records"][0]
    program, image = host.read_bytes(), (moved / record["binary"]).read_bytes()
    host.write_bytes(program.replace(image, image[:-1] + bytes([image[-1] ^ 1])))
    damaged = steps(on_standin(host).stdout)["everything"]
    assert damaged == (
        [],
        f"error 3: kernels is damaged: {record['binary']} does not have its checksum. Export the bundle again.",
    )


def test_the_example_builds_with_no_gpu_and_needs_only_the_driver(standin, tmp_path):
    run(ROOT / "examples/export/build.sh", tmp_path / "out dir", PYTHON=sys.executable, CXXFLAGS=f"{SANITIZED} -O0")
    app = (tmp_path / "out dir" / "app").rename(tmp_path / "app")
    shutil.rmtree(tmp_path / "out dir")
    assert not re.search("libpython|libtorch|libc10|libcuda", run("ldd", app).stdout)
    alone = run(app, check=False)
    assert alone.returncode == 1 and "there is no CUDA driver" in alone.stderr and not alone.stdout

    on_standin(app, STANDIN_JOURNAL=str(tmp_path / "journal"))
    launches = list(map(Launch.parse, (tmp_path / "journal").read_bytes().splitlines()))
    expected = [("multiply", (5, 16, 1)), ("shifted_silu_flat", (586, 1, 1)), ("normalize", (300, 1, 1))]
    assert [(each.name, each.grid) for each in launches] == expected * 2
    too_wide = on_standin(app, 1, 2056, 8, check=False)
    assert too_wide.returncode == 1 and "BLOCK is compiled in" in too_wide.stderr and "(it is 4096)" in too_wide.stderr


def test_a_lazy_host_tunes_once_and_then_needs_no_python(standin, tmp_path):
    package = run(sys.executable, "-m", "ferrule", "export", "--cmake-dir").stdout.strip()
    lines = "target_link_libraries(host ferrule::lazy)\ntarget_compile_definitions(host PRIVATE LAZY)"
    host = build(tmp_path, lines, f"-DFerrule_DIR={package}", f"-DPython3_EXECUTABLE={sys.executable}")
    found = steps(on_standin(host).stdout)
    check_warm_calls(found, standin)

    assert found["start twice"] == ([], "")
    for name, message in {
        "no module": "ModuleNotFoundError: No module named 'tests.bundles.nowhere'",
        "no name": "nothing named 'scalers'. Choose from: broken, clustered, described, scalars, scale, scratching.",
        "first call in a capture": "the first call tunes, so it cannot be captured",
        "first call with a wrong type": "scale: x must be a float32 tensor with 1 dimension(s).",
        "first call that is refused": "source needs strides that are multiples of 16 bytes (it is 5)",
        "failed compile": "this one is broken",
        "wrong type": "scale: n must be a number of the type int.",
        "wrong count": "scale takes 3 arguments, not 1.",
    }.items():
        assert not found[name][0] and message in found[name][1], name
    # Python makes the first calls, once each, with scratch of its own.
    first, later = found["first calls"][0], found["everything"][0]
    assert [(a.binary, a.grid, a.stream, a.parameters[:-2]) for a in first] == [
        (b.binary, b.grid, b.stream, b.parameters[:-2]) for b in later
    ]
    assert {launch.grid[0] for launch in found["tuning"][0]} == {16, 8} and found["tuning"][0][-1].grid[0] == 8
    assert [launch.grid[0] for launch in found["same name"][0]] == [7]
    [unseen], config = found["unseen size"]
    assert unseen.grid[0] == 7 and json.loads(config)["BLOCK"] == 128

    (tmp_path / "early.py").write_text(EXITS_EARLY)
    early = on_standin(host, "early", tmp_path / "begun", path=[tmp_path], BEGUN=str(tmp_path / "begun"))
    assert set(early.stdout.split()) == {"finished"}

    shim = "import tests.bundles.lazily\nfrom examples.export.kernels import exports\n"
    (tmp_path / "kernels.py").write_text(shim)
    example = on_standin(tmp_path / "build/example/lazy", path=[tmp_path], STANDIN_JOURNAL=str(tmp_path / "journal"))
    assert example.stdout.count("multiply ran with") == 2
    last = list(map(Launch.parse, (tmp_path / "journal").read_bytes().splitlines()))[-3:]
    assert [each.name for each in last] == ["multiply", "shifted_silu_flat", "normalize"]

import itertools
import subprocess

import pytest
import triton
from triton.backends.compiler import GPUTarget

import ferrule
from ferrule.errors import DeviceError
from ferrule.hardware.architectures import ARCHITECTURES
from ferrule.hardware.runtime import parse_target

NVIDIA = [name + suffix for name, known in ARCHITECTURES.items() for suffix in known.cuda]
# The newest PTX of each CUDA release. PTX 8.6 came with a release that was never published.
PTX = {
    (10, 0): "6.3",
    (11, 0): "7.0",
    (11, 1): "7.1",
    (11, 4): "7.4",
    (11, 8): "7.8",
    (12, 0): "8.0",
    (12, 8): "8.7",
    (12, 9): "8.8",
    (13, 0): "9.0",
}


@pytest.fixture(scope="module")
def assembler(tmp_path_factory):
    """The targets that Triton's newest ptxas knows, and whether it takes PTX of one target for another."""
    ptxas, source = triton.knobs.nvidia.ptxas_blackwell.path, tmp_path_factory.mktemp("ptx") / "empty.ptx"
    listing = subprocess.run([ptxas, "--help"], capture_output=True, text=True).stdout

    def accepts(version, written_for, run_on):
        source.write_text(f".version {version}\n.target {written_for}\n.address_size 64\n.entry empty() {{ ret; }}\n")
        command = [ptxas, "-arch", run_on, source, "-o", source.with_suffix(".cubin")]
        return subprocess.run(command, capture_output=True).returncode == 0

    return [name for name in NVIDIA if f"'{name}'" in listing], accepts


@pytest.mark.versions
def test_each_target_needs_the_cuda_release_that_the_assembler_says(assembler):
    known, accepts = assembler
    assert len(known) > 15
    for name in known:
        needed = ferrule.device(name).min_cuda
        earlier = [version for release, version in PTX.items() if release < needed]
        assert accepts(PTX[needed], name, name), name
        assert not earlier or not accepts(earlier[-1], name, name), name


@pytest.mark.versions
def test_variants_cover_the_devices_that_the_assembler_says(assembler):
    known, accepts = assembler
    variants = [name for name in known if name[-1] in "af"]
    for declared, exact in itertools.product(variants, [name for name in variants if name[-1] == "a"]):
        expected = accepts(PTX[ferrule.device(declared).min_cuda], declared, exact)
        assert ferrule.device(exact[:-1]).matches(declared) == expected, (declared, exact)


@pytest.mark.parametrize(
    "declared, covered",
    [
        ("sm_100", "sm_100"),
        ("sm_100a", "sm_100"),
        ("sm_100f", "sm_100 sm_103"),
        ("sm_103f", "sm_103"),
        ("sm_120f", "sm_120 sm_121"),
        ("sm_80", "sm_80"),
        ("sm_90+", "sm_90 sm_100 sm_101 sm_103 sm_110 sm_120 sm_121"),  # as text, sm_100 would come before sm_90
        ("gfx942", "gfx942"),
        ("amd", "gfx90a gfx942 gfx950"),
        ("cpu", "cpu"),
    ],
)
def test_newer_does_not_imply_supported(declared, covered):
    assert [name for name in (*ARCHITECTURES, "cpu") if ferrule.device(name).matches(declared)] == covered.split()


@pytest.mark.parametrize("declared", ["sm_80a", "sm_90f", "sm_90a+", "gfx942+", "hopper", "sm_9", "sm_090", ""])
def test_a_malformed_target_is_refused_on_any_device(declared):
    for name in ("cpu", "sm_90", "gfx942"):
        with pytest.raises(DeviceError, match="is not a target"):
            ferrule.device(name).matches(declared)


def test_targets_for_the_compiler():
    assert parse_target(" SM90a") == GPUTarget("cuda", 90, 32)
    assert parse_target("gfx90a") == GPUTarget("hip", "gfx90a", 64)
    assert parse_target("gfx1100") == GPUTarget("hip", "gfx1100", 32)
    with pytest.raises(DeviceError, match=r"Choose from: sm_90, sm_90a\."):
        parse_target("sm_90f")

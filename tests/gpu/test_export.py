"""Exported kernels on a GPU: the same bits from C++ as from Python, at sizes that no example has."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import triton

import ferrule
from examples.export import kernels as example
from ferrule.hardware.runtime import default_device
from ferrule.triton_api import assembler
from tests.bundles import cases, kernels, library_cases
from tests.bundles.compiled import compile_bundle

pytestmark = pytest.mark.gpu
BUILD = Path(__file__).parents[2] / "examples/export/build.sh"
new = cases.Maker(lambda x: x.cuda())


def both_ways(exports, folder):
    exported = ferrule.export(exports, folder)
    return exported, [ferrule.load_bundle(folder), compile_bundle(folder, "-O1")]


def poisoned(like):
    return torch.full(like.shape, 77, dtype=like.dtype, device="cuda")


@pytest.mark.parametrize("case", cases.OPERATORS + cases.PRODUCTS)
def test_operators_and_tuned_products_give_pythons_bits(case, tmp_path):
    function, calls = case(new)
    function(*calls[0])
    exported, bundles = both_ways({"call": ferrule.Example(function, *calls[0])}, tmp_path / "bundle")
    assert not exported.untuned
    for number, arguments in enumerate(calls):
        with ferrule.settings(mode="frozen", on_miss="ignore", on_compile="ignore"):
            expected = cases.results_of(function, arguments)
        for bundle in bundles:
            outputs = list(map(poisoned, expected))
            bundle.call(*cases.flat(arguments), *outputs)
            for found, wanted in zip(outputs, expected, strict=True):
                # Slices of K that one tile has and another lacks add up in another order.
                loose = case is cases.product_with_fp4_weights and number == 2
                torch.testing.assert_close(
                    found, wanted, rtol=2e-3 * loose, atol=2e-2 * loose, msg=lambda m, n=number: f"call {n}: {m}"
                )


@pytest.mark.parametrize("case", [*cases.OTHERS, cases.long_rows])
def test_reductions_quantizing_and_attention_give_pythons_values(case, tmp_path):
    """The example and its like have Python's bits. A fallback plan may sum in another order."""
    function, calls = case(new)
    function(*calls[0])
    _, bundles = both_ways({"call": ferrule.Example(function, *calls[0])}, tmp_path / "bundle")
    for number, arguments in enumerate(calls):
        expected, tolerance = cases.results_of(function, arguments), 1e-4 * (number > 1)
        for bundle in bundles:
            outputs = [torch.full(each.shape, 77.0, device="cuda").to(each.dtype) for each in expected]
            bundle.call(*cases.flat(arguments), *outputs)
            for found, wanted in zip(outputs, expected, strict=True):
                torch.testing.assert_close(found.double(), wanted.double(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", library_cases.CASES)
def test_the_librarys_own_ways_give_pythons_values(case, tmp_path):
    function, calls = case(new)
    with ferrule.settings(mode="deterministic"):  # so that nothing is tuned
        ferrule.export({"call": ferrule.Example(function, *calls[0])}, folder := tmp_path / "bundle")
        expected = [cases.results_of(function, arguments) for arguments in calls]
    for bundle in (ferrule.load_bundle(folder), compile_bundle(folder, "-O0")):
        for arguments, wanted in zip(calls, expected, strict=True):
            bundle.call(*arguments, *(outputs := list(map(poisoned, wanted))))
            torch.testing.assert_close(outputs, list(wanted), rtol=2e-3, atol=2e-3)


def test_each_replay_of_a_graph_draws_the_next_random_numbers(tmp_path):
    x = new(33, 40)
    for bundle in both_ways(ferrule.Example(library_cases.noisy, x, 0.5), tmp_path / "bundle")[1]:
        state, outputs = torch.tensor([11, 2], device="cuda"), [poisoned(x) for _ in range(2)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            bundle.noisy(x, 0.25, state, *outputs)
        for offset in (2, 4):
            graph.replay()
            torch.testing.assert_close(outputs, library_cases.noise(x, 0.25, 11, offset))
        assert state.tolist() == [11, 6]


def halves(count, state):
    """As in work.hpp."""
    bits = []
    for _ in range(count):
        state = (state * 1664525 + 1013904223) % 2**32
        bits.append(0x3800 | (state >> 16 & 0x83FF))
    return torch.from_numpy(np.array(bits, np.uint16).view(np.float16)).cuda()


def in_python(M, N, K):
    a, b = halves(M * K, 1).view(M, K), halves(K * N, 2).view(K, N)
    activated = example.shifted_silu(example.matmul(a, b), torch.full((N,), 0.25, device="cuda"), 0.125)
    exact = torch.softmax(torch.nn.functional.silu(a.double() @ b.double() * 0.125 + 0.25), 1)
    torch.testing.assert_close(result := example.softmax(activated), exact.float(), rtol=1e-4, atol=1e-9)
    return result.cpu()


@pytest.mark.parametrize("program", ["app", "lazy"])
def test_the_examples_give_pythons_bits(program, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("TARGETS", ferrule.device().architecture)
    if assembler.came_too_late(default_device().target):  # by an earlier test's torch.compile
        monkeypatch.delenv(assembler.VARIABLE)
    if program == "app":
        in_python(512, 256, 256)
    built = subprocess.run([BUILD, tmp_path, program], capture_output=True, text=True)
    assert built.returncode == 0 and "no stored winner" not in built.stderr, built.stderr
    for sizes in [(300, 1000, 136), (512, 256, 256), (1, 8, 8), (77, 2048, 72)][: 4 if program == "app" else 1]:
        subprocess.run([tmp_path / program, *map(str, sizes), tmp_path / "result"], check=True, timeout=200)
        with ferrule.settings(mode="frozen", on_miss="ignore", on_compile="ignore"):
            expected = in_python(*sizes)
        assert torch.equal(torch.from_numpy(np.fromfile(tmp_path / "result", np.float32)).view(sizes[:2]), expected)


def test_a_first_call_is_captured_with_its_scratch_and_descriptors(tmp_path):
    function, calls = cases.batched_product_with_an_epilogue(new)
    _, bundles = both_ways(
        {"product": ferrule.Example(function, *calls[0]), "doubled": kernels.exports[1]}, tmp_path / "bundle"
    )
    for bundle in bundles:
        x, out = new(80, 32), poisoned(function(*calls[0]))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            bundle.product(*calls[0], out)
            bundle.doubled(x, 80, 32)
        assert torch.equal(x, new(80, 32))
        for times in (2, 4):
            calls[0][0].neg_()
            graph.replay()
            torch.testing.assert_close(out, function(*calls[0]), rtol=0, atol=0)
            assert torch.equal(x, new(80, 32) * times)


def test_scalars_clusters_and_new_threads_on_their_own_streams(tmp_path):
    def clustered(x, n):
        kernels.scale[(triton.cdiv(n, 256),)](x, n, 0.125, 256, num_ctas=2, launch_pdl=True)

    _, bundles = both_ways([kernels.exports[0], ferrule.Example(clustered, new(1024), 1024)], tmp_path / "bundle")
    results = {}

    def work(bundle, n):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, out = new(n), new(1)
            bundle.clustered(x, n)
            bundle.scalars(out, *kernels.SCALARS[:5], *kernels.SCALARS[5], *kernels.SCALARS[7:], 1, 1, 1)
            results[id(bundle), n] = torch.equal(x, new(n) * 0.125) and out.item() == 0.125

    threads = [threading.Thread(target=work, args=(bundle, n)) for bundle in bundles for n in (1, 777, 4096)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert list(results.values()) == [True] * 6

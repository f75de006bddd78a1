"""Threads, forks, and the code that is kept between runs."""

import concurrent.futures
import os
import re
import shutil

import pytest
import torch

import ferrule
from ferrule.codegen.cpu import machine_code
from ferrule.launch import activity
from ferrule.workloads.profiler import Profiler
from tests.codegen.operators import plus, swiglu
from tests.codegen.rows.operators import total

X = torch.arange(100_000.0)


def in_a_new_run():
    machine_code._loaded.clear()
    assert torch.equal(ferrule.pointwise(plus)(X, X), 2 * X)


def test_code_is_kept_in_the_cache_folder_and_a_damaged_file_is_made_again(compiles, cache_dir):
    in_a_new_run()
    in_a_new_run()
    [path] = (cache_dir / "cpu").iterdir()
    whole = path.read_bytes()
    assert len(compiles) == 1
    for count, damaged in enumerate([whole[: len(whole) // 8 * 4], b"\xff\x00"], 2):
        path.write_bytes(damaged)
        in_a_new_run()
        assert len(compiles) == count and len(path.read_bytes()) > len(damaged)


def test_a_cache_that_cannot_be_written_costs_one_warning(compiles, cache_dir, warnings_logged):
    cache_dir.write_text("a file where the folder should be")
    in_a_new_run()
    [warning] = warnings_logged()
    assert "cannot be kept" in warning


def test_disable_caches_leaves_no_file(compiles, cache_dir):
    with ferrule.settings(disable_caches=True):
        in_a_new_run()
    assert not cache_dir.exists()


@pytest.mark.parametrize("edited", ["lowering/operations.py", "tile_loop.c"])
def test_an_edit_to_the_generator_changes_its_digest(edited, tmp_path, monkeypatch):
    monkeypatch.setattr(machine_code, "_PACKAGE", copy := shutil.copytree(machine_code._PACKAGE, tmp_path / "cpu"))
    before = machine_code._generator_digest.__wrapped__()
    (copy / edited).write_text("")
    assert machine_code._generator_digest.__wrapped__() != before


def test_the_generator_and_halides_version_are_part_of_the_codes_identity(compiles, monkeypatch):
    in_a_new_run()
    before = machine_code.identity(compiles[0])
    monkeypatch.setattr(machine_code, "_generator_digest", machine_code._generator_digest.__wrapped__)
    monkeypatch.setattr(machine_code, "_halide_version", lambda: "99.0.0")
    assert machine_code.identity(compiles[0]) != before


def test_the_code_is_vectorized(compiles, monkeypatch, tmp_path):
    import halide

    def also_as_text(pipeline, path, arguments, name, target):
        kinds = halide.OutputFileType
        pipeline.compile_to({kinds.object: path, kinds.llvm_assembly: str(tmp_path / "ir")}, arguments, name, target)

    monkeypatch.setattr(halide.Pipeline, "compile_to_object", also_as_text)
    swiglu(X[1:], X[1:])
    text = (tmp_path / "ir").read_text()
    assert re.search(r"fdiv <\d+ x float>", text) and not re.search(r"\b(fast|reassoc|nnan|contract)\b.*float", text)


def test_threads_share_an_operator_and_its_compile(compiles):
    def work(number):
        return all(total((X + number).long()).item() == 4_999_950_000 + 100_000 * number for _ in range(20))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    assert len(compiles) == len(set(compiles))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_torchs_threads_are_used_and_forked_children_go_on(run_python, compiles):
    in_a_new_run()
    run_python(
        """
        import os, signal
        import torch, ferrule
        from ferrule.codegen.cpu import tile_loop
        from tests.codegen.operators import add, mul

        def threads():
            return len(os.listdir("/proc/self/task"))

        x = torch.tensor([1.0] * 100_000)  # made without a parallel loop
        torch.set_num_threads(1)
        before = threads()
        with ferrule.settings(mode="frozen", on_compile="raise"):  # the code comes from another process
            assert add(x, x)[-1] == 2 and threads() == before
        torch.set_num_threads(3)
        before = threads()
        assert add(x, x)[-1] == 2 and threads() == before + 2

        if not (child := os.fork()):  # with several threads still asked for, and with a compile of its own
            signal.alarm(60)
            assert tile_loop._forked
            tile_loop._forked = False  # as if the child were the first to import it
            os._exit(int(add(x, x)[-1] != 2 or mul(x, x)[-1] != 1))
        assert os.waitpid(child, 0)[1] == 0

        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
        loader = torch.utils.data.DataLoader(range(4), collate_fn=lambda batch: add(x, x)[-1] + batch[0], **options)
        assert [each.item() for each in loader] == [2, 3, 4, 5]
        """
    )


def test_the_profiler_sees_a_call(compiles, monkeypatch):
    monkeypatch.setattr(activity, "profiler", profiler := Profiler())
    in_a_new_run()
    assert [(row.kernel, row.calls) for row in profiler.rows()] == [("plus", 1)]

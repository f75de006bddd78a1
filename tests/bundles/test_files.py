"""A bundle on disk, the command that writes it, and loading it in Python."""

import codecs
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import ferrule
from ferrule.errors import ArgumentError, DeviceError, ExportError
from ferrule.store.json_files import FormatError
from tests.cli.commands import refuse, succeed

from . import kernels
from .compiled import compile_bundle
from .kernels import meta

SAMPLE = Path(__file__).parent / "samples/version_1"
SMALL = kernels.exports[3]


@pytest.fixture
def folder(tmp_path):
    return ferrule.export(SMALL, tmp_path / "bundle", targets="sm_90").folder


def test_the_sample_of_version_1_launches_as_it_did(standin):
    bundle, x = ferrule.load_bundle(SAMPLE), standin.tensor(1000)
    bundle.preload(0)
    bundle.clustered(x, 1000)
    bundle.scratching(x, 33, 32)
    bundle.described(standin.tensor(16, 72, dtype=torch.float16), 3, x[:72])
    general, scratching, described = standin.take()
    assert [each.grid for each in (general, scratching, described)] == [(8, 2, 1), (3, 1, 1), (3, 1, 1)]
    assert any(scratching.parameters[-2]) and list(map(len, described.parameters)) == [
        128,
        4,
        4,
        8,
        8,
        4,
        128,
        4,
        8,
        8,
        8,
    ]
    assert general.parameters[:3] == (x.data_ptr().to_bytes(8, "little"), (1000).to_bytes(4, "little"), b"\0\0\0\x3e")
    assert general.attributes == (("cluster", 2, 1, 1), ("cluster_policy", 1), ("cooperative", 1), ("pdl", 1))


def test_python_launches_from_a_bundle_with_no_compiler(standin, folder, run_python):
    source = """
        import ctypes, sys
        sys.modules["triton"] = None
        driver = ctypes.CDLL(sys.argv[2])
        import torch, ferrule
        from ferrule.bundles import foreign

        class OnGpu(torch.Tensor):
            is_cuda, get_device = True, lambda self: 1

        foreign.current_stream = lambda device: 0
        ferrule.load_bundle(sys.argv[1]).clustered(torch.empty(8).as_subclass(OnGpu), 8)
        print(ctypes.c_long.in_dll(driver, "standin_launch_count").value)
    """
    assert run_python(source, folder, standin._cuda._name, PATH="", CC="none", CXX="none").stdout == "1\n"


def test_a_manifest_may_be_saved_anew_but_not_changed(standin, folder):
    path = folder / "manifest.json"
    manifest = json.loads(path.read_text())
    path.write_bytes(codecs.BOM_UTF8 + json.dumps(manifest, indent=1).replace("\n", "\r\n").encode())
    assert list(ferrule.load_bundle(folder)) == ["clustered"]
    binary = folder / manifest["records"][0]["binary"]
    for change, message in [
        (
            lambda: binary.write_bytes(binary.read_bytes()[:-1] + b"?"),
            "cubin is damaged: it does not have its checksum",
        ),
        (binary.unlink, "Cannot read .*cubin: No such file"),
        (lambda: path.write_text(json.dumps({**manifest, "records": []})), "manifest.json is damaged: .* checksum"),
        (
            lambda: path.write_text(json.dumps({**manifest, "version": 2})),
            "has format version 2, and this ferrule reads",
        ),
        (lambda: path.write_text(json.dumps(manifest)[:99]), "manifest.json is damaged at line 1"),
        (path.unlink, "Cannot read .*manifest.json"),
    ]:
        change()
        with pytest.raises(FormatError, match=message):
            ferrule.load_bundle(folder)


def test_a_new_export_replaces_only_the_bundles_own_files(folder, tmp_path):
    (folder / "notes.txt").write_text("mine")
    before = {path.name for path in folder.rglob("*.cubin")}
    ferrule.export(kernels.exports[1], folder, targets="sm_90", name="other")
    assert (folder / "notes.txt").read_text() == "mine" and not before & {path.name for path in folder.rglob("*.cubin")}
    assert sorted(path.name for path in (folder / "include").iterdir()) == ["ferrule", "other"]
    for path in (tmp_path, folder / "notes.txt"):
        with pytest.raises(FormatError, match=r"is neither empty nor a bundle|Not a directory"):
            ferrule.export(SMALL, path, targets="sm_90")


@pytest.mark.skipif(not shutil.which("c++"), reason="needs C++")
def test_users_text_stays_text_and_a_short_binary_is_found_out(standin, tmp_path):
    text = 'a "quote" \\ ??/ */ %s é\nint main;\\'

    def run(x, new, größe, plan, *rest):
        if new > 7:
            raise ValueError(text.replace("\n", " "))
        kernels.scale[(größe + plan + rest[0],)](x, new, 1.0, 64)

    folder = ferrule.export(ferrule.Example(run, meta(1), 3, 1, 1, 1), tmp_path / "bundle", targets="sm_90").folder
    for binary in folder.rglob("*.cubin"):
        binary.write_bytes(binary.read_bytes()[:100])
    bundle = compile_bundle(folder)
    with pytest.raises(ArgumentError) as caught:
        bundle.run(standin.tensor(1), 8, 1, 1, 1)
    assert text.replace("\n", " ") in str(caught.value)
    with pytest.raises(FormatError, match="is damaged"):
        bundle.run(standin.tensor(1), 3, 1, 1, 1)


def test_a_loaded_function_checks_its_arguments(standin, folder):
    bundle, x = ferrule.load_bundle(folder), standin.tensor(8)
    for arguments, error, message in [
        ((x,), ArgumentError, r"clustered\(x: float32\*, n: int\) got 1 arguments"),
        ((x.half(), 8), ArgumentError, r"takes x: float32\*, which cannot be a 1-d torch.float16 tensor"),
        ((x, 0.5), ArgumentError, "takes n: int, which cannot be 0.5"),
        ((x, 2**63), ArgumentError, "takes n: int"),
        ((x, 2**64), OverflowError, "takes n: int"),
        ((torch.empty(8), 8), DeviceError, "'x' is on cpu"),
    ]:
        with pytest.raises(error, match=message):
            bundle.clustered(*arguments)
    with pytest.raises(ExportError, match=r"no function 'clusterd'. Did you mean 'clustered'\?"):
        bundle["clusterd"]
    assert not hasattr(bundle, "other")


@pytest.mark.parametrize(
    ("exports", "options", "message"),
    [
        (list, {}, "nothing to export"),
        (lambda: [kernels.clustered], {}, r"is a ferrule.Example\(function, \*arguments\), not a function"),
        (lambda: ferrule.Example(kernels.scale[(1,)]), {}, r"not kernel\[grid\]"),
        (lambda: ferrule.Example(ferrule.jit(kernels.scale.fn)[(1,)]), {}, r"not kernel\[grid\]"),
        (lambda: ferrule.Example(kernels.clustered, meta(1)), {}, "missing a required argument: 'n'"),
        (lambda: ferrule.Example(lambda: None), {}, "'<lambda>' cannot name a function in C"),
        (lambda: {"delete": SMALL}, {}, "'delete' cannot name a function"),
        (lambda: SMALL, {"name": "my-kernels"}, "cannot name a bundle"),
        (lambda: SMALL, {"targets": "gfx942"}, "gfx942 cannot be a target"),
        (lambda: SMALL, {"targets": None}, "There is no GPU to export for"),
        (lambda: SMALL, {"only": "other"}, "no export named 'other'"),
        (lambda: [SMALL, ferrule.Example(kernels.clustered, meta(1, dtype=torch.half), 3)], {}, "differ in 'x'"),
        (lambda: ferrule.Example(kernels.clustered, meta(1, dtype=torch.cfloat), 3), {}, "complex64, which C"),
    ],
)
def test_a_bad_request_says_what_is_wrong(exports, options, message, tmp_path):
    if options.get("targets", "") is None and torch.cuda.is_available():
        pytest.skip("there is a GPU")
    with pytest.raises(ExportError, match=message):
        ferrule.export(exports(), tmp_path / "bundle", **{"targets": "sm_90", **options})


def test_the_command_takes_a_module_a_file_or_a_workload(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text("from tests.bundles.kernels import exports as several\n")
    options = "-o", tmp_path / "bundle", "--target", "SM_90", "--only", "clustered"
    for source in ("tests.bundles.kernels", f"{tmp_path}/mine.py:several"):
        assert succeed("export", source, *options).startswith("kernels::clustered(x: float32*, n: int)\n")
    for source, message in [
        (tmp_path / "mine.py", "has no `exports`"),
        ("nowhere.jsonl", "There is no file or module 'nowhere.jsonl'"),
        (tmp_path / "bundle/manifest.json", "is not a file of the format 'ferrule workload'"),
    ]:
        assert message in refuse("export", source, *options)


def test_a_bundle_does_not_say_where_its_sources_were(tmp_path):
    (home := tmp_path / "zoë's secret").mkdir()
    (home / "private.py").write_text(
        "import ferrule, triton.language as tl\n@ferrule.jit(debug=True)\ndef total(x, n):\n"
        "    tl.device_assert(n > 0)\n    tl.store(x, tl.sum(tl.load(x + tl.arange(0, 4))))\n"
    )
    example = ferrule.Example(runpy.run_path(home / "private.py")["total"], torch.ones(4), 1)
    folder = ferrule.export(example, tmp_path / "bundle", targets="sm_90").folder
    everything = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert b"/private.py" in everything and b"secret" not in everything and b"site-packages" not in everything

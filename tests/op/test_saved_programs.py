"""A program that `torch.export.save` wrote finds its operators in another process."""

import pytest
import torch
import triton

import ferrule
from ferrule.op import registry

OPERATOR = """
import ferrule, triton

@ferrule.pointwise
@triton.jit
def scaled(x, factor):
    return x * factor
"""


def test_after_the_operators_module_has_moved(tmp_path, run_python, monkeypatch):
    for name in ("before", "after"):
        (tmp_path / f"{name}.py").write_text(OPERATOR)
    monkeypatch.syspath_prepend(tmp_path)
    scaled = __import__("before").scaled

    class Model(torch.nn.Module):
        def forward(self, x):
            data, scale = ferrule.quant.fp8_quantize(ferrule.ops.relu(scaled(x, x.shape[0])))
            return ferrule.matmul(data.float() * scale, x.T)

    program = torch.export.export(Model(), (torch.ones(3, 4),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(program, tmp_path / "model.pt2")
    source = """
        import sys, torch, after
        print(torch.export.load(sys.argv[1]).module()(torch.tensor([[1.0, -1, 2, 0]] * 2)).round().tolist())
    """
    assert run_python(source, tmp_path / "model.pt2").stdout.strip() == "[[10.0, 10.0], [10.0, 10.0]]"


def _defined_in(module):
    @triton.jit
    def twin(x):
        return x + 1

    twin.__module__ = module
    return ferrule.pointwise(twin)


def test_an_operator_is_never_guessed():
    first, second = _defined_in("one"), _defined_in("other")
    place, _, digest = first._graph_handle.rpartition("~")
    assert registry.find(second._graph_handle) is second._definition
    assert registry.find(f"{place}~{'0' * len(digest)}") is first._definition  # its source was edited
    moved = first._graph_handle.replace("one:", "gone:")
    for handle in (moved, moved.replace(digest, "0" * len(digest)), "os.system#0"):
        with pytest.raises(ferrule.FerruleError, match="is not defined"):
            registry.find(handle)

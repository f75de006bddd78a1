"""Only `ferrule.torch_api` uses PyTorch's private interfaces. import-linter cannot see inside an external package."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import ferrule

PACKAGE = Path(ferrule.__file__).parent
BY_NAME = ("getattr", "hasattr", "setattr", "attrgetter", "methodcaller", "watch", "get")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_private_path(path):
    root, *parts = path.split(".")
    return root == "torch" and any(is_private(part) or part == "experimental" for part in parts)


@functools.cache
def private_attributes():
    """Of the torch objects that ferrule handles. A scan cannot tell their types, so it goes by these names."""
    tensor, op = torch.ones(1, requires_grad=True), torch.ops.aten.add.Tensor
    samples = [tensor, tensor.untyped_storage(), (tensor * 2).grad_fn, op, op.overloadpacket, torch.nn.Module()]
    samples += [torch.library.Library, torch.fx.Node, torch.cuda, forward_ad, TorchDispatchMode]
    return {name for sample in samples for name in dir(sample) if is_private(name)} | {"_dynamo_marked_constant"}


def path_of(node, imported):
    if isinstance(node, ast.Attribute):
        return f"{path_of(node.value, imported)}.{node.attr}"
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "getattr" and isinstance(node.args[1], ast.Constant):
        return f"{path_of(node.args[0], imported)}.{node.args[1].value}"
    return imported.get(node.id, "") if isinstance(node, ast.Name) else ""


def is_on_self(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls")


def private_uses(source):
    """Their line numbers."""
    nodes, imported, lines = list(ast.walk(ast.parse(source))), {}, set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            name = alias.asname or alias.name.partition(".")[0]
            imported[name] = path if alias.asname or isinstance(node, ast.ImportFrom) else name
            if is_private_path(path):
                lines.add(node.lineno)
    # A file may give its own objects an attribute that torch's happen to have too.
    own = {node.attr for node in nodes if is_on_self(node) and isinstance(node.ctx, ast.Store)}
    attributes = private_attributes() - own
    for node in nodes:
        found = is_private_path(path_of(node, imported))
        if isinstance(node, ast.Attribute):
            found |= node.attr in attributes and not is_on_self(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found |= bool(re.fullmatch(r"[\w.]+", node.value)) and is_private_path(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in BY_NAME:
            found |= any(isinstance(each, ast.Constant) and each.value in attributes for each in node.args)
        if found:
            lines.add(node.lineno)
    return sorted(lines)


def test_only_torch_api_uses_private_interfaces():
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    uses = {name: lines for name, path in files.items() if (lines := private_uses(path.read_text()))}
    assert "torch_api/modes.py" in uses
    assert {name: lines for name, lines in uses.items() if not name.startswith("torch_api/")} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_leaves",
        "from torch.fx.experimental.symbolic_shapes import guard_scalar",
        "import torch; torch._C.DispatchKey",
        "import torch.nn; torch._neg_view(x)",
        "import torch as t; t.ops.aten._unsafe_view",
        "from torch import utils as u; u._pytree",
        "import torch; getattr(torch, '_inductor')",
        "sys.modules.get('torch._dynamo.guards')",
        "forward_ad._current_level",
        "watch(vars(forward_ad), '_current_level')",
        "x._version",
        "self.x._base",
        "getattr(x, '_base', None)",
        "x.untyped_storage()._cdata",
        "op._schema",
        "module._forward_hooks",
    ],
)
def test_the_scan_finds(source):
    assert private_uses(source) == [1]


@pytest.mark.parametrize(
    "source", ["import torch; torch.__version__", "self._version", "plan._replace(x=1)", "self._base = other._base"]
)
def test_the_scan_allows(source):
    assert private_uses(source) == []


def test_only_symbolic_is_slow_to_import(run_python):
    names = [path.stem for path in PACKAGE.glob("torch_api/[a-z]*.py") if path.stem != "symbolic"]
    source = f"""
        import sys
        import ferrule.torch_api.constants
        assert "torch" not in sys.modules
        from ferrule.torch_api import {", ".join(names)}
        print({{"torch._dynamo", "torch._inductor", "sympy", "triton"}} & set(sys.modules))
    """
    assert run_python(source).stdout == "set()\n"

"""What holds for every operator. One of the table gets a case by itself, and any other must be given one."""

import io

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from ferrule import FerruleError
from ferrule.op.registry import registered
from ferrule.ops.table import TABLE
from tests.ops.pinning import is_random
from tests.ops.selection import some

from .cases import OTHERS, UNTRACED, case, results, seeded
from .forms import ALL

# The others draw other numbers than PyTorch does, so their gradients differ from its.
REPEATABLE = [name for name, entry in TABLE.items() if not is_random(entry)]


def same(found, expected):
    torch.testing.assert_close(list(found), list(expected), rtol=0, atol=0, equal_nan=True)


def handles_in(graph):
    return {node.args[0] for node in graph.graph.nodes if str(node.target).startswith("ferrule.")}


def tracked(inputs):
    return [each.clone().requires_grad_(each.is_floating_point()) for each in inputs]


def loss_of(outputs):
    terms = [x.flatten() * torch.arange(x.numel()).cos() for x in outputs if x.requires_grad]
    return torch.cat(terms).sum() if terms else None


def test_every_operator_has_a_case_and_a_name_of_its_own():
    reached = set()
    for name in OTHERS:
        for inputs in (case(name).inputs, tracked(case(name).inputs)):
            reached |= handles_in(make_fx(lambda *inputs, name=name: case(name)(*inputs))(*inputs))
    own = {each.handle for each in registered() if ":" not in each.handle}
    assert {each for each in own if not each.startswith("ops.")} - reached == {"missing_backward#0"}
    assert [each for each in own if not each.endswith("#0")] == []  # a saved program must not depend on their order


@pytest.mark.parametrize("name", ALL)
def test_a_graph_that_was_traced_on_fake_tensors(name):
    """Its values are eager's, on other inputs than it was traced with, and so are the shapes that it foretold."""
    call, foretold = case(name), []

    def function(*inputs):
        foretold[:] = call(*inputs)
        return foretold

    graph = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*map(torch.zeros_like, call.inputs))
    assert handles_in(graph)
    same(seeded(graph, *call.inputs), expected := seeded(call))
    assert [(x.shape, x.dtype) for x in foretold] == [(x.shape, x.dtype) for x in expected]


@pytest.mark.parametrize("name", OTHERS)
def test_a_fake_mode_launches_nothing(name):
    expected = case(name)()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        found = case(name)(*map(mode.from_tensor, case(name).inputs))
    assert [(x.shape, x.stride(), x.dtype) for x in found] == [(x.shape, x.stride(), x.dtype) for x in expected]


class _All(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.cases = list(map(case, names))

    def forward(self, inputs):
        return [each(*tensors) for each, tensors in zip(self.cases, inputs, strict=True)]


@pytest.mark.parametrize("names", [OTHERS, some(TABLE, 40, "saved")], ids=["others", "table"])
def test_an_exported_program_is_saved_and_loaded(names):
    module = _All(names)
    inputs = [[x.clone() for x in each.inputs] for each in module.cases]
    torch.export.save(torch.export.export(module, (inputs,)), file := io.BytesIO())
    file.seek(0)
    for found, expected in zip(seeded(torch.export.load(file).module(), inputs), seeded(module, inputs), strict=True):
        same(found, expected)


def _check_backward(call, function):
    """The forward gives the same values, and the backward gives PyTorch's gradients or says that it has none."""
    ours = function(*(leaves := tracked(call.inputs)))
    torch.testing.assert_close([each.detach() for each in ours], call(), equal_nan=True)
    if call.reference is None:
        assert all(each.requires_grad for each in ours)
        with pytest.raises(FerruleError, match="has no backward"):
            loss_of(ours).backward()
        return
    loss_of(ours).backward()
    loss_of(results(call.reference, expected := tracked(call.inputs))).backward()
    torch.testing.assert_close([x.grad for x in leaves], [x.grad for x in expected], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", OTHERS)
def test_no_gradient_is_cut_in_silence(name):
    _check_backward(case(name), case(name))


@pytest.mark.parametrize("name", [*(name for name in OTHERS if name not in UNTRACED), *some(TABLE, 3, "compile")])
def test_torch_compile(name):
    torch.compiler.reset()
    call = case(name)
    compiled = torch.compile(lambda *inputs: call.function(*inputs), backend="aot_eager", fullgraph=True)
    same(seeded(results, compiled, call.inputs), seeded(call))
    if name in OTHERS:
        _check_backward(call, lambda *inputs: results(compiled, inputs))


def _saved_by(function, inputs):
    """Which of the inputs and outputs autograd keeps, and the outputs."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        returned = function(*inputs)
    outputs = [x for x in torch.utils._pytree.tree_leaves(returned) if x is not None]
    addresses = {x.untyped_storage().data_ptr() for x in kept}
    return {at for at, x in enumerate([*inputs, *outputs]) if x.untyped_storage().data_ptr() in addresses}, outputs


# For the first three PyTorch keeps an intermediate result in place of the input. The others are biases.
_ALSO_SAVED = {"tanhshrink": {0}, "ndtr": {0}, "cross_entropy": {0}, "layer_norm": {2}, "group_norm": {2}}


@pytest.mark.parametrize("name", [name for name in REPEATABLE if "backward" not in name and not name.endswith("_")])
def test_the_library_saves_no_more_than_pytorch(name):
    """So a program may overwrite whatever PyTorch lets it."""
    call, found = case(name), []
    for function in (call.reference, call.function):
        leaves = tracked(call.inputs)
        saved, outputs = _saved_by(function, [each.clone() for each in leaves])
        if (loss := loss_of(outputs)) is not None:
            try:
                loss.backward()
            except (RuntimeError, IndexError):
                assert function is call.reference  # PyTorch has no derivative either
                return
        found.append((saved, [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]))
    (theirs, expected), (ours, gradients) = found
    assert ours - theirs <= _ALSO_SAVED.get(name, set())
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-4, equal_nan=True)

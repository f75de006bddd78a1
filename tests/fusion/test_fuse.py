"""What is fused, and that a fused function is never stale or silently different."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ferrule
from benchmarks import fusion_cases
from tests.launch.helpers import library_calls, python_calls
from tests.targets import collecting

SCALE = 2


def kinds(steps):
    return [step.kind for step in steps]


def test_a_norm_is_one_kernel_each_way_and_new_sizes_need_no_capture_and_no_python(captures):
    function = fusion_cases.residual_and_norm
    fused, inputs = ferrule.fuse(function), functools.partial(fusion_cases.inputs_of, function, width=32)
    explanation = fused.explain(*inputs(32))  # equal sizes must not be taken for the same
    assert kinds(explanation.forward) == kinds(explanation.backward) == ["generated"]
    assert "row_sum(" in explanation.forward[0].source and str(explanation).startswith("forward   generated  add, ")
    with collecting("sm_90") as launches:
        fusion_cases.values_and_gradients(fused, inputs(5))
    assert [each.kernel.fn.__name__.rpartition("_")[2] for each in launches] == ["persistent", "mixed", "columns"]
    assert all("ld.global.v4" in each.compile("sm_90").asm["ptx"] for each in launches[:2])

    count = len(captures)
    for rows in (6, 7, 9):
        with python_calls() as calls:
            fusion_cases.values_and_gradients(fused, inputs(rows))
    assert len(captures) == count and not [each for each in library_calls(calls) if "region_kernels" in str(each)]


def test_explain_tells_what_is_left_to_pytorch_and_why():
    @ferrule.fuse
    def mixed(x, weight):
        y = ferrule.ops.softmax(x @ weight, -1).cumsum(0)
        return y + 1 if y.sum() > 0 else y

    steps = mixed.explain(torch.ones(2, 3), torch.ones(3, 4)).forward
    assert kinds(steps) == ["torch", "ferrule", "torch", "generated", "generated", "torch", "generated"]
    assert (steps[2].operators, "neither elementwise" in steps[2].reason) == (("cumsum",), True)
    assert steps[5].operators == ("Python",) and steps[5].reason
    assert ferrule.fuse(lambda: 1).explain().forward[0].reason == "no graph was captured"
    complex_step = ferrule.fuse(lambda x: x * 2).explain(torch.ones(2, dtype=torch.complex64)).forward[0]
    assert (complex_step.kind, complex_step.reason) == ("torch", "it works on torch.complex64")


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.shift = torch.nn.RMSNorm(4), 0.5

    def forward(self, x):
        return self.norm(x) * SCALE + (self.shift if self.training else 0)


def test_every_change_takes_effect_on_the_next_call(monkeypatch):
    block, x = Block(), torch.randn(3, 4)
    fused, hooks = ferrule.fuse(block), []
    for change in [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "SCALE", 3),
        lambda: setattr(block, "shift", 0.25),
        lambda: setattr(block.norm, "weight", torch.nn.Parameter(torch.randn(4))),
        lambda: hooks.append(block.norm.register_forward_hook(lambda module, inputs, output: -output)),
        lambda: hooks[0].remove(),
        block.eval,
    ]:
        change()
        with torch.no_grad():
            assert_close(fused(x), block(x))


def test_a_hook_on_all_modules_takes_effect():
    relu, x = torch.nn.ReLU(), torch.ones(2)
    fused = ferrule.fuse(lambda x: relu(x))
    assert fused(x).tolist() == [1, 1]
    with torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, output: -output):
        assert fused(x).tolist() == [-1, -1]


@pytest.mark.parametrize("first", [False, True])
def test_closures_writes_aliases_and_sizes_of_0_and_1(first):
    def update(a, b):
        a.mul_(factor)
        return (a + b).sum(-1)

    torch.compiler.reset()
    fused = ferrule.fuse(update)
    for factor, shape, aliased in [(2, (3, 2), first), (2, (3, 2), not first), (3, (0, 2), False), (3, (1, 1), False)]:  # noqa: B007
        ours, theirs = ([a, a[:] if aliased else a + 1] for a in (torch.ones(shape), torch.ones(shape)))
        assert_close((fused(*ours), ours), (update(*theirs), theirs))


def test_every_operator_rounds_as_it_does_in_eager():
    def chain(x, y, count):
        rounded = ((x * y + x).float() * 1.001).half().to(torch.float8_e5m2).float()
        return rounded, x > y.float().mean(), x - y.float().amax() / 3, count * 3 - 1

    x, y = torch.randn(2, 500).bfloat16()
    inputs = x, y, torch.arange(100, dtype=torch.int8)
    fused = ferrule.fuse(chain)
    assert set(kinds(fused.explain(*inputs).forward)) == {"generated"}
    assert_close(fused(*inputs), chain(*inputs), rtol=0, atol=0)


def test_autocast_checkpointing_dropout_and_a_second_backward():
    def layer(x, weight, dropout=F.dropout):
        return dropout(F.gelu(x @ weight), 0.5).softmax(-1)

    def gradients(function):
        torch.manual_seed(0)
        x, weight = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
        with torch.autocast("cpu", torch.bfloat16):
            loss = function(x, weight)[:, 0].sum()
        return [torch.autograd.grad(loss, (x, weight), retain_graph=True) for _ in range(2)]

    fused = ferrule.fuse(layer)
    assert_close(gradients(lambda *inputs: checkpoint(fused, *inputs, use_reentrant=False)), gradients(fused))
    eager = functools.partial(layer, dropout=ferrule.ops.dropout)
    assert_close(gradients(fused), gradients(eager), rtol=0.02, atol=0.01)


@ferrule.fuse
def doubled(x):
    """Twice x."""
    return x + x


class Holder(torch.nn.Module):
    @ferrule.fuse
    def forward(self, x):
        return doubled(x) + 1


def test_it_stands_in_for_its_function():
    assert (doubled.__doc__, pickle.loads(pickle.dumps(doubled)), copy.deepcopy(doubled)) == (
        "Twice x.",
        doubled,
        doubled,
    )
    assert Holder()(torch.ones(2)).tolist() == [3, 3]
    assert torch.compile(Holder(), backend="ferrule", fullgraph=True)(torch.ones(2)).tolist() == [3, 3]
    block = Block()
    for twin in (copy.deepcopy(ferrule.fuse(block)), pickle.loads(pickle.dumps(ferrule.fuse(block)))):
        with torch.no_grad():
            block.norm.weight.zero_()
            assert twin(torch.ones(4)).tolist() != block(torch.ones(4)).tolist()
            block.norm.weight.fill_(1)
    with pytest.raises(ferrule.FerruleError, match="a function or an instance of a module"):
        ferrule.fuse(Block)


def test_the_backward_recomputes_what_is_larger_than_the_input():
    function = fusion_cases.capped_cross_entropy
    logits, labels = fusion_cases.inputs_of(function, 5, 64, torch.bfloat16)
    loss = ferrule.fuse(function)(logits, labels)
    assert [each.data_ptr() for each in loss.grad_fn.saved_tensors if each.numel() > 64] == [logits.data_ptr()]


@pytest.mark.parametrize(("reduction", "ignored"), [("mean", -100), ("none", 2)])
def test_cross_entropy_ignores_and_refuses_targets_as_eager_does(reduction, ignored):
    def loss(logits, labels):
        return F.cross_entropy(logits, labels, ignore_index=ignored, reduction=reduction)

    fused, logits, labels = ferrule.fuse(loss), torch.randn(3, 5), torch.tensor([4, ignored, 0])
    logits[0, 1] = float("-inf")
    fusion_cases.check(loss, fused, [logits.requires_grad_(), labels])
    assert "nll_loss" not in str(fused.explain(logits, labels))
    for wrong in (5, -1):
        with ferrule.settings(cpu_backend="auto"), pytest.raises(IndexError, match="out of range"):
            fused(logits, torch.tensor([4, wrong, 0]))


def test_the_limit_on_captures_is_for_each_function(monkeypatch):
    monkeypatch.setattr("ferrule.fusion.fused.MOST_GRAPHS", 1)
    torch.compiler.reset()
    x, scaled = torch.ones(2), functools.partial(lambda factor, x: x * factor)
    for function in (functools.partial(lambda x: x + x), torch.no_grad()(lambda x: x * x), torch.nn.ReLU()):
        assert kinds(ferrule.fuse(function).explain(x).forward) == ["generated"]
    fused = ferrule.fuse(scaled)
    assert [kinds(fused.explain(each, x).forward) for each in (0.5, 1.5)] == [["generated"], ["torch"]]
    assert fused(1.5, x).tolist() == [1.5, 1.5]
    torch.compiler.reset()


def test_an_operators_error_is_eagers_and_can_be_caught():
    @ferrule.fuse
    def flat(x):
        try:
            return x.view(-1) * 2
        except RuntimeError:
            return x.reshape(-1)

    assert flat(torch.ones(2, 2).t()).tolist() == [1] * 4
    loss, logits = ferrule.fuse(lambda x, labels: F.nll_loss(x, labels)), torch.ones(3, 4)
    with pytest.raises(ValueError, match=r"batch_size \(3\)"):
        loss(logits, torch.tensor([0, 1]))
    assert "generated" in kinds(loss.explain(logits, torch.tensor([0, 1, 2])).forward)


def test_numbers_are_rounded_and_refused_as_in_eager():
    def shifted(x):
        return x + 0.3, 1.7 - x, x - 1001

    for dtype in (torch.float16, torch.bfloat16):
        x = torch.linspace(-2, 2, 200).to(dtype)
        assert_close(ferrule.fuse(shifted)(x), shifted(x), rtol=0, atol=0)
    for refused in (lambda x: torch.full_like(x, 1e9) + x, lambda x: x.masked_fill(x > 0, -1e9)):
        with pytest.raises(RuntimeError, match="overflow"):
            ferrule.fuse(refused)(x.half())


def test_integers_promote_to_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert ferrule.fuse(lambda x: x / 3)(torch.arange(3)).tolist() == [0, 1 / 3, 2 / 3]
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_fused_module_belongs_to_its_parent():
    parent, x = torch.nn.Module(), torch.ones(4)
    parent.block = ferrule.fuse(block := Block())
    assert list(map(id, parent.eval().parameters())) == [id(block.norm.weight)] and not block.training
    with torch.no_grad():
        assert_close(ferrule.fuse(lambda x: parent.block(x))(x), block(x))


def test_what_pytorch_fails_to_capture_runs_eagerly():
    fused, x = ferrule.fuse(lambda a, b: a.add_(1) + b), torch.zeros(2)
    assert fused(x, x.view(torch.int32)).tolist() == (x + x.view(torch.int32)).tolist() and x.tolist() == [1, 1]
    lazy = ferrule.fuse(torch.nn.Sequential(torch.nn.LazyLinear(3), torch.nn.ReLU()))
    assert_close(lazy(x), lazy.module(x))
    assert kinds(lazy.explain(x).forward) == ["torch", "generated"]

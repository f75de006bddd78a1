"""DTensors on two ranks, against the whole tensors. Each process of `test_dtensor.py` runs this."""

import functools
import itertools
import os
import sys
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import functional
from torch.testing import assert_close

import ferrule
from ferrule import FerruleError, ops, quant
from ferrule.codegen.lists import address_table
from ferrule.ops.table import TABLE
from tests.fusion.ranks import a_fused_model_gets_the_gradients_of_both_batches
from tests.ops.selection import some

from .cases import OTHERS, case

PLACEMENTS = [Shard(0), Shard(1), Replicate(), Partial()]
# Hand-written operators and random ones have no sharding rule.
LOCAL_ONLY = {name for name in OTHERS if not name.startswith(("pointwise", "foreach", "reduction", "scan", "matmul"))}
LOCAL_ONLY |= {"cross_entropy", "dropout", "rand_like", "randn_like"}


def spread(whole, placement):
    if placement.is_partial():
        return DTensor.from_local(whole * (0.25 + dist.get_rank() / 2), mesh, [placement])
    return distribute_tensor(whole, mesh, [placement])


def check(ours, theirs, wholes, placements, expected_placement=None):
    parts = [spread(x, placement).requires_grad_() for x, placement in zip(wholes, placements, strict=True)]
    leaves = [x.clone().requires_grad_() for x in wholes]
    found, expected = ours(*parts), theirs(*leaves)
    assert_close(found.full_tensor(), expected, msg=lambda text: f"{placements}: {text}")
    assert expected_placement is None or found.placements == (expected_placement,), (placements, found.placements)
    weights = torch.arange(expected.numel()).view(expected.shape).cos()
    found.full_tensor().backward(weights)
    expected.backward(weights)
    assert_close([x.grad.full_tensor() for x in parts], [x.grad for x in leaves])


def values_and_gradients():
    x, y, row = torch.randn(5, 3), torch.randn(5, 3), torch.randn(1, 3)  # no size divides evenly
    for placements in itertools.product(PLACEMENTS, repeat=2):
        check(ops.mul, torch.mul, [x, y], placements)
        check(ops.mul, torch.mul, [x, row], placements)
        check(ferrule.matmul, torch.matmul, [x, y.T], placements)
        bias = spread(x[:, 0], Replicate())
        biased = [lambda a, b, c=bias: ferrule.matmul(a, b, bias=c), lambda a, b: a @ b + x[:, 0]]
        check(*biased, [x, y.T], placements)
    for placement, name, dim in itertools.product(PLACEMENTS, ["sum", "amax", "softmax", "cumsum"], [0, 1]):
        ours, theirs = (lambda x, each=each, n=name, d=dim: getattr(each, n)(x, d) for each in (ops, torch))
        check(ours, theirs, [x], [placement])
    for placement in PLACEMENTS:
        check(lambda x: ops.flip(x, [1]), lambda x: x.flip(1), [x], [placement])
        check(lambda x: ops.topk(x, 2).values, lambda x: x.topk(2).values, [x], [placement])
    fused = functools.partial(ferrule.matmul, prologue=ops.sin, epilogue=ops.tanh)
    check(fused, lambda a, b: (a.sin() @ b).tanh(), [x, y.T], [Shard(1), Shard(0)])
    norms = [lambda x, w, each=each: each.rms_norm(x, (3,), w) for each in (ops, torch.nn.functional)]
    check(*norms, [x, row[0]], [Shard(0), Shard(0)], expected_placement=Shard(0))
    norms = [lambda x, each=each: each.group_norm(x.mT, 2) for each in (ops, torch.nn.functional)]  # channels last
    for placement in PLACEMENTS[:2]:
        check(*norms, [torch.randn(4, 6, 4)], [placement])


def indexing():
    x, rows, columns = torch.randn(5, 3), torch.tensor([4, 0, 4]), torch.arange(15).view(5, 3) % 2
    calls = [
        (lambda m, x, i: m.embedding(i, x), columns),
        (lambda m, x, i: m.embedding(i, x, scale_grad_by_freq=True), columns),
        (lambda m, x, i: m.gather(x, 1, i), columns),
        (lambda m, x, i: m.gather(x, 1, i), columns[:3]),
        (lambda m, x, i: m.scatter_add(x, 1, i, x), columns),
        (lambda m, x, i: m.scatter_add(x, 1, i, m.gather(x, 1, i)), columns[:3]),
        (lambda m, x, i: m.index_select(x, 0, i), rows),
        (lambda m, x, i: m.index_add(x, 1, i, x), rows % 3),
        (lambda m, x, i: m.stack([m.cat([x, x], 1), m.pad(x, (2, 1), "reflect"), m.pad(x, (3, 0))], 1), rows),
    ]
    pytorch = types.SimpleNamespace(**vars(functional) | vars(torch) | {"embedding": functional.embedding})
    combinations = itertools.product(calls, PLACEMENTS[:3], [Shard(0), Replicate()])
    for (call, index), placement, sharded in some(combinations, 6, "indexing"):
        ours = functools.partial(call, ops, i=spread(index, sharded))
        check(ours, functools.partial(call, pytorch, i=index), [x], [placement])
    for placement in PLACEMENTS[:3]:
        written, values = spread(x.clone(), placement), spread(x[:3], Replicate())
        ops.index_put_(written, (spread(rows, Replicate()),), values, True)
        assert_close(written.full_tensor(), x.index_put((rows,), x[:3], True))
    assert ops.embedding(spread(columns, Shard(0)), spread(x, Replicate())).placements == (Shard(0),)
    assert ops.cat([spread(x, Shard(0))] * 2, 1).placements == (Shard(0),)


def every_operator_gives_the_whole_result_or_refuses():
    for name in some([*TABLE, *OTHERS], 6, "ranks"):
        call = case(name)
        parts = [spread(x.clone(), Shard(0) if x.ndim else Replicate()) for x in call.inputs]
        if name in LOCAL_ONLY:
            with pytest.raises(FerruleError, match="DTensor"):
                call(*parts)
        else:
            found = [x.full_tensor() for x in call(*parts)]
            assert_close(found, call(), equal_nan=True, msg=lambda text, name=name: f"{name}: {text}")


def placements_are_pytorchs():
    x = torch.randn(4, 6)
    for placement in PLACEMENTS[:3]:
        part = spread(x, placement)
        assert ops.relu(part).placements == torch.relu(part).placements
        for dim, keepdim in itertools.product([0, 1], [False, True]):
            assert ops.sum(part, dim, keepdim).placements == torch.sum(part, dim, keepdim).placements
    for left, right in [(Shard(0), Replicate()), (Replicate(), Shard(1)), (Shard(1), Shard(0))]:
        a, b = spread(x, left), spread(x.T, right)
        assert ferrule.matmul(a, b).placements == (a @ b).placements


def outputs():
    x = torch.randn(5, 3)
    for source, target in itertools.product(PLACEMENTS[:3], repeat=2):
        out, total = spread(torch.zeros(5, 3), target), spread(torch.zeros(5, 1), target)
        assert ops.neg(spread(x, source), out=out) is out and out._version and out.placements == (target,)
        ops.sum(spread(x, source), 1, True, out=total)
        assert_close((out.full_tensor(), total.full_tensor()), (-x, x.sum(1, True)))


def an_optimizers_step_shares_its_launches():
    model = fully_shard(torch.nn.Linear(3, 5), mesh=mesh)
    model(torch.randn(2, 3)).square().sum().backward()
    parameters = list(model.parameters())
    grads = [each.grad for each in parameters]
    expected = [each.full_tensor() - 0.5 * each.grad.full_tensor() for each in parameters]
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        launches, upload = [], address_table.upload
        patch.setattr(address_table, "upload", lambda *args: launches.append(None) or upload(*args))
        ops._foreach_add_(parameters, grads, alpha=-0.5)
        norms = ops._foreach_norm(grads)
    assert len(launches) == 1
    assert_close([each.full_tensor() for each in parameters], expected)
    assert_close([each.full_tensor() for each in norms], [each.full_tensor().norm() for each in grads])


def under_torch_compile():
    compiled = torch.compile(lambda x, y: ops.sum(ops.mul(x, y), 0), backend="aot_eager", fullgraph=True)
    check(compiled, lambda x, y: (x * y).sum(0), [torch.randn(4, 6), torch.randn(4, 6)], [Shard(0), Replicate()])


def refusals():
    x = spread(torch.randn(4, 32), Shard(0))
    with pytest.raises(FerruleError, match=r"plain tensor of the shape \(4, 32\) is mixed with DTensors"):
        ops.mul(x, torch.ones(4, 32))
    with pytest.raises(FerruleError, match="takes no DTensor"):
        quant.fp4_quantize(x)
    with pytest.raises(FerruleError, match="DTensors are refused"):
        ops.dropout(x)


if __name__ == "__main__":
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    values_and_gradients()
    indexing()
    every_operator_gives_the_whole_result_or_refuses()
    placements_are_pytorchs()
    outputs()
    an_optimizers_step_shares_its_launches()
    under_torch_compile()
    refusals()
    a_fused_model_gets_the_gradients_of_both_batches(mesh)
    dist.barrier()
    print("done", flush=True)
    os._exit(0)  # gloo's threads may abort an orderly exit

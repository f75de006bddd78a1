"""Checks of what shares a kernel, for any device. On the CPU they need the choices that are made for a GPU."""

import contextlib
import functools
import math
from unittest import mock

import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ferrule
from benchmarks import fusion_cases, fusion_patterns
from ferrule.fusion import matmul_race, region_kernels, scalars

from .programs import seeded


@contextlib.contextmanager
def as_on_a_gpu():
    """The fuser makes a GPU's choices, in captures that no other test sees."""
    torch.compiler.reset()
    with mock.patch.object(scalars, "is_gpu", lambda device: True):
        yield
    torch.compiler.reset()


def kinds(steps):
    return [step.kind for step in steps]


def randn(device, *shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def checked(function, inputs, reference=None):
    """Returns its explanation."""
    fused = ferrule.fuse(function)
    fusion_cases.check(seeded(reference or function), seeded(fused), inputs)
    return fused.explain(*inputs)


def a_norm_shares_ropes_kernel_across_a_transpose(device):
    def rope(q, weight, cos, sin):
        q, half = F.rms_norm(q, weight.shape, weight, 0.1).transpose(1, 2), q.shape[-1] // 2
        return q * cos + torch.cat([-q[..., half:], q[..., :half]], -1) * sin

    inputs = [*randn(device, (2, 5, 3, 8), (8,)), *torch.randn(2, 5, 8, device=device)]
    explanation = checked(rope, inputs)
    assert kinds(explanation.forward) == ["generated"]
    assert kinds(explanation.backward) == ["generated"] * 2 and set(explanation.backward[1].operators) == {"cat"}
    assert ferrule.fuse(rope)(*inputs).mul_(2).stride() == rope(*inputs).stride()


def one_pass_reads_views_that_pytorch_never_makes(device):
    def normalized(x, weight, bias):
        kept = x.shape[-1] - 3
        part = x[1:, -kept:] * weight[3:] + bias[:-1].unsqueeze(1)
        return part / part.square().sum(-1, keepdim=True)

    fused, planned = ferrule.fuse(normalized), []
    with ferrule.settings(cpu_backend="interpreter"), torch.no_grad():
        for rows, width in [(4, 11), (6, 13), (5, 15), (5, 15)]:
            x, weight, bias = randn(device, (rows, width), (width,), (rows,))
            with mock.patch.object(region_kernels, "run", wraps=region_kernels.run) as run:
                assert_close(fused(x, weight, bias), normalized(x, weight, bias))
            planned.append(run.called)
    assert planned[0] and not planned[-1]


def each_part_of_a_cat_is_written_by_its_own_work(device):
    inputs = randn(device, (2, 5, 8), (2, 3, 8), (2, 1, 8))
    steps = checked(fusion_patterns.joined_streams, inputs).forward
    assert [step.operators for step in steps] == [("mul", "mul", "cat"), ("silu", "mul", "cat")]
    [step] = ferrule.fuse(lambda a, b: torch.cat([a, b], 1)).explain(*inputs[:2]).forward
    assert (step.kind, step.reason) == ("torch", "no part of it is fusible")


def an_embedding_is_read_by_the_norm_after_it(device):
    ids = torch.randint(11, (3, 5), device=device)
    for width in (40, 7):
        inputs = [ids, *randn(device, (11, width), (5, width), (width,))]
        assert kinds(checked(fusion_patterns.embedding_and_norm, inputs).forward) == ["generated"]


def a_lookups_backward_is_ferrules(device):
    def looked_up(ids, table, x):
        picked = x.gather(1, ids).sum() * table.index_select(0, ids[0]).sum(0)
        return F.embedding(ids, table, padding_idx=2).sin() + picked

    for rows in (3, 6):
        inputs = [torch.arange(rows * 5, device=device).view(rows, 5) % 7, *randn(device, (11, 40), (rows, 9))]
        steps = [step for step in checked(looked_up, inputs).backward if step.kind != "generated"]
        assert kinds(steps) == ["ferrule"] * 3, steps


def dropout_has_the_mask_of_ferrules_operator(device):
    def block(x, residual, dropout=F.dropout):
        return F.layer_norm(dropout(x, 0.3) + residual, x.shape[-1:]), dropout(residual * 2, 0.6)

    inputs = randn(device, (5, 300), (5, 300))
    steps = checked(block, inputs, lambda *inputs: block(*inputs, ferrule.ops.dropout)).forward
    assert [step.operators if step.reason else step.kind for step in steps] == [("randint",)] * 2 + ["generated"]
    fused = ferrule.fuse(block)
    assert not torch.equal(fused(*inputs)[1] == 0, fused(*inputs)[1] == 0)


def a_checkpoint_recomputes_the_mask_that_it_had(device):
    def dropped(x):
        return F.dropout(x * 2, 0.5) * x

    [x] = randn(device, (4, 50))
    inside = ferrule.fuse(lambda x: checkpoint(dropped, x, use_reentrant=False))
    for result in (inside(x), checkpoint(ferrule.fuse(dropped), x, use_reentrant=False)):
        assert 0 < result.count_nonzero() < x.numel()
        assert_close(torch.autograd.grad(result.sum(), x)[0], torch.where(result == 0, 0, 8 * x))


def draws_that_nothing_reads_are_made_once(device):
    def drawing(x):
        torch.rand(3, device=device), torch.randn_like(x)
        return x * torch.rand_like(x) + torch.rand(4, device=device)

    def outcome(function, requires_grad):
        torch.manual_seed(0)
        result = function(x := torch.ones(4, device=device, requires_grad=requires_grad))
        return result, torch.autograd.grad(result.sum(), x) if requires_grad else None, torch.rand(2, device=device)

    for requires_grad in (False, True):
        assert_close(outcome(ferrule.fuse(drawing), requires_grad), outcome(drawing, requires_grad))
    checkpointed = ferrule.fuse(lambda x: checkpoint(drawing, x, use_reentrant=False))
    assert_close(outcome(checkpointed, False), outcome(drawing, False))


def an_online_softmax_keeps_infinities(device):
    def statistics(x):
        return (x - x.amax(-1, True)).exp().sum(-1), x.log_softmax(-1)

    x = torch.randn(5, 40, device=device)
    x[0, :24], x[1], x[2, 3], x[3, 9] = -math.inf, -math.inf, math.inf, math.nan
    with ferrule.settings(batch_invariant=True):  # which takes the kernels for long rows
        assert_close(ferrule.fuse(statistics)(x), statistics(x), equal_nan=True)


def cheaper_functions_are_accurate_everywhere(device):
    def functions(x, y):
        return x.tanh(), x / y, x.to(torch.float8_e4m3fn)

    sizes = torch.cat(
        [torch.logspace(-44, 38, 200), torch.linspace(0, 10, 300), torch.tensor([448, 464, 465, math.inf])]
    )
    x = torch.cat([sizes, -sizes, torch.tensor([math.nan])]).to(device)
    y = torch.tensor([3, -0.7, 0, math.inf, math.nan, 1e-42, 3e38], device=device)[:, None]
    (tanh, quotient, codes), eager = ferrule.fuse(functions)(x, y), functions(x, y)
    assert_close(tanh, eager[0], rtol=1e-6, atol=0, equal_nan=True)
    assert_close(quotient, eager[1], rtol=2e-7, atol=1e-37, equal_nan=True)
    assert torch.equal(quotient[0, :-1].signbit(), eager[1][0, :-1].signbit())
    assert_close(codes.float(), eager[2].float(), rtol=0, atol=0, equal_nan=True)


def sums_down_the_columns_keep_their_batches(device):
    inputs = randn(device, (3, 9, 40), (3, 1, 40), (3, 1, 40))
    assert kinds(checked(fusion_cases.modulated_norm, inputs).backward) == ["generated"]
    checked(fusion_cases.mixed_experts, randn(device, (3, 4, 300), (3, 4)))


def a_matmul_runs_either_way_and_says_which(device):
    cases = {
        fusion_patterns.gelu_of_linear: [(2, 9, 32), (48, 32), (48,)],
        fusion_patterns.gated_linear: [(2, 3, 32), (2, 3, 32), (48, 32), (2, 3, 48)],
    }
    for function, shapes in cases.items():
        inputs, fused = fusion_patterns.inputs_of(shapes, device), ferrule.fuse(function)
        fusion_patterns.check(function, fused, inputs)
        [reason] = [step.reason for step in fused.explain(*inputs).forward if step.reason]
        assert reason in ("one kernel, the winner of a race", "cuBLAS, the winner of a race")
        for way in ("fused", "cuBLAS"):
            choose = functools.partial(matmul_race.fused_matmul, backend=way)
            with mock.patch.object(matmul_race._thread, "choose", choose, create=True):
                fusion_patterns.check(function, fused, inputs)


SCENARIOS = [
    a_norm_shares_ropes_kernel_across_a_transpose,
    one_pass_reads_views_that_pytorch_never_makes,
    each_part_of_a_cat_is_written_by_its_own_work,
    an_embedding_is_read_by_the_norm_after_it,
    a_lookups_backward_is_ferrules,
    dropout_has_the_mask_of_ferrules_operator,
    a_checkpoint_recomputes_the_mask_that_it_had,
    draws_that_nothing_reads_are_made_once,
    an_online_softmax_keeps_infinities,
    cheaper_functions_are_accurate_everywhere,
    sums_down_the_columns_keep_their_batches,
    a_matmul_runs_either_way_and_says_which,
]

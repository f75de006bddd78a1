"""cross_entropy, linear_cross_entropy and group_norm at the sizes of models."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ferrule
from ferrule import ops
from tests.ops import losses
from tests.ops.losses import BF16, FP16, FP32, eager_linear_loss, layer, with_gradients

pytestmark = pytest.mark.gpu

DEVICE = "cuda"


@pytest.mark.parametrize("seed", range(12))
def test_cross_entropy(seed):
    losses.check_cross_entropy(seed, DEVICE, *[(300, 1000), (5, 50257), (70, 19)][seed % 3])


@pytest.mark.parametrize("classes", [4, 70_001])
def test_extreme_logits(classes):
    losses.check_extreme_logits(DEVICE, classes)


@pytest.mark.parametrize("seed", range(16))
def test_linear_cross_entropy(seed):
    losses.check_linear_cross_entropy(seed, DEVICE, 202, 1001)


@pytest.mark.parametrize("seed", range(8))
def test_group_norm(seed):
    losses.check_group_norm(seed, DEVICE, *[((4, 320, 32, 32), 32), ((2, 6, 101, 203), 2)][seed // 4])


@pytest.mark.parametrize("name", losses.ACCURACY)
def test_as_accurate_as_eager(name):
    losses.check_as_accurate_as_eager(name, (4096, 1024, 32_000), DEVICE)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_tokens_loss_is_batch_invariant(dtype):
    torch.manual_seed(0)
    (x, weight, bias), target = layer(1500, 2048, 1001, dtype, DEVICE), losses.frequent_targets(1500, 1001, DEVICE)

    def loss(part):
        return ops.linear_cross_entropy(x[part], weight, target[part], bias=bias, reduction="none", dtype=FP32)

    usual = loss(slice(None))
    x.requires_grad_()
    with ferrule.settings(batch_invariant=True):
        whole = loss(slice(None))
        assert all(torch.equal(loss(part), whole[part]) for part in (slice(7, 8), slice(900, 940)))
    assert_close(whole, usual, rtol=2**-6, atol=2**-6)


def test_backward_twice():
    losses.check_backward_twice(DEVICE, BF16)


def test_a_grad_scaler_skips_an_overflow_and_then_steps():
    torch.manual_seed(0)
    (x, weight, _), target = layer(512, 128, 4000, FP32, DEVICE), losses.frequent_targets(512, 4000, DEVICE)
    expected = weight - losses.linear_results(eager_linear_loss, [x, weight, None], target, x.new_ones(()))[2]
    optimizer = torch.optim.SGD([weight.requires_grad_()], lr=1)
    scaler = torch.amp.GradScaler(DEVICE, 2.0**127, backoff_factor=2.0**-103)
    for factor in (2.0**20, 1):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, FP16):
            loss = ops.linear_cross_entropy(x, weight, target) * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**24
    assert_close(weight, expected, rtol=0, atol=1e-4)


def test_the_peak_is_the_gradients_and_an_eighth_of_the_logits():
    (x, weight, _), target = layer(8192, 4096, 128256, BF16, DEVICE), torch.arange(8192, device=DEVICE)
    x.requires_grad_(), weight.requires_grad_()
    for _ in range(2):  # the first makes cuBLAS's workspace
        x.grad = weight.grad = None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        (ops.linear_cross_entropy(x, weight, target) / 3).backward()
    assert torch.cuda.max_memory_allocated() - before < x.nbytes + weight.nbytes + 0.135 * 8192 * 128256 * 2


def test_every_row_past_2_to_the_31_elements():
    x = torch.zeros(16800, 128256, device=DEVICE, dtype=BF16)
    x[-4:], target = torch.randn(4, 128256, device=DEVICE), torch.arange(16800, device=DEVICE) * 7
    ours = with_gradients(lambda x: ops.cross_entropy(x, target, reduction="none"), [x], x.new_ones(16800))
    exact = with_gradients(lambda x: F.cross_entropy(x, target[-4:], reduction="none"), [x[-4:].float()], x.new_ones(4))
    assert_close([each[-4:].float() for each in ours], list(exact), rtol=1e-2, atol=0)


def test_a_cuda_graph_follows_new_targets_and_repeats_every_bit():
    """Capture fails on any wait for the device."""
    torch.manual_seed(0)
    tensors, target = layer(256, 64, 1000, BF16, DEVICE), losses.frequent_targets(256, 1000, DEVICE)
    weight, one = torch.rand(1000, device=DEVICE), torch.ones((), device=DEVICE)

    def loss(x, head, bias):
        linear = [ops.linear_cross_entropy(x, head, target, bias=bias, reduction=each) for each in ("mean", "none")]
        return linear[0] + linear[1].sum() + ops.cross_entropy(x @ head.T, target, weight, label_smoothing=0.1)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            with_gradients(loss, tensors, one)
    with torch.cuda.graph(graph, stream=stream):
        captured = with_gradients(loss, tensors, one)
    target[::2] = -100
    graph.replay()
    assert_close(captured, with_gradients(loss, tensors, one), rtol=0, atol=0)


@pytest.mark.parametrize("call", ["cross_entropy(x, target)", "linear_cross_entropy(x, x, target)"])
def test_a_target_out_of_range_fails_an_assertion(call, run_python):
    """In a process of its own, whose context the assertion ruins."""
    source = f"""
        import torch
        import ferrule
        from ferrule import ops

        x = torch.ones(2, 2, device="cuda")
        for index in (-100, 2):
            target = torch.tensor([1, index], device="cuda")
            print("target", index, "gave", ops.{call}.item(), flush=True)
    """
    done = run_python(source, check=False)
    assert done.returncode and "device-side assert" in done.stderr
    assert "target -100 gave 0.69" in done.stdout and done.stdout.count("gave") == 1
    assert "neither a class nor ignore_index" in done.stdout + done.stderr


def test_group_norm_is_routed():
    losses.check_routed_group_norm(DEVICE)


def test_under_inductor():
    losses.check_compiled(DEVICE, "inductor")

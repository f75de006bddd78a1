import threading

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F

import ferrule
from tests.routing import scenarios
from tests.routing.scenarios import both, routed

pytestmark = pytest.mark.gpu

DEVICE = "cuda"


def normal(*shape):
    return torch.randn(shape, device=DEVICE)


def test_first_and_second_derivatives():
    scenarios.gradients(DEVICE)


def test_autocast():
    scenarios.autocast(DEVICE)


def test_complex_lazy_zero_and_sparse_tensors():
    scenarios.fallbacks(DEVICE)


def test_training_follows_eagers_loss():
    scenarios.training(scenarios.Transformer, DEVICE)


def test_a_random_gpt2_gives_eagers_logits():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_embd=128, n_head=4, initializer_range=0.1)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    scenarios.same_logits(model, torch.randint(config.vocab_size, (2, 48), device=DEVICE), DEVICE)


def test_the_default_operators_and_pytorchs_own_afterwards():
    a, b = normal(64, 96), normal(96)
    before = torch._C._dispatch_dump("aten::mul.Tensor")
    assert routed(both(lambda: (a * b + a.t()[0, :1]).mul_(0.5), DEVICE, None)) == {"add", "mul"}
    assert torch._C._dispatch_dump("aten::mul.Tensor") == before


def test_copies_between_devices_and_a_scalar_on_the_host():
    host, scale = torch.randn(33).pin_memory(), torch.tensor(1.5)

    def program():
        x = host.to(DEVICE, non_blocking=True)
        y = torch.empty_like(x).copy_(host) * scale
        return y.cpu(), torch.empty(33, dtype=torch.float64).copy_(x), y[3].item(), x.clone().copy_(scale)

    summary = both(program, DEVICE)
    assert summary["copy_"].fell_back and summary["mul"].routed == 1


def test_errors_and_versions_are_pytorchs():
    x = normal(8)
    with ferrule.enable("all", device=DEVICE) as routing:
        with pytest.raises(RuntimeError, match="must match the size of tensor b"):
            x + x[:3]
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            x + torch.ones(8)
        before = x._version
        torch.add(x.add_(1), 1, out=x)
        torch._foreach_mul_([x], 2.0)
    assert (x._version - before, routing.summary()["add"].routed) == (3, 2)


def test_a_thread_that_has_not_used_the_gpu_and_its_stream():
    x, stream, results = normal(1 << 20), torch.cuda.Stream(), []

    def work():
        with torch.cuda.stream(stream):
            y = torch.empty_like(x)
            torch.cuda._sleep(20_000_000)
            results.append(y.copy_(x) * 2)  # a product on another stream would not wait for the copy

    with ferrule.enable("mul", device=DEVICE) as routing:
        x * 2
        torch.cuda.synchronize()
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    torch.cuda.synchronize()
    assert torch.equal(results[0], x * 2) and routing.summary()["mul"].routed == 2


def test_a_cuda_graph():
    x, bias = normal(32, 64), normal(64)

    def step():
        return F.silu(x * 2 + bias).add_(1).softmax(-1)

    graph = torch.cuda.CUDAGraph()
    with ferrule.enable("all", device=DEVICE):
        step()
        with torch.cuda.graph(graph), ferrule.enable([], device=DEVICE) as captured:
            result = step()
    assert {"mul", "add", "silu"} <= routed(captured.summary())
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, step())


def test_torch_compile():
    x = normal(32, 64).requires_grad_()

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return x * 3

    def function(x):
        return eager(torch.sin(x) + 1)

    def results(function):
        y = function(x)
        return y, torch.autograd.grad(y, x, x.detach())

    with torch._inductor.config.patch(compile_threads=1), ferrule.enable("all", device=DEVICE) as routing:
        actual = results(torch.compile(function))
    torch.testing.assert_close(actual, results(function))
    assert routing.summary()["mul"].routed >= 2

"""What must hold on any device. The tests here run it through the interpreter, and those of tests/gpu on a GPU."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import ferrule


def both(program, device, include="all"):
    """Runs it under PyTorch and then routed, and returns the summary once the results agree."""
    expected = program()
    with ferrule.enable(include, device=device) as routing:
        actual = program()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    return routing.summary()


def routed(summary):
    return {name for name, counts in summary.items() if counts.routed}


def gradients(device):
    torch.manual_seed(0)
    a, b = torch.randn(4, 8, device=device, requires_grad=True), torch.randn(8, device=device, requires_grad=True)

    def program():
        y = (F.silu(a * b) / 3).add_(b).mul_(a)
        first = torch.autograd.grad(y, (a, b), torch.ones_like(y), create_graph=True)
        second = torch.autograd.grad(first[0] * first[1], (a, b), torch.ones_like(y))
        assert torch.is_grad_enabled()
        return y, first, second

    summary = both(program, device)
    assert {"mul", "div", "add", "silu"} <= routed(summary)
    assert summary["mul"].routed > 10 and not summary["mul"].fell_back


def autocast(device):
    layer, x = nn.Linear(8, 8, device=device), torch.randn(4, 8, device=device)

    def program():
        with torch.autocast(device, torch.bfloat16):
            y = layer(x)
            results = y * 2, y + x
        assert [each.dtype for each in results] == [torch.bfloat16, torch.float32]
        return results, torch.autograd.grad(results[1], layer.weight, x)

    assert {"mul", "add", "_to_copy"} <= routed(both(program, device))


def fallbacks(device):
    z = torch.randn(5, dtype=torch.complex64, device=device)
    x = torch.randn(5, device=device)

    def program():
        zeros = torch._efficientzerotensor(5, device=device)
        return (
            (z * 2, z + 1j, 2.5 - z, z[0] * 0.1, z.conj() * z, z.conj().clone(), z.conj().imag.clone() * x),
            (x.clone(), zeros.clone(), x.clone().copy_(zeros), x + zeros),
            ((x.to_sparse() * 2).to_dense(), x + x.to_sparse()),
        )

    summary = both(program, device)
    assert any("complex" in reason for reason in summary["mul"].fallbacks)
    assert summary["mul"].routed and summary["clone"].routed and summary["clone"].fell_back


def _attention(x, qkv):
    query, key, value = qkv(x).chunk(3, -1)
    future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
    return (query @ key.mT * x.shape[-1] ** -0.5).masked_fill(future, -torch.inf).softmax(-1) @ value


class Transformer(nn.Module):
    def __init__(self, words=16, width=16):
        super().__init__()
        self.words, self.norm = nn.Embedding(words, width), nn.LayerNorm(width, bias=False)
        self.qkv, self.up, self.head = (
            nn.Linear(*sizes, bias=False) for sizes in [(width, 3 * width), (width, 2 * width), (width, words)]
        )

    def forward(self, tokens):
        x = self.words(tokens)
        x = x + _attention(self.norm(x), self.qkv)
        gate, value = self.up(x).chunk(2, -1)
        return self.head(x + F.silu(gate) * value)


class Gated(nn.Module):
    """Has few parameters and operators, since each call takes the interpreter milliseconds."""

    def __init__(self, words=16, width=8):
        super().__init__()
        self.words = nn.Embedding(words, 2 * width)

    def forward(self, tokens):
        gate, value = self.words(tokens).chunk(2, -1)
        return (F.silu(gate) * value) @ self.words.weight[:, : gate.shape[-1]].T


def _losses(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, foreach=True)
    losses, norms = [], []
    for tokens, targets in batches:
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.25, foreach=True).item())
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), norms


def training(kind, device, steps=50):
    torch.manual_seed(0)
    model = kind().to(device)
    batches = [(tokens, (tokens * 3 + 1) % 16) for tokens in torch.randint(16, (50, 2, 8), device=device)]
    expected, norms = _losses(copy.deepcopy(model), batches)
    assert expected[-5:].mean() < expected[:5].mean() / 2 and max(norms[:steps]) > 0.25  # it learns, and it clips
    with ferrule.enable("all", device=device) as routing:
        actual, _ = _losses(model, batches[:steps])
    torch.testing.assert_close(actual, expected[:steps], rtol=5e-3, atol=1e-4)
    summary = routing.summary()
    for name in ("mul", "silu", "silu_backward", "log_softmax", "_foreach_norm", "_foreach_addcdiv"):
        assert summary[name].routed >= steps, str(summary)


def same_logits(model, tokens, device):
    with torch.no_grad():
        expected = model(tokens).logits
        with ferrule.enable("all", device=device) as routing:
            actual = model(tokens).logits
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    summary, layers = routing.summary(), model.config.n_layer
    for name in ("add", "mul", "tanh", "pow", "layer_norm", "softmax"):
        assert summary[name].routed >= layers and not summary[name].fell_back, str(summary)
    return actual

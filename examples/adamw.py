"""AdamW as one scalar function, applied to every parameter in one launch, and checked against PyTorch's.

python examples/adamw.py    runs on a GPU if there is one, and else on the CPU
"""

import copy

import torch
import triton

import ferrule


@ferrule.pointwise
@triton.jit
def adamw(param, grad, mean, square, step_size, correction, shrink, gain1, gain2, eps):
    mean += gain1 * (grad - mean)
    square += gain2 * (grad * grad - square)
    return param * shrink - step_size * mean / (ferrule.math.sqrt(square) * correction + eps), mean, square


class AdamW(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def _advanced_state(self, param):
        state = self.state[param]
        if not state:
            state.update(step=0, mean=torch.zeros_like(param), square=torch.zeros_like(param))
        state["step"] += 1
        return state

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]
            params = [param for param in group["params"] if param.grad is not None]
            states = [self._advanced_state(param) for param in params]
            means, squares = [state["mean"] for state in states], [state["square"] for state in states]
            adamw.foreach(
                params,
                [param.grad for param in params],
                means,
                squares,
                # Lists, because a parameter that has missed a gradient is at an earlier step than the others.
                step_size=[lr / (1 - beta1 ** state["step"]) for state in states],
                correction=[(1 - beta2 ** state["step"]) ** -0.5 for state in states],
                shrink=1 - lr * group["weight_decay"],
                gain1=1 - beta1,
                gain2=1 - beta2,
                eps=group["eps"],
                out=(params, means, squares),
            )


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = torch.nn.Linear(20, 70), torch.nn.LayerNorm(70), torch.nn.GELU(), torch.nn.Linear(70, 1)
    ours = torch.nn.Sequential(*layers).to(device)
    theirs = copy.deepcopy(ours)
    x = torch.randn(256, 20, device=device)
    for name, model, make in [("ferrule", ours, AdamW), ("torch", theirs, torch.optim.AdamW)]:
        optimizer, losses = make(model.parameters(), lr=0.01, weight_decay=0.1), []
        for _ in range(10):
            optimizer.zero_grad()
            loss = (model(x) - x[:, :1].sin()).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"{name:8} loss {losses[0]:.5f} -> {losses[-1]:.5f}")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-4)
    print(f"The parameters match torch.optim.AdamW's, on {device}.")


if __name__ == "__main__":
    main()

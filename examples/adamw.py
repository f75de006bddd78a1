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

    def _advance(self, group):
        """Lists of the parameters that have a gradient, their gradients, their two moments and their steps."""
        params, grads, means, squares, steps = [], [], [], [], []
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            if not (state := self.state[param]):
                state.update(step=0, mean=torch.zeros_like(param), square=torch.zeros_like(param))
            state["step"] = step = state["step"] + 1
            params.append(param)
            grads.append(grad)
            means.append(state["mean"])
            squares.append(state["square"])
            steps.append(step)
        return params, grads, means, squares, steps

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]
            params, grads, means, squares, steps = self._advance(group)
            # A parameter that has missed a gradient is at an earlier step than the others.
            step_sizes = {step: lr / (1 - beta1**step) for step in set(steps)}
            corrections = {step: (1 - beta2**step) ** -0.5 for step in step_sizes}
            adamw.foreach(
                params,
                grads,
                means,
                squares,
                step_size=[step_sizes[step] for step in steps],
                correction=[corrections[step] for step in steps],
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

"""For each of the two ranks of tests/op/ranks.py."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import ferrule
from ferrule.fusion.explanations import recent


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(8, 8), torch.nn.RMSNorm(8)

    def forward(self, x):
        return self.norm(self.linear(x).relu() + x)


def a_fused_model_gets_the_gradients_of_both_batches(mesh):
    torch.manual_seed(0)
    model, x = Layer(), torch.randn(2, 3, 8)
    replicated, sharded = copy.deepcopy(model), copy.deepcopy(model)
    model(x).sin().mean().backward()
    fully_shard(sharded, mesh=mesh)
    sharded.forward = ferrule.fuse(sharded.forward)
    for module, run in (
        (replicated, ferrule.fuse(torch.nn.parallel.DistributedDataParallel(replicated))),
        (sharded, sharded),
    ):
        recent.graphs.clear()
        run(x[dist.get_rank()]).sin().mean().backward()
        assert any(step.kind == "generated" for graph in recent.graphs for step in graph.forward), type(run)
        found = [getattr(each.grad, "full_tensor", each.grad.clone)() for each in module.parameters()]
        torch.testing.assert_close(found, [each.grad for each in model.parameters()])

"""The models of the suite `models`, with random weights that are the same in every process."""

import copy
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

DEVICE = "cuda"
LLAMA = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
}
PROMPTS = (4, 2048)
IMAGES = (64, 3, 224, 224)
CHECKED_POSITIONS = 64


def _distance(actual: torch.Tensor, exact: torch.Tensor) -> float:
    """Taken on the host, where no contender's operators run."""
    return float((actual.cpu().float() - exact).norm() / exact.norm())


@dataclass
class Workload:
    step: Callable[[], object]
    results: Callable[[], list[torch.Tensor]]  # takes a step
    exact: list[torch.Tensor]  # those of the same model in fp32
    compile: Callable[[], object]  # from then on, the steps are torch.compile's
    steps: int  # in one turn
    rounds: int  # more where the host is the limit, since its time varies more

    def __post_init__(self) -> None:
        self.exact = [each.cpu() for each in self.exact]
        torch.cuda.empty_cache()  # seven processes share the GPU
        self._eager = list(map(_distance, self.results(), self.exact))

    def check(self, results: list[torch.Tensor]) -> None:
        """Rounding differences grow through the layers, so eager's own distance from fp32 sets the limit."""
        for actual, exact, eager in zip(results, self.exact, self._eager, strict=True):
            if not (distance := _distance(actual, exact)) <= 2 * eager:
                raise AssertionError(f"A result is {distance:.3g} from fp32's, relatively, but eager's is {eager:.3g}")

    def turn_us(self) -> float:
        """The wall time of a step, the host's included."""
        self.step()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(self.steps):
            self.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / self.steps * 1e6


@functools.cache
def _llama() -> torch.nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA), dtype=torch.bfloat16).eval()


def _llama_on(shape: tuple[int, int], steps: int, rounds: int) -> Workload:
    model = _llama()
    torch.manual_seed(1)
    tokens = torch.randint(LLAMA["vocab_size"], shape, device=DEVICE)

    @torch.no_grad()
    def step(model: torch.nn.Module = model, tokens: torch.Tensor = tokens) -> torch.Tensor:
        return model(tokens, use_cache=False).logits[-1, -CHECKED_POSITIONS:]

    def compile_layers() -> None:
        """They share their code. The whole model would be compiled sixteen times over."""
        for layer in model.model.layers:
            layer.compile(dynamic=False)

    exact = step(copy.deepcopy(model).float(), tokens[-1:])
    return Workload(step, lambda: [step()], [exact], compile_layers, steps, rounds)


def llama_prompts() -> Workload:
    return _llama_on(PROMPTS, steps=2, rounds=6)


def llama_token() -> Workload:
    return _llama_on((1, 1), steps=3, rounds=24)


def resnet() -> Workload:
    from torchvision.models.resnet import Bottleneck, resnet50

    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, images, labels = resnet50(), torch.randn(IMAGES), torch.randint(1000, IMAGES[:1])
    blocks = [module for module in model.modules() if isinstance(module, Bottleneck)]
    for block in blocks:  # At 1, rounding alone makes the gradients of a random network unrecognizable.
        torch.nn.init.constant_(block.bn3.weight, 0.1)
    # With no learning rate the same kernels run, and every step has the same results.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9, weight_decay=1e-4)

    def step(mixed: bool = True) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
            logits = model(images)
            loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        return logits.detach()

    def results(mixed: bool = True) -> list[torch.Tensor]:
        return [step(mixed), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])]

    def compile_blocks() -> None:
        """Blocks of one shape share their code. The whole network takes longer to compile than the suite may."""
        torch._dynamo.config.recompile_limit = 4 * len(blocks)
        for block in blocks:
            block.compile(dynamic=False)

    return Workload(step, results, results(mixed=False), compile_blocks, steps=2, rounds=20)


WORKLOADS = {
    "Llama, 4 x 2048 tokens": llama_prompts,
    "Llama, one token": llama_token,
    "ResNet-50, training step": resnet,
}

"""Suite `calls`: host time of an operator when warm, on a new shape and with a backward pass, and of a model."""

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import ferrule
from benchmarks import host, model_cases, turns
from benchmarks.session import Session
from ferrule import ops

DEVICE, DTYPE, WIDTH = "cuda", torch.bfloat16, 256
# These shapes come first, untimed. They compile the binaries and make each kind of call known.
INTRODUCTIONS = 700
SHAPES = INTRODUCTIONS + host.BURSTS * host.CALLS
LEAK_SHAPES, LEAK_LIMIT_MIB = 20_000, 2
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 512, 32, 12
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
Pair = tuple[Callable, Callable]  # ferrule's, and eager's


def _operators() -> dict[str, Pair]:
    """Each takes a tensor, and a weight as long as its rows."""
    return {
        "mul": (lambda x, weight: ops.mul(x, x), lambda x, weight: torch.mul(x, x)),
        "softmax": (lambda x, weight: ops.softmax(x, -1), lambda x, weight: torch.softmax(x, -1)),
        "rms_norm": (
            lambda x, weight: ops.rms_norm(x, (WIDTH,), weight, 1e-6),
            lambda x, weight: functional.rms_norm(x, (WIDTH,), weight, 1e-6),
        ),
    }


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


def _check(ours: object, theirs: object) -> None:
    torch.testing.assert_close(ours, theirs, rtol=2e-2, atol=2e-2)


def _row(session: Session, case: str, bursts: tuple[host.Burst, host.Burst]) -> None:
    times = host.burst_medians(dict(zip(("ferrule", "eager"), bursts[: 1 + session.peers], strict=False)))
    session.row(case, "us", times.pop("ferrule"), peers=times)


def _repeated(session: Session, case: str, calls: list[Callable[[], object]]) -> None:
    for _ in range(3):  # the third finds everything planned
        _check(*(call() for call in calls))
    _row(session, case, tuple(functools.partial(host.repeat, call) for call in calls))


def warm(session: Session) -> None:
    x, weight, matrix = _normal(8, WIDTH), _normal(WIDTH), _normal(WIDTH, WIDTH) / 16
    for name, pair in _operators().items():
        _repeated(session, f"{name}, warm", [functools.partial(each, x, weight) for each in pair])
    _repeated(
        session, "matmul, warm", [functools.partial(each, x, matrix.T) for each in (ferrule.matmul, torch.matmul)]
    )


def _batches(count: int) -> list[tuple[int, ...]]:
    """Distinct batches and lengths, with as few tokens as that allows, so that the GPU keeps up."""
    pairs = ((n, tokens // n) for tokens in itertools.count(1) for n in range(1, tokens + 1) if tokens % n == 0)
    return [(*pair, WIDTH) for pair in itertools.islice(pairs, count)]


def _views(shapes: list[tuple[int, ...]]) -> list[torch.Tensor]:
    whole = _normal(max(torch.Size(shape).numel() for shape in shapes))
    return [whole[: torch.Size(shape).numel()].view(shape) for shape in random.Random(0).sample(shapes, len(shapes))]


def _each_once(function: Callable, tensors: Iterator[torch.Tensor], weight: torch.Tensor, count: int) -> None:
    for x in itertools.islice(tensors, count):
        function(x, weight)


def new_shapes(session: Session) -> None:
    weight, batches = _normal(WIDTH), _batches(SHAPES)
    cases = {f"{name}, a new shape each call": (pair, batches) for name, pair in _operators().items()}
    lengths = [(32, length) for length in range(2, 2 + SHAPES)]
    cases["softmax, a new row length each call"] = _operators()["softmax"], lengths
    matrix = (_normal(WIDTH, WIDTH) / 16).T
    products = (lambda x, _: ferrule.matmul(x, matrix), lambda x, _: torch.matmul(x, matrix))
    cases["matmul, a new shape each call"] = products, batches
    for case, (pair, shapes) in cases.items():
        tensors = _views(shapes)
        for x in tensors[:INTRODUCTIONS]:
            _check(*(each(x, weight) for each in pair))
        _row(
            session,
            case,
            tuple(functools.partial(_each_once, each, iter(tensors[INTRODUCTIONS:]), weight) for each in pair),
        )


def backward(session: Session) -> None:
    def step(function: Callable) -> tuple[torch.Tensor, ...]:
        return tuple(
            x for x in torch.autograd.grad(function(*leaves), leaves, grad, allow_unused=True) if x is not None
        )

    leaves, grad = [_normal(8, WIDTH).requires_grad_(), _normal(WIDTH).requires_grad_()], _normal(8, WIDTH) / 8
    for name, pair in _operators().items():
        _repeated(session, f"{name}, forward and backward", [functools.partial(step, each) for each in pair])


def _resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def memory(session: Session) -> None:
    tensors, weight, readings = iter(_views(_batches(2 * LEAK_SHAPES))), _normal(WIDTH), []

    def all_three(x: torch.Tensor, weight: torch.Tensor) -> None:
        for ours, _ in _operators().values():
            ours(x, weight)

    for _ in range(2):  # the first half fills the tables
        _each_once(all_three, tensors, weight, LEAK_SHAPES)
        readings.append(_resident_mib())
    growth = readings[1] - readings[0]
    session.note(f"Host memory over {LEAK_SHAPES:,} more shapes", f"{growth:+.2f} MiB")
    if growth > LEAK_LIMIT_MIB:
        session.fail("memory", f"it grew by {growth:.1f} MiB")


def generate(session: Session) -> None:
    """Each round has a prompt of another length, so that some shapes are new, as they are in use."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = LlamaConfig(**{**model_cases.LLAMA, "vocab_size": 128_256})
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
        tokens = torch.randint(config.vocab_size, (1, PROMPT_TOKENS + NEW_TOKENS * (ROUNDS + 2)))
    options = {"do_sample": True, "top_k": 50, "top_p": 0.9, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    lengths = {name: itertools.count(PROMPT_TOKENS, NEW_TOKENS) for name in ("ferrule", "eager")}

    def turn(name: str) -> float:
        prompt = tokens[:, : next(lengths[name])]
        # cuDNN's attention would plan each new length for tens of milliseconds, on the first contender's time alone.
        with ferrule.enable(None if name == "ferrule" else []), sdpa_kernel(WITHOUT_CUDNN):
            torch.cuda.synchronize()
            start = time.perf_counter()
            model.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **options)
            torch.cuda.synchronize()
            return (time.perf_counter() - start) / NEW_TOKENS * 1e6

    with torch.no_grad():
        expected = model(tokens[:, :PROMPT_TOKENS]).logits[0, -1].float()
        with ferrule.enable():
            found = model(tokens[:, :PROMPT_TOKENS]).logits[0, -1].float()
    if not (distance := float((found - expected).norm() / expected.norm())) < 0.05:
        raise AssertionError(f"The logits are {distance:.3g} from eager's, relatively")
    turns.sample(turn, list(lengths), 2)
    samples, case = turns.sample(turn, list(lengths), ROUNDS), "Llama-1B's generate under enable(), a token"
    session.row(case, "us", statistics.median(samples["ferrule"]), peers={"eager": statistics.median(samples["eager"])})
    session.note(f"Over eager's time, {case}", turns.ratio(samples["ferrule"], samples["eager"]))


PARTS = {"warm": warm, "new shapes": new_shapes, "backward": backward, "memory": memory, "generate": generate}

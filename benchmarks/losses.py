"""Parts of the suite `reductions`: the losses and group_norm, forward and backward."""

import functools
import importlib
import importlib.util
import statistics
from collections.abc import Callable

import torch
from torch.nn import functional

from benchmarks.device import ROUNDS, bytes_per_us, compiled, device_us, in_a_graph
from benchmarks.session import Session
from ferrule import ops

DEVICE = "cuda"
# Rows, classes and the label smoothing.
LOSSES = [(4096, 128256, 0.0), (4096, 128256, 0.1), (8192, 50257, 0.0), (16384, 32000, 0.0)]
# Tokens, features and classes.
LAYERS = [(8192, 4096, 128256), (8192, 2048, 151936), (2048, 4096, 128256)]
IMAGES, GROUPS = [(32, 320, 64, 64), (64, 1280, 16, 16), (2, 128, 512, 512)], 32
# The relative error of a result, in the 2-norm.
TOLERANCES = {"ferrule": 0.01, "peers": 0.05}

Step = Callable[[], list[torch.Tensor]]


def _new(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) * scale


def _step(function: Callable, inputs: list[torch.Tensor], grad: torch.Tensor | None = None) -> list[torch.Tensor]:
    """The result, and the gradients as an optimizer would find them."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    (result := function(*leaves)).backward(grad)
    return [result.detach(), *(each.grad for each in leaves)]


def _checked(
    session: Session, case: str, ours: Callable, eager: Callable, liger: Callable | None, inputs: list, grad=None
) -> dict[str, Step]:
    """The steps of those whose results are right. `liger` takes Liger's functional module first."""
    exact = _step(eager, [each.float() for each in inputs], None if grad is None else grad.float())
    makers = {"ferrule": lambda: ours}
    if session.peers:
        makers |= {"eager": lambda: eager, "compile": lambda: compiled(eager)}
        if liger and importlib.util.find_spec("liger_kernel"):
            module = "liger_kernel.transformers.functional"
            makers["liger"] = lambda: functools.partial(liger, importlib.import_module(module))
    steps, worst = {}, {}
    for name, make in makers.items():
        with session.attempt(f"{case}, {name}"):
            function = make()
            for _ in range(3):  # The third call takes the path that is timed. A peer may overwrite its inputs.
                found = _step(function, [each.clone() for each in inputs], grad)
                errors = [((a - b).norm() / b.norm()).item() for a, b in zip(found, exact, strict=True)]
                assert all(each < TOLERANCES.get(name, TOLERANCES["peers"]) for each in errors), f"errors of {errors}"
            steps[name], worst[name] = functools.partial(_step, function, inputs, grad), max(errors[1:])
    session.note(f"{case}, gradients' error", ", ".join(f"{name} {error:.1e}" for name, error in worst.items()))
    return steps


def _time(session: Session, case: str, steps: dict[str, Callable], moved: int = 0, milliseconds: float = 20) -> None:
    rounds = [{name: device_us(step, milliseconds) for name, step in steps.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(each[name] for each in rounds) for name in steps}
    session.row(case, "us", times.pop("ferrule"), floor=moved / bytes_per_us() if moved else None, peers=times)


def _in_graphs(steps: dict[str, Step]) -> dict[str, Callable]:
    """Liger's loss reads a count on the host, so it cannot be captured."""
    return {name: step if name == "liger" else in_a_graph(lambda step=step: step) for name, step in steps.items()}


def _loss(session: Session, rows: int, classes: int, smoothing: float) -> None:
    """The floor reads the logits twice, since the backward comes later, and writes their gradient."""
    case = f"bf16 cross_entropy [{rows}, {classes}]{', smoothed' * bool(smoothing)}, forward and backward"
    logits = _new(rows, classes)
    options = {"target": torch.randint(classes, (rows,), device=DEVICE), "label_smoothing": smoothing}
    ours, eager = (functools.partial(each.cross_entropy, **options) for each in (ops, functional))
    steps = _checked(session, case, ours, eager, lambda liger, x: liger.liger_cross_entropy(x, **options), [logits])
    _time(session, case, _in_graphs(steps), 3 * logits.nbytes)


def _added_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def _linear_loss(session: Session, tokens: int, width: int, classes: int) -> None:
    case = f"bf16 linear_cross_entropy {tokens} x {width} by {classes}"
    inputs = [_new(tokens, width), _new(classes, width, scale=width**-0.5)]
    target = torch.randint(classes, (tokens,), device=DEVICE)
    steps = _checked(
        session,
        case,
        lambda x, weight: ops.linear_cross_entropy(x, weight, target),
        lambda x, weight: functional.cross_entropy(functional.linear(x, weight), target),
        lambda liger, x, weight: liger.liger_fused_linear_cross_entropy(x, weight, target),
        inputs,
    )
    _time(session, f"{case}, forward and backward", steps, milliseconds=200)
    peaks = {name: _added_bytes(step) / 2**20 for name, step in steps.items()}
    session.row(f"{case}, peak memory beyond the inputs", "MiB", peaks.pop("ferrule"), peers=peaks)


def _norm(session: Session, shape: tuple[int, ...], layout: torch.memory_format) -> None:
    """The floor reads the input and writes the output, then reads the input and a gradient and writes another."""
    case = f"bf16 group_norm {list(shape)}{', channels last' * (layout == torch.channels_last)}, forward and backward"
    x, grad = (_new(*shape).contiguous(memory_format=layout) for _ in range(2))
    ours, eager = (lambda x, w, b, each=each: each.group_norm(x, GROUPS, w, b) for each in (ops, functional))
    steps = _checked(session, case, ours, eager, None, [x, _new(shape[1]), _new(shape[1])], grad)
    _time(session, case, _in_graphs(steps), 5 * x.nbytes)


def _run(cases: list[tuple], session: Session) -> None:
    for measure, *arguments in cases:
        with session.attempt(str(arguments)):
            measure(session, *arguments)


_LAYOUTS = torch.contiguous_format, torch.channels_last
PARTS = {
    "cross_entropy": functools.partial(_run, [*((_linear_loss, *x) for x in LAYERS), *((_loss, *x) for x in LOSSES)]),
    "group_norm": functools.partial(_run, [(_norm, shape, layout) for shape in IMAGES for layout in _LAYOUTS]),
}

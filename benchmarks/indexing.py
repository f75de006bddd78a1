"""Part of the suite `reductions`: indexing, `cat` and `pad` on models' shapes, forward and backward."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from benchmarks.device import backward_of, bytes_per_us, compiled, device_medians, in_a_graph, summary
from benchmarks.session import Session
from ferrule import ops

PYTORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("gather", "index_select", "index_add", "scatter_add", "cat", "stack")},
    embedding=functional.embedding,
    pad=functional.pad,
    index_put_=torch.index_put_,
)


class Maker(NamedTuple):
    device: str = "cuda"

    def values(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def uniform(self, size: int, *shape: int) -> torch.Tensor:
        return torch.randint(size, shape, device=self.device)

    def distinct(self, size: int, count: int) -> torch.Tensor:
        return torch.randperm(size, device=self.device)[:count]

    def tokens(self, size: int, *shape: int) -> torch.Tensor:
        """By Zipf's law, as in text."""
        return (size ** torch.rand(shape, device=self.device)).long().sub(1).clamp(max=size - 1)


class Case(NamedTuple):
    function: Callable  # takes the library, and then the inputs
    inputs: Callable[[Maker], tuple]
    forward_bytes: Callable[..., int]  # the least that must move, from the result and the inputs
    has_backward: bool = True


def _looked_up(result: torch.Tensor, table: torch.Tensor, index: torch.Tensor) -> int:
    """The result, the indices, and each distinct row once."""
    return result.nbytes + index.nbytes + len(index.unique()) * table[0].nbytes


def _everything(*tensors: torch.Tensor) -> int:
    return sum(each.nbytes for each in tensors)


def _embedding(rows: int, width: int, *tokens: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    return Case(
        lambda library, weight, index: library.embedding(index, weight),
        lambda new: (new.values(rows, width, dtype=dtype), new.tokens(rows, *tokens)),
        _looked_up,
    )


def _joined(name: str, dim: int, *shapes: tuple[int, ...]) -> Case:
    """Their backward is only views."""
    return Case(
        lambda library, *tensors: getattr(library, name)(tensors, dim),
        lambda new: tuple(new.values(*shape) for shape in shapes),
        _everything,
        has_backward=False,
    )


def _padded(shape: tuple[int, ...], amounts: tuple[int, ...], mode: str = "constant") -> Case:
    return Case(lambda library, x: library.pad(x, amounts, mode), lambda new: (new.values(*shape),), _everything)


CASES = {
    "bf16 embedding [128256, 4096], 8192 tokens": _embedding(128256, 4096, 2, 4096),
    "fp32 embedding [50257, 768], 16384 tokens": _embedding(50257, 768, 16, 1024, dtype=torch.float32),
    "bf16 embedding [2, 768], 16384 token types": _embedding(2, 768, 32, 512),
    "bf16 index_select [8192, 4096], 16384 rows for experts": Case(
        lambda library, x, index: library.index_select(x, 0, index),
        lambda new: (new.values(8192, 4096), new.distinct(16384, 16384) // 2),
        _looked_up,
    ),
    "bf16 index_add [8192, 4096], 16384 rows from experts": Case(
        lambda library, x, index, source: library.index_add(x, 0, index, source),
        lambda new: (new.values(8192, 4096), new.distinct(16384, 16384) // 2, new.values(16384, 4096)),
        _everything,
    ),
    "bf16 gather [64, 197, 1024], 49 patches": Case(
        lambda library, x, index: library.gather(x, 1, index[..., None].expand(-1, -1, 1024)),
        lambda new: (new.values(64, 197, 1024), new.distinct(197, 49).repeat(64, 1)),
        lambda result, x, index: 2 * result.nbytes + index.nbytes,
    ),
    "fp32 gather [64, 151936], sorted logits": Case(
        lambda library, x, index: library.gather(x, 1, index),
        lambda new: (x := new.values(64, 151936, dtype=torch.float32), x.argsort(1)),
        _everything,
    ),
    "fp32 scatter_add [169343, 128], 1166243 edges": Case(
        lambda library, x, index, src: library.scatter_add(x, 0, index[:, None].expand_as(src), src),
        lambda new: (
            new.values(169343, 128, dtype=torch.float32),
            new.uniform(169343, 1166243),
            new.values(1166243, 128, dtype=torch.float32),
        ),
        _everything,
    ),
    "bf16 index_put_ [4096, 16, 8, 128], 16384 tokens into a paged cache": Case(
        lambda library, cache, pages, slots, k: library.index_put_(cache, (pages, slots), k),
        lambda new: (
            new.values(4096, 16, 8, 128),
            (at := new.distinct(65536, 16384)) // 16,
            at % 16,
            new.values(16384, 8, 128),
        ),
        lambda result, cache, pages, slots, k: _everything(pages, slots, k, k),
        has_backward=False,
    ),
    "bf16 cat [16, 8, 4096 + 1, 128], a KV cache": _joined("cat", 2, (16, 8, 4096, 128), (16, 8, 1, 128)),
    "bf16 cat [4, 32, 4096, 64 + 64], rotary halves": _joined("cat", -1, *[(4, 32, 4096, 64)] * 2),
    "bf16 stack of 64 [512, 1024]": _joined("stack", 0, *[(512, 1024)] * 64),
    "bf16 pad [4096, 50257] to 50304": _padded((4096, 50257), (0, 47)),
    "bf16 pad [64, 56, 56, 96] to 60 x 60, windows": _padded((64, 56, 56, 96), (0, 0, 0, 4, 0, 4)),
    "bf16 pad [16, 64, 256, 256] by 3, reflect": _padded((16, 64, 256, 256), (3, 3, 3, 3), "reflect"),
}


def _check(found: Any, expected: Any) -> None:
    """Atomics round after each term, so an error is judged by the largest value."""
    for ours, theirs in zip(found, expected, strict=True):
        slack = 4 * max(torch.finfo(theirs.dtype).eps, 1e-5) * theirs.abs().max().item()
        if not (error := (ours - theirs).abs_().max().item()) <= slack:
            raise AssertionError(f"It differs from the reference by {error}, more than {slack}.")


def _exact_gradients(function: Callable, inputs: tuple, grad: torch.Tensor) -> list[torch.Tensor]:
    """Summed in fp64, so that no contender is blamed for the errors of eager's own sums."""
    wide = tuple(each.double() if each.is_floating_point() else each for each in inputs)
    return [each.to(grad.dtype) for each in backward_of(function, wide, grad.double())()]


def _row(session: Session, label: str, makers: dict[str, Callable], expected: Any, size: int) -> float:
    """Each maker gives a call with no arguments. Returns ferrule's time over the floor."""
    contenders = {"ferrule": makers.pop("ferrule")()}
    for _ in range(2):  # The second call takes the path that is timed.
        _check(contenders["ferrule"](), expected)
    for name, make in makers.items() if session.peers else ():
        with session.attempt(f"{label}, {name}"):
            _check((call := make())(), expected)
            contenders[name] = call
    times, floor = device_medians(contenders, ()), size / bytes_per_us()
    session.row(label, "us", ours := times.pop("ferrule"), floor=floor, peers=times)
    return ours / floor


def _case(session: Session, label: str, case: Case, new: Maker) -> list[float]:
    torch.manual_seed(0)
    inputs, eager = case.inputs(new), functools.partial(case.function, PYTORCH)
    functions = {"ferrule": lambda: functools.partial(case.function, ops), "eager": lambda: eager}
    functions["compile"] = lambda: compiled(eager)

    def forward(make: Callable) -> Callable:
        function = make()
        return in_a_graph(lambda: lambda: [function(*inputs)])

    def backward(make: Callable, grad: torch.Tensor) -> Callable:
        return in_a_graph(lambda: backward_of(make(), inputs, grad))

    result = eager(inputs[0].clone(), *inputs[1:])
    makers = {name: functools.partial(forward, make) for name, make in functions.items()}
    ratios = [_row(session, label, makers, [result], case.forward_bytes(result, *inputs))]
    if case.has_backward:
        grad = torch.randn_like(result)
        makers = {name: functools.partial(backward, make, grad) for name, make in functions.items()}
        expected = _exact_gradients(eager, inputs, grad)
        written = [each for each in backward_of(eager, inputs, grad)() if each.data_ptr() != grad.data_ptr()]
        size = _everything(grad, *written, *(each for each in inputs if not each.is_floating_point()))
        ratios.append(_row(session, f"{label}, backward", makers, expected, size))
    return ratios


def _indexing(session: Session) -> None:
    ratios = []
    for label, case in CASES.items():
        with session.attempt(label):
            ratios += _case(session, label, case, Maker())
    session.note("Over the floor, indexing", summary(ratios))


PARTS = {"indexing": _indexing}

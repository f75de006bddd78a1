"""Dropout, look-ups, `cat` and matmuls' neighbours under `ferrule.fuse`: the device time of a forward pass."""

import functools

import torch
import torch.nn.functional as F

import ferrule
from benchmarks.device import bytes_per_us, compiled, device_medians, in_a_graph
from benchmarks.session import Session


def dropout_and_norm(x, residual, weight):
    return F.layer_norm(F.dropout(x, 0.1) + residual, x.shape[-1:], weight)


def embedding_and_norm(ids, table, positions, weight):
    return F.layer_norm(F.embedding(ids, table) + positions, weight.shape, weight)


def joined_streams(image, text, scale):
    return torch.cat([image * scale, F.silu(text)], 1) * 0.5


def gelu_of_linear(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def gated_linear(gate, up, weight, residual):
    return F.linear(F.silu(gate) * up, weight) + residual


IDS = object()
CASES = {
    dropout_and_norm: [(32768, 2048), (32768, 2048), (2048,)],
    embedding_and_norm: [IDS, (65536, 1024), (512, 1024), (1024,)],
    joined_streams: [(4, 4096, 3072), (4, 512, 3072), (4, 1, 3072)],
    gelu_of_linear: [(32, 512, 768), (3072, 768), (3072,)],
    gated_linear: [(4, 8192), (4, 8192), (2048, 8192), (4, 2048)],
}


def inputs_of(shapes, device):
    """The ids take each of the table's rows once."""
    torch.manual_seed(0)
    return [
        torch.randperm(shapes[1][0], device=device).view(-1, shapes[2][0])
        if shape is IDS
        else torch.randn(shape, device=device, dtype=torch.bfloat16)
        for shape in shapes
    ]


def check(function, fused, inputs):
    """Dropout has a mask of its own, so its result is compared only in size."""
    ours, eager = fused(*inputs).float(), function(*inputs).float()
    error = abs(ours.norm() - eager.norm()) if function is dropout_and_norm else (ours - eager).norm()
    assert error < 0.01 * eager.norm(), f"{function.__name__} is off by {error / eager.norm():.3f}"


def device_times(session: Session) -> None:
    for function, shapes in CASES.items():
        with session.attempt(name := f"{function.__name__}, forward"):
            inputs, fused = inputs_of(shapes, "cuda"), ferrule.fuse(function)
            check(function, fused, inputs)
            contenders = {"ferrule": fused} | (
                {"eager": function, "compile": compiled(function)} if session.peers else {}
            )
            calls = {key: functools.partial(functools.partial, each, *inputs) for key, each in contenders.items()}
            times = device_medians({key: in_a_graph(each) for key, each in calls.items()}, ())
            floor = sum(each.nbytes for each in (*inputs, fused(*inputs))) / bytes_per_us()
            is_bound_by_memory = function is not gelu_of_linear
            session.row(name, "us", times.pop("ferrule"), floor=floor if is_bound_by_memory else None, peers=times)
            if reasons := [
                step.reason for step in fused.explain(*inputs).forward if {"mm", "addmm"} & {*step.operators}
            ]:
                session.note(name, reasons[0])

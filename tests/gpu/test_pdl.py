"""Generated kernels behind one that releases them at once, and only much later reads and writes their tensors."""

import pytest
import torch
import triton.language as tl

import ferrule
from ferrule import ops
from ferrule.codegen.lists import address_table

pytestmark = pytest.mark.gpu
COUNT = 1 << 20


@ferrule.jit
def late(source, seen, out, COUNT: tl.constexpr):
    tl.extra.cuda.gdc_launch_dependents()
    start = tl.extra.cuda.globaltimer()
    while tl.extra.cuda.globaltimer() - start < 2_000_000:
        pass
    at = tl.program_id(0) * (COUNT // 16) + tl.arange(0, 1024)
    for step in range(0, COUNT // 16, 1024):
        tl.store(seen + at + step, tl.load(out + at + step))
        tl.store(source + at + step, 1.0)


CALLS = {
    "elementwise": (lambda x, out: ops.neg(x, out=out), -1),
    "whole rows": (lambda x, out: ops.sum(x.view(1024, -1), 1, out=out[:1024]), 1024),
    "split rows": (lambda x, out: ops.sum(x, 0, out=out[0]), COUNT),
    "cat": (lambda x, out: ops.cat([x[:64], x[64:]], out=out), 1),
    "pad": (lambda x, out: out[0].copy_(ops.pad(x, (1, 2))[1]), 1),
    "foreach": (lambda x, out: ops._foreach_add_([out[:64], out[64:]], [x[:64], x[64:]]), 8),
    "foreach reduction": (lambda x, out: out[0].copy_(ops._foreach_norm([x[:64], x[64:]], 1)[0]), 64),
}


@pytest.mark.parametrize("in_a_graph", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_neither_read_nor_overwritten_too_soon(name, in_a_graph, monkeypatch):
    if "pdl" not in ferrule.device().features:
        pytest.skip("needs PDL")
    (call, expected), (source, seen, out) = CALLS[name], torch.zeros(3, COUNT, device="cuda")

    def step():
        source.zero_()
        out.fill_(7)
        late[(16,)](source, seen, out, COUNT)
        call(source, out)

    step()
    if name.startswith("foreach") and not in_a_graph:
        # The table's copy would come between the two kernels, and wait for the first.
        tables, upload = {}, address_table.upload

        def kept(rows, device):
            if (key := rows.tobytes()) not in tables:
                tables[key] = upload(rows, device)
            return tables[key]

        monkeypatch.setattr(address_table, "upload", kept)
    if in_a_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    for _ in range(3):
        graph.replay() if in_a_graph else step()
        assert out[0] == expected and (seen == 7).all()

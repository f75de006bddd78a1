"""`op.foreach` on CPU tensors follows the back end, also after it has planned for another."""

import pytest
import torch

import ferrule
from ferrule import ops
from ferrule.codegen.lists import address_table


@pytest.mark.parametrize(("name", "more"), [("_foreach_mul", [3.0]), ("_foreach_norm", [])])
def test_only_the_interpreter_shares_launches(name, more, monkeypatch):
    shared, upload = [], address_table.upload
    monkeypatch.setattr(address_table, "upload", lambda *args: shared.append(None) or upload(*args))
    tensors = [torch.arange(5.0), torch.ones(70)]
    for backend in ("interpreter", "halide"):
        with ferrule.settings(cpu_backend=backend):
            torch.testing.assert_close(getattr(ops, name)(tensors, *more), getattr(torch, name)(tensors, *more))
        assert len(shared) == 1

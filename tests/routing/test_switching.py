import re
import threading

import pytest
import torch

import ferrule
from ferrule.errors import SettingError
from ferrule.ops.table import TABLE
from ferrule.summary import Counts

X = torch.arange(4.0)


def enable(*args, **kwargs):
    return ferrule.enable(*args, **kwargs, device="cpu")


def now_routed():
    with enable([]) as probe:
        X + X, X * X, X.neg(), X.relu()
    return set(probe.summary())


def test_a_block_restores_pytorchs_own_kernels_even_after_an_error():
    before = torch._C._dispatch_dump("aten::add.Tensor")
    with pytest.raises(KeyError), enable("add") as routing:
        assert (X + 1).tolist() == [1, 2, 3, 4]
        raise KeyError
    X + X
    assert routing.summary() == {"add": Counts(routed=1)}
    assert torch._C._dispatch_dump("aten::add.Tensor") == before


def test_the_newest_call_that_names_an_operator_decides():
    with enable(["add", "mul"]) as outer:
        with enable("neg", exclude="mul") as inner:
            assert now_routed() == {"add", "neg"}
        assert now_routed() == {"add", "mul"}
    assert now_routed() == set()
    assert inner.summary() == {"add": Counts(1), "neg": Counts(1)}
    assert outer.summary() == {"add": Counts(2), "neg": Counts(1), "mul": Counts(1)}


def test_lasting_calls_are_undone_in_any_order_and_can_be_entered_again():
    first, second = enable("add"), enable(["add", "mul"])
    first.undo()
    first.undo()
    assert now_routed() == {"add", "mul"}
    with enable(exclude="all"):
        assert now_routed() == set()
    second.undo()
    assert now_routed() == set()
    with first:
        assert now_routed() == {"add"}
    assert first.summary() == {"add": Counts(1)}


def test_names_of_groups_and_aliases():
    with enable(TABLE["add"].group.upper(), exclude="multiply"):
        assert now_routed() == {"add", "neg"}
    with enable("all") as everything, enable() as default, enable(["default", "relu"]) as more:
        assert everything.operators == set(TABLE)
        assert "mul" in default.operators < everything.operators
        assert more.operators == default.operators | {"relu"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": ["add", "sillu"]}, "include: there is no operator or group 'sillu'. Did you mean 'silu'?"),
        (
            {"exclude": "arithmetics"},
            "exclude: there is no operator or group 'arithmetics'. Did you mean 'arithmetic'?",
        ),
        ({"include": torch.add}, "include takes names"),
        ({"device": "cuda:0"}, "Did you mean 'cuda'?"),
    ],
)
def test_a_wrong_name_changes_nothing(options, message):
    with pytest.raises(SettingError, match=re.escape(message)):
        ferrule.enable(**{"device": "cpu", **options})
    assert now_routed() == set()


def test_routing_a_gpu_leaves_cpu_tensors_alone():
    with ferrule.enable("all") as routing:
        assert now_routed() == set()
    assert str(routing.summary()) == "ferrule: no routed operator was called."


def test_a_failure_to_register_leaves_nothing_in_force(monkeypatch):
    def refuse(op, key, get=torch.library.get_kernel):
        if op is torch.ops.aten.mul.Tensor:
            raise RuntimeError("refused")
        return get(op, key)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="refused"):
        patch.setattr(torch.library, "get_kernel", refuse)
        enable(["add", "mul"])
    assert now_routed() == set()


def test_a_thread_inside_an_operator_does_not_divert_the_others(replace):
    entered, leave = threading.Event(), threading.Event()

    def slow(x):
        entered.set()
        assert leave.wait(60)
        return x * -1

    replace("neg", "neg.default", slow)
    results = []
    with enable(["neg", "mul"]) as routing:
        thread = threading.Thread(target=lambda: results.append(X.neg()))
        thread.start()
        assert entered.wait(60)
        X * X
    leave.set()  # the kernel that it is in has been removed by now
    thread.join()
    assert results[0].tolist() == [0, -1, -2, -3]
    assert routing.summary() == {"mul": Counts(1)}


def test_the_summary_prints_as_a_table():
    z = torch.ones(2, dtype=torch.complex64)
    with enable(["add", "mul"]) as routing:
        X * 2, X * 3, z * z, X + X
    header, add, mul = str(routing.summary()).splitlines()
    assert header.split("  ") == ["operator", "routed", "fell back", "why"]
    assert add.split() == ["add", "1", "0"]
    assert mul.split()[:3] == ["mul", "2", "1"] and "complex64" in mul

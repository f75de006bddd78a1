import copy
import pickle
import re

import pytest
import torch

import ferrule
from ferrule.errors import ArgumentError, BackendError, SettingError

X = torch.ones(4, 8)


def named(function, *names, **options):
    """Registers back ends that return their own names."""
    for name in names:
        function.register(name, **options)(lambda *args, _name=name, **kwargs: _name)
    return function


@ferrule.dispatch(check=lambda x: x.ndim == 2 or f"x has {x.ndim} axes, not 2")
def kind(x, scale=1.0):
    """Says which back end ran."""


named(kind, "blackwell", targets="sm_100")
named(kind, "tma", features=["tma"], check=lambda x: x.shape[1] % 8 == 0 or "rows are not whole vectors")
named(kind, "gpu", targets=["sm_80+", "amd"])
named(kind, "plain", check=lambda scale: scale > 0)


@pytest.mark.parametrize(
    "capability, expected",
    [((10, 0), "blackwell"), ((10, 3), "tma"), ((12, 0), "tma"), ((9, 0), "tma"), ((8, 6), "gpu"), ((7, 5), "plain")],
)
def test_auto_takes_the_first_that_fits_the_tensors_device(standin, capability, expected):
    standin.capabilities[:] = (10, 0), capability
    for _ in range(2):
        assert (kind(standin.tensor(4, 8, device=1)), kind(standin.tensor(4, 8)), kind(X)) == (
            expected,
            "blackwell",
            "plain",
        )


def test_where_a_call_runs(standin):
    standin.capabilities[:] = (9, 0), (8, 0)

    @ferrule.dispatch
    def where(*values, device=None): ...

    for target in ("sm_90", "sm_80", "cpu"):
        named(where, target, targets=target)
    for _ in range(2):
        assert where(X, {"cache": [standin.tensor(1, device=1)]}) == where(device="cuda:1") == "sm_80"
        assert where(device=ferrule.device(1)) == where(device=ferrule.device("sm_80")) == "sm_80"
        assert where(X, {"cache": [X]}) == where(device=torch.device("cpu")) == "cpu"
        for index, expected in enumerate(("sm_90", "sm_80")):
            standin.set_device(index)
            assert where(3) == where(device="cuda") == expected


def test_a_forced_back_end_is_refused_with_its_reason(standin):
    assert kind(standin.tensor(4, 8), backend="gpu") == "gpu"
    with pytest.raises(BackendError, match=r"kind: .*'blackwell'.* for sm_100, not cuda:0 \(Stand-in GPU, sm_90\)"):
        kind(standin.tensor(4, 8), backend="blackwell")
    with pytest.raises(BackendError, match="rows are not whole vectors"):
        kind(standin.tensor(4, 7), backend="tma")
    with pytest.raises(BackendError, match="x has 1 axes"):
        kind(X[0], backend="plain")
    for skip in (False, True):
        with pytest.raises(BackendError, match=r"no back end 'plane'\. Did you mean 'plain'"):
            kind(X, backend="plane", skip_check=skip)


def test_when_nothing_fits_the_error_has_every_reason():
    with pytest.raises(BackendError) as caught:
        kind(X, scale=-1.0)
    assert pickle.loads(pickle.dumps(caught.value)).reasons == {
        "blackwell": "it is for sm_100, not cpu",
        "tma": "it needs tma, which cpu lacks",
        "gpu": "it is for sm_80+ or amd, not cpu",
        "plain": "the check of 'plain' refuses these arguments",
    }
    assert all(reason in str(caught.value) for reason in caught.value.reasons.values())
    assert kind.explain(X, scale=-1.0).backend is None


def test_skip_check_validates_nothing_but_still_chooses():
    assert kind(X[0], -1.0, backend="blackwell", skip_check=True) == "blackwell"
    assert kind(X[0], skip_check=True) == "plain"
    with pytest.raises(BackendError):
        kind(X[0], -1.0, backend="blackwell", skip_check=False)


def test_explain(standin):
    explanation = kind.explain(standin.tensor(4, 7))
    assert (explanation.backend, explanation.fitting) == ("gpu", ("gpu", "plain"))
    assert str(explanation).splitlines() == [
        "gpu: chosen, the first that fits",
        "plain: fits",
        "blackwell: refused, it is for sm_100, not cuda:0 (Stand-in GPU, sm_90)",
        "tma: refused, rows are not whole vectors",
    ]


def test_what_is_supported_can_be_asked_without_the_device():
    assert kind.supported("sm_100") == kind.backends == ("blackwell", "tma", "gpu", "plain")
    assert kind.supported("sm_103") == kind.supported("sm_120") == ("tma", "gpu", "plain")
    assert (kind.supported("gfx942"), kind.supported(X)) == (("gpu", "plain"), ("plain",))


@pytest.mark.parametrize("installed, expected", [("12.10", "new"), ("12.3", "new"), ("12.2", "old"), ("9.9", "old")])
def test_cuda_versions_compare_as_numbers(standin, monkeypatch, installed, expected):
    monkeypatch.setattr(torch.version, "cuda", installed)
    function = named(named(ferrule.dispatch(lambda x: None), "new", min_cuda="12.3"), "old")
    assert function(standin.tensor(1)) == expected


def test_the_ranking_function_orders_and_leaves_out():
    @ferrule.dispatch(rank=lambda names, n: {0: names, 1: names[::-1], 2: [], 3: ["c"]}[n])
    def ranked(n): ...

    named(named(ranked, "a", "b"), "c", check=lambda: False)
    assert [ranked(0), ranked(1), ranked(0), ranked(2, backend="b")] == ["a", "b", "a", "b"]
    with pytest.raises(BackendError, match="a: the ranking function leaves it out"):
        ranked(2)
    with pytest.raises(SettingError, match=r"some of \['a', 'b'\], not \['c'\]"):
        ranked(3)


def test_a_checks_mistakes_are_not_swallowed():
    function = named(named(ferrule.dispatch(lambda n: None), "a", check=lambda n: 8 % n), "b")
    with pytest.raises(ZeroDivisionError):
        function(0)
    with pytest.raises(SettingError, match="the check of 'a' returned a value of type int"):
        function(3)


def test_implementations_get_the_declarations_defaults_and_no_options():
    @ferrule.dispatch
    def echo(a, /, b=2, *more, c=3, **others): ...

    echo.register("only")(lambda a, /, b=-1, *more, c, **others: (a, b, more, c, others))
    for _ in range(2):
        assert echo(1) == (1, 2, (), 3, {})
        assert echo(1, c=4, backend="only") == (1, 2, (), 4, {})
        assert echo(1, 5, 6, a=7, skip_check=True) == (1, 5, (6,), 3, {"a": 7})


@pytest.mark.parametrize(
    "args, kwargs, message",
    [
        ((), {}, "kind is missing the argument 'x'"),
        ((X, 1.0, 2), {}, "takes 2 arguments by position, but was given 3"),
        ((X,), {"x": X}, "'x' both by position and by keyword"),
        ((X,), {"backends": "gpu"}, "no keyword 'backends'. Did you mean 'backend'"),
    ],
)
def test_a_malformed_call(args, kwargs, message):
    kind(X)
    with pytest.raises(ArgumentError, match=message):
        kind(*args, **kwargs)


def declared(a, b=1): ...


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: ferrule.dispatch(lambda x: x + 1), "its body would never run"),
        (lambda: ferrule.dispatch(lambda x, backend: None), "adds the keyword 'backend' itself"),
        (lambda: ferrule.dispatch(lambda x=1, /: None), "'x' has a default"),
        (lambda: ferrule.dispatch("triton"), "directly above a plain function"),
        (lambda: ferrule.dispatch(declared, check=lambda x: True), "the common check names 'x', which is no"),
        (lambda: ferrule.dispatch(declared, check=lambda *args: True), "is called with keywords"),
        (lambda: ferrule.dispatch(declared, rank=lambda: None), "must take the list of back ends"),
        (lambda: ferrule.dispatch(declared, key=["a"]), "Pass race=True"),
        (lambda: ferrule.dispatch(declared, race=True, writes=["out"]), "writes names 'out'"),
        (lambda: ferrule.dispatch(declared, race=True, tolerance=-1), "at least 0, not -1"),
        (lambda: kind.register("plain")(lambda x, scale: 0), "already has a back end 'plain'"),
        (lambda: kind.register("auto"), "needs a name"),
        (lambda: kind.register(declared), "needs a name"),
        (lambda: kind.register("new", targets="hopper"), "'hopper' is not a target"),
        (lambda: kind.register("new", targets=[90]), "a name or a list of names, not [90]"),
        (lambda: kind.register("new", targets=[]), "could never run"),
        (lambda: kind.register("new", features="fp88"), "Did you mean 'fp8'"),
        (lambda: kind.register("new", min_cuda=12.10), "text such as '12.9', not 12.1"),
        (lambda: kind.register("new")(lambda x: 0), "cannot take every call"),
        (lambda: kind.register("new")(lambda scale, x: 0), "in another order"),
        (lambda: kind.register("new")(torch.mul), "Wrap"),
    ],
)
def test_a_mistake_in_a_declaration_is_refused_at_once(mistake, message):
    with pytest.raises(SettingError, match=re.escape(message)):
        mistake()


def test_it_behaves_as_a_function():
    class Layer:
        @ferrule.dispatch
        def forward(self, x): ...

        forward.register("only")(lambda self, x: (self, x))

    layer = Layer()
    assert layer.forward(3) == (layer, 3)
    assert (kind.__name__, kind.__doc__) == ("kind", "Says which back end ran.")
    assert copy.deepcopy(kind) is kind
    assert kind.__call__(X) == "plain"


def test_endless_recursion_is_an_error_and_not_a_crash():
    endless = ferrule.dispatch(lambda n: None)
    endless.register("only")(lambda n: endless(n))
    with pytest.raises(RecursionError):
        endless(1)

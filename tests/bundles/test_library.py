"""Library operators in a bundle, at sizes unlike the example's, and the state that replaces PyTorch's generator."""

import pytest
import torch

import ferrule
from ferrule import ops, sampling
from ferrule.bundles import examples
from ferrule.bundles.functions import Function
from ferrule.bundles.tracing.tracer import Tracer
from ferrule.errors import ArgumentError, ExportError
from ferrule.hardware.runtime import parse_target
from tests.ops import philox
from tests.ops.selection import some

from . import cases, library_cases, pretending
from .replaying import Replayer
from .test_operators import moved, on_cpu


@pytest.fixture
def run(standin, monkeypatch):
    """Calls a bundle's function on CPU tensors, and interprets its launches."""
    replayer = Replayer(monkeypatch)
    monkeypatch.setattr("ferrule.gemm.backend_choice.HOPPER", "sm_100")  # a descriptor's bytes cannot be read back

    def run(function, *given):
        function(*(moved(standin, each) for each in given))
        for launch in standin.take():
            replayer.run(launch, [*filter(torch.is_tensor, given), *pretending._kept[-3:]])

    return run


@pytest.mark.parametrize("case", some(library_cases.CASES, 1, "library"))
def test_other_sizes_get_pythons_values(case, run, bundled):
    function, calls = case(on_cpu)
    bundle = bundled({"call": ferrule.Example(function, *calls[0])})
    for arguments in calls:
        expected = cases.results_of(function, arguments)
        run(bundle.call, *arguments, *(outputs := [torch.full(x.shape, 77).to(x.dtype) for x in expected]))
        torch.testing.assert_close(outputs, list(expected), rtol=2e-3, atol=1e-3)


def test_each_draw_takes_the_next_key_of_the_random_state(run, bundled):
    noisy = bundled(ferrule.Example(library_cases.noisy, torch.ones(4, 8), 0.5)).noisy
    assert "p: float, random_state: int64[1-d], out0" in str(bundled.last.functions[0])
    state = torch.tensor([-7, 5])
    for x, p in [(on_cpu(4, 8), 0.25), (on_cpu(3, 5), 0.0), (on_cpu(1, 3), 1.0)]:
        expected = library_cases.noise(x, p, *state.tolist())
        run(noisy, x, p, state, *(outputs := [torch.empty_like(x) for _ in range(2)]))
        torch.testing.assert_close(outputs, expected)
    assert state.tolist() == [-7, 11]
    with pytest.raises(ArgumentError, match="random_state must hold a seed and an offset"):
        run(noisy, x, p, state[:1], *outputs)


def traced(*given):
    tracer = Tracer(parse_target("sm_90"), "sm_90", is_ahead=True)
    function = Function("call", examples.by_name({"call": given})["call"], tracer)
    return function, function.trace(tracer), tracer


def test_a_lazy_hosts_first_call_draws_from_the_state_too():
    function, _, tracer = traced(ferrule.Example(lambda x: ops.rand_like(x), x := torch.ones(5)))
    function.expect(values := [x, state := torch.tensor([3, 0]), out := torch.empty(5)])
    function.run(values, tracer)
    assert torch.equal(out, philox.uniform(*library_cases.keys(3, 0, 1), x)) and state.tolist() == [3, 1]


def test_a_function_has_a_state_if_any_example_draws():
    def step(x, training):
        return ops.dropout(ops.neg(x), 0.5, training, inplace=True)

    still, drawing = (ferrule.Example(step, torch.ones(4), training) for training in (False, True))
    assert [each.name for each in traced(still, drawing)[0].parameters] == ["x", "training", "random_state", "out"]
    assert "it draws random numbers, but no example does" in str(traced(still)[1])


def test_sampling_takes_the_state_and_its_options_as_parameters():
    example = ferrule.Example(lambda x, heat, k: sampling.sample(x, heat, k), torch.ones(2, 8), 0.7, 3)
    assert [each.name for each in traced(example)[0].parameters] == ["x", "heat", "k", "random_state", "out"]


def test_a_linear_loss_with_all_its_options_stays_within_the_limit_on_paths():
    def loss(x, weight, target, classes, smoothing):
        return ops.linear_cross_entropy(x, weight, target, class_weight=classes, label_smoothing=smoothing)

    target = torch.zeros(2, 100, dtype=torch.int64)
    assert traced(ferrule.Example(loss, on_cpu(2, 100, 16), on_cpu(40, 16), target, on_cpu(40), 0.1))[2].wanted


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: ops.rand_like(x, generator=torch.Generator()), "C.. has no torch.Generator"),
        (lambda x: ops.index_put(x, (ops.gt(x, 0),), x[0, 0, 0]), "nonzero"),
        (lambda x: ferrule.attention.single_prefill_with_kv_cache(x, x, x, custom_mask=x), "a custom mask needs a"),
        (lambda x: ferrule.attention.single_decode_with_kv_cache(x[0], x, x, "NHD", "ALIBI"), "ALiBi and RoPE need"),
    ],
)
def test_what_needs_pytorch_says_why(function, why):
    with pytest.raises(ExportError, match=why):
        traced(ferrule.Example(function, torch.ones(2, 1, 16)))

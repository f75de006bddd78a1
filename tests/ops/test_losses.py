"""What OpInfo's samples do not reach in cross_entropy, linear_cross_entropy and group_norm."""

import contextlib
import functools
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ferrule
from ferrule import FerruleError, ops
from ferrule.ops import class_indices, linear_losses
from tests.codegen.rows.conftest import tiny_tiles  # noqa: F401
from tests.op.test_general_plans import compare, gradients
from tests.targets import collecting

from . import losses
from .losses import BF16, FP16, FP32, FP64, eager_linear_loss, layer, linear_results, with_gradients
from .selection import WHOLE, some


@pytest.fixture
def in_torch(monkeypatch):
    """The hand-written kernels take their default back end on the CPU. The generated ones stay in the interpreter."""
    for module in class_indices, linear_losses:
        monkeypatch.setattr(module, "runs_on_torch", lambda x: True)


@pytest.fixture
def on_halide():
    """For sizes that the interpreter is too slow for."""
    pytest.importorskip("halide")
    with ferrule.settings(cpu_backend="halide"):
        yield


@pytest.fixture(params=["triton", "torch"])
def either_back_end(request):
    if request.param == "torch":
        request.getfixturevalue("in_torch")


@pytest.mark.usefixtures("either_back_end")
@pytest.mark.parametrize("seed", some(range(80), 4, "cross_entropy"))
def test_cross_entropy(seed):
    losses.check_cross_entropy(seed, "cpu")


@pytest.mark.usefixtures("either_back_end")
@pytest.mark.parametrize("seed", some(range(80), 4, "linear"))
def test_linear_cross_entropy(seed):
    losses.check_linear_cross_entropy(seed, "cpu")


@pytest.mark.parametrize("seed", some(range(60), 6, "group_norm"))
def test_group_norm(seed):
    losses.check_group_norm(seed, "cpu")


def test_extreme_logits():
    losses.check_extreme_logits("cpu")


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("seed", some(range(8), 1, "long"))
def test_rows_that_are_cut_into_blocks(seed):
    losses.check_cross_entropy(seed, "cpu", rows=2, classes=70)
    losses.check_group_norm(seed, "cpu", (1, 4, 40), 2)


def _both_losses(target, **options):
    """Each as a function of a [4, 5] matrix, beside PyTorch's."""
    weight = torch.linspace(-1, 1, 25).view(5, 5)
    yield (lambda x: ops.cross_entropy(x, target, **options)), (lambda x: F.cross_entropy(x, target, **options))
    yield [lambda x, f=f: f(x, weight.to(x), target, **options) for f in (ops.linear_cross_entropy, eager_linear_loss)]


@pytest.mark.usefixtures("either_back_end")
@pytest.mark.parametrize("wrong", [5, -1, 2**32])
def test_a_target_out_of_range_is_an_index_error(wrong):
    for ours, _ in _both_losses(torch.tensor([0, 1, wrong, -100])):
        with pytest.raises(IndexError, match=f"Target {wrong} is out of bounds") as caught:
            ours(torch.ones(4, 5))
        assert isinstance(caught.value, FerruleError)


@pytest.mark.parametrize("wrong", [5, -1, 2**32])
def test_the_kernels_assert_and_touch_nothing(wrong):
    """The interpreter would report an access outside the tensor."""
    tensor, values, target = torch.zeros(1, 5, 1), torch.ones(1, 1, 1), torch.tensor([[[wrong]]])
    with pytest.raises(FerruleError, match="neither a class nor ignore_index"):
        class_indices._move(values, tensor, target, -100, 0, put=False)
    class_indices.put(tensor, values, target, -100)
    assert not tensor.any()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("rows", [0, 4])
def test_no_row_counts(rows, reduction):
    for ours, theirs in _both_losses(torch.full((rows,), -100), reduction=reduction, label_smoothing=0.1):
        assert_close(*(with_gradients(each, [torch.randn(rows, 5)]) for each in (ours, theirs)), equal_nan=True)


def test_the_older_options_and_byte_targets():
    x, target = torch.randn(4, 5), torch.tensor([0, 4, 2, 1], dtype=torch.uint8)
    for options in {"size_average": False}, {"reduce": False}, {"reduce": True, "reduction": "sum"}:
        with pytest.warns(UserWarning, match="deprecated"):
            assert_close(ops.cross_entropy(x, target, **options), F.cross_entropy(x, target, **options))


def test_bad_arguments_are_named():
    x, weight, target = torch.ones(4, 5), torch.ones(3, 5), torch.zeros(4, dtype=torch.int64)
    refused = {
        "must hold int64 class indices": lambda: ops.cross_entropy(x, target.int()),
        r"in the shape \(4,\), or": lambda: ops.cross_entropy(x, target[:3]),
        "ignore_index is not supported": lambda: ops.cross_entropy(x, x, ignore_index=1),
        "label_smoothing must be between": lambda: ops.cross_entropy(x, target, label_smoothing=-0.1),
        "not a valid value for reduction": lambda: ops.cross_entropy(x, target, reduction="max"),
        r"weight must have the shape \(5,\)": lambda: ops.cross_entropy(x, target, torch.ones(4)),
        "not differentiable": lambda: ops.cross_entropy(x, target, torch.ones(5, requires_grad=True)),
        "target is on meta": lambda: ops.cross_entropy(x, target.to("meta")),
        "not implemented for torch.int64": lambda: ops.cross_entropy(x.long(), target),
        r"\(4, 5\) and \(5, 3\)": lambda: ops.linear_cross_entropy(x, weight.T, target),
        "need one dtype": lambda: ops.linear_cross_entropy(x, weight.half(), target),
        "bias must have the shape": lambda: ops.linear_cross_entropy(x, weight, target, bias=x[0]),
        "softcap must be": lambda: ops.linear_cross_entropy(x, weight, target, softcap=0.0),
        "one for each channel": lambda: ops.group_norm(x, 1, torch.ones(4)),
        "or both float32": lambda: ops.group_norm(x, 1, x[0].double()),
        "has one value": lambda: ops.group_norm(x[:1], 5),
    }
    for message, call in refused.items():
        with pytest.raises(FerruleError, match=message):
            call()


def test_cross_entropy_saves_the_logits_themselves_and_little_else():
    x, target, saved = torch.randn(4, 50).bfloat16().requires_grad_(), torch.arange(4), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x), torch.autocast("cpu"):
        loss = ops.cross_entropy(x, target)
    assert loss.dtype == FP32
    assert sum(each.nbytes for each in saved if each.data_ptr() not in (x.data_ptr(), target.data_ptr())) == 9 * 4
    assert_close(torch.autograd.grad(loss.div_(2), x), torch.autograd.grad(F.cross_entropy(x.float(), target) / 2, x))


def test_first_derivatives_run_ferrules_backwards(monkeypatch):
    for module in "losses", "linear_losses", "group_norms":
        monkeypatch.setattr(f"ferrule.ops.{module}.functional", None)
    for check in losses.check_cross_entropy, losses.check_linear_cross_entropy, losses.check_group_norm:
        check(1, "cpu")


def test_second_derivatives_and_those_of_probabilities():
    def twice(function, *tensors):
        leaves = [each.clone().requires_grad_() for each in tensors]
        first = torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    torch.manual_seed(0)
    x, y = torch.rand(2, 4, 5, dtype=FP64)
    for ours, theirs in _both_losses(torch.tensor([0, 4, -100, 1]), reduction="none"):
        assert_close(twice(ours, x), twice(theirs, x))
    for image in x.view(2, 2, 5), x.view(2, 5, 2).mT:
        assert_close(*(twice(lambda x, w, f=f: f.group_norm(x, 1, w, w), image, y[0, :2]) for f in (ops, F)))
    assert_close(*(with_gradients(each.cross_entropy, [x, y, y[0]]) for each in (ops, F)))
    assert_close(*(with_gradients(f, [x, y, y[:, 1:]]) for f in (ops.linear_cross_entropy, eager_linear_loss)))


@pytest.mark.usefixtures("either_back_end")
def test_backward_twice():
    losses.check_backward_twice("cpu", BF16)


def test_selective_checkpointing_may_keep_a_loss():
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.ferrule.call.default])
    x = torch.linspace(-2, 2, 20).view(4, 5)
    for ours, theirs in _both_losses(torch.tensor([0, 4, -100, 1])):
        kept = functools.partial(checkpoint, ours, use_reentrant=False, context_fn=contexts)
        assert_close(with_gradients(kept, [x]), with_gradients(theirs, [x]))


@pytest.mark.parametrize(
    ("dtype", "width", "options", "gemms"),
    [
        (BF16, 8, {}, 3),
        (BF16, 8, {"reduction": "sum"}, 3),
        (BF16, 8, {"reduction": "none"}, 4),
        (BF16, 8, {"reduction": "none", "frozen": (1,)}, 2),
        (FP16, 8, {}, 4),
        (FP16, 2, {}, 3),
    ],
    ids=str,
)
def test_the_count_of_gemms(dtype, width, options, gemms, monkeypatch):
    products = []

    def counting(function):
        return lambda *args, **more: products.append(len(args[-2]) * args[-1].numel()) or function(*args, **more)

    monkeypatch.setattr(torch, "mm", counting(torch.mm))
    monkeypatch.setattr(torch, "addmm", counting(torch.addmm))
    monkeypatch.setattr(torch.Tensor, "addmm_", counting(torch.Tensor.addmm_))
    x, weight, _ = layer(32, width, 16, dtype, "cpu")
    linear_results(ops.linear_cross_entropy, [x, weight, None], torch.arange(32) % 16, **options)
    with torch.no_grad():
        ops.linear_cross_entropy(x.requires_grad_(), weight.requires_grad_(), torch.arange(32) % 16)
    assert sum(products) == (gemms + 1) * 32 * width * 16


@pytest.mark.usefixtures("on_halide")
@pytest.mark.parametrize("name", ["bf16", "fp16 autocast, scaled", *some(list(losses.ACCURACY)[1:-1], 1, "accuracy")])
def test_as_accurate_as_eager(name):
    losses.check_as_accurate_as_eager(name, (256, 64, 1008), "cpu")


@pytest.mark.usefixtures("on_halide")
def test_in_fp16_the_gradients_of_unlikely_classes_do_not_underflow():
    torch.manual_seed(0)
    x, weight, bias = layer(256, 64, 1008, FP32, "cpu")
    bias[500:] -= 9
    target, grad = torch.randint(500, (256,)), torch.tensor(2.0**20)
    with torch.autocast("cpu", FP16):
        ours = linear_results(ops.linear_cross_entropy, [x, weight, bias], target, grad)[2]
    exact = linear_results(eager_linear_loss, losses.widened([x, weight, bias]), target, grad)[2]
    assert losses.error_of(ours[500:], exact[500:]) < 0.01


def _peak_bytes(call):
    """The most memory that the call's tensors take at once, also inside operators, but without a GEMM's workspace."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    gemms = [range(each.start_ns(), each.end_ns()) for each in events if each.name() in ("aten::mm", "aten::addmm")]
    changes = [each for each in events if each.name() == "[memory]"]
    totals = zip(changes, itertools.accumulate(each.nbytes() for each in changes), strict=True)
    return max(total for change, total in totals if not any(change.start_ns() in each for each in gemms))


@pytest.mark.usefixtures("on_halide")
@pytest.mark.parametrize(("reduction", "tracked"), [("mean", True), ("none", True), ("mean", False)])
def test_the_peak_is_the_gradients_and_an_eighth_of_the_logits(reduction, tracked):
    """With two tokens for each feature, the weight's gradient is half the size of the logits. It is never copied."""
    (x, weight, _), target = layer(128, 64, 4096, BF16, "cpu"), torch.arange(128)
    x.requires_grad_(), weight.requires_grad_()

    def step(function):
        x.grad = weight.grad = None
        with contextlib.nullcontext() if tracked else torch.no_grad():
            loss = function(x, weight, target, reduction=reduction).sum() / 3
        return tracked and loss.backward()

    logits, peak = 128 * 4096 * 2, _peak_bytes(lambda: step(ops.linear_cross_entropy))
    assert 0 < peak - tracked * (x.nbytes + weight.nbytes) < 0.3 * logits
    assert _peak_bytes(lambda: step(eager_linear_loss)) > 3 * logits


def test_group_norm_is_routed():
    losses.check_routed_group_norm("cpu")


@pytest.mark.parametrize("dynamic", [False, True][: 1 + WHOLE])
def test_under_torch_compile(dynamic):
    losses.check_compiled("cpu", "aot_eager", dynamic)


def _zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def _loss_step(**options):
    with_gradients(lambda x: ops.cross_entropy(x, _zeros(8, dtype=torch.int64), **options), [_zeros(8, 32768)])


def _linear_step():
    tensors, target = [_zeros(32, 64), _zeros(128, 64), _zeros(128)], _zeros(32, dtype=torch.int64)
    linear_results(ops.linear_cross_entropy, tensors, target, softcap=30.0)


def _norm_step(layout):
    x = _zeros(2, 320, 32, 32).contiguous(memory_format=layout)
    with_gradients(lambda x, *rest: ops.group_norm(x, 32, *rest), [x, _zeros(320), _zeros(320)], x)


STEPS = {
    "cross_entropy": _loss_step,
    "smoothed": lambda: _loss_step(weight=_zeros(32768), label_smoothing=0.1, reduction="none"),
    "linear": _linear_step,
    "group_norm": lambda: _norm_step(torch.contiguous_format),
    "channels last": lambda: _norm_step(torch.channels_last),
}


@pytest.mark.versions
@pytest.mark.parametrize("name", list(STEPS) if WHOLE else ["linear"])  # it has every hand-written kernel
def test_it_compiles_for_a_gpu(name):
    with collecting("sm_90") as launches:
        STEPS[name]()
    for launch in launches:
        ptx = launch.compile("sm_90").asm["ptx"]
        assert "enable_fp_fusion" in launch.kwargs and not re.search(r"\b(atom|red)\.", ptx)
        if launch.kernel is class_indices.move_targets:
            assert ("__assertfail" in ptx) != launch.named("PUT")
    assert launches


def test_cross_entropy_reads_the_logits_once_each_way():
    logits = _zeros(300, 32768).requires_grad_()

    def passes():
        """Launches that read every logit. Reading a row's target takes one element, and a merge takes none."""
        whole = (each for each in launches if not {"PUT", "SLOTS"} & each.arguments.keys())
        tensors = (x for each in whole for x in each.args if torch.is_tensor(x))
        return sum(x.data_ptr() == logits.data_ptr() for x in tensors)

    with collecting("sm_90") as launches:
        loss = ops.cross_entropy(logits, _zeros(300, dtype=torch.int64), label_smoothing=0.1)
        assert passes() == 1
        loss.backward()
        assert passes() == 2


def test_new_sizes_take_recorded_plans(monkeypatch):
    monkeypatch.setattr(class_indices, "_check_on_host", lambda *args: None)  # as on a GPU

    def loss(x, weight):
        options = {"ignore_index": -7, "label_smoothing": 0.1}  # a kind of call that no other test has failed to record
        return ops.cross_entropy(x, torch.empty(len(x), dtype=torch.int64), weight, **options)

    def step(x, weight):
        return gradients(lambda x: loss(x, weight))(x), gradients(lambda x, w: ops.group_norm(x, 4, w))(x, weight)

    assert compare(step, [(torch.empty(rows, 96), torch.empty(96)) for rows in range(2000, 2060)]) < 60

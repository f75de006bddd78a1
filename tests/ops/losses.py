"""Checks of the losses and of group_norm that hold on any device. The reference is PyTorch in float64."""

import math
import random

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ferrule import ops
from tests.routing.scenarios import both

from .rows import close

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def with_gradients(function, tensors, grad=None, frozen=()):
    """The result, then the gradients of the tensors that are given and not frozen."""
    leaves = [x if x is None else x.detach().requires_grad_(at not in frozen) for at, x in enumerate(tensors)]
    output = function(*leaves)
    if grad is None:
        grad = (torch.arange(output.numel(), device=output.device).view(output.shape) + 1.0).cos().to(BF16)
    return output, *torch.autograd.grad(
        output, [x for x in leaves if x is not None and x.requires_grad], grad.to(output)
    )


def widened(tensors):
    return [x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in tensors]


def error_of(found, exact):
    return ((found.double() - exact).norm() / exact.norm()).item()


def _criterion(rng, shape, axis, dtype, device):
    """A target for logits of this shape, class weights or None, and the other options."""
    classes, options = shape[axis], {"reduction": rng.choice(["mean", "sum", "none"])}
    options["label_smoothing"] = rng.choice([0.0, 0.0, 0.25, 1])
    weight = (torch.rand(classes, device=device) + 0.5).to(dtype) if rng.random() < 0.5 else None
    if rng.random() < 0.25:
        return torch.randn(shape, device=device).softmax(axis).to(dtype), weight, options
    target = torch.randint(1, classes, (*shape[:axis], *shape[axis + 1 :]), device=device)
    options["ignore_index"] = rng.choice([-100, 0, classes + 3])
    target.view(-1)[1::3] = options["ignore_index"]
    return target, weight, options


def check_cross_entropy(seed, device, rows=5, classes=11):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = rng.choice([(classes,), (rows, classes), (rows, classes), (rows, classes, 3), (2, classes, 2, rows)])
    dtype, axis = rng.choice([BF16, FP16, FP32, FP64]), min(len(shape) - 1, 1)
    layouts = [
        lambda x: x,
        lambda x: x.movedim(axis, -1).contiguous().movedim(-1, axis),
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
    ]
    logits = rng.choice(layouts)((torch.randn(shape, device=device) * 3).to(dtype))
    target, weight, options = _criterion(rng, shape, axis, dtype, device)
    grad = None
    if dtype == FP16:  # a long sum would overflow, and small gradients underflow
        options["reduction"], grad = "none", logits.select(axis, 0) * 64
    before = logits.clone()
    ours = with_gradients(lambda x: ops.cross_entropy(x, target, weight, **options), [logits], grad)
    exact = with_gradients(lambda x: F.cross_entropy(x, *widened([target, weight]), **options), [logits.double()], grad)
    assert [x.dtype for x in ours] == [dtype] * 2 and torch.equal(logits, before)
    close(ours, exact)


def check_extreme_logits(device, classes=4):
    """Masked classes and rows, an offset that would swallow the log of the sum, and what makes PyTorch's loss NaN."""
    lowest = torch.finfo(FP32).min
    starts = [[-math.inf, 1, 2], [1, -math.inf, 2], [lowest, 1, 2], [math.nan, 0, 0], [math.inf, 0, 0]]
    logits = torch.arange(classes, device=device).remainder(4.0).repeat(9, 1)
    logits[:5, :3] = torch.tensor(starts)
    logits[5], logits[6], logits[7], logits[8] = lowest, -math.inf, logits[7] + 1e7, math.nan
    indices = torch.tensor([1] * 8 + [-100], device=device)
    for target, smoothing in (indices, 0.0), (indices, 0.1), (F.one_hot(indices.clamp(min=0), classes).float(), 0.0):

        def through(function, x, target=target, smoothing=smoothing):
            return with_gradients(lambda x: function(x, target, reduction="none", label_smoothing=smoothing), [x])

        ours, exact = through(ops.cross_entropy, logits), through(F.cross_entropy, logits.double())
        assert_close(ours, [each.float() for each in exact], rtol=1e-4, atol=1e-5, equal_nan=True)


def eager_linear_loss(input, weight, target, bias=None, softcap=None, class_weight=None, **options):
    """As a careful model writes it: the logits are widened before the loss."""
    logits = F.linear(input, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, FP32))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    flat = target.flatten(0, -2).to(logits) if target.is_floating_point() else target.flatten()
    class_weight = None if class_weight is None else class_weight.to(logits)
    loss = F.cross_entropy(logits.flatten(0, -2), flat, class_weight, **options)
    return loss.view(input.shape[:-1]) if loss.ndim else loss


def layer(tokens, width, classes, dtype, device):
    """An input, a weight and a bias whose logits are about standard normal."""
    shapes = {(tokens, width): 1, (classes, width): width**-0.5, (classes,): 0.5}
    return [(torch.randn(shape, device=device) * scale).to(dtype) for shape, scale in shapes.items()]


def linear_results(function, tensors, target, grad=None, frozen=(), **options):
    return with_gradients(lambda x, w, b: function(x, w, target, bias=b, **options), tensors, grad, frozen)


def check_linear_cross_entropy(seed, device, tokens=36, classes=37):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, leading = rng.choice([BF16, FP16, FP32, FP64]), rng.choice([(tokens,), (2, tokens // 2)])
    x, weight, bias = layer(tokens, rng.choice([2, 24]), classes, dtype, device)
    weight = rng.choice([weight, weight.T.contiguous().T])
    tensors = [x.view(*leading, -1), weight, rng.choice([bias, None])]
    target, class_weight, options = _criterion(rng, (*leading, classes), len(leading), dtype, device)
    options |= {"softcap": rng.choice([None, 2.5]), "class_weight": class_weight}
    options["frozen"] = rng.choice([(), (), (0,), (1,), (1, 2)])
    ours = linear_results(ops.linear_cross_entropy, tensors, target, **options)
    exact = linear_results(eager_linear_loss, widened(tensors), target, **options)
    for found, expected in zip(ours, exact, strict=True):
        assert (found.dtype, found.shape) == (dtype, expected.shape)
        assert error_of(found, expected) < torch.finfo(dtype).eps * (4 if dtype.itemsize == 2 else 100), options


def frequent_targets(tokens, classes, device):
    """By Zipf's law, as in text, so that a few classes have long sums. Every ninth is ignored."""
    target = torch.multinomial(1 / torch.arange(1.0, classes + 1), tokens, replacement=True)
    return target.index_fill_(0, torch.arange(0, tokens, 9), -100).to(device)


# The logits' dtype, the incoming gradient, whether the layer is float32 under autocast, and the options.
ACCURACY = {
    "bf16": (BF16, 1.0, False, {}),
    "bf16, a third of a sum": (BF16, 1 / 3, False, {"reduction": "sum", "label_smoothing": 0.1}),
    "bf16, unreduced": (BF16, 0.7, False, {"reduction": "none"}),
    "bf16, frozen": (BF16, 0.7, False, {"frozen": (1, 2)}),
    "bf16 autocast": (BF16, 1.0, True, {}),
    "fp16, scaled": (FP16, 2.0**16, False, {}),
    "fp16 autocast, scaled": (FP16, 2.0**17, True, {}),
}


def check_as_accurate_as_eager(name, sizes, device):
    dtype, scale, autocast, options = ACCURACY[name]
    torch.manual_seed(0)
    tensors, target = layer(*sizes, dtype, device), frequent_targets(sizes[0], sizes[2], device)
    tensors = [each.float() for each in tensors] if autocast else tensors
    grad = torch.full(target.shape if options.get("reduction") == "none" else (), scale, device=device)

    def results(function, tensors, enabled, **more):
        def loss(*args, **kwargs):
            with torch.autocast(device, dtype, enabled):
                return function(*args, **kwargs, **more)

        return linear_results(loss, tensors, target, grad, **options)

    ours = results(ops.linear_cross_entropy, tensors, autocast, dtype=FP32)
    eager, exact = results(eager_linear_loss, tensors, autocast), results(eager_linear_loss, widened(tensors), False)
    for at, (found, theirs, expected) in enumerate(zip(ours, eager, exact, strict=True)):
        assert found.dtype == theirs.dtype
        assert error_of(found, expected) < 1.3 * error_of(theirs, expected) + 1e-5, at


def check_backward_twice(device, dtype):
    """The last backward scales the forward's gradients in place. Those before it must not."""
    torch.manual_seed(0)
    tensors, target = [x.requires_grad_() for x in layer(20, 8, 13, dtype, device)], frequent_targets(20, 13, device)
    loss = ops.linear_cross_entropy(*tensors[:2], target, bias=tensors[2])
    expected = [each.clone() for each in torch.autograd.grad(loss, tensors, retain_graph=True)]
    for factor, retains in (1, True), (4, True), (-2, False):
        found = torch.autograd.grad(loss * factor, tensors, retain_graph=retains)
        assert_close(list(found), [each * factor for each in expected], rtol=0, atol=0)
        assert not any(each.requires_grad for each in found)
        torch._foreach_zero_(found)


def check_group_norm(seed, device, shape=None, groups=None):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = shape or rng.choice([(3, 12), (2, 12, 7), (2, 12, 3, 5), (1, 12, 2, 3, 2)])
    groups, dtype = groups or rng.choice([1, 2, 3]), rng.choice([BF16, FP16, FP32, FP64])
    x, grad = (torch.randn(shape, device=device).to(dtype) + offset for offset in (3, 0))
    x, grad = (
        each.movedim(1, -1).contiguous().movedim(-1, 1) if seed >> bit & 1 else each
        for bit, each in enumerate((x, grad))
    )
    kind = rng.choice([dtype, torch.promote_types(dtype, FP32)])
    parameters = [torch.randn(shape[1], device=device).to(kind) if rng.random() < 0.7 else None for _ in range(2)]
    frozen = rng.choice([(), (), (1,), (0,) if parameters[0] is not None else ()])

    def exactly(x, weight, bias):
        normal = F.layer_norm(rows := x.reshape(len(x), groups, -1), rows.shape[-1:]).view(shape).movedim(1, -1)
        return (normal * (1 if weight is None else weight) + (0 if bias is None else bias)).movedim(-1, 1)

    ours = with_gradients(lambda x, *rest: ops.group_norm(x, groups, *rest).mul_(1), [x, *parameters], grad, frozen)
    close(ours, with_gradients(exactly, widened([x, *parameters]), grad, frozen))
    for each in ours[: 1 if 0 in frozen else 2]:
        assert each.dtype == dtype and each.movedim(1, -1 if seed & 1 else 1).is_contiguous()


def check_routed_group_norm(device):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape, device=device) for shape in ((2, 6, 3, 4), (6,), (6,)))

    def program():
        inputs = [x, weight, bias], [x.contiguous(memory_format=torch.channels_last), None, None]
        return [with_gradients(lambda x, *rest: F.group_norm(x, 2, *rest).relu_(), each) for each in inputs]

    counts = both(program, device, "group_norm")["group_norm"]
    assert (counts.routed, counts.fell_back) == (4, 0)


def check_compiled(device, backend, dynamic=False):
    def model(image, scale, weight, target):
        last = image.contiguous(memory_format=torch.channels_last)
        x = (ops.group_norm(image, 2, scale, scale) + ops.group_norm(last, 3, scale)).flatten(1)
        early = ops.linear_cross_entropy(x, weight, target, softcap=5.0, label_smoothing=0.1)
        late = ops.linear_cross_entropy(x, weight, target, reduction="none")
        return early * 3 + late * ops.cross_entropy(x, target, reduction="none", label_smoothing=0.2)

    torch.manual_seed(0)
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=dynamic)
    for batch in (5, 7)[: 1 + dynamic]:
        tensors = [torch.randn(shape, device=device) for shape in ((batch, 6, 2, 2), (6,), (9, 24))]
        target = torch.randint(9, (batch,), device=device)
        ours, eager = (with_gradients(lambda *x: each(*x, target), tensors) for each in (compiled, model))  # noqa: B023
        assert_close(ours, eager, rtol=1e-4, atol=1e-4)

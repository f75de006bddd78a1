import pytest
import torch
import triton
import triton.language as tl
from torch.autograd import forward_ad

import ferrule

from .layouts import assert_same
from .operators import add, eager_swiglu, greater, plus, swiglu


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("shapes", [[(3, 4), (3, 4)], [(3, 4), (4,)], [(2, 1, 3), (4, 1)], [(), (5,)], [(0, 2), (2,)]])
def test_gradients_are_reduced_over_broadcast_axes(shapes):
    inputs = [leaf(*shapes[0]), leaf(*shapes[1], dtype=torch.float32)]
    got, expected = swiglu(*inputs), eager_swiglu(*inputs)
    upstream = torch.randn_like(got)
    pairs = zip(*(torch.autograd.grad(result, inputs, upstream) for result in (got, expected)), strict=True)
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_only_what_requires_grad_gets_one():
    a, b = leaf(4), torch.randn(4, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda a: swiglu(a, b), [a])
    assert torch.autograd.gradcheck(lambda a: swiglu(b, a), [a])
    assert torch.autograd.gradcheck(lambda a: swiglu(a, 2.5), [a])


def test_several_outputs_numbers_and_constants():
    @triton.jit
    def gradient(scaled, _, squared, x, factor, POWER: tl.constexpr):
        return scaled * factor + squared * POWER * x

    methods = [(0, "DEFAULT"), (0, "ALWAYS_BOOL"), (0, "DEFAULT")]

    @ferrule.pointwise(is_tensor=[True, False, False], promotion_methods=methods, backward=gradient)
    @triton.jit
    def three(x, factor, POWER: tl.constexpr):
        return x * factor, x > 0, x * x

    x = leaf(5)
    assert torch.autograd.gradcheck(lambda x: three(x, 0.1, 2)[::2], [x])
    assert not three(x, 0.1, 2)[1].requires_grad


def test_a_backward_in_pytorch_can_be_differentiated_again():
    @ferrule.pointwise(backward=lambda grad, a, b: (grad * b, grad * a))
    @triton.jit
    def times(a, b):
        return a * b

    assert torch.autograd.gradgradcheck(times, [leaf(2, 3), leaf(3)])


def test_a_backward_that_returns_too_little():
    result = ferrule.pointwise(plus, backward=lambda grad, a, b: grad)(leaf(2), 1)
    with pytest.raises(RuntimeError, match=r"returned 1 gradient\(s\) for a, b"):
        result.sum().backward()


def test_the_graph_is_never_cut_in_silence():
    x, plain = leaf(3), torch.ones(3, dtype=torch.float64)
    add(plain, plain)
    with torch.no_grad():
        assert_same(add(plain, x), plain + x)
    with pytest.raises(RuntimeError, match="plus has no backward"):
        add(plain, x).sum().backward()
    with pytest.raises(RuntimeError, match="'a' requires grad, but calls with out= do not support"):
        swiglu(x, plain, out=torch.empty_like(plain))
    with pytest.raises(RuntimeError, match="'out0' requires grad"):
        add(plain, plain, out=x)
    with pytest.raises(RuntimeError, match="StridedBuffer of a tensor that requires grad"):
        swiglu(ferrule.StridedBuffer(x), plain)
    with pytest.raises(RuntimeError, match="scalar backward cannot be differentiated again"):
        torch.autograd.grad(swiglu(x, plain).sum(), x, create_graph=True)
    with forward_ad.dual_level():
        add(plain, plain)
        with pytest.raises(RuntimeError, match="'a' is a dual tensor"):
            add(forward_ad.make_dual(plain, plain), plain)
    for transform in (torch.vmap, torch.func.jacrev):
        with pytest.raises(RuntimeError, match=r"torch\.func transform"):
            transform(lambda x: swiglu(x, 1.0))(plain)


def test_warm_calls_with_and_without_grad_take_turns():
    a, b = leaf(4), leaf(4)
    for _ in range(3):
        with torch.no_grad():
            assert not swiglu(a, b).requires_grad
        assert_same(*(torch.autograd.grad(operator(a, b).sum(), a)[0] for operator in (swiglu, eager_swiglu)))


def test_a_comparison_needs_no_backward():
    x = leaf(3)
    assert torch.equal(greater(x, 0), x > 0)

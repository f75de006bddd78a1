"""Operators that the tests share, each with eager PyTorch's equivalent."""

import torch
import triton
import triton.language as tl

import ferrule


@triton.jit
def plus(a, b):
    return a + b


@triton.jit
def swiglu_gradients(grad, a, b):
    gate = tl.sigmoid(a)
    return grad * b * gate * (1 + a * (1 - gate)), grad * a * gate


add = ferrule.pointwise(plus)


@ferrule.pointwise
@triton.jit
def mul(a, b):
    return a * b


@ferrule.pointwise(promotion_methods=[(0, 1, "INT_TO_FLOAT")])
@triton.jit
def div(a, b):
    return ferrule.math.div(a, b)


@ferrule.pointwise(promotion_methods=[(0, 1, "ALWAYS_BOOL")])
@triton.jit
def greater(a, b):
    return a > b


@ferrule.pointwise(promotion_methods=[(1, 2, "NO_OPMATH")])
@triton.jit
def where(condition, a, b):
    return tl.where(condition, a, b)


@ferrule.pointwise(promotion_methods=[(0, "NO_OPMATH")])
@triton.jit
def copy(x):
    return x


@ferrule.pointwise
@triton.jit
def sum_and_product(a, b):
    return a + b, a * b


@ferrule.pointwise(backward=swiglu_gradients)
@triton.jit
def swiglu(a, b):
    return a * tl.sigmoid(a) * b


def eager_swiglu(a, b):
    return torch.nn.functional.silu(a) * b


BINARY = [(add, torch.add), (mul, torch.mul), (div, torch.div), (greater, torch.gt)]

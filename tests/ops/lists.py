"""The comparisons of the `_foreach_` operators with PyTorch's that the CPU and GPU tests share."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import ferrule.ops
from ferrule.ops.elementwise import USUAL
from ferrule.ops.table import TABLE

from .selection import some

NAMES = [name for name, entry in TABLE.items() if entry.group == "Lists of tensors"]
# On a CPU, PyTorch rounds a half type's numbers and intermediate values.
_TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-5, torch.float64: 1e-11}


@functools.cache
def info_of(name):
    from torch.testing._internal import common_methods_invocations as infos

    lists = (getattr(infos, f"foreach_{kind}_op_db") for kind in ("unary", "binary", "pointwise", "reduce", "other"))
    return next(info for info in itertools.chain(*lists) if info.name == name.removesuffix("_"))


def dtypes_of(name):
    info = info_of(name)
    return sorted(USUAL & {*info.supported_dtypes("cpu"), *info.supported_dtypes("cuda")}, key=str)


def _moved(call, device):
    return tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), call)


def _is_real(call):
    return not any(isinstance(x, complex) or (torch.is_tensor(x) and x.is_complex()) for x in tree_leaves(call))


def _compare(name, args, kwargs, device):
    """PyTorch runs on the CPU, where it is by definition the plain operator on each item."""
    theirs, ours, function = _moved(args, "cpu"), _moved(args, device), getattr(ferrule.ops, name)
    try:
        expected = getattr(torch, name)(*theirs, **kwargs)
    except RuntimeError as error:
        if "not implemented for" not in str(error):  # PyTorch's kernels for CPUs lack some dtypes
            with pytest.raises(ferrule.FerruleError):
                function(*ours, **kwargs)
            torch.testing.assert_close(_moved(ours[0], "cpu"), args[0], rtol=0, atol=0)
        return
    got = function(*ours, **kwargs)
    assert got is ours[0] if name.endswith("_") else type(got) is tuple
    for a, b in zip(got, expected, strict=True):
        assert (a.device.type, a.stride()) == (device, b.stride())
        rtol = _TOLERANCES.get(b.dtype, 0)
        torch.testing.assert_close(a.cpu(), b, rtol=rtol, atol=30 * rtol, equal_nan=True)


def compare_samples(name, dtype, device, lengths, count):
    torch.manual_seed(0)
    samples = info_of(name).sample_inputs("cpu", dtype, num_input_tensors=lengths, allow_higher_dtype_scalars=True)
    calls = [call for each in samples if _is_real(call := ((each.input, *each.args), each.kwargs))]
    assert calls
    for args, kwargs in some(calls, count, f"{name} {dtype}"):
        for form in TABLE[name].functions():
            _compare(form, args, kwargs, device)


def compare_norms(ord, device, length):
    torch.manual_seed(0)
    tensors = [torch.randn(length), torch.randn(3, 5).t(), torch.tensor(-2.0), torch.tensor([0.0, torch.nan, 1.0])]
    _compare("_foreach_norm", (tensors + [torch.ones(0)] * (0 <= ord < torch.inf), ord), {}, device)


def compare_training(device, steps, **options):
    """Clipping and AdamW's steps, with PyTorch's `_foreach_` functions and then with ferrule's in their place."""

    def train():
        torch.manual_seed(0)
        params = [torch.randn(shape, device=device, requires_grad=True) for shape in [(9, 7), (7,), ()]]
        optimizer = torch.optim.AdamW(params, lr=0.1, foreach=True, **options)
        for _ in range(steps):
            for param in params:
                param.grad = torch.randn_like(param)
            torch.nn.utils.clip_grad_norm_(params, 4.0, foreach=True)
            torch.nn.utils.clip_grad_value_(params, 0.7, foreach=True)
            optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return params, [param.grad for param in params]

    ours = {form: mock.Mock(wraps=function) for name in NAMES for form, function in TABLE[name].functions().items()}
    missing = {name: None for name in dir(torch) if name.startswith("_foreach_")}
    with mock.patch("torch.optim.adam._get_capturable_supported_devices", lambda **_: [device]):
        expected = train()
        with mock.patch.multiple(torch, **missing | ours):
            got = train()
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert ours["_foreach_addcdiv_"].call_count == ours["_foreach_norm"].call_count == steps

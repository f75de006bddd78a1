"""Calls to try: PyTorch's OpInfo samples, and for the rest, arguments made up from ATen's schemas."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ferrule.ops import softmaxes
from ferrule.ops.elementwise import FLOATS, USUAL

from .indexing import index_arguments

DTYPES = sorted(USUAL, key=lambda dtype: (dtype != torch.float32, dtype != torch.int64, str(dtype)))
EDGES = [
    math.nan,
    math.inf,
    -math.inf,
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.0,
    -3.0,
    6.0,
    1e-3,
    -17.25,
    30.0,
    70.0,
    -200.0,
]
INTEGER_EDGES = [0, 1, -1, 2, -3, 7, 8, 31, 32, 63, 64, 100, -127]
# Their samples have the first two arguments the other way round.
_SWAPPED = ("where", "nn.functional.embedding")


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self):
        return [leaf for leaf in tree_leaves(tuple(self)) if isinstance(leaf, torch.Tensor)]

    def map(self, function):
        return Call(*tree_map_only(torch.Tensor, function, tuple(self)))

    def copy(self, device=None):
        """With the same strides and offsets, in new memory."""

        def moved(x):
            if x.layout != torch.strided:
                return x.clone().to(device)
            memory = torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage())
            return memory.to(device, copy=True).as_strided(x.shape, x.stride(), x.storage_offset()).detach()

        return self.map(moved)

    def __call__(self, function, **more):
        return function(*self.args, **self.kwargs, **more)

    def __str__(self):
        shown = self.map(lambda x: f"{str(x.dtype)[6:]}{list(x.shape)}" + "*" * (not x.is_contiguous()))
        return ", ".join([*map(str, shown.args), *(f"{key}={value}" for key, value in shown.kwargs.items())])[:150]


@functools.cache
def _infos_by_name():
    from torch.testing._internal.common_methods_invocations import op_db

    found = {}
    for info in op_db:
        for name in (info.name, *(alias.name for alias in info.aliases)):
            found.setdefault(name, []).append(info)
    return found


def infos(entry):
    """Those of the mirrored function. That of `zero_` and the like are for the method."""
    name = entry.mirrors.removeprefix("torch.").removeprefix("ops.aten.").removeprefix("Tensor.")
    return [info for info in _infos_by_name().get(name, []) if info.variant_test_name != "complex"]


def overload(name):
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant)


def dtypes(entry, device):
    """Without an OpInfo, PyTorch's refusal tells which are not supported."""
    found = infos(entry)
    if not found and entry.group == softmaxes.group.title:  # with no elements, PyTorch would refuse none
        return [dtype for dtype in DTYPES if dtype in FLOATS]
    return [dtype for dtype in DTYPES if not found or any(dtype in info.supported_dtypes(device) for info in found)]


def _tensor(shape, dtype):
    if dtype in FLOATS:
        return (torch.randn(shape) * 2).to(dtype)
    return torch.randint(0 if dtype == torch.bool else 1, 2 if dtype == torch.bool else 6, shape).to(dtype)


_SHAPE = (4, 6)


def _argument(schema, argument, dtype):
    name, kind, operator = argument.name, str(argument.real_type), schema.name.removeprefix("aten::")
    kind = kind.removeprefix("Optional[").removesuffix("]") if kind.startswith("Optional") else kind
    number = 0.25 if dtype in FLOATS else True if dtype == torch.bool else 2
    if kind == "Tensor":
        if name in ("mask", "condition"):
            return _tensor(_SHAPE, torch.bool)
        if name in ("mean", "rstd"):
            return _tensor((4, 1), torch.promote_types(dtype, torch.float32)).abs()
        scalar = name == "value" or (operator.startswith("_foreach") and name != "self")
        halved = operator == "glu_backward" and name == "grad_output"
        row = "norm" in operator and name in ("weight", "bias")
        return _tensor(() if scalar else (4, 3) if halved else (6,) if row else _SHAPE, dtype)
    by_name = {
        "approximate": "tanh",
        "rounding_mode": "floor",
        "normalized_shape": [6],
        "output_mask": [True] * (argument.N or 0),
        "input_dtype": dtype,
        "dtype": torch.float32 if operator == "_to_copy" else None,
        "max": number * 3,
        "max_val": number * 3,
        "min_val": -0.5 if dtype in FLOATS else 1,
        "half_to_float": False,
        "pin_memory": False,
        "N": _SHAPE[0],
        "C": _SHAPE[1],
    }
    by_kind = {
        "number": number,
        "float": 0.25,
        "int": 1,
        "bool": True,
        "List[int]": [1],
        "List[number]": [number] * 3,
        "List[Tensor]": [_tensor(shape, dtype) for shape in (_SHAPE, (), (5,))],
    }
    return by_name[name] if name in by_name else by_kind.get(kind)


def from_schema(schema, dtype):
    """As the dispatcher hands them to a kernel, but for outputs: once with every argument, once without defaults."""
    inputs = [each for each in schema.arguments if not each.is_out]
    values = {each.name: _argument(schema, each, dtype) for each in inputs}
    values |= index_arguments(schema, functools.partial(_tensor, dtype=dtype))
    if "buffer" in values and dtype in FLOATS:
        values["buffer"] = (-values["self"].abs()).exp()
    if values.get("scalars") is not None and isinstance(values["scalars"], torch.Tensor):
        values["scalars"] = _tensor((3,), dtype)
    choices = [inputs, [each for each in inputs if not each.has_default_value()]]
    for chosen in choices[: 1 + (len(choices[0]) != len(choices[1]))]:
        args = tuple(values[each.name] for each in chosen if not each.kwarg_only)
        yield Call(args, {each.name: values[each.name] for each in chosen if each.kwarg_only})


def made_up(entry, dtype):
    name = entry.mirrors.rpartition(".")[2]
    schemas = [overload(each)._schema for each in entry.overloads if each.partition(".")[0] == name]
    calls = [call for each in schemas if not any(a.is_out for a in each.arguments) for call in from_schema(each, dtype)]
    first = calls[0] if calls else Call((), {})
    if first.tensors() and all(x.shape == _SHAPE for x in first.tensors()):
        calls += [first.map(lambda x: x.t()), first.map(lambda x: x[:0]), first.map(lambda x: x[::2, 2:])]
    return calls


def calls(entry, dtype, device="cpu"):
    """On the CPU, so that every device gets the same values. `device` decides which OpInfos take this dtype."""
    torch.manual_seed(0)
    found = [
        Call((sample.args[0], sample.input, *sample.args[1:]), sample.kwargs)
        if info.name in _SWAPPED
        else Call((sample.input, *sample.args), sample.kwargs)
        for info in infos(entry)
        if dtype in info.supported_dtypes(device)
        for sample in info.sample_inputs_func(
            info, "cpu", dtype, False
        )  # `sample_inputs` spends far longer on the stack
    ]
    return found if infos(entry) else made_up(entry, dtype)


def is_plain(call):
    """Whether its tensors are contiguous, of one shape, and have several elements."""
    tensors = call.tensors()
    return bool(tensors) and all(x.numel() > 1 and x.shape == tensors[0].shape and x.is_contiguous() for x in tensors)


def is_telling(call):
    """On an empty tensor, or along a dimension of one element, a wrong operator may give the right result."""
    return min(call.tensors()[0].shape, default=0) > 1 and all(x.numel() for x in call.tensors())


def one_of_each_kind(calls):
    """A plain call for each set of options, since those may choose another kernel."""
    found = {}
    for call in filter(is_plain, calls):
        options = [(key, type(value), isinstance(value, str) and value) for key, value in call.kwargs.items()]
        found.setdefault((*map(type, call.args), *options), call)
    return list(found.values()) or [call for call in calls if all(x.numel() for x in call.tensors())][-2:]


def at_the_edges(calls, dtype):
    """The first plain call, with every pair of awkward values in its tensors."""
    pairs = torch.tensor(list(itertools.product(EDGES if dtype in FLOATS else INTEGER_EDGES, repeat=2)))
    columns = iter([pairs[:, 0], pairs[:, 1], pairs[:, 0].roll(40)])
    call = next(filter(is_plain, calls), None)
    return call and call.map(lambda x: next(columns).to(x.dtype).contiguous())


def error_calls(entry, device):
    """Each with the class of error that PyTorch raises."""
    for info in infos(entry):
        for error in info.error_inputs_func(info, device) if info.error_inputs_func else ():
            sample = error.sample_input
            args = (sample.input, *sample.args)
            if info.name in _SWAPPED:
                args = (args[1], args[0], *args[2:])
            yield Call(args, sample.kwargs), error.error_type

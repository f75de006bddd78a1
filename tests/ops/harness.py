"""Compares an entry of the table with eager PyTorch, and collects every disagreement."""

import contextlib
import inspect
import warnings

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map_only

from ferrule import FerruleError
from ferrule.errors import UnsupportedError
from ferrule.ops import (
    activations,
    arithmetic,
    backwards,
    bits,
    comparisons,
    copies,
    elementary,
    powers,
    rounding,
    special,
)
from ferrule.ops.elementwise import FLOATS
from ferrule.ops.groups import find

from . import pinning, samples

_MODULES = activations, arithmetic, backwards, bits, comparisons, copies, elementary, powers, rounding, special
ELEMENTWISE = {module.group.title for module in _MODULES}
_EXACT = {bits.group.title, comparisons.group.title, copies.group.title, "nextafter", "copysign", "neg", "abs", "mul"}
# Relative, then absolute. The second grows with the operands, since a sum may cancel.
_TOLERANCES = {
    torch.float16: (2e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1e-5, 1e-5),
    torch.float64: (1e-11, 1e-12),
}


def _divides_by_zero(call):
    return not any(x.is_floating_point() for x in call.tensors()) and bool((torch.as_tensor(call.args[1]) == 0).any())


def _has_a_foreign_buffer(call):
    _, x, buffer = call.args
    return not torch.allclose(buffer.double(), (-x.double().abs()).exp(), rtol=0.02, atol=1e-6)


# Samples that are not compared, by the words of the exception that the manual lists for them.
SKIPS = {
    "Integer division by zero": lambda call: _divides_by_zero(call) and call.kwargs.get("rounding_mode", True),
    "The buffer is not read": _has_a_foreign_buffer,
    "The largest integers do not wrap": lambda call: (
        call.args[0].itemsize == 1 and call.args[0].float().abs().ge(127).any()
    ),
    "Sparse gradients are refused": lambda call: call.kwargs.get("sparse") or call.kwargs.get("sparse_grad"),
    "`max_norm` is refused": lambda call: call.kwargs.get("max_norm") is not None,
    '`reduce="multiply"` is refused': lambda call: call.kwargs.get("reduce") == "multiply",
    "It takes three arguments": lambda call: len(call.args) != 3,
}


def is_skipped(entry, call):
    return any(words in sentence and skips(call) for words, skips in SKIPS.items() for sentence in entry.exceptions)


def _is_listed(entry, call, error):
    """Whether the manual tells of this refusal: for the operator, or for all of them."""
    if any(x.is_complex() or x.layout != torch.strided for x in call.tensors()):
        return True
    if any(isinstance(x, complex) or getattr(x, "is_complex", None) is True for x in tree_leaves(tuple(call))):
        return True
    return isinstance(error, UnsupportedError) and any(each.rstrip(".") in str(error) for each in entry.exceptions)


def _on_any_device(eager):
    """On the CPU one of these has no kernel and the other takes other dtypes, so their decompositions stand in."""
    packet = getattr(eager, "overloadpacket", eager)
    if packet not in (torch.ops.aten._fused_rms_norm_backward, torch.ops.aten.native_layer_norm_backward):
        return eager

    def run(grad, *others):
        if grad.dtype not in FLOATS:
            raise NotImplementedError(f"not implemented for {grad.dtype}")
        exact = grad.is_cuda or grad.requires_grad
        return (eager if exact else decomposition_table[packet.default])(grad, *others)

    return run


def _attempt(call, function, **more):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return call(function, **more)
        except Exception as error:
            return error


def _tensors(result):
    return [leaf for leaf in tree_leaves(tuple(result) if isinstance(result, tuple) else result) if leaf is not None]


def _precision(dtype):
    return -torch.finfo(dtype).eps


def _strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def _same_bits(before, after):
    pairs = zip(before.tensors(), after.tensors(), strict=True)
    flat = [(a.flatten(), b.flatten()) for a, b in pairs if a.layout == torch.strided and a.ndim <= 64]
    return all(a.shape == b.shape and bool(((a == b) | (a != a)).all()) for a, b in flat)


class Trial:
    """`faults` gains a line for each disagreement. `compared` counts the calls that had results to compare."""

    least_tolerance = 0

    def __init__(self, entry, device="cpu"):
        self.entry, self.device, self.faults, self.compared = pinning.seeded(entry), device, [], 0
        self.eager = pinning.pinned(entry, _on_any_device(find(entry.mirrors)))

    def _fault(self, form, call, problem):
        self.faults.append(f"{form}({call}): {' '.join(str(problem).split())[:220]}")

    def _close(self, ours, theirs, call):
        ours, theirs = ours.cpu(), theirs.cpu().to(ours.dtype)
        if ours.dtype not in FLOATS:
            return ours == theirs
        coarsest = min([ours.dtype, *(x.dtype for x in call.tensors() if x.dtype in FLOATS)], key=_precision)
        relative, absolute = (0, 0) if _EXACT & {self.entry.group, self.entry.name} else _TOLERANCES[coarsest]
        relative = max(relative, self.least_tolerance)
        sizes = [x.detach().double().nan_to_num(0, 0, 0).abs().max().item() for x in call.tensors() if x.numel()]
        return torch.isclose(ours.double(), theirs.double(), relative, absolute * min(max([1, *sizes]), 10), True)

    def _difference(self, ours, theirs, call, others):
        """An element is right if it is close to eager's, or to that of one of the `others`, which are functions."""
        if type(ours) is not type(theirs) and not (isinstance(ours, list | tuple) and isinstance(theirs, list | tuple)):
            return f"gives {type(ours).__name__}, not {type(theirs).__name__}"
        if len(_tensors(ours)) != len(_tensors(theirs)):
            return f"gives {len(_tensors(ours))} tensors, not {len(_tensors(theirs))}"
        for index, (a, b) in enumerate(zip(_tensors(ours), _tensors(theirs), strict=True)):
            if (a.dtype, a.shape, a.device) != (b.dtype, b.shape, b.device):
                return f"gives {a.dtype} {a.shape} on {a.device}, not {b.dtype} {b.shape} on {b.device}"
            if self.entry.group in ELEMENTWISE and _strides(a) != _strides(b):
                return f"gives the strides {a.stride()}, not {b.stride()}"
            right = self._close(a.detach(), b.detach(), call)
            for other in others:
                if not right.all() and not isinstance(second := other(), Exception):
                    right |= self._close(a.detach(), _tensors(second)[index].detach(), call)
            if not right.all():
                wrong = ~right
                inputs = [x.cpu()[wrong][:3].tolist() for x in call.tensors() if x.shape == a.shape]
                found, wanted = (x.cpu()[wrong][:3].tolist() for x in (a, b))
                return f"{int(wrong.sum())} of {a.numel()} differ: {found}, not {wanted}, at {inputs}"
        return None

    def compare(self, form, call, function, eager, equivalents=()):
        """Both get copies of the call. Returns eager's result, or None if there is nothing to go on with.

        PyTorch's kernels round differently on each device, so its answer on the CPU or in float64 will also do.
        """
        mine, theirs = call.copy(self.device), call.copy(self.device)
        ours, expected = _attempt(mine, function), _attempt(theirs, eager)
        if isinstance(ours, Exception):
            if not isinstance(ours, FerruleError):
                self._fault(form, call, f"raises {ours!r}")
            elif not isinstance(expected, Exception) and not _is_listed(self.entry, call, ours):
                self._fault(form, call, f"refuses: {ours}")
            elif not _same_bits(call.copy(self.device), mine):
                self._fault(form, call, "writes, and then raises")
            return None
        if isinstance(expected, Exception):
            # PyTorch's kernels for CPUs and GPUs lack different dtypes, and ferrule's serve both.
            lacking = isinstance(expected, NotImplementedError) or "not implemented for" in str(expected)
            if not lacking and not self._works_on_cpu(call, eager):
                self._fault(form, call, f"accepts what PyTorch refuses: {expected}")
            return None
        wide = call.copy().map(lambda x: x.double() if x.dtype in FLOATS else x)
        others = [lambda each=each: _attempt(each.copy(), eager) for each in (wide, call, *equivalents)]
        self.compared += 1
        if expected is None:  # it works in place on lists
            ours, expected = mine.args[0], theirs.args[0]
            others = []
        if problem := self._difference(ours, expected, call, others):
            self._fault(form, call, problem)
        aliases = [
            [any(x is y for y in c.tensors()) for x in _tensors(r)] for r, c in ((ours, mine), (expected, theirs))
        ]
        if aliases[0] != aliases[1] and form.endswith(("_", "out")):
            self._fault(form, call, "does not return the tensor that it wrote")
        if any(x._version for x, given in zip(_tensors(ours), aliases[0], strict=True) if not given):
            self._fault(form, call, "gives a new tensor that is not at version 0")
        return expected

    def _works_on_cpu(self, call, eager):
        return self.device != "cpu" and not isinstance(_attempt(call.copy(), eager), Exception)

    def _into(self, call, expected, dtype=None):
        """Outputs that must grow, in the dtypes of the results unless one is given."""
        outputs = [torch.empty(0, dtype=dtype or x.dtype) for x in _tensors(expected)]
        return samples.Call(call.args, {**call.kwargs, "out": tuple(outputs) if len(outputs) > 1 else outputs[0]})

    def _takes_out(self):
        with contextlib.suppress(ValueError):
            return "out" in inspect.signature(self.entry.function).parameters

    def _eager_into(self, *args, out, **kwargs):
        """Not every function of PyTorch's has `out=` for all its arguments."""
        results, outputs = _tensors(result := self.eager(*args, **kwargs)), _tensors(out)
        for output, each in zip(outputs, results, strict=True):
            output.resize_(each.shape).as_strided_(each.shape, torch.empty_like(each).stride()).copy_(each)
        return type(result)(outputs) if isinstance(result, tuple) else out

    def forms(self, call):
        """The plain call, then `out=` and in place."""
        entry = self.entry
        if is_skipped(entry, call):
            return
        expected = self.compare(entry.name, call, entry.function, self.eager)
        if expected is None or call.kwargs.get("inplace"):
            return
        if self._takes_out() and isinstance(expected, torch.Tensor | tuple):
            self.compare(f"{entry.name}.out", self._into(call, expected), entry.function, self._eager_into)
        first = call.args[0]
        if entry.inplace and isinstance(first, torch.Tensor) and "inplace" not in call.kwargs:
            eager = getattr(torch.Tensor, f"{entry.name}_", None) or getattr(torch.ops.aten, f"{entry.name}_")
            if first.shape == expected.shape:
                self.compare(f"{entry.name}_", call, entry.inplace, eager)
            elif not isinstance(_attempt(call.copy(self.device), entry.inplace), FerruleError):
                self._fault(f"{entry.name}_", call, "accepts a result that does not fit")

    def other_output(self, call):
        """Some operators convert their result to the dtype of `out=`, and others refuse to."""
        expected = _attempt(call.copy(), self.eager)
        if self._takes_out() and not isinstance(expected, Exception) and not is_skipped(self.entry, call):
            name = next((each for each in self.entry.overloads if each.endswith(".grad_input")), None)
            eager = (lambda *args, out, **kwargs: self.eager(*args, grad_input=out, **kwargs)) if name else self.eager
            if not isinstance(_attempt(self._into(call, expected), eager), Exception):
                self.compare(
                    f"{self.entry.name}.out", self._into(call, expected, torch.float64), self.entry.function, eager
                )

    def edges(self, calls, dtype):
        """On some of these, PyTorch's vectorized loop disagrees with its loop for strided tensors."""
        if self.entry.group not in ELEMENTWISE or not (call := samples.at_the_edges(calls, dtype)):
            return
        if is_skipped(self.entry, call) and dtype not in FLOATS:
            call = call.map(lambda x: x.masked_fill(x == 0, 5))
        if not is_skipped(self.entry, call):
            strided = call.map(lambda x: x.repeat_interleave(2)[::2])
            self.compare(self.entry.name, call, self.entry.function, self.eager, [strided])

    def errors(self):
        for call, kind in samples.error_calls(self.entry, self.device):
            before = call.copy()
            if kind is Exception and not isinstance(_attempt(call.copy(), self.eager), Exception):
                continue  # PyTorch fails this test of its own
            ours = _attempt(call, self.entry.function)
            misspelt = isinstance(ours, TypeError) and kind is TypeError  # Python itself refuses the arguments
            if not isinstance(ours, FerruleError) and not misspelt:
                self._fault(self.entry.name, call, f"gives {ours!r} in place of {kind.__name__}")
            elif not isinstance(ours, kind) and not _is_listed(self.entry, call, ours):
                self._fault(self.entry.name, call, f"raises {ours!r}, which is no {kind.__name__}")
            elif not _same_bits(before, call):
                self._fault(self.entry.name, call, "writes, and then raises")

    def overload(self, name, dtype):
        torch.manual_seed(0)
        eager, function = samples.overload(name), self.entry.overloads[name]
        reference = pinning.pinned(self.entry, _on_any_device(eager))
        outputs = [each for each in eager._schema.arguments if each.is_out]
        for call in samples.from_schema(eager._schema, dtype):
            if outputs:
                call = _with_outputs(call, eager, outputs)
            if call and not is_skipped(self.entry, call):
                self.compare(name + "_" * eager._schema.is_mutable, call, function, reference)

    def gradients(self, call):
        def differentiated(function):
            def run(*args, **kwargs):
                tracked = samples.Call(args, kwargs).map(lambda x: x.requires_grad_() if x.is_floating_point() else x)
                leaves = [x for x in tracked.tensors() if x.requires_grad]
                results = [x for x in _tensors(tracked.map(torch.clone)(function)) if x.requires_grad]
                weights = [torch.arange(x.numel(), device=x.device).view(x.shape).to(x.dtype).cos() for x in results]
                found = torch.autograd.grad(results, leaves, weights, materialize_grads=True) if results else []
                return [each.clone(memory_format=torch.contiguous_format) for each in found]  # autograd adds in place

            return run

        theirs = differentiated(self.eager)
        self.least_tolerance = 1e-8 * (self.entry.name == "digamma")  # PyTorch's trigamma has about nine digits
        if not is_skipped(self.entry, call) and not isinstance(_attempt(call.copy(), theirs), Exception):
            self.compare(f"{self.entry.name}'s gradient", call, differentiated(self.entry.function), theirs)

    def report(self):
        more = [f"and {len(self.faults) - 25} more"] * (len(self.faults) > 25)
        assert not self.faults, "\n".join(["", *self.faults[:25], *more])


def _with_outputs(call, eager, outputs):
    """The plain overload with the same inputs gives their dtypes."""
    packet = eager.overloadpacket
    inputs = [(each.name, str(each.type)) for each in eager._schema.arguments if not each.is_out]
    twins = [getattr(packet, name) for name in packet.overloads()]
    plain = [each for each in twins if [(a.name, str(a.type)) for a in each._schema.arguments] == inputs]
    result = _attempt(call.copy(), plain[0] if plain else packet)
    if isinstance(result, Exception):
        return None
    empty = tree_map_only(torch.Tensor, lambda x: x.new_empty(0), tuple(result) if len(outputs) > 1 else (result,))
    return samples.Call(call.args, call.kwargs | {each.name: out for each, out in zip(outputs, empty, strict=True)})

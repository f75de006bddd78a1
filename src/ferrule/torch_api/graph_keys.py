"""All that AOTAutograd's trace of one of Dynamo's graphs depends on, for a disk cache's key and guards."""

import ast
import inspect
import logging
import re
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ferrule.torch_api.capture import autocast_dtypes, example_of, expression_of, fake_inputs
from ferrule.torch_api.modes import dispatch_mode_count

# The modules whose functions mean the same in every process with this PyTorch.
_OF_BUILT_INS = ("torch", "torch._C", "torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft")
_OF_PYTHON = ("torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch.amp.autocast_mode")
_ATTENTION_FLAGS = ("flash_sdp_enabled", "mem_efficient_sdp_enabled", "math_sdp_enabled", "cudnn_sdp_enabled")


def _name_of(node: Node) -> str | None:
    """None for what the user may have defined or replaced."""
    target: Any = node.target
    if node.op in ("placeholder", "output"):
        return node.op
    if node.op == "call_method":
        target = getattr(torch.Tensor, target, None)
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target) if str(target).startswith(("aten.", "prims.")) else None
    if inspect.isfunction(target):
        home = target.__globals__.get("__name__")
        # The functions that `boolean_dispatch` makes are named after the ones that they choose from.
        is_known = home in _OF_PYTHON or (home == "torch._jit_internal" and target.__module__ in _OF_PYTHON)
    elif inspect.isbuiltin(target):
        is_known = target.__module__ in (*_OF_BUILT_INS, "_operator", "builtins", "math")
    else:
        is_known = inspect.ismethoddescriptor(target) or target is torch.Size
    return f"{getattr(target, '__module__', '')}.{target.__name__}" if is_known else None


def _numbers(value: Any) -> list[Any]:
    return [*value.shape, *value.stride(), value.storage_offset()] if isinstance(value, torch.Tensor) else [value]


def _facts(value: Any) -> list[Any]:
    facts = [str(expression_of(each)) for each in _numbers(value)]
    if isinstance(value, torch.Tensor):
        facts += map(str, (value.dtype, value.device, value.requires_grad, value.is_neg(), value.is_conj()))
    return facts


def _global_state() -> list[Any]:
    from torch._functorch import config

    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    state: list[Any] = [torch.__version__, torch.version.git_version, torch.get_default_dtype()]
    state += [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_cache_enabled()]
    state += [torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda"), *autocast_dtypes()]
    state += [torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()]
    state += [getattr(cuda, name)() for name in (*_ATTENTION_FLAGS, "fp16_bf16_reduction_math_sdp_allowed")]
    state += [torch._C._get_sdp_priority_order(), cudnn.enabled, torch.backends.mkldnn.enabled]
    state += [torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy]
    state += [torch.backends.cpu.get_cpu_capability(), sorted(config.get_config_copy().items())]
    if torch.cuda.is_initialized():
        state += [cudnn.version(), *map(torch.cuda.get_device_name, range(torch.cuda.device_count()))]
        state += [torch.cuda.current_device()]  # what "cuda" stands for
    return state


def describe(module: GraphModule) -> list[Any] | None:
    """Its `repr` is equal for graphs that trace alike, given the guards on sizes. None if that cannot be known."""
    names, inputs = list(map(_name_of, module.graph.nodes)), fake_inputs(module)
    is_watched = dispatch_mode_count() or torch._C._len_torch_function_stack()
    devices = {each.device.type for each in inputs if isinstance(each, torch.Tensor)}
    if None in names or is_watched or not devices <= {"cpu", "cuda"} or torch.compiler.config.force_disable_caches:
        return None
    if any(node.meta.get("custom") for node in module.graph.nodes):  # annotations, which the partitioner reads
        return None
    return [module.code, names, list(map(_facts, inputs)), _global_state()]


def _is_arithmetic(guards: str) -> bool:
    """PyTorch evaluates guards as Python, and stored ones must not be able to run anything else."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    def is_harmless(node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute):
            return bool(re.fullmatch(r"math\.[a-z]\w*|torch\._?sym_\w+", ast.unparse(node)))
        if isinstance(node, ast.Name):
            return node.id in (*SYMPY_INTERP, "L", "abs", "float", "int", "max", "min", "round")
        return not isinstance(node, ast.Lambda | ast.Store)  # which could give a name another meaning

    return all(map(is_harmless, ast.walk(ast.parse(guards, mode="eval"))))


class Sizes:
    """The symbols in a graph's inputs. Make it before tracing, which may replace some."""

    def __init__(self, module: GraphModule) -> None:
        mode: Any = torch._guards.TracingContext.get().fake_mode
        self._environment = mode.shape_env
        numbers = [x for each in fake_inputs(module) for x in _numbers(each) if isinstance(x, torch.SymInt)]
        self._symbols = {x.node.expr: x for x in numbers if x.node.expr.is_Symbol}
        self._are_all = all(x.node.expr.free_symbols <= self._symbols.keys() for x in numbers)

    def guards(self) -> str | None:
        """The guards so far, as Python. None if a size depends on data, or a float is symbolic."""
        environment = self._environment
        if not self._are_all or not all(str(each).startswith("s") for each in environment.var_to_range):
            return None
        own = [each for each in environment.guards if each.expr.free_symbols <= self._symbols.keys()]
        try:
            sizes = list(self._symbols.values())
            return str(environment.produce_guards_expression(sizes, guards=own, ignore_static=False) or True)
        except (AssertionError, KeyError):  # a symbol has been replaced with one that is in no input
            return None

    def meet(self, guards: str) -> bool:
        if not _is_arithmetic(guards):
            raise ValueError("its guards are more than arithmetic")
        return bool(self._environment.evaluate_guards_expression(guards, list(map(example_of, self._symbols.values()))))

    def install(self, guards: str) -> None:
        from torch.fx.experimental.symbolic_shapes import log

        # PyTorch warns when SymPy fails to simplify a remainder, though it then adds the guard as it is.
        log.addFilter(is_error := lambda record: record.levelno >= logging.ERROR)
        try:
            bool(self._environment.evaluate_guards_expression(guards, list(self._symbols.values())))
        finally:
            log.removeFilter(is_error)

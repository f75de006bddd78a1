"""An operator's inputs and outputs, checked when it is decorated."""

import enum
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from ferrule.codegen import inspection
from ferrule.errors import SettingError, suggest
from ferrule.triton_api import JITFunction
from ferrule.triton_api.guards import MISSING

MAX_OPERANDS = 32

# "any" takes a tensor or a number.
Role = Literal["any", "tensor", "number", "constant"]


class Promotion(enum.Enum):
    DEFAULT = enum.auto()
    NO_OPMATH = enum.auto()
    INT_TO_FLOAT = enum.auto()
    ALWAYS_BOOL = enum.auto()
    COMPLEX_TO_FLOAT = enum.auto()
    BOOL_TO_LONG = enum.auto()
    INT_TO_LONG = enum.auto()
    ALWAYS_LONG = enum.auto()
    COMPUTE_TYPE = enum.auto()


@dataclass(frozen=True)
class Input:
    name: str
    role: Role
    number_type: type | None
    default: Any


@dataclass(frozen=True)
class Output:
    index: int  # among the function's return values
    inputs: tuple[int, ...]  # the inputs that decide its dtype
    promotion: Promotion
    assumed: bool = False  # the promotion is the default, and not the user's choice
    conditions: tuple[int, ...] = ()  # inputs used as truth values, which stay bool
    dtype: Any = None  # the result dtype, if the inputs decide only the compute type


@dataclass(frozen=True)
class Limits:
    """The `config` of an operator."""

    max_tile_size: int | None = None
    max_grid_size: int | None = None
    max_num_warps: int | None = None
    prefer_flat: bool = False


@dataclass(frozen=True)
class Schema:
    name: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    returned: int
    limits: Limits
    indexed: bool = False  # whether the function's last parameter gets the element's index, in row-major order
    fp_fusion: bool = True  # whether a multiplication and an addition may become one FMA

    def operand_name(self, position: int) -> str:
        """Outputs follow the inputs."""
        return self.inputs[position].name if position < len(self.inputs) else f"out{position - len(self.inputs)}"


def _is_count(value: Any, least: int) -> bool:
    return type(value) is int and value >= least


def _per_input(option: str, values: Any, count: int) -> Sequence[Any]:
    if values is None:
        return [None] * count
    if not isinstance(values, list | tuple) or len(values) != count:
        raise ValueError(f"{option} must be a list with one entry for each of the {count} inputs, not {values!r}.")
    return values


def declared_input(parameter: Any, declared: inspect.Parameter, is_tensor: Any, number_type: Any) -> Input:
    name = parameter.name
    if declared.kind is not declared.POSITIONAL_OR_KEYWORD:
        raise ValueError(f"{name!r} must be a plain parameter, not {declared.kind.description}.")
    if is_tensor is not None and type(is_tensor) is not bool:
        raise ValueError(f"is_tensor must be True or False for {name!r}, not {is_tensor!r}.")
    if not any(number_type is allowed for allowed in (None, bool, int, float)):
        raise ValueError(f"dtypes must be bool, int, float or None for {name!r}, not {number_type!r}.")
    if is_tensor and (number_type or parameter.is_constexpr):
        other = f"dtypes makes it a {number_type.__name__}" if number_type else "it is a tl.constexpr"
        raise ValueError(f"is_tensor makes {name!r} a tensor, but {other}.")
    role: Role = "tensor" if is_tensor else "any" if is_tensor is None and not number_type else "number"
    default = MISSING if declared.default is declared.empty else declared.default
    return Input(name, "constant" if parameter.is_constexpr else role, number_type, default)


def declared_output(index: int, method: Any, inputs: Sequence[Input]) -> Output:
    if not isinstance(method, list | tuple) or len(method) < 2:
        raise ValueError(f"each of promotion_methods must look like (0, 1, 'DEFAULT'), not {method!r}.")
    *positions, kind = method
    if len(positions) == 1 and isinstance(positions[0], list | tuple) and positions[0]:
        positions = list(positions[0])
    word = str(getattr(kind, "name", kind)).upper()  # PyTorch's enum has the same names
    if word not in Promotion.__members__:
        raise ValueError(f"{kind!r} is not a promotion method. {suggest(word, Promotion.__members__)}")
    for position in positions:
        if not _is_count(position, 0) or position >= len(inputs):
            raise ValueError(
                f"promotion_methods names the input {position!r}, but they run from 0 to {len(inputs) - 1}."
            )
        if inputs[position].role == "constant":
            raise ValueError(f"promotion_methods names {inputs[position].name!r}, but a tl.constexpr has no dtype.")
    return Output(index, tuple(positions), Promotion[word])


def output_count(function: JITFunction, claims: Mapping[str, int]) -> int:
    """The number of outputs. `claims` maps each option to the count that it implies, and all must agree."""
    counts = list(inspection.returned_counts(function))
    if not counts:
        raise ValueError("the function returns nothing. Return the value of each output.")
    known = [*claims.items(), *(("a return statement", count) for count in counts if count is not None)]
    for source, count in known:
        if count != known[0][1]:
            raise ValueError(f"the number of outputs is {known[0][1]} by {known[0][0]}, but {count} by {source}.")
    return known[0][1] if known else 1


def _limits(config: Any) -> Limits:
    if config is None:
        return Limits()
    names = [field.name for field in fields(Limits)]
    if not isinstance(config, Mapping):
        raise ValueError(f"config must be a dict with any of {', '.join(names)}, not {config!r}.")
    for name, value in config.items():
        if name not in names:
            raise ValueError(f"config has no {name!r}. {suggest(str(name), names)}")
        if name == "prefer_flat" and type(value) is not bool:
            raise ValueError(f"config's prefer_flat must be True or False, not {value!r}.")
        if name != "prefer_flat" and value is not None and not _is_count(value, 1):
            raise ValueError(f"config's {name} must be a whole number of at least 1, not {value!r}.")
    return Limits(**config)


def _schema(
    function: JITFunction, num_inputs: Any, is_tensor: Any, dtypes: Any, num_outputs: Any, methods: Any, config: Any
) -> Schema:
    count = len(function.params)
    if num_inputs is not None and (not _is_count(num_inputs, 1) or num_inputs != count):
        raise ValueError(f"num_inputs is {num_inputs!r}, but the function takes {count}.")
    declarations = function.signature.parameters.values()
    per_input = _per_input("is_tensor", is_tensor, count), _per_input("dtypes", dtypes, count)
    inputs = tuple(map(declared_input, function.params, declarations, *per_input))
    variable = tuple(position for position, each in enumerate(inputs) if each.role != "constant")
    if not variable:
        raise ValueError("the function needs an input that is not a tl.constexpr.")
    inspection.require_elementwise(function)

    claims = {}
    if num_outputs is not None:
        if not _is_count(num_outputs, 1):
            raise ValueError(f"num_outputs must be a whole number of at least 1, not {num_outputs!r}.")
        claims["num_outputs"] = num_outputs
    if methods is not None:
        if not isinstance(methods, list | tuple) or not methods:
            raise ValueError(f"promotion_methods must be a list such as [(0, 1, 'DEFAULT')], not {methods!r}.")
        outputs = tuple(declared_output(index, method, inputs) for index, method in enumerate(methods))
        claims["promotion_methods"] = len(methods)
    returned = output_count(function, claims)
    if count + returned > MAX_OPERANDS:
        raise ValueError(f"it has {count + returned} inputs and outputs, and the limit is {MAX_OPERANDS}.")
    if methods is None:
        names = inspection.conditions(function)
        conditions = tuple(position for position in variable if inputs[position].name in names)
        outputs = tuple(Output(index, variable, Promotion.DEFAULT, True, conditions) for index in range(returned))
    return Schema(function.__name__, inputs, outputs, returned, _limits(config))


def make_schema(function: JITFunction, *options: Any) -> Schema:
    """The options are those of `ferrule.pointwise`, from `num_inputs` to `config`."""
    try:
        return _schema(function, *options)
    except ValueError as error:
        raise SettingError(f"{function.__name__}: {error}") from None

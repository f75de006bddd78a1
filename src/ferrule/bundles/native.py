"""A manifest as the structures of cpp/include/ferrule/plan.hpp, with its programs as code for the interpreter."""

import ctypes
import functools
import json
from collections.abc import Iterable
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

from ferrule.bundles.parameters import RUNTIME_INPUTS, Parameter
from ferrule.bundles.programs import Program, blocks_of, operands_of, read_once, size_of
from ferrule.symbolic.expressions import OPERATIONS

ABI = 1
# In the order of `ferrule_type` in runtime.h, and of `Opcode` in interpreter.cpp.
_TYPES = "pointer u1 i8 i16 i32 i64 u8 u16 u32 u64 fp16 bf16 fp32 fp64 descriptor".split()  # noqa: SIM905
_OPCODES = [*OPERATIONS, "require_equal", "require_less", "cases", "first", "reserve", "launch"]
_FORM = ("rank", "may_round", "mapped", "mends", "swizzle", "element_size", "element_type")
_MAX_BOX = 5
_SCRATCH = tuple(f"{use}_scratch_{fact}" for use in ("global", "profile") for fact in ("size", "align"))
_LAUNCH = ("warps", "shared", "cluster", "cooperative", "pdl", *_SCRATCH)


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _numbers(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, c_int64)


Record = _structure(
    binary=c_char_p,
    image=c_char_p,
    **_numbers("size", "crc32", "capability"),
    symbol=c_char_p,
    config=c_char_p,
    **_numbers(*_LAUNCH),
    parameters=POINTER(c_int32),
    parameter_count=c_int64,
)
_Code = _structure(
    words=POINTER(c_int64),
    texts=POINTER(c_char_p),
    constants=POINTER(c_int64),
    **_numbers("constant_count", "inputs", "registers"),
)
_Program = _structure(compiled=c_void_p, **_numbers("launches", "words"), code=POINTER(_Code))
_Signature = _structure(name=c_char_p, type=c_char_p, **_numbers("type_code", "is_tensor", "rank", "is_measured"))
_Function = _structure(name=c_char_p, programs=POINTER(_Program), parameters=POINTER(_Signature), count=c_int64)
_Target = _structure(capability=c_int64, model=c_char_p)
_Bundle = _structure(
    abi=c_int64,
    name=c_char_p,
    targets=POINTER(_Target),
    target_count=c_int64,
    records=POINTER(Record),
    record_count=c_int64,
    functions=POINTER(_Function),
    loaded=c_void_p,
)


def _array(kind: Any, items: Iterable[Any]) -> Any:
    listed = list(items)
    return (kind * len(listed))(*listed)


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def form_fields(parameter: dict[str, Any]) -> list[int]:
    """The fields of a `ferrule_parameter`."""
    box = parameter.get("box", [])
    return [
        _TYPES.index(parameter["type"]),
        *(int(parameter.get(name, 0)) for name in _FORM),
        *box,
        *[0] * (_MAX_BOX - len(box)),
    ]


def _record(record: dict[str, Any], image: bytes) -> Any:
    forms = _array(c_int32, (field for parameter in record["parameters"] for field in form_fields(parameter)))
    numbers = {name: record[name] for name in ("size", "crc32", "capability", *_LAUNCH)}
    texts = {
        "binary": _bytes(record["binary"]),
        "symbol": _bytes(record["symbol"]),
        "config": json.dumps(record["config"]).encode(),
    }
    return Record(image=image, parameters=forms, parameter_count=len(record["parameters"]), **numbers, **texts)


def _with_tests_fused(block: Program, zeros: set[int]) -> Program:
    """Fuses each requirement with its comparison, as [kind, a, b, outcome, why, shown]. They are most of a program."""
    once, zeros = read_once(block), zeros | {each[1] for each in block if each[0] == "constant" and not each[2]}
    tests = {each[1]: each for each in block if each[0] in ("equal", "less") and each[1] in once}
    fused, taken = Program(), set[int]()
    for kind, *fields in block:
        if kind == "require":
            test: list[Any] = ["equal", fields[0], None]  # None stands for zero
            outcome = False
            while test[0] == "equal" and test[1] in tests and (test[2] is None or test[2] in zeros):
                taken.add(test[1])
                test, outcome = [tests[test[1]][0], *tests[test[1]][2:]], not outcome
            kind, fields = f"require_{test[0]}", [*test[1:], outcome, *fields[1:]]
        fused.append([kind, *fields])
    return [each for each in fused if not (each[0] in ("equal", "less") and each[1] in taken)]


def _program(program: Program, input_count: int) -> Any:
    """Encodes a program. Constants get negative registers, counting down from -1, which are filled all at once."""
    texts, constants, registers = dict[str, int](), {0: -1}, [input_count - 1]

    def encode(block: Program, outer: dict[int, int]) -> list[int]:
        code, places = list[int](), dict(outer)
        for statement in _with_tests_fused(block, {each for each in outer if outer[each] == constants[0]}):
            kind, *fields = statement
            if kind == "constant":
                places[fields[0]] = constants.setdefault(fields[1], -1 - len(constants))
                continue
            code.append(_OPCODES.index(kind))
            read = [*fields[:2], fields[4]] if kind.startswith("require") else operands_of(statement)
            operands = [constants[0] if each is None else places.get(each, each) for each in read]
            blocks = [encode(inner, places) for inner in blocks_of(statement)]
            if kind.startswith("require"):
                code += [*operands, fields[2], texts.setdefault(fields[3], len(texts)), fields[4] is not None]
            elif kind == "cases":
                code += [
                    len(blocks),
                    *(word for pair in zip(operands, blocks, strict=True) for word in (pair[0], *pair[1])),
                ]
            elif kind == "first":
                code += [len(blocks), *(word for inner in blocks for word in inner)]
            elif kind == "launch":
                code += [fields[0], len(fields[2]), *operands]
            elif kind == "reserve":
                code += operands
            else:
                code += [fields[0], *operands]
                registers.append(fields[0])
        return [len(code), *code]

    words = _array(c_int64, encode(program, {}))
    pool = _array(c_int64, reversed(constants))
    code = _Code(words, _array(c_char_p, map(_bytes, texts)), pool, len(pool), input_count, max(registers) + 1)
    return _Program(None, *size_of(program), ctypes.pointer(code))


def _signature(parameter: Parameter) -> Any:
    code = functools.reduce(lambda code, letter: (code * 131 + letter) % 2**32, parameter.type.encode(), 0)  # `code_of`
    return _Signature(_bytes(parameter.name), _bytes(parameter.type), code, *parameter[2:])


def _function(function: dict[str, Any]) -> Any:
    parameters = [Parameter(**each) for each in function["parameters"]]
    input_count = RUNTIME_INPUTS + sum(each.input_count for each in parameters)
    programs = _array(_Program, (_program(program, input_count) for program in function["programs"]))
    signatures = _array(_Signature, map(_signature, parameters))
    return _Function(_bytes(function["name"]), programs, signatures, len(parameters))


def bundle_of(name: str, contents: dict[str, Any], images: dict[str, bytes]) -> Any:
    """A `ferrule::Bundle`, which keeps alive all that it points to."""
    targets = _array(_Target, (_Target(int(t["architecture"][3:]), _bytes(t["model"])) for t in contents["targets"]))
    records = _array(Record, (_record(record, images[record["binary"]]) for record in contents["records"]))
    functions = _array(_Function, map(_function, contents["functions"]))
    return _Bundle(ABI, _bytes(name), targets, len(targets), records, len(records), functions, None)

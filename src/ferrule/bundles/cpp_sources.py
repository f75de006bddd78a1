"""A bundle's C++: its headers, its programs as functions, its CMake package, and a copy of the runtime."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ferrule.bundles.native import ABI, form_fields
from ferrule.bundles.parameters import ELEMENTS, NUMBERS, RUNTIME_INPUTS, Parameter
from ferrule.bundles.programs import read_once, size_of

RUNTIME = Path(__file__).parent / "cpp"
_ONLY_FOR_LAZY_HOSTS = ("lazy.hpp", "lazy.cpp", "FerruleConfig.cmake")
_LONGEST_INLINE = 100


def _quoted(text: str) -> str:
    """A string literal, which is also safe inside either kind of comment."""
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in text.encode(errors="replace"))
    return '"' + re.sub(r"(?<=/)\*|\*(?=/)", r"\\052", "".join(plain)) + '"'


def _identifiers(parameters: list[Parameter]) -> list[str]:
    """The parameters' C++ names. Each ends in an underscore, since the program may have a macro such as N."""
    names: list[str] = []
    for parameter in parameters:
        name = re.sub(r"[^A-Za-z0-9]+", "_", parameter.name).strip("_")
        name = name if name[:1].isalpha() else f"argument{name}"
        while f"{name}_" in names:
            name += "2"
        names.append(f"{name}_")
    return names


def _literal(word: int) -> str:
    return "INT64_MIN" if word == -(2**63) else str(word)


def _statements(program: list[Any], outer: dict[int, str], depth: int) -> Iterator[str]:
    names, indent, unnamed = dict(outer), "  " * depth, read_once(program)
    for kind, *fields in program:
        if kind == "constant":
            names[fields[0]] = _literal(fields[1])
        elif kind == "require":
            condition, why, shown = fields
            refusal = f"return plan.refuse({_quoted(why)}{'' if shown is None else f', {names[shown]}'});"
            yield indent + (refusal if names[condition] == "0" else f"if (!{names[condition]}) {refusal}")
        elif kind == "cases":
            for place, (condition, block) in enumerate(fields if fields[-1][1] else fields[:-1]):
                test = "" if names[condition] == "1" and place else f"if ({names[condition]}) "
                yield f"{indent}{'} else ' * bool(place)}{test}{{"
                yield from _statements(block, names, depth + 1)
            yield indent + "}"
        elif kind == "first":
            for place, block in enumerate(fields):
                yield f"{indent}{'}) && ' if place else 'if ('}!plan.attempt([&] {{"
                yield from _statements(block, names, depth + 1)
                yield f"{indent}  return true;"
            yield indent + "})) return false;"
        elif kind == "reserve":
            yield f"{indent}plan.reserve({names[fields[0]]});"
        elif kind == "launch":
            operands = ", ".join(map(names.__getitem__, [*fields[1], *fields[2]]))
            yield f"{indent}plan.launch_with({fields[0]}, {operands});"
        else:
            text = names[fields[0]] = f"plan.{kind}({', '.join(map(names.__getitem__, fields[1:]))})"
            if fields[0] not in unnamed or len(text) > _LONGEST_INLINE:
                names[fields[0]] = f"v{fields[0]}"
                yield f"{indent}const Word v{fields[0]} = {text};"


def _function(described: dict[str, Any]) -> dict[str, Any]:
    parameters = [Parameter(**each) for each in described["parameters"]]
    in_c, in_cpp, passed, words, inputs = [], [], [], [], ["workspace", "multiprocessors"]
    for each, name in zip(parameters, identifiers := _identifiers(parameters), strict=True):
        extents = [f"{field}[{axis}]" for field in ("shape", "strides") for axis in range(each.rank)]
        inputs += [name, *(f"{name}{extent.replace('[', '_').rstrip(']')}" for extent in extents)]
        if each.is_measured:
            in_c.append(f"ferrule_tensor {name}")
            in_cpp.append(f"const ::ferrule::Tensor<{ELEMENTS[each.type]}, {each.rank}>& {name}")
            words += [f"Word({name}.data)", *(f"{name}.{extent}" for extent in extents)]
        else:
            in_c.append(f"{'const void*' if each.is_tensor else NUMBERS[each.type]} {name}")
            in_cpp.append(f"const {ELEMENTS[each.type]}* {name}" if each.is_tensor else in_c[-1])
            words += [f"word_of({name})" if each.type == "float" else f"Word({name})", *["0"] * len(extents)]
        passed.append(f"{name}.view()" if each.is_measured else name)
    return {
        **described,
        "in_c": in_c,
        "in_cpp": in_cpp,
        "passed": passed,
        "inputs": inputs,
        "words": ["0"] * RUNTIME_INPUTS + words,
        "measured": [(each, name) for each, name in zip(parameters, identifiers, strict=True) if each.is_measured],
        "sizes": list(map(size_of, described["programs"])),
        "bodies": ["\n".join(_statements(program, dict(enumerate(inputs)), 1)) for program in described["programs"]],
    }


def files_of(name: str, contents: dict[str, Any]) -> dict[str, bytes]:
    """The contents of a bundle's source files, by path."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"quoted": _quoted, "json": json.dumps, "form_fields": form_fields}
    binaries = list(dict.fromkeys(record["binary"] for record in contents["records"]))
    values = {
        **contents,
        "name": name,
        "abi": ABI,
        "binaries": binaries,
        "functions": list(map(_function, contents["functions"])),
    }
    places = {
        "interface.h": f"include/{name}/{name}.h",
        "interface.hpp": f"include/{name}/{name}.hpp",
        "programs.cpp": "src/programs.cpp",
        "package.cmake": f"{name}Config.cmake",
    }
    files = {place: environment.get_template(f"{kind}.jinja").render(values).encode() for kind, place in places.items()}
    runtime = (path for path in sorted(RUNTIME.rglob("*")) if path.suffix in (".h", ".hpp", ".cpp", ".cmake"))
    return files | {
        str(path.relative_to(RUNTIME)): path.read_bytes() for path in runtime if path.name not in _ONLY_FOR_LAZY_HOSTS
    }

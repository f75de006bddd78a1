"""What users may rely on is listed in public_names.txt. `python -m tests.test_public_names` rewrites it."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import ferrule

PIN = Path(__file__).with_name("public_names.txt")
# Users get instances of these, but never name them.
RETURNED = {
    "ferrule.device(...)": "hardware.properties:Properties",
    "ferrule.dispatch(...)": "backends.dispatcher:Dispatcher",
    "ferrule.enable(...)": "routing.switch:Routing",
    "ferrule.enable(...).summary()[name]": "summary:Counts",
    "ferrule.export(...)": "bundles.exporting:Exported",
    "ferrule.load_bundle(...)": "bundles.loading:Bundle",
    "ferrule.patch()": "kernel.patching:Patch",
    "ferrule.pointwise(...)": "codegen.pointwise:Pointwise",
    "ferrule.reduction(...)": "codegen.reduction:Reduction",
    "ferrule.scan(...)": "codegen.reduction:Scan",
    "ferrule.settings()": "settings:Settings",
    "ferrule.warm(...)": "workloads.warming:Warmed",
    "ferrule.compat.backend_requirement(...)": "compat.requirements:_Required",
    "explain(...)": "backends.dispatcher:Explanation",
    "search": "tune.search:Search",
}


def is_ours(thing):
    return thing.__module__.startswith("ferrule")


def signature_of(function, *, method=False):
    """Without annotations, whose spelling changes with Python and torch."""
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    if method and bare and bare[0].name == "self":
        del bare[0]
    return re.sub(r"<object object at \w+>", "...", str(inspect.Signature(bare)))


def attributes_of(cls):
    """Those of the class, its fields, and what its methods assign."""
    uses = [node for node in ast.walk(ast.parse(inspect.getsource(cls))) if isinstance(node, ast.Attribute)]
    assigned = [use.attr for use in uses if isinstance(use.ctx, ast.Store) and ast.unparse(use.value) == "self"]
    return {*vars(cls), *inspect.get_annotations(cls), *assigned}


def members_of(label, cls):
    names = {name for base in cls.__mro__ if is_ours(base) for name in attributes_of(base) if not name.startswith("_")}
    for name in sorted(names):
        member = getattr(cls, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        yield f"{label}.{name}{signature_of(member, method=True) if is_method else ''}"


def lines_of(label, thing):
    if not inspect.isclass(thing):
        yield label + signature_of(getattr(thing, "fn", thing))  # a jit function's own call takes anything
    elif not is_ours(thing):
        yield f"{label} is {thing.__module__.partition('.')[0]}'s"
    elif issubclass(thing, Exception):
        yield f"{label}: {', '.join(base.__name__ for base in thing.__bases__)}"
    else:
        yield label + signature_of(thing.__init__ if inspect.isfunction(thing.__init__) else thing, method=True)
        yield from members_of(label, thing)


def listing():
    lines = []
    stand_in = ferrule.compat.flashinfer
    for module in [ferrule, *(getattr(ferrule, name) for name in ferrule._MODULES), stand_in, *stand_in._MODULES]:
        for name in sorted(module.__all__):
            lines += lines_of(f"{module.__name__}.{name}", getattr(module, name))
        lines.append("")
    for label, path in RETURNED.items():
        lines += members_of(label, pkgutil.resolve_name(f"ferrule.{path}"))
    return lines


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert listing() == PIN.read_text().splitlines(), "If the change is meant: python -m tests.test_public_names"


if __name__ == "__main__":
    PIN.write_text("\n".join(listing()) + "\n")

"""Groups regions that do not depend on each other, so that their kernels can share a launch if they are small."""

from collections.abc import Iterator, Sequence

from ferrule.fusion.graph import Node, Region
from ferrule.fusion.region_specs import RegionSpec, spec_of

MOST_MEMBERS = 8


def _writes(step: Node | Region) -> bool:
    """Whether it may change a tensor that a held region has yet to read."""
    return any(node.kind in ("torch", "write") for node in (step.nodes if isinstance(step, Region) else [step]))


def _is_member(region: Region) -> bool:
    """Whether it is one elementwise kernel or one reduction. Each call's sizes decide if it is small enough."""
    spec = spec_of(region)
    is_one_kernel = len(spec.in_turn) == 1 and spec.in_turn[0].kind != "lookup" and not (spec.at_once or spec.matmul)
    return is_one_kernel and not _writes(region)


def grouped(steps: Sequence[Node | Region]) -> Iterator[Node | list[Region]]:
    """The steps, with each member and its views held back until a step needs one of the held results."""
    members, views, held = list[Region](), list[Node](), set[Node]()
    for step in steps:
        needs_held = not held.isdisjoint(step.inputs if isinstance(step, Region) else step.inputs())
        if isinstance(step, Node) and step.kind == "free" and needs_held:
            views.append(step)
            held.add(step)
            continue
        if members and (needs_held or _writes(step) or len(members) == MOST_MEMBERS):
            yield members
            yield from views
            members, views, held = [], [], set()
        if isinstance(step, Node):
            yield step
        elif _is_member(step) and len({each.outputs[0].tensor.device for each in (*members, step)}) == 1:
            members.append(step)
            held.update(step.outputs)
        else:
            yield [step]
    if members:
        yield members
        yield from views


def spec_of_group(regions: Sequence[Region]) -> RegionSpec:
    """It takes each region's inputs in turn, and gives each one's outputs."""
    specs = list(map(spec_of, regions))
    if len(specs) == 1:
        return specs[0]
    inputs = sum(spec.inputs for spec in specs)
    kernels, outputs, read, written = [], [], 0, inputs
    for spec in specs:
        [kernel] = spec.in_turn
        kernels.append(kernel._replace(reads=tuple(read + at for at in kernel.reads)))
        outputs += [written + at - spec.inputs for at in spec.outputs]
        read, written = read + spec.inputs, written + len(kernel.writes)
    return RegionSpec(inputs, tuple(kernels), tuple(outputs), None, None, is_combo=True)

"""From examples to a manifest and its binaries, for some devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ferrule.bundles import lowering
from ferrule.bundles.functions import Function
from ferrule.bundles.tracing.statements import Block
from ferrule.bundles.tracing.tracer import Tracer
from ferrule.hardware.runtime import target_name


class Traced(NamedTuple):
    tracer: Tracer
    blocks: list[Block]  # one for each function


class Built(NamedTuple):
    contents: dict[str, Any]  # a manifest's targets, records and functions
    images: dict[str, bytes]  # by file


def trace(functions: list[Function], tracer: Tracer) -> Traced:
    """Traces each function, and starts its compiles."""
    blocks = []
    for function in functions:
        blocks.append(function.trace(tracer))
        tracer.start_compiles()
    return Traced(tracer, blocks)


def build(functions: list[Function], traced: list[Traced], progress: Callable[[int, int], None] | None = None) -> Built:
    binaries = [binary for each in traced for binary in each.tracer.wanted]
    for done, binary in enumerate(binaries, 1):
        binary.finish()
        if progress:
            progress(done, len(binaries))
    lowered, described = lowering.Lowering(), []
    for place, function in enumerate(functions):
        blocks = [each.blocks[place] for each in traced]
        for each, block in zip(traced, blocks, strict=True):
            function.check(block, each.tracer)
        parameters = lowering.measured(function.parameters, blocks)
        described.append(
            {
                "name": function.name,
                "parameters": [parameter._asdict() for parameter in parameters],
                "limits": list(dict.fromkeys(limit for block in blocks for limit in lowering.limits(block))),
                "programs": [lowered.program(function, parameters, block) for block in blocks],
            }
        )
    targets = [{"architecture": target_name(each.tracer.target), "model": each.tracer.model} for each in traced]
    return Built({"targets": targets, "records": lowered.records, "functions": described}, lowered.images)

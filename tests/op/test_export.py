"""The contract of every operator in a bundle for C++."""

import pytest
import torch

import ferrule
from ferrule.bundles import examples
from ferrule.bundles.functions import Function
from ferrule.bundles.tracing.tracer import Tracer
from ferrule.errors import ExportError
from ferrule.hardware.runtime import parse_target
from ferrule.ops.table import TABLE
from tests.bundles import pretending
from tests.bundles.conftest import bundled, standin  # noqa: F401
from tests.bundles.replaying import Replayer
from tests.ops.harness import ELEMENTWISE
from tests.ops.rows import NAMES as ROWS
from tests.ops.selection import some

from .cases import OTHERS
from .forms import ALL, self_contained, tensors_in

# By the names that their errors give.
REFUSED = {
    "flip": "flip",
    "linear_cross_entropy": "linear_cross_entropy",
    "paged": "attention.paged",
    "single decode": "single_decode_with_kv_cache",
}
ALIKE = [name for name in TABLE if (TABLE[name].group in ELEMENTWISE or "_foreach" in name) and name not in REFUSED]
PLANNED = {*ALL} - {*ALIKE} | {*some(ALIKE, 15, "planned")}
# These must export. Any other may be refused.
PROMISED = [*(name for name in OTHERS if name not in REFUSED), *ALIKE, *ROWS]


def exports(name):
    function, arguments = self_contained(name)
    return {"call": ferrule.Example(lambda *arguments: function(*arguments), *arguments)}


@pytest.mark.parametrize("name", ALL)
def test_it_is_traced_for_any_sizes_or_refused_by_name(name):
    """All of an export but the compiles. Of the operators that share one planner, a seeded share is planned."""
    tracer = Tracer(parse_target("sm_90"), "sm_90", is_ahead=True)
    try:
        function = Function("call", examples.by_name(exports(name))["call"], tracer)
        if name in PLANNED:
            function.trace(tracer)
    except ExportError as error:
        assert name not in PROMISED and REFUSED.get(name, name) in str(error), error
    else:
        assert bool(tracer.wanted) == (name in PLANNED) and name not in REFUSED


@pytest.mark.parametrize("name", some([name for name in PROMISED if name in TABLE], 4, "bundle"))
def test_the_bundle_gives_pythons_values(name, standin, bundled, monkeypatch):  # noqa: F811
    function, arguments = self_contained(name)
    replayer, bundle = Replayer(monkeypatch), bundled(exports(name))
    written = [each.clone() for each in arguments]
    new = [x for x in tensors_in(function(*written)) if not any(x is each for each in written)]
    given = [*arguments, *(torch.full(each.shape, 77).to(each.dtype) for each in new)]
    bundle.call(*map(standin.to_gpu, given))
    for launch in standin.take():
        replayer.run(launch, [*given, *pretending._kept[-3:]])
    torch.testing.assert_close(given, [*written, *new], rtol=1e-4, atol=1e-4, equal_nan=True)

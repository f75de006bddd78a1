"""The contract of every operator in a bundle for C++."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import ferrule
from ferrule.bundles import examples
from ferrule.bundles.functions import Function
from ferrule.bundles.tracing.tracer import Tracer
from ferrule.hardware.runtime import parse_target
from ferrule.op.random_keys import drawing_from
from ferrule.ops.table import TABLE
from tests.bundles import pretending
from tests.bundles.cases import flat
from tests.bundles.conftest import bundled, standin  # noqa: F401
from tests.bundles.replaying import Replayer
from tests.ops.harness import ELEMENTWISE
from tests.ops.selection import WHOLE, some

from .cases import int4_layer
from .forms import ALL, self_contained, tensors_in

ALIKE = [name for name in TABLE if (TABLE[name].group in ELEMENTWISE or "_foreach" in name) and name != "flip"]
PLANNED = {*ALL} - {*ALIKE} | {*some(ALIKE, 15, "planned")}


def exports(name):
    function, arguments = self_contained(name)
    return {"call": ferrule.Example(lambda *arguments: function(*arguments), *arguments)}


@pytest.mark.parametrize("name", ALL)
def test_it_is_traced_for_any_sizes(name):
    """All of an export but the compiles. Of the operators that share one planner, a seeded share is planned."""
    tracer = Tracer(parse_target("sm_90"), "sm_90", is_ahead=True)
    function = Function("call", examples.by_name(exports(name))["call"], tracer)
    if name in PLANNED:
        function.trace(tracer)
        assert tracer.wanted


@pytest.mark.parametrize("name", ALL if WHOLE else some(TABLE, 4, "bundle"))  # some others need 100 binaries
def test_the_bundle_gives_pythons_values(name, standin, bundled, monkeypatch):  # noqa: F811
    function, arguments = self_contained(name)
    monkeypatch.setattr("ferrule.gemm.backend_choice.HOPPER", "sm_100")  # a descriptor's bytes cannot be read back
    replayer, bundle = Replayer(monkeypatch), bundled(exports(name))
    state = [torch.tensor([5, 3])] if "random_state" in str(bundled.last.functions[0]) else []
    written = tree_map_only(torch.Tensor, torch.clone, [*arguments, *state])
    with drawing_from(lambda: written[-1]):
        results = tensors_in(function(*written[: len(arguments)]))
    new = [x for x in results if not any(x is each for each in written)]
    given = [*flat(arguments), *state, *(torch.full(each.shape, 77).to(each.dtype) for each in new)]
    bundle.call(*map(standin.to_gpu, given))
    for launch in standin.take():
        replayer.run(launch, [*given, *pretending._kept[-3:]])
    for found, wanted in zip(given, [*flat(written), *new], strict=True):
        torch.testing.assert_close(found.double(), wanted.double(), rtol=1e-3, atol=1e-4, equal_nan=True)


def _block_fp8_layer():
    tensors = {"weight": torch.ones(128, 128).to(torch.float8_e4m3fn), "weight_scale_inv": torch.ones(1, 1)}
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    return ferrule.quant.Linear.from_checkpoint(tensors, config)


@pytest.mark.parametrize("make", [int4_layer, _block_fp8_layer])
def test_a_low_bit_layer_is_refused_by_name(make):
    example = ferrule.Example(make(), torch.ones(4, 128, dtype=torch.bfloat16))
    tracer = Tracer(parse_target("sm_90"), "sm_90", is_ahead=True)
    with pytest.raises(ferrule.errors.ExportError, match=r"calls a quant\.Linear"):
        Function("call", examples.by_name({"call": example})["call"], tracer).trace(tracer)

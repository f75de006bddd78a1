"""A tensor's flags are read from its dispatch keys, or through its methods where those cannot be found."""

import pytest
import torch

from ferrule.launch import tensors
from ferrule.launch.layers import native
from ferrule.op.plan_cache import PlanCache


def test_the_dispatch_keys_are_found():
    assert tensors.accessors(torch.Tensor).keys_offset


@pytest.mark.parametrize("found", [True, False])
def test_negated_and_inference_tensors_have_keys_of_their_own(monkeypatch, found):
    class Unseen(torch.Tensor):
        """The extension asks about each class once."""

    class Keys(PlanCache):
        def resolve(self, key, *operands):
            return key

    def key(tensor):
        return native.run_lists(Keys(["out"], {}, b"\0", [None], 0), ((tensor,),), 1, False, True)

    if not found:
        blind = tensors.accessors(Unseen)._replace(keys_offset=0)
        monkeypatch.setattr(tensors, "accessors", lambda cls: blind)
    plain, other = (torch.ones(3).as_subclass(Unseen) for _ in range(2))
    with torch.inference_mode():
        frozen = torch.ones(3).as_subclass(Unseen)
    assert key(plain) == key(other)
    assert len({key(plain), key(torch._neg_view(plain)), key(frozen)}) == 3

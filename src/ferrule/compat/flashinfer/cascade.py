"""`flashinfer.cascade`."""

from ferrule.attention import merge_state, merge_state_in_place, merge_states
from ferrule.compat.flashinfer.missing import missing_names

__all__ = ["merge_state", "merge_state_in_place", "merge_states"]
__getattr__ = missing_names(__name__)

"""`flashinfer.page`."""

from ferrule.attention import (
    append_paged_kv_cache,
    append_paged_mla_kv_cache,
    get_batch_indices_positions,
    get_seq_lens,
)
from ferrule.compat.flashinfer.missing import missing_names

__all__ = ["append_paged_kv_cache", "append_paged_mla_kv_cache", "get_batch_indices_positions", "get_seq_lens"]
__getattr__ = missing_names(__name__)

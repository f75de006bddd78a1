"""Attention over paged and ragged KV caches, with FlashInfer's names. docs/attention.md is the guide."""

from ferrule.attention.appending import append_paged_kv_cache, append_paged_mla_kv_cache
from ferrule.attention.block_tables import paged
from ferrule.attention.custom_variant import CustomVariant
from ferrule.attention.decode import BatchDecodeWithPagedKVCacheWrapper
from ferrule.attention.index_vectors import (
    get_batch_indices_positions,
    get_indptr,
    get_seq_lens,
    packbits,
    segment_packbits,
)
from ferrule.attention.latent import BatchMLAPagedAttentionWrapper, MLAPlanMetadata
from ferrule.attention.merge_ops import merge_state, merge_state_in_place, merge_states
from ferrule.attention.positions import get_alibi_slopes
from ferrule.attention.prefill import BatchPrefillWithPagedKVCacheWrapper, BatchPrefillWithRaggedKVCacheWrapper
from ferrule.attention.rope import (
    apply_rope,
    apply_rope_inplace,
    apply_rope_pos_ids,
    apply_rope_pos_ids_inplace,
    apply_rope_with_cos_sin_cache,
    apply_rope_with_cos_sin_cache_inplace,
)
from ferrule.attention.rope_append import rope_and_append
from ferrule.attention.rope_scaling import rope_cos_sin_cache
from ferrule.attention.single import single_decode_with_kv_cache, single_prefill_with_kv_cache

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchMLAPagedAttentionWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "CustomVariant",
    "MLAPlanMetadata",
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "get_alibi_slopes",
    "get_batch_indices_positions",
    "get_indptr",
    "get_seq_lens",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "packbits",
    "paged",
    "rope_and_append",
    "rope_cos_sin_cache",
    "segment_packbits",
    "single_decode_with_kv_cache",
    "single_prefill_with_kv_cache",
]

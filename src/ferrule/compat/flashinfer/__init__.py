"""FlashInfer's modules, names and signatures, on ferrule's kernels. docs/flashinfer.md is the guide."""

import sys

from ferrule.compat.flashinfer import (
    activation,
    cascade,
    decode,
    mla,
    norm,
    page,
    prefill,
    quantization,
    rope,
    sampling,
    utils,
)
from ferrule.compat.flashinfer.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from ferrule.compat.flashinfer.cascade import merge_state, merge_state_in_place, merge_states
from ferrule.compat.flashinfer.decode import (
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
    fast_decode_plan,
    single_decode_with_kv_cache,
)
from ferrule.compat.flashinfer.missing import missing_names
from ferrule.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper
from ferrule.compat.flashinfer.norm import fused_add_rmsnorm, gemma_fused_add_rmsnorm, gemma_rmsnorm, layernorm, rmsnorm
from ferrule.compat.flashinfer.page import (
    append_paged_kv_cache,
    append_paged_mla_kv_cache,
    get_batch_indices_positions,
    get_seq_lens,
)
from ferrule.compat.flashinfer.prefill import (
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
)
from ferrule.compat.flashinfer.quantization import packbits, segment_packbits
from ferrule.compat.flashinfer.rope import (
    apply_llama31_rope,
    apply_llama31_rope_inplace,
    apply_llama31_rope_pos_ids,
    apply_llama31_rope_pos_ids_inplace,
    apply_rope,
    apply_rope_inplace,
    apply_rope_pos_ids,
    apply_rope_pos_ids_inplace,
    apply_rope_with_cos_sin_cache,
    apply_rope_with_cos_sin_cache_inplace,
)
from ferrule.compat.flashinfer.sampling import (
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    softmax,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_sampling_from_probs,
)
from ferrule.compat.flashinfer.utils import next_positive_power_of_2
from ferrule.errors import SettingError

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchMLAPagedAttentionWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "fast_decode_plan",
    "fused_add_rmsnorm",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "get_batch_indices_positions",
    "get_seq_lens",
    "install",
    "layernorm",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "min_p_sampling_from_probs",
    "next_positive_power_of_2",
    "packbits",
    "rmsnorm",
    "sampling_from_logits",
    "sampling_from_probs",
    "segment_packbits",
    "silu_and_mul",
    "single_decode_with_kv_cache",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "softmax",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_sampling_from_probs",
]
__version__ = "0.7.8+ferrule"  # the release whose signatures these are
__getattr__ = missing_names(__name__)

_MODULES = activation, cascade, decode, mla, norm, page, prefill, quantization, rope, sampling, utils


def install() -> None:
    """Makes `import flashinfer` give this package, for the rest of the process. Call it before the engine's imports."""
    package = sys.modules[__name__]
    if sys.modules.setdefault("flashinfer", package) is not package:
        raise SettingError("FlashInfer itself has been imported already. Call install() before anything imports it.")
    sys.modules.update({module.__name__.removeprefix("ferrule.compat."): module for module in _MODULES})

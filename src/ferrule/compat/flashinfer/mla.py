"""`flashinfer.mla`."""

from torch import Tensor

from ferrule import attention
from ferrule.attention import MLAPlanMetadata
from ferrule.compat.flashinfer.missing import missing_names
from ferrule.compat.flashinfer.wrappers import EngineFacing, engine_plan, graph_buffer

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata"]
__getattr__ = missing_names(__name__)

_PLAN_ORDER = (
    "qo_indptr kv_indptr kv_indices kv_len_arr num_heads head_dim_ckv head_dim_kpe page_size causal sm_scale "
    "q_data_type kv_data_type"
)


class BatchMLAPagedAttentionWrapper(EngineFacing, attention.BatchMLAPagedAttentionWrapper):
    plan = engine_plan(attention.BatchMLAPagedAttentionWrapper.plan, _PLAN_ORDER, "kv_indices")
    _qo_indptr_buf, _kv_indptr_buf = graph_buffer("qo_indptr"), graph_buffer("kv_indptr")
    _kv_indices_buf, _kv_len_arr_buf = graph_buffer("indices"), graph_buffer("lengths")
    _cached_module = property(lambda self: self._module(self._plan_from_buffers))

    def _plan_from_buffers(
        self, qo_indptr: Tensor, kv_indptr: Tensor, kv_len_arr: Tensor, num_heads: int, head_dim_ckv: int, causal: bool
    ) -> None:
        batch = {"qo_indptr": qo_indptr, "kv_indptr": kv_indptr, "kv_len_arr": kv_len_arr, "metadata": None}
        options = {"num_heads": num_heads, "head_dim_ckv": head_dim_ckv, "causal": causal}
        # Not `self.plan`, which the engine has replaced with the caller.
        type(self).plan(self, **self._planning | batch | options | {"kv_indices": self._kv_indices_buf})

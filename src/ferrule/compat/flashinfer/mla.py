"""`flashinfer.mla`."""

from ferrule.attention import BatchMLAPagedAttentionWrapper, MLAPlanMetadata
from ferrule.compat.flashinfer.missing import missing_names

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata"]
__getattr__ = missing_names(__name__)

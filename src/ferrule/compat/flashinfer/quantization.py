"""`flashinfer.quantization`."""

from ferrule.attention import packbits, segment_packbits
from ferrule.compat.flashinfer.missing import missing_names

__all__ = ["packbits", "segment_packbits"]
__getattr__ = missing_names(__name__)

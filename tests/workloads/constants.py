import triton.language as tl

BIAS = tl.constexpr(0.5)

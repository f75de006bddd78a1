"""What `ferrule.enable()` routes when it is not told. The suite `models` measures each operator against PyTorch's.

Each is no slower on the GPU in any layout measured, and much faster in one that models often use. The others that were
measured gain only on rare layouts, which does not pay for the host time that routing adds to every call.
"""

DEFAULT = [
    # With a broadcast operand.
    *("add", "sub", "mul", "div", "maximum", "lerp", "addcmul", "gt", "where"),
    # On one half of a tensor, as in rotary embeddings and gated layers.
    *("neg", "silu", "gelu"),
    # In every layout.
    *("_to_copy", "masked_fill", "sum", "mean", "amax", "argmax", "cumsum", "softmax", "layer_norm"),
]

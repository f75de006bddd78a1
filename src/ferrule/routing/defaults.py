"""The operators that `ferrule.enable()` routes by default. The suite `models` measures each against PyTorch's.

Each is no slower on the GPU in any layout measured, and much faster in one that models often use. The others that were
measured gain only on rare layouts, which does not pay for the host time that routing adds to every call. That includes
activations, whose operands are mostly dense, and `_to_copy`: widening a large tensor gains, but autocast makes many
small casts, and every copy between devices would have to fall back.
"""

DEFAULT = [
    # With a broadcast operand.
    *("add", "sub", "mul", "div", "maximum", "lerp", "addcmul", "gt", "where"),
    # On one half of a tensor, as in rotary embeddings.
    "neg",
    # In every layout.
    *("masked_fill", "sum", "mean", "amax", "argmax", "cumsum", "softmax", "layer_norm"),
    # In every case of the suite `reductions`.
    *("index_add", "index_put", "pad", "topk"),
]

"""The attention kernel for Hopper, in Gluon, Triton's dialect with explicit layouts and asynchrony.

Four warps only copy: they gather pages into a ring of buffers in shared memory. Two groups of four compute, each at its
own pace, so that one's softmax runs beside the other's products. A block of the grid takes several programs in turn.
"""

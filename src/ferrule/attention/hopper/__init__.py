"""The attention kernel for Hopper, in Gluon, Triton's dialect with explicit layouts and asynchrony.

It is warp-specialized. A producer warpgroup copies pages into a pipeline of shared-memory buffers. Two consumer
warpgroups play ping-pong: one's softmax overlaps the other's MMAs. Each persistent CTA runs many programs.
"""

"""Gluon's host-side TMA descriptor, in a form that launches natively."""

from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


class Descriptor(TensorDescriptor):
    """Its layout follows from its dtype, so the native launcher can key it as it does a plain descriptor."""

    has_implied_layout = True

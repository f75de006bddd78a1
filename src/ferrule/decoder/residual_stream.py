"""The hidden states of one pass, and the layers that read them and add to them."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ferrule.decoder.parts import Attention, Experts, Layer, Linear, Norm
from ferrule.decoder.projections import Projector
from ferrule.decoder.stream_kernels import add_and_norm
from ferrule.experts.layer import moe
from ferrule.experts.router import moe_route
from ferrule.gemm.backend_choice import ONE_BINARY
from ferrule.symbolic.proxies import SymbolicTensor

# Takes a layer's attention, its index, the projected q, k and v, and the cosines and sines.
Attend = Callable[[Attention, int, list[Tensor], Tensor], Tensor]


class ResidualStream:
    """An update that no matmul could add in its epilogue is left for the next norm's kernel to add."""

    def __init__(self, hidden: Tensor, is_prefill: bool = False) -> None:
        self._hidden, self._multiply = hidden, Projector(hidden, is_prefill)
        self._update: Tensor | None = None
        self._update_norm: Norm | None = None

    def _normed(self, norm: Norm) -> Tensor:
        normed = add_and_norm(self._hidden, norm, self._update, self._update_norm)
        self._update = self._update_norm = None
        return normed

    def project(self, norm: Norm, linears: Sequence[Linear], activation: str | None = None) -> list[Tensor]:
        if self._update is None and self._multiply.takes_norm(self._hidden, norm, linears):
            return self._multiply(self._hidden, linears, norm=norm, activation=activation)
        return self._multiply(self._normed(norm), linears, activation=activation)

    def _add(self, x: Tensor, linear: Linear, norm: Norm | None) -> None:
        if (splits := self._multiply.in_splits(x, linear)) is not None:
            self._update, self._update_norm = splits, norm
        elif norm is None and self._multiply.takes_residual():
            [self._hidden] = self._multiply(x, [linear], residual=self._hidden)
        else:
            [self._update], self._update_norm = self._multiply(x, [linear]), norm

    def _experts(self, x: Tensor, part: Experts) -> Tensor:
        [logits] = self._multiply(x, [part.router])
        ids, weights = moe_route(logits, part.top_k, renormalize=part.renormalize)
        if isinstance(x, SymbolicTensor):  # a rehearsal, in which no race can run
            return x
        options = {
            "activation": part.activation,
            "interleaved": part.interleaved,
            "backend": ONE_BINARY if self._multiply.is_prefill else "auto",
        }
        biases = {"gate_up_bias": part.gate_up_bias, "down_bias": part.down_bias}
        return moe(x, part.gate_up, part.down, ids, weights, **options, **biases)  # type: ignore[arg-type]

    def run(self, layers: Sequence[Layer], cos_sin: Sequence[Tensor], attend: Attend) -> None:
        for index, layer in enumerate(layers):
            part, mlp = layer.attention, layer.mlp
            attended = attend(part, index, self.project(layer.attention_norm, part.qkv), cos_sin[part.rope])
            self._add(attended, part.out, layer.attention_out_norm)
            if isinstance(mlp, Experts):
                self._update = self._experts(self._normed(layer.mlp_norm), mlp)
            else:
                self._add(self.project(layer.mlp_norm, mlp.gate_up, mlp.activation)[0], mlp.down, layer.mlp_out_norm)

    def rows(self, indices: Tensor, norm: Norm) -> Tensor:
        """These tokens' final hidden states. The kernel that adds the last update needs a norm, which is unused."""
        if self._update is not None:
            self._normed(norm)
        return self._hidden[indices]

"""`model.ferrule`: what was changed on one model, and the counts of its calls."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import GradientCheckpointingLayer
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from ferrule.locks import Lock
from ferrule.models import overrides
from ferrule.models.fused_layers import WRAPPED, FusedLayer
from ferrule.models.generate_method import Generator
from ferrule.models.logits import Projection
from ferrule.models.thread_state import Call, thread
from ferrule.op.torch_states import is_plain_call
from ferrule.quant.reference import runs_on_torch
from ferrule.summary import Counts, Summary
from ferrule.torch_api.modules import forward_hooks, has_other_hooks, is_sharded

NO_LAYERS = "layers: the model has no GradientCheckpointingLayer"
NO_HEAD = "loss: the model has no language-model head"
FOREIGN_LOSS = "loss: the loss function is not one of transformers'"
FOREIGN_HEAD = "loss: the head is wrapped, quantized or sharded, or a mode or transform is active"
HOOKED_HEAD = "loss: the head has a hook"
NO_GAIN = "loss: on the CPU, with logits that are small, read or without gradients"
UNKNOWN_LOSS = "loss: the model's code needs the logits"

# On the CPU, chunks pay only where the logits are far larger than the caches.
_FEWEST_CPU_TOKENS, _FEWEST_CPU_LOGITS = 1024, 1 << 24


def _loss_refusal(model: Any, head: Any) -> str | None:
    if head is None:
        return NO_HEAD
    # The property `loss_function` warns about a model without a `loss_type`, which may never use it.
    loss = vars(model).get("_loss_function") or LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)
    if not getattr(loss, "__module__", "").startswith("transformers.loss."):
        return FOREIGN_LOSS
    if type(head) is not nn.Linear or overrides.has_foreign_forward(head) or is_sharded(head):
        return FOREIGN_HEAD
    return HOOKED_HEAD if forward_hooks(head) or has_other_hooks(head) else None


class Acceleration:
    def __init__(self, model: Any) -> None:
        self._model, self.is_active = model, True
        self._lock, self._counts = Lock(), {"forward": Counts(), "generate": Counts()}
        self._changed: list[nn.Module] = []
        self._were_logits_read = False
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        self._labels_at = names.index("labels") if "labels" in names else len(names)

        layers = overrides.outermost(model, GradientCheckpointingLayer)
        # A layer with a forward of ours belongs to an inner model, which was accelerated by itself.
        free = [each for each in layers if not overrides.has_ours(each, "forward")]
        self._layers = [FusedLayer(each) for each in free if not overrides.has_foreign_forward(each)]
        self._reasons = {WRAPPED} if len(self._layers) < len(free) else set() if layers else {NO_LAYERS}
        overrides.set_method(model, "forward", self._forward)
        self._generator = Generator(model)
        if hasattr(type(model), "generate"):
            overrides.set_method(model, "generate", self._generate)
        self.show_on(model)

    def undo(self) -> None:
        """Puts the model back as it was. `model.ferrule` goes too."""
        if self.is_active:
            self.is_active = False
            self._generator.clear()
            for layer in self._layers:
                layer.undo()
            for module in self._changed:
                overrides.remove_all(module)

    def summary(self) -> Summary:
        """A forward counts as routed if any part ran on ferrule, and once under each reason why another did not."""
        with self._lock:
            return Summary(self._counts)

    def show_on(self, module: nn.Module) -> None:
        if vars(module).get("ferrule") is not self:
            overrides.set_attribute(module, "ferrule", self)
            self._changed.append(module)

    def _count(self, name: str, counts: Counts) -> None:
        with self._lock:
            self._counts[name] += counts

    def _generate(self, eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if thread.is_generating or not self.is_active:
            return eager(*args, **kwargs)
        thread.is_generating = True
        try:
            return self._generator.generate(eager, self._note_generation, args, kwargs)
        finally:
            thread.is_generating = False

    def _note_generation(self, reason: str | None) -> None:
        self._count("generate", Counts(1) if reason is None else Counts(0, {reason: 1}))

    def _forward(self, eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if thread.is_generating or not self.is_active:
            return eager(*args, **kwargs)
        call, outer = Call(reasons=set(self._reasons)), thread.call
        if (args[self._labels_at] if self._labels_at < len(args) else kwargs.get("labels")) is not None:
            self._defer_logits(call)
        thread.call = call
        try:
            result = eager(*args, **kwargs)
        finally:
            thread.call = outer
            for projection in call.logits:
                projection.is_open = False
        has_loss = any(each.has_loss for each in call.logits)
        if call.head is not None and (not has_loss or any(each.is_read for each in call.logits)):
            call.reasons.add(UNKNOWN_LOSS)
        self._count("forward", Counts(int(call.routed or has_loss), dict.fromkeys(call.reasons, 1)))
        return result

    def _defer_logits(self, call: Call) -> None:
        """The head is looked up in each call, since resizing the vocabulary or adding an adapter replaces it."""
        head = self._model.get_output_embeddings()
        if reason := _loss_refusal(self._model, head):
            call.reasons.add(reason)
            return
        call.head = head
        if not overrides.has_ours(head, "forward"):
            overrides.set_method(head, "forward", self._project)
            self._changed.append(head)

    def _project(self, eager: Any, /, input: Tensor) -> Any:
        if (call := thread.call) is None or call.head is not eager.__self__:
            return eager(input)
        weight, bias = call.head.weight, call.head.bias
        if reason := self._operand_refusal(input, weight, bias):
            call.head = None
            call.reasons.add(reason)
            return eager(input)
        call.logits.append(Projection(input, weight, bias, self._note_read))
        return call.logits[-1].logits()

    def _operand_refusal(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
        operands = [each for each in (hidden, weight, bias) if each is not None]
        if not is_plain_call(operands) or not all(x.is_floating_point() and x.element_size() > 1 for x in operands):
            return FOREIGN_HEAD
        if not hidden.numel() or not (hidden.is_cuda or hidden.is_cpu) or weight.device != hidden.device:
            return UNKNOWN_LOSS
        tokens = hidden.numel() // hidden.shape[-1]
        is_large = tokens >= _FEWEST_CPU_TOKENS and tokens * len(weight) >= _FEWEST_CPU_LOGITS
        pays = is_large and hidden.requires_grad and not self._were_logits_read
        return NO_GAIN if runs_on_torch(hidden) and not pays else None

    def _note_read(self) -> None:
        self._were_logits_read = True

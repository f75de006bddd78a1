"""transformers' `generate`, with its decoding loop replaced.

transformers still merges the configs, checks the arguments and builds the processors and criteria. It then calls
`Generator._decode` as its `custom_generate`, in place of `_sample`.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode

from ferrule.decoder.model_families import Refusal, is_original
from ferrule.decoder.model_passes import Decoder
from ferrule.generation.loops import Hooks, Loop
from ferrule.generation.token_choice import Rules
from ferrule.generation.workspaces import Workspaces
from ferrule.models import overrides
from ferrule.models.decoder_cache import DecoderCache
from ferrule.models.processors import Sequences, TokenPlan, most_steps, plan_tokens
from ferrule.models.prompts import CACHE, Prompt, read_prompt
from ferrule.op.torch_states import is_plain_call
from ferrule.torch_api.modules import APPLY

# The methods that transformers' own loop would call.
_LOOP_METHODS = "_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
_MOST_POSITIONAL = 10  # the next one is `custom_generate`


def _is_gemma3_preparation(function: Any) -> bool:
    """Gemma 3's own preparation of the inputs only leaves out those that concern images."""
    name = getattr(function, "__qualname__", None)
    return name == "Gemma3ForConditionalGeneration.prepare_inputs_for_generation" and is_original(function)


@dataclass
class _Request:
    decoder: Decoder
    note: Callable[[str | None], None]
    mode_kwargs: dict[str, Any]  # the streamer and the like, which transformers withholds from a `custom_generate`


class _OtherMode(Exception):
    """Leaves transformers' `generate` before it has had any effect."""


class Generator:
    def __init__(self, model: Any) -> None:
        self._model, self._decoders, self._workspaces = model, DecoderCache(model), Workspaces()
        if isinstance(model, GenerationMixin):
            overrides.set_method(model, "_validate_generation_mode", self._validate_mode)
            overrides.set_method(model, APPLY, self._convert)

    def clear(self) -> None:
        self._decoders.clear()
        self._workspaces.clear()

    def _convert(self, eager: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The decoder would keep the old tensors in memory. `.to()` may also change nothing, so the graphs stay."""
        self._decoders.clear()
        return eager(*args, **kwargs)

    def generate(self, eager: Any, note: Callable[[str | None], None], args: Any, kwargs: dict[str, Any]) -> Any:
        """`note` is told why the call runs on transformers' own path, or None."""
        try:
            self._check_call(eager, args, kwargs)
            decoder = self._decoders.get()
        except Refusal as refusal:
            reason = str(refusal)
        else:
            streamer = args[7] if len(args) > 7 else kwargs.get("streamer")
            mode_kwargs = {"streamer": streamer, "tokenizer": kwargs.get("tokenizer")}
            request = _Request(decoder, note, mode_kwargs)
            try:
                return eager(*args, **{**kwargs, "custom_generate": self._decode, "ferrule_request": request})
            except _OtherMode as other:
                reason = str(other)
        note(reason)
        return eager(*args, **kwargs)

    def _check_call(self, eager: Any, args: Any, kwargs: dict[str, Any]) -> None:
        model, options = self._model, dict(zip(("synced_gpus", "assistant_model"), args[5:], strict=False)) | kwargs
        if not isinstance(model, GenerationMixin):
            raise Refusal("the model has a generate of its own")
        if len(args) > _MOST_POSITIONAL or kwargs.get("custom_generate") is not None:
            raise Refusal("custom_generate was passed")
        for name in ("synced_gpus", "assistant_model", "assistant_tokenizer"):
            if options.get(name) not in (None, False):
                raise Refusal(f"{name} was passed")
        if kwargs.get("cache_implementation") == "paged":
            raise Refusal("continuous batching was asked for")
        for name, method in (("generate", eager), *((name, getattr(model, name)) for name in _LOOP_METHODS)):
            function = getattr(method, "__func__", None)
            if function is not getattr(GenerationMixin, name) and not _is_gemma3_preparation(function):
                raise Refusal(f"the model has a {name} of its own")
        if not is_plain_call(()):
            raise Refusal("a mode or transform is active")
        if model.training and any(getattr(each, "gradient_checkpointing", False) for each in model.modules()):
            raise Refusal("gradient checkpointing is on")

    def _validate_mode(self, eager: Any, /, mode: Any, config: Any, mode_kwargs: dict[str, Any]) -> Any:
        """transformers calls this once it knows the mode, and reads `mode_kwargs` afterwards."""
        if request := mode_kwargs.get("ferrule_request"):
            if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
                raise _OtherMode(f"{mode.value.replace('_', ' ')} is not supported")
            mode_kwargs |= {name: each for name, each in request.mode_kwargs.items() if each is not None}
        return eager(mode, config, mode_kwargs)

    def _decode(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        ferrule_request: _Request,
        **inputs: Any,
    ) -> Any:
        decoder, config = ferrule_request.decoder, generation_config
        mode_kwargs = {name: inputs.pop(name) for name in ferrule_request.mode_kwargs if name in inputs}
        try:
            pad = _check_options(config, stopping_criteria, decoder)
            prompt = read_prompt(input_ids, most_steps(stopping_criteria, input_ids.shape[-1]), config, inputs, decoder)
        except Refusal as refusal:
            ferrule_request.note(str(refusal))
            prompt = None
        if prompt is None:
            streamer = mode_kwargs.get("streamer")
            return model._sample(input_ids, logits_processor, stopping_criteria, config, streamer=streamer, **inputs)
        ferrule_request.note(None)
        plan = plan_tokens(logits_processor, stopping_criteria, config, prompt.ids, pad, decoder.vocab_size)
        watched = None if plan.rules else Sequences(input_ids, plan, stopping_criteria, config, pad)
        with torch.cuda.device(decoder.device) if decoder.device.type == "cuda" else contextlib.nullcontext():
            tokens = self._run(decoder, prompt, plan, watched, mode_kwargs.get("streamer"))
        sequences = torch.cat([prompt.ids, torch.tensor(tokens, device="cpu").T], 1).to(input_ids.device)
        if watched is None and sequences.shape[1] > model.config.get_text_config().max_position_embeddings + 1:
            stopping_criteria(sequences[:, :-1], None)  # for transformers' warning
        if not config.return_dict_in_generate:
            return sequences
        scores, logits = (watched.scores, watched.logits) if watched else (None, None)
        return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits, **{CACHE: prompt.cache})

    def _run(
        self, decoder: Decoder, prompt: Prompt, plan: TokenPlan, watched: Sequences | None, streamer: Any
    ) -> list[list[int]]:
        new, tokens = prompt.unpadded(prompt.mask.shape[1] - prompt.past), []
        with self._workspaces.lend(decoder, len(new)) as workspace:
            loop = Loop(decoder, workspace, prompt.mask.sum(1).tolist(), prompt.steps)
            workspace.chooser.start(plan.sampling, plan.rules or Rules(), prompt.unpadded(prompt.ids.shape[1]))
            prompt.load_cache(workspace.cache)
            logits = loop.prefill(torch.cat(new), list(map(len, new)))
            steps = (
                loop.with_hooks(logits, Hooks(watched.process, watched.extend)) if watched else loop.on_device(logits)
            )
            for row in steps:
                tokens.append(row)
                if streamer is not None:
                    streamer.put(torch.tensor(row, device="cpu"))
            workspace.chooser.check()
            prompt.store_cache(workspace.cache, len(tokens))
        if streamer is not None:
            streamer.end()
        return tokens


def _check_options(config: Any, criteria: Any, decoder: Decoder) -> int:
    """Returns the token that follows a row's end."""
    for name in ("output_attentions", "output_hidden_states", "is_assistant"):
        if getattr(config, name, None):
            raise Refusal(f"{name} is on")
    kind = decoder.device.type
    if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != decoder.dtype:
        raise Refusal("autocast has another dtype than the model")
    if not any(hasattr(each, "eos_token_id") for each in criteria):
        return 0
    pad = -1 if config._pad_token_tensor is None else int(config._pad_token_tensor)
    if not 0 <= pad < min(len(decoder.architecture.embedding), decoder.vocab_size):
        raise Refusal("the pad token is outside the vocabulary")
    return pad

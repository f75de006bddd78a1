"""`ferrule generate`."""

import logging
import os
import time
from typing import Annotated, Any

import typer

from ferrule.cli.output import note, printable, quiet_endings
from ferrule.errors import FerruleError

_GIB = 1 << 30


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _too_large(name: str, how: str) -> FerruleError:
    return FerruleError(f"{name} is too large: {how}. Try --quantize int4, a low-bit checkpoint or a smaller model.")


def _is_not_report(record: logging.LogRecord) -> bool:
    return "LOAD REPORT" not in record.getMessage()


def _checked_model(name: str, quantize: str | None, device: Any) -> Any:
    """transformers prints a table of the weights that do not fit, and draws missing ones at random."""
    from ferrule.models.pretrained import from_pretrained

    options = {"trust_remote_code": False, "ignore_mismatched_sizes": True, "output_loading_info": True}
    (logger := logging.getLogger("transformers.modeling_utils")).addFilter(_is_not_report)
    try:
        model, report = from_pretrained(name, quantize=quantize, device_map=device, **options)
    finally:
        logger.removeFilter(_is_not_report)
    if report["mismatched_keys"]:
        key, found, wanted = min(report["mismatched_keys"])
        raise FerruleError(
            f"Cannot load {name}: {key} is {list(found)} in the weights, but {list(wanted)} by the config."
        )
    if report["missing_keys"]:
        raise FerruleError(
            f"Cannot load {name}: the config needs {min(report['missing_keys'])}, which the weights lack."
        )
    if unused := report["unexpected_keys"]:
        note(f"The model has no use for {len(unused)} of the checkpoint's tensors, such as {min(unused)}.")
    return model


def _load(name: str, quantize: str | None, device: Any) -> tuple[Any, Any]:
    """The size is checked before any weight is downloaded."""
    import torch
    from safetensors import SafetensorError
    from transformers import AutoConfig, AutoTokenizer

    from ferrule.models import footprint

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if os.path.isdir(name) or isinstance(error, ValueError):
            raise FerruleError(f"Cannot read the config of {name}: {_first_line(error)}") from None
        raise FerruleError(
            f"{name} is neither a folder nor a model that the Hub serves. Check the name, the connection, and for a "
            "gated model `hf auth login`."
        ) from None
    try:
        if (needed := footprint.least_bytes(config, quantize)) > (free := footprint.free_bytes(device)):
            raise _too_large(name, f"it needs {needed / _GIB:.1f} GiB, and {device} has {free / _GIB:.1f} GiB free")
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return tokenizer, _checked_model(name, quantize, device)
    except (FerruleError, torch.OutOfMemoryError):
        raise
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        # This message of transformers' points to its table.
        cause = "the weights do not fit the config." if "`CONVERSION`" in str(error) else _first_line(error)
        raise FerruleError(f"Cannot load {name}: {cause}") from None


def _timed_streamer(tokenizer: Any, times: list[float]) -> Any:
    from transformers import TextStreamer

    class Streamer(TextStreamer):
        def put(self, tokens: Any) -> None:
            if not self.next_tokens_are_prompt:
                times.append(time.perf_counter())
            super().put(tokens)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            safe = "".join(each if each.isspace() and each != "\r" else printable(each) for each in text)
            print(safe, end="\n" if stream_end else "", flush=True)

    return Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)


def _answer(model: Any, tokenizer: Any, prompt: str, options: dict[str, Any]) -> None:
    from ferrule.models import footprint

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        try:
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        except Exception as error:  # a template is a program, and may raise anything
            raise FerruleError(f"The model's chat template failed: {_first_line(error)}") from None
    else:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    if not ids.numel():
        raise FerruleError("The prompt has no tokens. It is empty, or the model came without its tokenizer's files.")
    if (last := int(ids.max())) >= (rows := len(model.get_input_embeddings().weight)):
        raise FerruleError(
            f"The tokenizer does not fit the model: it gave the token {last}, but the embedding has {rows} rows."
        )
    inputs = {"input_ids": (ids := ids.to(model.device)), "attention_mask": ids.new_ones(ids.shape)}
    if ids.is_cuda:
        start = time.perf_counter()
        model.generate(**inputs, **{**options, "max_new_tokens": 2})
        note(f"Kernels ready in {time.perf_counter() - start:.1f} s.")
    else:
        note("PyTorch finds no GPU, so this runs on the CPU.")
    times, start = list[float](), time.perf_counter()
    model.generate(**inputs, **options, streamer=_timed_streamer(tokenizer, times))

    figures = f"{len(times)} token{'s' * (len(times) > 1)}, the first after {(times[0] - start) * 1e3:.0f} ms"
    if len(times) > 1:
        figures += f", then {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
    if limit := footprint.token_rate_limit(model):
        figures += f". The limit from reading the weights is {limit:.1f} tokens/s"
    note(f"{figures}.")
    for reason in model.ferrule.summary()["generate"].fallbacks:
        note(f"This ran on transformers' own path: {reason}.")


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face Hub, or a folder.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The user's message.")],
    max_new_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The most tokens to generate.")] = 512,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", min=0, help="0 is greedy. The default is the model's own setting.")
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="fp8|int4|nvfp4", help="Round a plain checkpoint as it loads.")
    ] = None,
) -> None:
    """Stream a language model's answer to stdout, then write its speed to stderr."""
    with quiet_endings():
        import torch

        from ferrule.models.accelerating import require_transformers

        try:
            require_transformers("`ferrule generate`")
        except ImportError as error:
            raise FerruleError(str(error)) from None
        device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        options: dict[str, Any] = {"max_new_tokens": max_new_tokens}
        if temperature is not None:
            options |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        try:
            tokenizer, loaded = _load(model, quantize, device)
            _answer(loaded, tokenizer, prompt, options)
        except (torch.OutOfMemoryError, MemoryError):
            raise _too_large(model, f"{device} ran out of memory") from None

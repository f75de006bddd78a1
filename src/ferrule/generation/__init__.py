"""The loop that generates tokens with a `Decoder`. It knows nothing of transformers' `generate`."""

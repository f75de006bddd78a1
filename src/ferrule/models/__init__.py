"""transformers models on ferrule. Only `accelerating` and `pretrained` can be imported without transformers."""

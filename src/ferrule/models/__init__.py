"""transformers models on ferrule. Only `accelerating` and `loading` can be imported without transformers."""

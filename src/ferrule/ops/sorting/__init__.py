"""`sort` and `topk`."""

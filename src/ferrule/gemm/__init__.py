"""`ferrule.matmul`."""

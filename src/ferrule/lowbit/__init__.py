"""`ferrule.quant.Linear`. It lies above `gemm`, which `quant` may not import."""

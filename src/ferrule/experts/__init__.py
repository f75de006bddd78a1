"""`ferrule.moe` and `ferrule.moe_route`: a mixture-of-experts layer. docs/matmul.md describes it."""

"""The decorators and `patch()`, which connect launching and tuning."""

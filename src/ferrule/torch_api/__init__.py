"""The only code that touches PyTorch's private interfaces, for torch 2.11 and later.

Most names are aliases, so a call costs what PyTorch's does, and Dynamo knows it as PyTorch's. Only `symbolic` is slow
to import.
"""

"""CI runs a seeded part of each test. With OPS_TESTS=all they run whole, and any other value is the seed."""

import os
import random

_CHOICE = os.environ.get("OPS_TESTS", "0")
WHOLE = _CHOICE == "all"


def some(items, count, key):
    items = list(items)
    if WHOLE or len(items) <= count:
        return items
    return random.Random(f"{_CHOICE} {key}").sample(items, count)

"""The names of verification methods, as the store's `checked` column holds them."""

import re

from ferrule.settings import current

# Increment this when an earlier release's verification could pass a wrong config. Its winners are then checked again.
_REVISION = 2
_VOTE = "peers"


def check_name(verify: bool | None, reference_name: str = "") -> str:
    """Empty when verification is off. A `verify` of None follows the setting."""
    return f"{reference_name or _VOTE} v{_REVISION}" if (current().verify if verify is None else verify) else ""


def on_made_up_data(check: str) -> str:
    """The name that `ferrule tune` stores. The program verifies such a winner again on its real data."""
    return check and f"{check} on made-up data"


def is_vote(check: str) -> bool:
    return check.startswith(_VOTE)


def reference_of(check: str) -> str:
    """The reference function's name in `check`, or "" for a majority vote."""
    return found[0] if (found := re.match(r"reference \w+", check)) else ""

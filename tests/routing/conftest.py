import dataclasses

import pytest

from ferrule.ops.table import TABLE


@pytest.fixture
def replace(monkeypatch):
    """A function that puts other code behind one overload of an operator, and leaves it no others."""

    def put(name, overload, function):
        monkeypatch.setitem(TABLE, name, dataclasses.replace(TABLE[name], overloads={overload: function}))

    return put

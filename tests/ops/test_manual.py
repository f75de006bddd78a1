from ferrule.ops.table import TABLE

from .harness import SKIPS
from .manual import PAGE, page


def test_the_table_is_current():
    assert PAGE.read_text() == page(), "run python -m tests.ops.manual"


def test_each_skip_is_an_exception_in_the_table():
    sentences = " ".join(sentence for entry in TABLE.values() for sentence in entry.exceptions)
    assert not [words for words in SKIPS if words not in sentences]

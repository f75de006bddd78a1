"""The tables. A change here needs a new VERSION, a migration, and a sample under tests/store/samples/."""

from sqlalchemy import Column, Double, Index, Integer, MetaData, String, Table, Text, text

VERSION = 2

metadata = MetaData()

versions = Table("ferrule_version", metadata, Column("version", Integer, primary_key=True, autoincrement=False))

problems = Table(
    "ferrule_problems",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("family", String(32), nullable=False, index=True),
    *(Column(name, Text, nullable=False) for name in ("kernel", "code", "device", "compiler", "timer")),
    *(Column(name, Text, nullable=False) for name in ("key", "buckets", "dtypes", "constants", "subset")),
    *(Column(name, Text) for name in ("winner", "search", "checked")),
    Column("updated", Double, nullable=False),
)

timings = Table(
    "ferrule_timings",
    metadata,
    Column("problem", String(32), primary_key=True),
    Column("config_id", String(32), primary_key=True),
    Column("config", Text, nullable=False),
    Column("status", String(16), nullable=False),
    *(Column(name, Double) for name in ("median_us", "low_us", "high_us")),
    Column("samples", Integer, nullable=False),
    Column("reason", Text, nullable=False),
    Column("updated", Double, nullable=False),
)

# Since version 2.

leases = Table(
    "ferrule_leases",
    metadata,
    Column("problem", String(32), primary_key=True),
    Column("holder", String(128), nullable=False),
    Column("expires", Double, nullable=False),
)

# A partial index serves only queries that repeat its condition word for word.
IS_SUSPECT = text("status IN ('rejected', 'fatal')")
Index("ix_ferrule_timings_suspects", timings.c.problem, sqlite_where=IS_SUSPECT, postgresql_where=IS_SUSPECT)

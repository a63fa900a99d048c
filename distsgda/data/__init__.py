"""From files, named sets and users' tensors to the shards that each process holds."""

from distsgda.data.facts import DataFacts
from distsgda.data.loading import count_workers, load
from distsgda.data.scaling import prepare
from distsgda.data.sharding import make_shards
from distsgda.data.shards import Shards
from distsgda.data.source import Source, SourceNotes, Supplied

__all__ = [
    "DataFacts",
    "Shards",
    "Source",
    "SourceNotes",
    "Supplied",
    "count_workers",
    "load",
    "make_shards",
    "prepare",
]

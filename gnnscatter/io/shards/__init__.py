"""A graph that is partitioned ahead of the job, as a folder with a file per rank."""

from ._load import Shard, load_shard
from ._manifest import is_sharded, sync
from ._write import ShardSummary, as_stored, check_target, write_shards, write_stored

__all__ = [
    "Shard",
    "ShardSummary",
    "as_stored",
    "check_target",
    "is_sharded",
    "load_shard",
    "sync",
    "write_shards",
    "write_stored",
]

"""Graph files, shards and checkpoints. `read_graph`, `save` and `load` are in `gnnscatter`."""

from ._data import GraphData
from ._load_shard import Shard, load_shard
from ._manifest import is_sharded
from ._write_shards import ShardSummary, write_shards

__all__ = ["GraphData", "Shard", "ShardSummary", "is_sharded", "load_shard", "write_shards"]

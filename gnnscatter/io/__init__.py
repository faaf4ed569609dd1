"""Graph files and shards. `read_graph` is in `gnnscatter`."""

from ._data import GraphData
from ._read import read_graph as read_graph
from .shards import Shard, ShardSummary, is_sharded, load_shard, write_shards

__all__ = ["GraphData", "Shard", "ShardSummary", "is_sharded", "load_shard", "write_shards"]

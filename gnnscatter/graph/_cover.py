"""The fewest rows that serve a set of edges between two ranks.

An edge is served by its source's row or by a partial sum for its destination, so the rows sent
are a vertex cover of the bipartite graph of those edges.
"""

import numpy as np
from numpy.typing import NDArray

# Summing at the source also moves work away from where the partitioner put it. So a pair of ranks
# sends all its sources, unless that is this much more than the fewest rows.
_WORTH_SUMMING = 1.04


def travelling_sources(sources: NDArray, destinations: NDArray, pairs: NDArray) -> NDArray:
    """Which sources' rows travel. The edges of the others are summed before they leave.

    Each side of the edges is numbered from 0 without gaps, apart for each pair of ranks. `pairs`
    gives the pair of each source.
    """
    covering = _covering_sources(sources, destinations)
    summed = ~covering[sources]
    pair_of_sum = np.full(int(destinations.max()) + 1, -1)
    pair_of_sum[destinations[summed]] = pairs[sources[summed]]
    every = np.bincount(pairs)
    fewest = np.bincount(
        np.append(pairs[covering], pair_of_sum[pair_of_sum >= 0]), None, len(every)
    )
    return covering | (every <= _WORTH_SUMMING * fewest)[pairs]


def _covering_sources(sources: NDArray, destinations: NDArray) -> NDArray[np.bool_]:
    """Which sources are in a minimum vertex cover."""
    from scipy.sparse import csgraph, csr_array

    left, right = int(sources.max()) + 1, int(destinations.max()) + 1
    edges = csr_array((np.ones(len(sources), bool), (sources, destinations)), (left, right))
    partner = csgraph.maximum_bipartite_matching(edges, perm_type="row")
    # König: the cover holds the sources that no alternating path from a free source reaches. Such
    # a path steps from a source to the partner of a neighbour. `left` is a root before all paths.
    free = np.ones(left + 1, bool)
    free[partner] = free[left] = False
    steps = np.concatenate([partner[edges.indices] % (left + 1), np.flatnonzero(free)])
    starts = np.append(edges.indptr, len(steps))
    paths = csr_array((np.ones(len(steps)), steps, starts), (left + 1, left + 1))
    covering = np.ones(left + 1, bool)
    covering[csgraph.breadth_first_order(paths, left, return_predecessors=False)] = False
    return covering[:left]

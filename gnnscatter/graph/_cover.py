"""The fewest rows that serve a set of edges between two ranks.

An edge is served by its source's row or by a partial sum for its destination, so the rows sent
are a vertex cover of the bipartite graph of those edges.
"""

import numpy as np
from numpy.typing import NDArray


def covering_sources(sources: NDArray, destinations: NDArray) -> NDArray[np.bool_]:
    """Which sources are in a minimum vertex cover. Both sides are numbered from 0 without gaps."""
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

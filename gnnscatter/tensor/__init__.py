"""Tensors that behave as one process's, though each rank may hold only some of their rows."""

from ._arrays import note_array as note_array
from ._boundary import READERS as READERS
from ._boundary import WholeClosure as WholeClosure
from ._boundary import as_whole as as_whole
from ._boundary import for_rank_local_code as for_rank_local_code
from ._boundary import is_copy as is_copy
from ._boundary import note_copy as note_copy
from ._boundary import on_own_rows as on_own_rows
from ._boundary import run_on_whole as run_on_whole
from ._boundary import run_rule as run_rule
from ._boundary import run_with_parameters as run_with_parameters
from ._boundary import spare_readers as spare_readers
from ._boundary import with_unseen_parameters as with_unseen_parameters
from ._layout import Layout as Layout
from ._layout import check_positions as check_positions
from ._layout import everywhere as everywhere
from ._layout import from_all_ranks as from_all_ranks
from ._layout import gathered as gathered
from ._operands import claim_operand as claim_operand
from ._operands import must_be_equal as must_be_equal
from ._provenance import constant as constant
from ._provenance import holds as holds
from ._provenance import recognisable as recognisable
from ._provenance import traced as traced
from ._rank_local import RankLocalWhole as RankLocalWhole
from ._rank_local import as_shares as as_shares
from ._rank_local import rank_local_whole as rank_local_whole
from ._rows import ALL_ROWS as ALL_ROWS
from ._rows import Unsupported as Unsupported
from ._rows import aligned as aligned
from ._rows import broadcast_to_rows as broadcast_to_rows
from ._rows import locals_in as locals_in
from ._rows import on_mesh as on_mesh
from ._rows import raise_unsupported as raise_unsupported
from ._rows import rows_at as rows_at
from ._rows import rows_of as rows_of
from ._rows import split as split
from ._rows import split_all as split_all
from ._rows import splits_in as splits_in
from ._rows import sum_over_ranks as sum_over_ranks
from ._rows import whole as whole
from ._tensor import Count as Count
from ._tensor import DistTensor
from ._tensor import RowShardedTensor as RowShardedTensor
from ._tensor import WholeTensor as WholeTensor
from ._tensor import graph_of as graph_of
from ._tensor import replaced as replaced
from ._tensor import shape_of as shape_of
from ._tensor import wrap_local_rows as wrap_local_rows
from ._trees import map_tensors as map_tensors
from ._trees import tensors_in as tensors_in
from ._trees import written_by as written_by

__all__ = ["DistTensor"]

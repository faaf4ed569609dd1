"""The model that `train` fits and `predict` applies."""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn

import gnnscatter as gs

LAYERS: dict[str, Any] = {"gcn": gs.nn.GCNConv, "sage": gs.nn.SAGEConv, "gat": gs.nn.GATConv}


class Network(nn.Module):
    def __init__(
        self, kind: str, widths: list[int], dropout: float, drop_features: bool = True
    ) -> None:
        """Words may be dropped from a bag, but a measurement has no other to stand in for it."""
        super().__init__()
        self.layers = nn.ModuleList(LAYERS[kind](*pair) for pair in pairwise(widths))
        self.dropout, self._drop_features = gs.nn.Dropout(dropout), drop_features

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.outputs(x, edge_index)[1]

    def outputs(self, x: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings, which are the results of the last layer but one, and the result."""
        for depth, layer in enumerate(self.layers):
            before = x
            if depth or self._drop_features:
                x = self.dropout(x.relu() if depth else x)
            x = layer(x, edge_index)
        return before if len(self.layers) > 1 else x, x

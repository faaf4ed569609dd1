"""Telling a layer's first run from the one that activation checkpointing repeats."""

import torch


def recomputing() -> bool:
    """Both kinds of checkpointing repeat a forward inside a backward pass."""
    return torch._C._current_graph_task_id() != -1

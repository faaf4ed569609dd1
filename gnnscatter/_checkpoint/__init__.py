"""Saving and loading a job's state."""

from ._save_load import load, save

__all__ = ["load", "save"]

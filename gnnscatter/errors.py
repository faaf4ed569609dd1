"""The two ways in which a job fails as a whole, after which it refuses calls; and a warning."""

__all__ = ["CollectiveMismatch", "GradientScaleWarning", "RankFailure"]


class RankFailure(RuntimeError):
    """A rank died, left or did not arrive within the timeout."""


class CollectiveMismatch(RuntimeError):
    """Ranks made different collective calls at the same point of the job."""


class GradientScaleWarning(UserWarning):
    """A gradient is probably not that of one process: it is counted once per rank, or averaged."""

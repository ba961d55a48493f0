"""Many steps: as one XLA program, in lanes, and in pieces."""

from proxjax.trajectory.history import History

__all__ = ["History"]

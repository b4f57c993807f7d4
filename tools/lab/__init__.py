"""A cluster on one machine, for tools/benchmark and the system tests."""

from lab.lab import Lab, LabError

__all__ = ["Lab", "LabError"]

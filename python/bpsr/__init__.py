"""bpsr sums tensors across the ranks of a training job."""

from ._job import Group, Handle, Info, Job
from ._native import Error, Rule, Status

__all__ = ["Error", "Group", "Handle", "Info", "Job", "Rule", "Status"]

"""Horovod's name for the error of a call that has failed."""

from bpsr import Error as HorovodInternalError

__all__ = ["HorovodInternalError"]

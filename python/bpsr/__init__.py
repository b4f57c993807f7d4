"""bpsr sums tensors across the ranks of a training job.

A module is public if no part of its name starts with an underscore, and then its __all__ lists its
names. A public class has such a module as its __module__, which tracebacks show and pickles keep.
"""

from . import _native
from ._blocks import (
    all_gather,
    all_gather_async,
    all_to_all,
    all_to_all_async,
    gather,
    gather_async,
    reduce_scatter,
    reduce_scatter_async,
    scatter,
    scatter_async,
)
from ._compression_state import (
    free_compression_state,
    get_compression_state,
    set_compression_state,
)
from ._elementwise import (
    broadcast,
    broadcast_async,
    push_pull,
    push_pull_async,
    reduce,
    reduce_async,
    share_weights,
    share_weights_async,
    update_weights,
    update_weights_async,
)
from ._job import Group, Handle, Info, Job
from ._membership import (
    abort,
    barrier,
    barrier_async,
    get_pushpull_speed,
    info,
    init,
    is_initialized,
    join,
    join_async,
    local_rank,
    local_size,
    new_group,
    rank,
    shutdown,
    size,
)
from ._messages import receive, receive_async, send, send_async
from ._native import Error, Rule, Status
from ._objects import allgather_object, broadcast_object

__version__: str = _native.call["version"]().decode()

__all__ = [
    "Error",
    "Group",
    "Handle",
    "Info",
    "Job",
    "Rule",
    "Status",
    "abort",
    "all_gather",
    "all_gather_async",
    "all_to_all",
    "all_to_all_async",
    "allgather_object",
    "barrier",
    "barrier_async",
    "broadcast",
    "broadcast_async",
    "broadcast_object",
    "free_compression_state",
    "gather",
    "gather_async",
    "get_compression_state",
    "get_pushpull_speed",
    "info",
    "init",
    "is_initialized",
    "join",
    "join_async",
    "local_rank",
    "local_size",
    "new_group",
    "push_pull",
    "push_pull_async",
    "rank",
    "receive",
    "receive_async",
    "reduce",
    "reduce_async",
    "reduce_scatter",
    "reduce_scatter_async",
    "scatter",
    "scatter_async",
    "send",
    "send_async",
    "set_compression_state",
    "share_weights",
    "share_weights_async",
    "shutdown",
    "size",
    "update_weights",
    "update_weights_async",
]

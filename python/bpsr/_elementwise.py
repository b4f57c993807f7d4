"""Operations that treat each element alike, so dense arrays are used in whatever order they lie."""

from typing import Any

from . import _unpulled
from ._arrays import Array, Input, Order, Output, address, dense_order, element_type, readable
from ._call import Call, blocking, choose_coding, choose_group, choose_rule, choose_staleness
from ._compression_state import named
from ._job import Group, Handle
from ._layout import layout_tag
from ._native import Rule


def _input_for(output: Output, array: Array, order: Order) -> Input:
    """The library takes the same buffer twice, but no other overlap."""
    in_place = address(array) == address(output.run)
    return Input(array, order, apart_from=None if in_place else output.run)


def push_pull_async(
    x: Any,
    average: bool = True,
    name: str | None = None,
    priority: int = 0,
    out: Any = None,
    *,
    rule: Rule | None = None,
    group: Group | None = None,
    timeout: float | None = None,
    gradient: bool = False,
    compression: str | None = None,
    momentum: float = 0.0,
    learning_rate: float = 0.0,
    loss_scale: float = 0.0,
) -> Handle[Any]:
    """The mean or the sum of the ranks' x, or what rule gives: a new array unless out is given.

    bpsr-compression(7) describes gradient and the keywords after it.
    """
    call = Call(choose_group(group), name, priority, timeout)
    with call.checking("push_pull"):
        options = choose_coding(
            compression, momentum=momentum, learning_rate=learning_rate, loss_scale=loss_scale
        )
        if (
            named.is_wanted
            and name
            and (options or gradient)
            and call.group is call.group.job.world
        ):
            named.need(call.group.job, name)
        array, rule = readable(x), choose_rule(average, rule)
        kind, parts = element_type(array.dtype, rule)
        order = dense_order(array)
        output = Output(out, array.shape, array.dtype, order)
        source = _input_for(output, array, order)
    arguments = (address(source.run), address(output.run), array.size * parts, kind, rule)
    options.update(gradient=bool(gradient), layout=layout_tag(array.shape, order))
    return call.submit("push_pull", *arguments, reads=source, writes=output, **options)


def reduce_async(
    x: Any,
    root: int = 0,
    *,
    average: bool = True,
    rule: Rule | None = None,
    out: Any = None,
    name: str | None = None,
    priority: int = 0,
    group: Group | None = None,
    timeout: float | None = None,
) -> Handle[Any]:
    """As push_pull, but only root gets the result. The others get None, and out is left alone."""
    call = Call(choose_group(group), name, priority, timeout)
    with call.checking("reduce"):
        array, rule, root = readable(x), choose_rule(average, rule), call.member(root, "root")
        kind, parts = element_type(array.dtype, rule)
        order = dense_order(array)
        output = Output(out, array.shape, array.dtype, order) if call.group.rank == root else None
        source = _input_for(output, array, order) if output else Input(array, order)
    target = address(output.run) if output else None
    return call.submit(
        "reduce",
        *(address(source.run), target, array.size * parts, kind, rule, root),
        reads=source,
        writes=output,
        layout=layout_tag(array.shape, order),
    )


def broadcast_async(
    x: Any,
    root: int = 0,
    *,
    out: Any = None,
    name: str | None = None,
    priority: int = 0,
    group: Group | None = None,
    timeout: float | None = None,
) -> Handle[Any]:
    """root's x: a new array unless out is given. The others' x gives only its shape and type."""
    call = Call(choose_group(group), name, priority, timeout)
    with call.checking("broadcast"):
        array, root = readable(x), call.member(root, "root")
        kind, parts = element_type(array.dtype)
        order = dense_order(array)
        output = Output(out, array.shape, array.dtype, order)
        source = output.start_from(array) if call.group.rank == root else None
    arguments = (address(output.run), array.size * parts, kind, root)
    layout = layout_tag(array.shape, order)
    return call.submit("broadcast", *arguments, reads=source, writes=output, layout=layout)


def share_weights_async(
    x: Any,
    name: str,
    *,
    out: Any = None,
    priority: int = 0,
    group: Group | None = None,
    timeout: float | None = None,
) -> Handle[Any]:
    """Has the servers hold rank 0's x, and gives it: a new array unless out is given.

    Every rank calls it, and the others' x gives only the shape and type. Weights travel in
    row-major order, since the layout of an update is compared with no other rank's.
    """
    call = Call(choose_group(group), name, priority, timeout)
    with call.checking("share_weights"):
        array = readable(x)
        kind, parts = element_type(array.dtype)
        output = Output(out, array.shape, array.dtype)
        source = output.start_from(array) if call.group.rank == 0 else None
    arguments = (address(output.run), array.size * parts, kind)
    finish = _unpulled.noting(call.group, name, output)
    return call.submit("share_weights", *arguments, reads=source, writes=output, finish=finish)


def update_weights_async(
    delta: Any,
    name: str,
    *,
    out: Any = None,
    staleness: int | None = None,
    priority: int = 0,
    group: Group | None = None,
    timeout: float | None = None,
) -> Handle[Any]:
    """Adds delta to the servers' weights, and gives them: a new array unless out is given.

    It waits for no rank, unless this one is staleness updates ahead. None is BPSR_STALENESS.
    """
    call = Call(choose_group(group), name, priority, timeout)
    # No peer expects this call, so a refusal isn't counted.
    call.check_options()
    array, bound = readable(delta), choose_staleness(staleness)
    kind, parts = element_type(array.dtype)
    output = Output(out, array.shape, array.dtype)
    source = _input_for(output, array, range(array.ndim))
    arguments = (address(source.run), address(output.run), array.size * parts, kind)
    finish = _unpulled.noting(call.group, name, output)
    return call.submit(
        "update_weights", *arguments, reads=source, writes=output, finish=finish, staleness=bound
    )


push_pull = blocking(push_pull_async)
reduce = blocking(reduce_async)
broadcast = blocking(broadcast_async)
share_weights = blocking(share_weights_async)
update_weights = blocking(update_weights_async)

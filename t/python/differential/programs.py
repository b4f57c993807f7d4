"""Writes a seed's program: Python that every rank runs, in the words of runtime.py.

Values are small integers and their growth is tracked, so every sum is exact in every type and in
any order. All ranks go through the statements in one order, so a right backend can't deadlock.
"""

import dataclasses
import random

SIZE = 4
WORLD = tuple(range(SIZE))
FRESH_BOUND = 3
EXACT_BOUND = 127
FLOATS = ["float32", "float64", "float16", "bfloat16"]
INTEGERS = ["int8", "uint8", "int32", "int64"]
DTYPES = ["float32", "float32", *FLOATS, *INTEGERS]
LAYOUTS = ["plain", "plain", "offset", "strided", "padded", "transposed"]
DENSE = ["plain", "offset"]
COMPILED_EVERY = 20


@dataclasses.dataclass(eq=False)
class Group:
    name: str
    ranks: tuple[int, ...]

    @property
    def size(self):
        return len(self.ranks)

    @property
    def place(self):
        return f"{self.ranks}.index(rank)"


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor or a list of them. shape is None unless later calls may take it as an input."""

    name: str
    ranks: tuple[int, ...]
    dtype: str = ""
    shape: tuple[int, ...] | None = None
    bound: int = FRESH_BOUND


@dataclasses.dataclass(eq=False)
class Pending:
    """group is None for what no later call of a group is ordered after."""

    name: str
    ranks: tuple[int, ...]
    group: Group | None
    values: list[Value]
    ways: tuple[str, ...] = ("wait",)


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.lines = []
        self.count = 0
        self.groups = [Group("world", WORLD)]
        self.values = []
        self.pending = []
        self.callbacks = []

    def chance(self, share):
        return self.random.random() < share

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def emit(self, ranks, line):
        self.lines.append((tuple(ranks), line))

    def text(self):
        lines, last = [], WORLD
        for ranks, line in self.lines:
            if ranks not in (last, WORLD):
                lines.append(f"if rank in {ranks}:")
            lines.append(line if ranks == WORLD else f"    {line}")
            last = ranks
        return "\n".join(lines) + "\n"

    # ---- Tensors ----

    def shape(self, least=0):
        if self.chance(0.04):
            return self.pick([(70_001,), (301, 523), (33, 31, 17)])
        if self.chance(0.04) and least == 0:
            return self.pick([(0,), (0, 3)])
        sizes = self.pick([[1, 2, 3, 5, 8], [1, 2, 3, 5, 8], [7, 16, 33, 64]])
        return tuple(self.pick(sizes) for _ in range(self.pick([1, 1, 2, 2, 3])))

    def make(self, ranks, shape, dtype, layouts=LAYOUTS, count=None, times=1):
        """shape may be an expression. With count it is a list."""
        layout = repr(self.pick(layouts))
        if "transposed" not in layout and self.chance(0.2):
            layout = (
                f"{[self.pick([e for e in layouts if e != 'transposed']) for _ in WORLD]}[rank]"
            )
        value = Value(self.name("t"), tuple(ranks), dtype, bound=FRESH_BOUND * times)
        call = f"make({shape}, torch.{dtype}, {layout}{f', times={times}' * (times > 1)})"
        source = call if count is None else f"[{call} for _ in range({count})]"
        self.emit(ranks, f"{value.name} = {source}")
        if count is None and isinstance(shape, tuple):
            value.shape = shape
        self.values.append(value)
        return value

    def earlier(self, group, fits):
        """A tensor that other calls have used. Only those of this group may still be running."""
        found = [
            value
            for value in self.values
            if value.shape is not None and set(group.ranks) <= set(value.ranks) and fits(value)
        ]
        if not found or self.chance(0.45):
            return None
        value = self.pick(found[-3:])
        for work in [work for work in self.pending if value in work.values]:
            if work.group is group and self.chance(0.8):
                self.emit(work.ranks, f"rely_on({work.name})")
            else:
                self.finish(work)
        return value

    def source(self, group, rows=1):
        """For a call that only moves data. Its first dimension is a multiple of rows."""
        found = self.earlier(group, lambda v: v.shape[0] % rows == 0 and v.shape[0] < 1000)
        first, *rest = self.shape()
        return found or self.make(group.ranks, (first * rows, *rest), self.pick([*DTYPES, "bool"]))

    def terms(self, group, rows=1):
        """A tensor to reduce, the op, and the bound of the result."""
        op = self.pick(["SUM"] * 6 + ["AVG", "AVG", "MIN", "MAX", "PRODUCT", "BAND", "BOR", "BXOR"])
        dtypes = {"AVG": FLOATS, "MIN": [*DTYPES, "bool"], "MAX": [*DTYPES, "bool"]}.get(op, DTYPES)
        dtypes = INTEGERS if op[0] == "B" else dtypes

        def bound(value):
            grown = {"SUM": value.bound * group.size, "PRODUCT": value.bound**group.size}
            return grown.get(op, 2 * value.bound + 1 if op[0] == "B" else value.bound)

        def fits(value):
            is_exact = op != "AVG" and bound(value) <= EXACT_BOUND
            return is_exact and value.dtype in dtypes and value.shape[0] % rows == 0

        first, *rest = self.shape()
        times = group.size if op == "AVG" else 1
        value = self.earlier(group, fits) or self.make(
            group.ranks, (first * rows, *rest), self.pick(dtypes), times=times
        )
        return value, op, bound(value)

    def result(self, ranks, like, shape=None, bound=None, count=None):
        value = self.make(ranks, like.shape if shape is None else shape, like.dtype, count=count)
        value.bound = max(value.bound, bound or like.bound)
        return value

    # ---- Starting and finishing ----

    def call(self, group, function, arguments, *values, prefix="dist."):
        text = f"{prefix}{function}({arguments}{', ' * bool(arguments)}group={group.name}"
        if self.chance(0.4):
            self.emit(group.ranks, f"{text})")
            self.look_at(group.ranks, values)
        else:
            # That one gives a future in the place of a Work.
            ways = () if function == "all_reduce_coalesced" else ("future", "poll")
            self.start(group.ranks, f"{text}, async_op=True)", values, group, *ways)

    def start(self, ranks, text, values, group=None, *other_ways):
        work = Pending(self.name("w"), tuple(ranks), group, list(values), ("wait", *other_ways))
        self.emit(ranks, f"{work.name} = {text}")
        self.pending.append(work)
        return work

    def finish(self, work, way=None):
        self.pending.remove(work)
        self.emit(work.ranks, f"finish({work.name}, {way or self.pick(work.ways)!r})")
        self.look_at(work.ranks, work.values)

    def look_at(self, ranks, values):
        """At once, to catch a call that ends early. Overwriting catches one that still reads."""
        for value in values:
            if not any(value in work.values for work in self.pending):
                holders = [rank for rank in ranks if rank in value.ranks]
                self.emit(holders, f"see({value.name!r}, {value.name})")
                if self.chance(0.3):
                    self.emit(holders, f"overwrite({value.name})")

    def finish_callbacks(self):
        """torch would take a callback's call into a batch that is open on another thread."""
        for work in self.callbacks:
            if work in self.pending:
                self.finish(work)


STEPS = {}
"""Each takes a Writer and a Group, and has a weight."""


def step(weight):
    return lambda function: STEPS.setdefault(function, weight) and function


def scaled(shape, by):
    return (int(shape[0] * by + 0.5), *shape[1:])


# ---- Collectives ----


@step(8)
def all_reduce(w, group):
    tensor, op, bound = w.terms(group)
    tensor.bound = bound
    w.call(group, "all_reduce", f"{tensor.name}, ReduceOp.{op}", tensor)


@step(1)
def all_reduce_unusual(w, group):
    shape, dtype = w.pick([((), "float32"), ((), "int64"), (w.shape(), "complex64")])
    tensor = w.make(group.ranks, str(shape), dtype, DENSE)
    w.call(group, "all_reduce", tensor.name, tensor)


@step(1)
def all_reduce_sparse(w, group):
    dense = w.make(group.ranks, w.pick([(9,), (6, 5)]), w.pick(["float32", "float64"]))
    sparse = w.name("s")
    w.emit(group.ranks, f"{sparse} = {dense.name}.relu().to_sparse(1)")
    w.emit(group.ranks, f"dist.all_reduce({sparse}, group={group.name})")
    w.emit(group.ranks, f"see({sparse!r}, {sparse}.to_dense())")


@step(3)
def reduce(w, group):
    tensor, op, bound = w.terms(group)
    tensor.bound, root = bound, w.pick(group.ranks)
    given = f"{tensor.name} if rank == {root} else spared({tensor.name})"
    w.call(group, "reduce", f"{given}, {root}, ReduceOp.{op}", tensor)


@step(4)
def broadcast(w, group):
    tensor = w.source(group)
    w.call(group, "broadcast", f"{tensor.name}, {w.pick(group.ranks)}", tensor)


@step(3)
def all_gather(w, group):
    block = w.source(group)
    blocks = w.result(group.ranks, block, count=group.size)
    w.call(group, "all_gather", f"{blocks.name}, {block.name}", blocks, block)


@step(3)
def all_gather_into_tensor(w, group):
    block = w.source(group)
    whole = w.result(group.ranks, block, scaled(block.shape, group.size))
    w.call(group, "all_gather_into_tensor", f"{whole.name}, {block.name}", whole, block)


@step(1)
def all_gather_in_place(w, group):
    """As FSDP does."""
    whole = w.make(group.ranks, (w.shape(1)[0] * group.size,), w.pick(DTYPES), DENSE)
    block = f"{whole.name}.chunk({group.size})[{group.place}]"
    w.call(group, "all_gather_into_tensor", f"{whole.name}, {block}", whole)


@step(2)
def reduce_scatter(w, group):
    op = w.pick(["SUM", "MIN", "MAX"])
    block = w.make(group.ranks, w.shape(), w.pick(DTYPES))
    blocks = w.result(group.ranks, block, count=group.size)
    block.bound *= group.size
    w.call(group, "reduce_scatter", f"{block.name}, {blocks.name}, ReduceOp.{op}", block, blocks)


@step(3)
def reduce_scatter_tensor(w, group):
    whole, op, bound = w.terms(group, rows=group.size)
    block = w.result(group.ranks, whole, scaled(whole.shape, 1 / group.size), bound)
    arguments = f"{block.name}, {whole.name}, ReduceOp.{op}"
    w.call(group, "reduce_scatter_tensor", arguments, block, whole)


@step(2)
def gather(w, group):
    block, root = w.source(group), w.pick(group.ranks)
    blocks = w.result([root], block, count=group.size)
    arguments = f"{block.name}, {blocks.name} if rank == {root} else None, {root}"
    w.call(group, "gather", arguments, block, blocks)


@step(2)
def scatter(w, group):
    block, root = w.source(group), w.pick(group.ranks)
    blocks = w.result([root], block, count=group.size)
    arguments = f"{block.name}, {blocks.name} if rank == {root} else None, {root}"
    w.call(group, "scatter", arguments, block, blocks)


@step(2)
def all_to_all(w, group):
    shape, dtype = w.shape(), w.pick(DTYPES)
    sent, received = (w.make(group.ranks, shape, dtype, count=group.size) for _ in range(2))
    w.call(group, "all_to_all", f"{received.name}, {sent.name}", received, sent, prefix="")


@step(2)
def all_to_all_single(w, group):
    sent = w.source(group, rows=group.size)
    received = w.result(group.ranks, sent)
    w.call(group, "all_to_all_single", f"{received.name}, {sent.name}", received, sent)


@step(2)
def all_to_all_with_splits(w, group):
    rows = [[w.pick([0, 1, 2, 5, 40]) for _ in group.ranks] for _ in group.ranks]
    columns = [list(column) for column in zip(*rows, strict=True)]
    splits = [f"{table}[{group.place}]" for table in (columns, rows)]
    width, dtype = w.pick([1, 3, 700]), w.pick(DTYPES)
    received, sent = (w.make(group.ranks, f"(sum({each}), {width})", dtype) for each in splits)
    arguments = ", ".join([received.name, sent.name, *splits])
    w.call(group, "all_to_all_single", arguments, received, sent)


@step(2)
def barrier(w, group):
    """It completes the group's earlier calls, which nobody then waits for."""
    earlier = [work for work in w.pending if work.group is group]
    for work in earlier:
        w.emit(work.ranks, f"rely_on({work.name})")
    ending = w.pick([")", ")", ", async_op=True).wait()"])
    w.emit(group.ranks, f"dist.barrier({group.name}{ending}")
    for work in earlier:
        w.pending.remove(work)
        w.look_at(work.ranks, work.values)


@step(1)
def monitored_barrier(w, group):
    w.emit(group.ranks, f"monitored_barrier({group.name}, wait_all_ranks={w.chance(0.5)})")


@step(1)
def all_reduce_coalesced(w, group):
    dtype = w.pick(DTYPES)
    tensors = [w.make(group.ranks, w.shape(1), dtype) for _ in range(w.pick([1, 2, 5]))]
    for tensor in tensors:
        tensor.bound *= group.size
    w.call(group, "all_reduce_coalesced", f"[{', '.join(t.name for t in tensors)}]", *tensors)


@step(2)
def coalescing_manager(w, group):
    w.finish_callbacks()
    function = w.pick(["all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"])
    dtype, calls, values = w.pick(DTYPES), [], []
    for _ in range(w.pick([1, 2, 4])):
        tensors = [w.make(group.ranks, w.shape(1), dtype)]
        if function != "all_reduce":
            whole = w.make(group.ranks, scaled(tensors[0].shape, group.size), dtype)
            tensors.insert(function == "reduce_scatter_tensor", whole)
        tensors[0].bound *= group.size
        calls.append(f"dist.{function}({', '.join(t.name for t in tensors)}, group={group.name})")
        values += tensors
    work = Pending(w.name("w"), group.ranks, group, values)
    w.emit(
        group.ranks, f"with dist._coalescing_manager({group.name}, async_ops=True) as {work.name}:"
    )
    for call in calls:
        w.emit(group.ranks, f"    {call}")
    w.pending.append(work)


@step(2)
def objects(w, group):
    name, root = w.name("o"), w.pick(group.ranks)
    own = f"{{'rank': rank, 'text': 'é' * ({w.pick([0, 3, 5000])} * rank)}}"
    room = f"[None] * {group.size}"
    before, call = w.pick(
        [
            (room, f"all_gather_object({name}, {own}"),
            (f"[{own}, rank]", f"broadcast_object_list({name}, {root}"),
            (f"{room} if rank == {root} else None", f"gather_object({own}, {name}, {root}"),
            ("[None]", f"scatter_object_list({name}, [({own}, r) for r in {group.ranks}], {root}"),
        ]
    )
    w.emit(group.ranks, f"{name} = {before}")
    w.emit(group.ranks, f"dist.{call}, group={group.name})")
    w.emit(group.ranks, f"see({name!r}, repr({name}))")


@step(2)
def callback(w, group):
    """Its call races with the main thread's, and has their size as often as not."""
    first = w.make(group.ranks, w.shape(), "float32")
    second, third = (w.result(group.ranks, first) for _ in range(2))
    calls = [f"dist.all_reduce({t.name}, group={group.name}" for t in (first, second, third)]
    for tensor in (first, second, third):
        tensor.bound *= group.size
    text = f"then({calls[0]}, async_op=True), lambda: {calls[1]}))"
    w.callbacks.append(w.start(group.ranks, text, [first, second]))
    w.call(group, "all_reduce", third.name, third)


# ---- Point to point ----


@step(4)
def messages(w, group):
    if group.size == 1:
        return
    sender, receiver = w.random.sample(group.ranks, 2)
    source = w.pick([sender, sender, None])
    # A tag of its own keeps a receive from any source from taking a later step's message.
    tag = w.count + 100 if source is None or w.chance(0.5) else 0
    pairs = []
    for _ in range(w.pick([1, 1, 3])):
        sent = w.make([sender], w.shape(1), w.pick(DTYPES))
        pairs.append((sent, w.result([receiver], sent)))
    sides = [(sender, "send", receiver, 0), (receiver, "recv", source, 1)]
    w.random.shuffle(sides)
    is_early = w.chance(0.5)

    for number, (rank, function, peer, side) in enumerate(sides):
        for pair in pairs:
            text = f"{function}({pair[side].name}, {peer}, {group.name}, {tag})"
            if (is_early and number == 0) or w.chance(0.5):
                w.start([rank], f"dist.i{text}", [pair[side]])
            else:
                w.emit([rank], f"see('peer', dist.{text})")
                w.look_at([rank], [pair[side]])
        if is_early and number == 0:
            w.emit(group.ranks, f"dist.all_reduce(torch.ones(1), group={group.name})")


@step(2)
def batch_isend_irecv(w, group):
    if group.size == 1:
        return
    w.finish_callbacks()
    operations, values = [], []
    for shift in w.random.sample(range(1, group.size), w.random.randrange(1, group.size)):
        sent = w.make(group.ranks, w.shape(1), w.pick(DTYPES))
        received = w.result(group.ranks, sent)
        for function, tensor, sign in [("isend", sent, "+"), ("irecv", received, "-")]:
            peer = f"{group.ranks}[({group.place} {sign} {shift}) % {group.size}]"
            operations.append(f"dist.P2POp(dist.{function}, {tensor.name}, {peer}, {group.name})")
        values += [sent, received]
    w.random.shuffle(operations)
    w.start(group.ranks, f"dist.batch_isend_irecv([{', '.join(operations)}])", values)


# ---- Functional collectives, and compiled code ----


def functional_call(w, group, x):
    """Of a matrix whose sizes are multiples of the group's."""
    op, dim, g = w.pick(["sum", "sum", "max", "min"]), w.pick([0, 0, 1]), group.name
    return w.pick(
        [
            f"funcol.all_reduce({x}, {op!r}, {g})",
            f"funcol.broadcast({x}, {w.random.randrange(group.size)}, {g})",
            f"funcol.all_gather_tensor({x}, {dim}, {g})",
            f"funcol.reduce_scatter_tensor({x}, {op!r}, {dim}, {g})",
            f"funcol.all_to_all_single({x}, None, None, {g})",
            f"funcol.all_reduce_coalesced([{x}, {x}[0] + 1], {op!r}, {g})",
            f"funcol.all_gather_into_tensor_coalesced([{x}, {x}[0] + 1], {g})",
            f"funcol.reduce_scatter_tensor_coalesced([{x}, {x} + 1], {op!r}, [0, 0], {g})",
        ]
    )


def matrix(w, group):
    shape = (group.size * w.pick([1, 2, 30]), group.size * w.pick([1, 3]))
    return w.make(group.ranks, shape, w.pick(DTYPES), DENSE)


@step(4)
def functional(w, group):
    x = matrix(w, group)
    w.start(group.ranks, f"Lazy({functional_call(w, group, x.name)})", [x])


def compiled(w, group):
    """What follows a graph break is compiled too."""
    x, name, g = matrix(w, group), w.name("f"), group.name
    root, body = w.pick(group.ranks), []
    for _ in range(w.pick([1, 2, 3])):
        body += w.pick(
            [
                [f"results.append({functional_call(w, group, 'x')})"],
                [f"results.append({functional_call(w, group, 'x')})"],
                [f"dist.all_reduce(x, group={g})"],
                [f"dist.all_reduce(x, ReduceOp.MAX, {g}, async_op=True).wait()"],
                [f"dist.broadcast(x, {root}, {g})"],
                [f"dist.barrier({g})"],
                [
                    f"results.append(x.repeat({group.size}, 1))",
                    f"dist.all_gather_into_tensor(results[-1], x, {g})",
                ],
                [
                    f"results.append(x[: len(x) // {group.size}] * 0)",
                    f"dist.reduce_scatter_tensor(results[-1], x, group={g})",
                ],
                ["results.append(x * 0)", f"dist.all_to_all_single(results[-1], x, group={g})"],
            ]
        )
        body += ["results.append(x + 1)", "x = (x + rank).clamp(0, 5)"]
    w.emit(group.ranks, f"def {name}(x):")
    for line in ["results = []", *body, "return results"]:
        w.emit(group.ranks, f"    {line}")
    w.emit(group.ranks, f"{name} = compiled({name})")
    for _ in range(2):
        w.emit(group.ranks, f"see({name!r}, {name}({x.name}.clone()))")


# ---- The course of a program ----


@step(3)
def new_group(w, _):
    ranks = tuple(sorted(w.random.sample(WORLD, w.pick([1, 2, 2, 2, 3, 3, 3, 4]))))
    w.groups.append(Group(w.name("g"), ranks))
    w.emit(WORLD, f"{w.groups[-1].name} = new_group({list(ranks)})")


@step(8)
def wait(w, _):
    if w.pending:
        w.finish(w.pick(w.pending))


@step(4)
def lag(w, group):
    w.emit([w.pick(group.ranks)], f"lag({w.pick([0.001, 0.003, 0.01])})")


@step(1)
def destroy(w, group):
    if group.name != "world":
        tear_down(w, group)


def tear_down(w, group):
    """With the group's collectives in flight, and as often as not one rank yet to call."""
    for work in [work for work in w.pending if work.group is None]:
        w.finish(work)
    if w.chance(0.5):
        lag(w, group)
        w.pick([all_reduce, broadcast, reduce, all_gather, scatter])(w, group)
    w.groups.remove(group)
    w.emit(WORLD, f"destroy({group.name})")


def write(seed):
    w = Writer(seed)
    steps = w.random.choices(list(STEPS), list(STEPS.values()), k=w.random.randrange(4, 24))
    if seed % COMPILED_EVERY == 0:
        steps.insert(w.random.randrange(len(steps)), compiled)
    if w.chance(0.5):
        steps.insert(0, new_group)
    group = w.groups[0]
    for each in steps:
        if group not in w.groups or w.chance(0.4):
            group = w.pick(w.groups)
        w.emit(WORLD, f"# {each.__name__}")
        each(w, group)
    for group in [w.groups[0]] if w.chance(0.1) else w.groups[1:]:
        tear_down(w, group)
    while w.pending:
        w.finish(w.pick(w.pending), "wait")
    return w.text()

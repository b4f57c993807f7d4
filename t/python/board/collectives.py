"""A rank that makes every collective several times, so that the board has all but the first, and
checks each against NumPy. It prints a hash of its results' bits."""

import functools
import hashlib
import itertools

import bpsr
import numpy as np

# Either side of what fits a cache line, a cell and a step.
LENGTHS = (0, 1, 7, 1000, 33_001, 300_007)
TYPES = (np.float16, np.float32, np.float64, np.int8, np.int64)
RULES = {bpsr.Rule.SUM: np.add, bpsr.Rule.MAX: np.maximum, bpsr.Rule.MIN: np.minimum}
bits = hashlib.sha256()


@functools.lru_cache(maxsize=64)
def values(rank, length, kind):
    generator = np.random.default_rng([rank, length])
    return (generator.standard_normal(length) * 9).astype(kind)


def check(call, expected):
    for _ in range(2):
        result = call()
        if expected is None:
            assert result is None
            continue
        slack = 0.1 if result.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(result, expected, rtol=0, atol=slack)
        bits.update(result.tobytes())


def in_place(x, **options):
    x = x.copy()
    return bpsr.push_pull(x, out=x, **options)


def check_all(group, length, kind, rule):
    rank, size, root = group.rank, group.size, length % group.size
    inputs = [values(each, length, kind) for each in group.ranks]
    own, total = inputs[rank], functools.reduce(RULES[rule], inputs)
    cuts = [length * each**2 // size**2 for each in range(size + 1)]
    sizes = [end - start for start, end in itertools.pairwise(cuts)]
    block = slice(cuts[rank], cuts[rank + 1])
    joined = np.concatenate([x[a:b] for x, a, b in zip(inputs, cuts, cuts[1:], strict=False)])
    summing, cutting = {"rule": rule, "group": group}, {"sizes": sizes, "group": group}
    check(lambda: bpsr.push_pull(own, **summing), total)
    check(lambda: in_place(own, **summing), total)
    check(lambda: bpsr.reduce(own, root, **summing), total if rank == root else None)
    check(lambda: bpsr.reduce_scatter(own, sizes=sizes, **summing), total[block])
    check(lambda: bpsr.broadcast(own, root, group=group), inputs[root])
    check(lambda: bpsr.all_gather(own[block], **cutting), joined)
    check(lambda: bpsr.gather(own[block], root, **cutting), joined if rank == root else None)
    check(lambda: bpsr.scatter(own, own[block].copy(), root, **cutting), inputs[root][block])
    pairing = {"send_sizes": sizes, "receive_sizes": [sizes[rank]] * size, "group": group}
    check(lambda: bpsr.all_to_all(own, **pairing), np.concatenate([x[block] for x in inputs]))
    check(lambda: bpsr.barrier(group=group), None)


def main():
    bpsr.init()
    everyone = list(range(bpsr.size()))
    pair = everyone[:0:-1][:2]
    for ranks in (everyone, pair):
        if len(ranks) > 1 and bpsr.rank() in ranks:
            group = bpsr.new_group(ranks)
            kinds, rules = itertools.cycle(TYPES), itertools.cycle([*RULES, bpsr.Rule.SUM])
            for length in LENGTHS * 2:
                check_all(group, length, next(kinds), next(rules))
    print(f"rank {bpsr.rank()}: {bits.hexdigest()}\n", end="")
    bpsr.shutdown()


main()

"""Compressed gradients, with the results that compressors.py gives for them step by step."""

import ctypes

import numpy as np
import reference
from compressors import Compressor, F, Stream, as_type, gradients, weighted_sum
from operations import Call

THRESHOLD = 65536


def hash_of(name):
    class Halves(ctypes.Structure):
        _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))

    function = ctypes.CDLL("libxxhash.so.0").XXH3_128bits
    function.restype = Halves
    return function(name.encode(), ctypes.c_size_t(len(name))).low


class Gradient:
    """A named tensor of a job, with the state that its machines and servers should hold."""

    def __init__(self, job, name, text, count, kind="float32", rule="avg", **options):
        self.make, self.kind, self.rule, self.calls = job.make, kind, rule, 0
        self.options = {"name": name, "compression": text, **options}
        self.options = {key: value for key, value in self.options.items() if value is not None}
        self.start_afresh(text, count)

    def start_afresh(self, text, count):
        is_small = count * np.dtype(reference.TYPES[self.kind]).itemsize < THRESHOLD
        self.count, self.paces = count, {}
        compressor = Compressor("float32" if is_small or text == "none" else text, count)
        name, machines = hash_of(self.options["name"]), self.make.machines
        self.server = Stream(compressor, name)
        self.machines = {m: Stream(compressor, name, machines.index(m) + 1) for m in machines}

    def values(self):
        draws = [gradients(self.make.generator, self.count) for _ in self.make.machines]
        return [draw.astype(reference.TYPES[self.kind]) for draw in draws]

    def _local_sum(self, own):
        """With its weight at the server."""
        if self.rule == "sum":
            return reference.reduce(self.kind, "sum", own, [0] * len(own)), 1
        scale, wide = 1 << (len(own) - 1).bit_length(), float if self.kind == "float64" else F
        partial = sum(v.astype(wide) for v in own) / wide(scale) if len(own) > 1 else own[0]
        return partial.astype(own[0].dtype), F(scale) / F(len(self.make.machines))

    def _send(self, stream, values, rate, scale, momentum=0):
        last_rate, last_scale = self.paces.get(stream.number, (rate, scale))
        self.paces[stream.number], rescale = (rate, scale), scale / last_scale
        return stream.send(values, self.calls, last_rate / rate * rescale, momentum, rescale)

    def step(self, learning_rate=1, loss_scale=1, values=None, joined=None):
        """The next operation. joined is a rank that will not make its call."""
        values = self.values() if values is None else values
        self.calls += 1
        rate, scale = float(F(learning_rate)), float(F(loss_scale))
        present = [(r, m) for r, m in enumerate(self.make.machines) if r != joined]
        sent, weights = [], []
        for machine, stream in self.machines.items():
            if own := [values[r] for r, m in present if m == machine]:
                local, weight = self._local_sum(own)
                sent.append(self._send(stream, local, rate, scale, self.options.get("momentum", 0)))
                weights.append(weight)
        result = self._send(self.server, weighted_sum(sent, weights), rate, scale)
        expected = as_type(result, values[0].dtype)
        options = {"learning_rate": rate, "loss_scale": scale, **self.options}
        return self.make.push_pull(self.count, self.kind, self.rule, values, expected, **options)


def reduce_scatter(job, text, count, kind="float32", rule="avg", **options):
    """The first call of the name text. Each rank's block is coded as a tensor of its own."""
    whole = Gradient(job, text, text, count, kind, rule, **options)
    values, machines = whole.values(), job.make.machines
    calls, fields = [], {"count": count, "type": kind, "rule": rule, **whole.options}
    for rank, block in enumerate(np.array_split(np.arange(count), len(machines))):
        compressor = Compressor(text, -(-count // len(machines)))
        compressor.count, name = len(block), hash_of(text)
        sent, weights = [], []
        for machine in whole.machines:
            own = [each[block] for each, m in zip(values, machines, strict=True) if m == machine]
            local, weight = whole._local_sum(own)
            sent.append(Stream(compressor, name, machines.index(machine) + 1).send(local, 1))
            weights.append(weight)
        expected = values[rank].copy()
        result = Stream(compressor, name).send(weighted_sum(sent, weights), 1)
        expected[block] = as_type(result, expected.dtype)
        calls.append(Call("reduce_scatter", fields, values[rank], expected))
    return calls

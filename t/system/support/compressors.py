"""What compression must give, in NumPy, written from bpsr-compression(7)."""

import dataclasses
import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np

F = np.float32
CASTS = {"float32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
SPARSE_BYTES = {"topk": 6, "randomk": 4}
SIZES = [8 << shift for shift in range(8)]


def stir(*terms):
    """SplitMix64's step, on each term added to the result so far."""
    bits = 0
    for term in terms:
        bits = (bits + term + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        bits ^= bits >> 31
    return bits


def uniforms(key, count):
    bits = np.uint32(key % 2**32) + np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B9)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return ((bits ^ bits >> 16) >> 8) / 2**24


class Compressor:
    """One method, fitted to a tensor of count elements. It reads only tidy text."""

    def __init__(self, text, count):
        head, *options = text.split(",")
        self.method, _, k = head.partition(":")
        self.options = dict(option.split("=") for option in options)
        biased = self.method in ("onebit", "topk", "randomk")
        self.feedback = bool(int(self.options.get("ef", biased)))
        self.count, self.k = count, 0
        if self.method in CASTS:
            width = np.dtype(CASTS[self.method]).itemsize
            self.record_bytes = next((size for size in SIZES if size >= count * width), 1024)
            self.record_elements = self.record_bytes // width
        elif self.method in SPARSE_BYTES:
            self._fit_sparse(Fraction(k), SPARSE_BYTES[self.method])
        else:
            self.k, self.record_bytes = int(k or 0), 256
            elements = {"int8": 252, "onebit": 1792}
            self.record_elements = elements.get(self.method, 2016 // (self.k.bit_length() + 1))

    def _fit_sparse(self, k, width):
        share = k if k < 1 else min(1, k / min(self.count, 1_024_000))
        self.k, self.record_elements = max(1, math.floor(share * self.count)), self.count
        if self.count > 65536 or self.k * width > 1024:
            fitting = (size // width for size in SIZES if size // width <= share * 65536)
            self.k = max(fitting, default=1)
            self.record_elements = min(65536, math.floor(self.k / share + Fraction(1, 2)))
        self.record_bytes = next(size for size in SIZES if size >= self.k * width)

    @property
    def wire_bytes(self):
        return len(self.records()) * self.record_bytes

    def records(self):
        step = self.record_elements
        return [slice(start, start + step) for start in range(0, self.count, step)]

    def round_trip(self, values, name=0, call=1, stream=0):
        """The float32 values that come out of encoding and decoding."""
        with np.errstate(all="ignore"):
            if self.method in CASTS:
                return values.astype(CASTS[self.method]).astype(F)
            result = np.full(self.count, np.nan, F)
            for number, part in enumerate(self.records()):
                if np.isfinite(values[part]).all():
                    salt = [int(self.options.get("seed", 0)), name, number, call]
                    decoded = getattr(self, f"_{self.method}")(values[part], salt, stream)
                    if np.isfinite(decoded).all():
                        result[part] = decoded
            return result

    def _int8(self, x, *_):
        scale = abs(x).max()
        steps = np.rint(x / scale * F(127)).astype(np.int8) if scale else np.zeros(len(x), np.int8)
        return steps.astype(F) / F(127) * scale

    def _onebit(self, x, *_):
        blocks = np.pad(abs(x), (0, -len(x) % 256)).reshape(-1, 16, 16)
        sums = np.cumsum(blocks, axis=1, dtype=F)[:, -1]
        for half in (8, 4, 2, 1):
            sums = sums[:, :half] + sums[:, half:]
        sizes = np.minimum(256, len(x) - 256 * np.arange(len(sums))).astype(F)
        scales = sums[:, 0] / sizes
        if self.options.get("scaling") == "0":
            scales = np.where(np.isfinite(scales), F(1), scales)
        scales = np.repeat(scales, 256)[: len(x)]
        return np.where(x < 0, -scales, scales)

    def _keep(self, x, order):
        kept = order[: max(1, self.k * len(x) // self.record_elements)]
        result = np.zeros_like(x)
        result[kept] += x[kept]
        return result

    def _topk(self, x, *_):
        return self._keep(x, np.argsort(-abs(x), kind="stable"))

    def _randomk(self, x, salt, _):
        d, (high, low) = len(x), divmod(stir(*salt), 2**32)
        stride = next(s for s in itertools.count(high % d) if math.gcd(s, d) == 1)
        return self._keep(x, (low + np.arange(self.k) * stride) % d)

    def _dithering(self, x, salt, stream):
        norm = abs(x).max()
        if self.options.get("normalize") == "l2":
            norm = F(np.sqrt(np.cumsum(x.astype(float) ** 2)[-1]))
        if norm == 0 or np.isinf(norm):
            return np.full_like(x, norm)
        levels = np.arange(self.k + 1.0)
        if self.options.get("partition") == "natural":
            levels = np.append(0, 2 ** levels[:-1])
        top = F(levels[-1])
        place = abs(x) / norm * top
        below = np.minimum(np.searchsorted(levels, place, "right") - 1, self.k - 1)
        chance = (place - levels[below]) / (levels[below + 1] - levels[below])
        level = levels[below + (uniforms(stir(*salt, stream), len(x)) < chance)].astype(F)
        return np.where((x < 0) & (level > 0), -level, level) / top * norm


@dataclasses.dataclass
class Stream:
    """One encoder of a tensor: a machine, or with number 0 the servers."""

    compressor: Compressor
    name: int = 0
    number: int = 0

    def __post_init__(self):
        self.residual = np.zeros(self.compressor.count, F)
        self.velocity = np.zeros(self.compressor.count, F)

    def send(self, values, call, residual_factor=1, momentum=0, rescale=1):
        """What its receiver decodes. rescale is this call's loss scale over the last one's."""
        with np.errstate(all="ignore"):
            values, velocity = values.astype(F), self.velocity
            if momentum:
                velocity = F(momentum) * F(rescale) * velocity + values
                values = values + F(momentum) * velocity
            residual = F(residual_factor) * self.residual
            if self.compressor.feedback:
                values = values + residual
            decoded = self.compressor.round_trip(values, self.name, call, self.number)
            finite = np.ones(len(values), bool)
            if not np.isfinite(decoded).all():
                for part in self.compressor.records():
                    finite[part] = np.isfinite(decoded[part]).all()
            if self.compressor.feedback:
                self.residual = np.where(finite, values - decoded, residual)
            if momentum:
                self.velocity = np.where(finite, velocity, F(rescale) * self.velocity)
            return decoded


def weighted_sum(inputs, weights):
    with np.errstate(all="ignore"):
        return sum((F(weight) * each for each, weight in zip(inputs, weights, strict=True)), F(0))


def as_type(values, dtype):
    """Rounded to a tensor's type, with its one NaN."""
    with np.errstate(all="ignore"):
        return np.where(np.isnan(values), F("nan"), values).astype(dtype)


def gradients(generator, count):
    """Heavy tails, and stretches of different scales."""
    scales = np.repeat(np.exp2(generator.integers(-8, 0, count // 100 + 1)), 100)[:count]
    return (generator.laplace(size=count) * scales).astype(F)

"""Each compressor, with no job, against compressors.py and the properties that it claims."""

import dataclasses
import struct
import subprocess

import numpy as np
import pytest
import reference
from compressors import CASTS, Compressor, F, Stream, as_type, gradients, weighted_sum

FIT, ENCODE, DECODE, RECODE = range(4)
REQUEST = struct.Struct("256s3Q6I7f4x")
ANSWER = struct.Struct("2BH3Ii768s")
FLOATS = ["float16", "bfloat16", "float32", "float64"]
TEXTS = [
    "fp16",
    "bf16,ef=1",
    "int8",
    "onebit",
    "onebit,scaling=0,ef=0",
    "topk:0.01",
    "topk:0.7,ef=0",
    "topk:8",
    "randomk:0.05,seed=9",
    "dithering:4",
    "dithering:300,ef=1,seed=2",
    "dithering:6,partition=natural",
    "dithering:3,normalize=l2",
]


@dataclasses.dataclass
class Fit:
    fields: tuple
    is_refused: bool
    text: str


class Coder:
    """coder.c. Its methods update the arrays of state that they are given."""

    def __init__(self, process):
        self.process = process

    def _ask(self, verb, text, count, inputs=(), kind="float32", **given):
        state = [given.get("residual"), given.get("velocity")]
        request = REQUEST.pack(
            text.encode(),
            count,
            given.get("name", 0),
            given.get("call", 1),
            verb,
            FLOATS.index(kind) + 1,
            given.get("stream", 0),
            len(inputs),
            *(array is not None for array in state),
            *given.get("factors", (1, 0, 0)),
            *[*given.get("weights", ()), 0, 0, 0, 0][:4],
        )
        state = [array for array in state if array is not None]
        self.process.stdin.write(request + b"".join(a.tobytes() for a in [*inputs, *state]))
        self.process.stdin.flush()
        *fields, status, said = ANSWER.unpack(self.process.stdout.read(ANSWER.size))
        if verb == FIT:
            return Fit(tuple(fields), status != 0, said.partition(b"\0")[0].decode())
        out = np.empty(-(-count // fields[3]) * fields[2], np.uint8)
        if verb == DECODE:
            out = np.empty(count, reference.TYPES[kind])
        for array in [out, *state]:
            assert self.process.stdout.readinto(array.view(np.uint8)) == array.nbytes
        return out

    def fit(self, text, count=1_000_000):
        return self._ask(FIT, text, count)

    def encode(self, text, values, **given):
        return self._ask(ENCODE, text, len(values), [values], values.dtype.name, **given)

    def decode(self, text, count, records, kind="float32", **given):
        return self._ask(DECODE, text, count, [records], kind, **given)

    def recode(self, text, count, inputs, **given):
        return self._ask(RECODE, text, count, inputs, **given)

    def round_trip(self, text, values, residual=None, **given):
        records = self.encode(text, values, residual=residual, **given)
        return self.decode(text, len(values), records, **given)


@pytest.fixture
def coder(build):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([build / "t/system/coder"], **pipes) as process:
        yield Coder(process)
    assert process.returncode == 0


def assert_same_bits(found, expected, what):
    bits = f"u{found.itemsize}"
    wrong = np.flatnonzero(found.view(bits) != as_type(expected, found.dtype).view(bits))
    assert not wrong.size, f"{what}: {found[wrong[:3]]} for {expected[wrong[:3]]} at {wrong[:3]}"


def awkward_values(generator, count):
    """Each kind of input that could go wrong."""
    values = gradients(generator, count)
    yield "zeros", np.copysign(F(0), values)
    yield "ties", np.rint(generator.normal(size=count)).astype(F)
    yield "constant", np.full(count, -0.3, F)
    yield "ascending", np.sort(abs(values))
    yield "subnormal", values * F(2.0**-130)
    yield "beyond float16", values * F(2.0**22)
    yield "the largest", np.copysign(np.finfo(F).max, values)
    for special in (np.inf, -np.inf, np.nan):
        yield special, np.where(np.arange(count) == generator.integers(count), F(special), values)


@pytest.mark.parametrize("text", TEXTS)
def test_any_values_follow_the_mathematics(coder, text):
    generator = np.random.default_rng(TEXTS.index(text))
    for count in (1, int(generator.integers(2, 300)), int(generator.integers(2000, 4000))):
        compressor = Compressor(text, count)
        for what, values in awkward_values(generator, count):
            salt = {"name": 2**63 + 5, "call": 2**40 + 3, "stream": 7}
            expected = compressor.round_trip(values, **salt)
            assert_same_bits(coder.round_trip(text, values, **salt), expected, (what, count))


@pytest.mark.parametrize("text", TEXTS)
def test_steps_of_two_workers_and_a_server_follow_the_mathematics(coder, text):
    """The second and third steps overflow in one record, and the loss scale halves after each."""
    number = TEXTS.index(text)
    generator, kind = np.random.default_rng(100 + number), FLOATS[number % 4]
    count = 70_001 if "topk" in text else 5003
    compressor, name = Compressor(text, count), int(generator.integers(2**63))
    streams = [Stream(compressor, name, stream) for stream in range(3)]
    residuals = [np.zeros(count, F) if compressor.feedback else None for _ in streams]
    velocities = [None, np.zeros(count, F), np.zeros(count, F)]
    for call, (factor, rescale) in enumerate([(1, 1), (1.1, 1), (0.6, 0.5), (0.7, 0.5)], 1):
        salt = {"name": name, "call": call}
        given = {"factors": (factor, F(0.9) * F(rescale), 0.9), **salt}
        sent, expected = [], []
        for i in (1, 2):
            values = (gradients(generator, count) * np.float64(1.1)).astype(reference.TYPES[kind])
            if call in (2, 3) and i == 1:
                values[1234] = np.inf
            state = {"residual": residuals[i], "velocity": velocities[i]}
            sent.append(coder.encode(text, values, stream=i, **state, **given))
            expected.append(streams[i].send(values, call, factor, 0.9, rescale))
            assert_same_bits(velocities[i], streams[i].velocity, ("velocity", call))
        weights = [1 / 3, 2]
        records = coder.recode(text, count, sent, weights=weights, residual=residuals[0], **given)
        result = streams[0].send(weighted_sum(expected, weights), call, factor)
        assert_same_bits(coder.decode(text, count, records, kind, **salt), result, call)
        assert np.isfinite(result).all() == (call in (1, 4))
        for residual, stream in zip(residuals, streams, strict=True):
            if compressor.feedback:
                assert_same_bits(residual, stream.residual, ("residual", call))


def test_records_are_laid_out_as_documented(coder):
    def check(text, values, *parts):
        expected = b"".join(parts)
        records = coder.encode(text, np.array(values, F)).tobytes()
        assert records == expected.ljust(Compressor(text, len(values)).wire_bytes, b"\0")

    check("fp16", [1, -2, 65520], struct.pack("3H", 0x3C00, 0xC000, 0x7C00))
    check("bf16", [1, -2], struct.pack("2H", 0x3F80, 0xC000))
    check("int8", [4, -1, 0, -4], struct.pack("f4b", 4, 127, -32, 0, -127))
    signs = [-1, 3] * 128 + [5, 5, -5]
    check("onebit", signs, struct.pack("2f24x", 2, 5), b"\x55" * 32, b"\x04")
    check("topk:2", [1, 7, -2, -9], struct.pack("2f2H", 7, -9, 1, 3))
    check("dithering:4", [8, -2, 0, -8], struct.pack("f2B", 8, 0x38, 0x90))
    check("onebit", [1, np.inf], b"\xff" * 256)


def test_records_have_the_documented_shape_and_little_padding(coder):
    generator = np.random.default_rng(5)
    for _ in range(300):
        count = int(np.exp2(generator.uniform(0, 34)))
        share = f"{np.exp2(generator.uniform(-18, -0.1)):.2g}"
        k = generator.choice([share, str(int(np.exp2(generator.uniform(0, 15))))])
        levels = int(np.exp2(generator.uniform(0, 15)))
        for text in (f"topk:{k}", f"randomk:{k}", f"dithering:{levels}", "fp16"):
            fit, expected = coder.fit(text, count), Compressor(text, count)
            assert "unknown" not in fit.text
            assert fit.fields[2:5] == (expected.record_bytes, expected.record_elements, expected.k)
    ratios = {"bf16": 2, "int8": 3.93, "onebit": 27.9, "topk:0.01": 66, "randomk:0.01": 99}
    for text, ratio in ratios.items():
        assert 4e7 / Compressor(text, 10**7).wire_bytes > ratio - 0.001, text


@pytest.mark.parametrize("text", ["onebit", "topk:0.05", "randomk:0.05", "int8,ef=1", "bf16,ef=1"])
def test_error_feedback_loses_nothing_and_stays_bounded(coder, text):
    generator, count = np.random.default_rng(6), 2000
    mean, residual, owed = generator.normal(size=count), np.zeros(count, F), np.zeros(count)
    rates, norms = 0.1 * 0.997 ** np.arange(301), []
    for call in range(1, len(rates)):
        values = (mean + generator.normal(size=count)).astype(F)
        factors = (rates[call - 1] / rates[call], 0, 0)
        sent = coder.round_trip(text, values, residual, call=call, factors=factors)
        owed += rates[call] * (values - sent.astype(float))
        norms.append(np.linalg.norm(owed))
    np.testing.assert_allclose(rates[-1] * residual, owed, rtol=1e-4, atol=1e-4)
    # What is owed would double from the middle to the end if feedback didn't repay it.
    assert max(norms[225:]) < 1.2 * max(norms[:150])


@pytest.mark.parametrize("options", ["", ",partition=natural", ",normalize=l2"])
def test_dithering_has_no_bias_and_streams_are_independent(coder, options):
    text, values = f"dithering:3{options}", np.random.default_rng(7).normal(size=60).astype(F)
    draws = [
        coder.round_trip(text, values, call=call, stream=stream)
        for call in range(1, 301)
        for stream in (0, 1)
    ]
    errors = np.array(draws, float) - values
    widest_gap = np.linalg.norm(values) / 3 if "l2" in options else abs(values).max() / 2
    assert abs(errors.mean(axis=0)).max() < 5 * widest_gap / 2 / np.sqrt(len(draws))
    for other in (errors[1:-1:2], errors[2::2]):
        assert abs(np.corrcoef(errors[:-2:2].ravel(), other.ravel())[0, 1]) < 0.05


def test_randomk_favours_no_element_and_depends_on_its_salt(coder):
    def chosen(text="randomk:0.1", **salt):
        return coder.round_trip(text, np.ones(6000, F), **salt)

    draws = np.array([chosen(call=call) for call in range(1, 401)])
    assert (draws.sum(axis=1) == 600).all()
    # Each element's count is binomial, with mean 40 and deviation 6.
    assert abs(draws.sum(axis=0) - 40).max() < 30
    assert draws.sum(axis=0).std() == pytest.approx(6, rel=0.1)
    assert (chosen(stream=3) == chosen()).all()
    for other in (chosen(name=1), chosen("randomk:0.1,seed=1")):
        assert (other * chosen()).sum() < 300


def test_topk_keeps_the_largest_of_many_float16_though_it_is_last(coder):
    values = np.random.default_rng(8).uniform(-1, 1, 100_000).astype(np.float16)
    values[-1] = 2
    result = coder.round_trip("topk:0.01", values)
    assert (result[-1], np.count_nonzero(result)) == (2, 1000)


def test_state_that_has_overflowed_is_dropped(coder):
    residual, ones = np.full(100, 1e38, F), np.ones(100, F)
    assert np.isnan(coder.round_trip("onebit", ones, residual, factors=(100, 0, 0))).all()
    assert (coder.round_trip("onebit", ones, residual) == 1).all()


def test_indices_and_levels_out_of_range_do_no_harm(coder):
    pairs = np.frombuffer(struct.pack("2f2H4x", 7, 9, 65535, 2), np.uint8)
    assert list(coder.decode("topk:2", 4, pairs)) == [0, 0, 9, 0]
    codes = np.frombuffer(struct.pack("fB251x", 8, 0xFE), np.uint8)
    for text in ("dithering:4", "dithering:4,partition=natural"):
        assert list(coder.decode(text, 2, codes)) == [8, -8]


def test_casts_round_every_boundary_to_even(coder):
    for text in ("fp16", "bf16"):
        exact = np.arange(0x7C00, dtype=np.uint16).view(CASTS[text]).astype(F)
        middles = (exact[:-1] + exact[1:]) / 2
        values = np.concatenate([exact, -middles, np.nextafter(middles, F(np.inf))])
        assert_same_bits(coder.round_trip(text, values), values.astype(CASTS[text]).astype(F), text)


SPELLINGS = {
    "no compression": ["", " ", "none", "None", "off", "''"],
    "bf16": ["bf16", "BF16\r\n", "bfloat16", '"bf16"', "bf16,", "bf16,ef=0"],
    "fp16 with error feedback": ["fp16,ef=1", "float16, EF = true", "fp16;ef=vanilla"],
    "onebit with error feedback": ["onebit", "OneBit", "one-bit", "1bit", "onebit,scaling=True"],
    "unscaled onebit": ["onebit,scaling=0,ef=0", "onebit, ef=no, scaling=false"],
    "topk (170 in 17000) with error feedback": [
        *("topk:0.01", " Top-K : .01 ", "top_k=1e-2", "topk:1%", "topk,k=0.01", "topk:10000"),
        *("topk:1e4", "topk:1.0 %"),
    ],
    "topk (1 in 65536) with error feedback": ["topk:1", "topk:+1"],
    "dithering:1": ["dithering:1", "dithering:1.0"],
    "randomk (256 in 25600) from seed 4294967295": ["randomk:0.01,seed=4294967295,ef=0"],
    "dithering:4": ["dithering:4", "dithering:4.0,partition=linear,normalize=0"],
    "natural l2 dithering:4": ["dithering:4,partition=natural,normalize=L2"],
}
REFUSALS = {
    "the compressors are none, bf16": ["zip", "topk 0.01", ":4", ",ef=1", "float32"],
    "share between 0 and 1 or a whole count": ["topk", "topk:0", "topk:1.5", "randomk:1e99"],
    "k must be a number": ["topk:", "topk:-1", "topk:nan", "topk:200%", "topk:0.1.2", "topk:1e"],
    "to keep every element use none": [
        *("topk:1.0", "randomk:1.0", "topk:1.", "topk:1e0", "topk,k=10E-1", "topk:100%"),
        *("randomk:100.0 %", "topk:0.99999999999999999999"),
    ],
    "has a decimal point": ["topk:0,01", "topk,0.01"],
    "from 1 to 32767 levels": ["dithering", "dithering:0.5", "dithering:32768"],
    "from 1 to 127 levels": ["dithering:128,partition=natural"],
    "diverges with the l2 norm": ["dithering:4,normalize=l2,ef=1"],
    "k is only for topk": ["onebit:4", "int8:8"],
    "seed is only for randomk and dithering": ["topk:1,seed=1"],
    "scaling is only for onebit": ["int8,scaling=0"],
    "ef is only for a compressor": ["none,ef=1"],
    "ef must be 0 or 1": ["onebit,ef", "onebit,ef=2", "onebit,ef=maybe"],
    "seed must be a whole number": ["randomk:1,seed=-1", "randomk:1,seed=4294967296"],
    "gives k twice": ["topk:1,k=2"],
    "momentum is an option of the call": ["onebit,momentum=0.9"],
    "the options are ef": ["onebit,topk:1", "onebit,=1"],
    "too long": ["onebit" + ", " * 110],
}


def test_text_is_read_as_people_type_it(coder):
    for meaning, texts in SPELLINGS.items():
        assert [coder.fit(text).text for text in texts] == [meaning] * len(texts)
    for complaint, texts in REFUSALS.items():
        for text in texts:
            fit = coder.fit(text)
            assert fit.is_refused, text
            assert fit.text.startswith(f'the text is "{text[:50]}'), fit.text
            assert complaint in fit.text, fit.text

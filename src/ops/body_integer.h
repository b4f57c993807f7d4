/* The kernels of one integer type. body.h includes this for each, after defining NAME, INTEGER and
 * INTEGER_BITS, its unsigned twin, in which arithmetic wraps. */

#define INTEGERS NAME(vector)
#define BITS NAME(bits)
typedef INTEGER INTEGERS VECTOR_OF(INTEGER, LANES(INTEGER));
typedef INTEGER_BITS BITS VECTOR_OF(INTEGER_BITS, LANES(INTEGER));

KERNEL_INLINE BITS NAME(combine)(bpsr_rule rule, BITS left, BITS right) {
    switch (rule) {
    case BPSR_MIN:
        return SELECT((BITS)((INTEGERS)left < (INTEGERS)right), left, right);
    case BPSR_MAX:
        return SELECT((BITS)((INTEGERS)left > (INTEGERS)right), left, right);
    case BPSR_PROD:
        return left * right;
    case BPSR_BAND:
        return left & right;
    case BPSR_BOR:
        return left | right;
    case BPSR_BXOR:
        return left ^ right;
    default:
        return left + right;
    }
}

KERNEL_INLINE BITS NAME(term)(bool as_truth, const void *input, size_t at) {
    BITS values;
    memcpy(&values, (const char *)input + at * sizeof(INTEGER), sizeof(values));
    return as_truth ? (BITS)(values != 0) & 1 : values;
}

KERNEL_INLINE void NAME(block)(bpsr_rule rule, bool as_truth, const struct bpsr_pass *pass,
                               size_t at, size_t vectors) {
    const size_t start = pass->input_start + at;
    BITS block[BLOCK_VECTORS];
    UNROLL_BLOCK
    for (size_t v = 0; v < vectors; v++)
        block[v] = NAME(term)(as_truth, pass->inputs[0], start + v * LANES(INTEGER));
    for (uint32_t input = 1; input < pass->input_count; input++) {
        UNROLL_BLOCK
        for (size_t v = 0; v < vectors; v++) {
            BITS term = NAME(term)(as_truth, pass->inputs[input], start + v * LANES(INTEGER));
            block[v] = NAME(combine)(rule, block[v], term);
        }
    }
    char *out = (char *)pass->out + at * sizeof(INTEGER);
    UNROLL_BLOCK
    for (size_t v = 0; v < vectors; v++)
        memcpy(out + v * sizeof(BITS), &block[v], sizeof(BITS));
}

KERNEL_INLINE size_t NAME(sweep)(bpsr_rule rule, bool as_truth, const struct bpsr_pass *pass,
                                 size_t at, size_t to) {
    const size_t lanes = LANES(INTEGER);
    for (; to - at >= BLOCK_VECTORS * lanes; at += BLOCK_VECTORS * lanes)
        NAME(block)(rule, as_truth, pass, at, BLOCK_VECTORS);
    for (; to - at >= lanes; at += lanes)
        NAME(block)(rule, as_truth, pass, at, 1);
    return at;
}

/* Sums are 64 bits wide, so int64 is summed as two halves. The compiler vectorises the widening
 * better from these loops of a fixed length than from vector conversions. */
KERNEL size_t NAME(average)(const struct bpsr_pass *pass, size_t at, size_t to) {
    const bool in_halves = _Generic((INTEGER)0, int64_t : true, default : false);
    for (; to - at >= LANES(INTEGER); at += LANES(INTEGER)) {
        int64_t sums[LANES(INTEGER)] = {0};
        uint64_t low_sums[LANES(INTEGER)] = {0};
        for (uint32_t input = 0; input < pass->input_count; input++) {
            const char *from = pass->inputs[input];
            from += (pass->input_start + at) * sizeof(INTEGER);
            for (size_t lane = 0; lane < LANES(INTEGER); lane++) {
                INTEGER value;
                memcpy(&value, from + lane * sizeof(value), sizeof(value));
                sums[lane] += in_halves ? (int64_t)value >> 32 : (int64_t)value;
                if (in_halves)
                    low_sums[lane] += (uint64_t)value & UINT32_MAX;
            }
        }
        INTEGER_BITS means[LANES(INTEGER)];
        for (size_t lane = 0; lane < LANES(INTEGER); lane++)
            means[lane] = in_halves ? (INTEGER_BITS)floor_divide_wide(sums[lane], low_sums[lane],
                                                                      pass->input_count)
                                    : (INTEGER_BITS)floor_divide(sums[lane], pass->input_count);
        memcpy((char *)pass->out + at * sizeof(INTEGER), means, sizeof(means));
    }
    return at;
}

KERNEL size_t NAME(pass)(const struct bpsr_pass *pass, size_t from, size_t to) {
    switch (pass->rule) {
    case BPSR_AVG:
        return NAME(average)(pass, from, to);
    case BPSR_MIN:
        return NAME(sweep)(BPSR_MIN, false, pass, from, to);
    case BPSR_MAX:
        return NAME(sweep)(BPSR_MAX, false, pass, from, to);
    case BPSR_PROD:
        return NAME(sweep)(BPSR_PROD, false, pass, from, to);
    case BPSR_BAND:
        return NAME(sweep)(BPSR_BAND, false, pass, from, to);
    case BPSR_BOR:
        return NAME(sweep)(BPSR_BOR, false, pass, from, to);
    case BPSR_BXOR:
        return NAME(sweep)(BPSR_BXOR, false, pass, from, to);
    default:
        return NAME(sweep)(BPSR_SUM, false, pass, from, to);
    }
}

#undef BITS
#undef INTEGERS
#undef INTEGER_BITS
#undef INTEGER
#undef NAME

/* The kernels of one accumulator type. body.h includes this for each, after defining NAME, REAL,
 * REAL_BITS and REAL_NAN_BITS, and the NAME()d element_bytes, largest, load and store. */

#define REALS NAME(vector)
#define BITS NAME(bits)
typedef REAL REALS VECTOR_OF(REAL, LANES(REAL));
typedef REAL_BITS BITS VECTOR_OF(REAL_BITS, LANES(REAL));

KERNEL_INLINE REALS NAME(select)(BITS mask, REALS yes, REALS no) {
    return (REALS)SELECT(mask, (BITS)yes, (BITS)no);
}

KERNEL_INLINE REALS NAME(magnitude)(REALS values) {
    return (REALS)((BITS)values & (~(REAL_BITS)0 >> 1));
}

/* False for NaN. */
KERNEL_INLINE BITS NAME(within)(REALS values, REAL limit) {
    return (BITS)(NAME(magnitude)(values) <= limit);
}

KERNEL_INLINE BITS NAME(is_nan)(REALS values) {
    return (BITS)(values != values); // NOLINT(misc-redundant-expression): the test for NaN.
}

KERNEL_INLINE REALS NAME(canonical)(REALS values) {
    return (REALS)SELECT(NAME(is_nan)(values), REAL_NAN_BITS, (BITS)values);
}

KERNEL_INLINE REALS NAME(combine)(bpsr_rule rule, REALS left, REALS right) {
    if (rule == BPSR_SUM || rule == BPSR_AVG)
        return left + right;
    if (rule == BPSR_PROD)
        return left * right;

    /* Equal values differ at most in the sign of zero. A NaN on the right loses no comparison. */
    BITS equal = (BITS)(left == right);
    BITS left_wins = rule == BPSR_MIN ? (BITS)(left < right) : (BITS)(left > right);
    BITS winner = (BITS)NAME(select)(left_wins | NAME(is_nan)(left), left, right);
    return (REALS)(rule == BPSR_MIN ? winner | (equal & (BITS)left)
                                    : winner & (~equal | (BITS)left));
}

KERNEL_INLINE REALS NAME(term)(bpsr_type type, bpsr_rule rule, const struct bpsr_pass *pass,
                               uint32_t input, size_t at) {
    const char *from = pass->inputs[input];
    REALS values = NAME(load)(type, from + (pass->input_start + at) * NAME(element_bytes)(type));
    return rule == BPSR_AVG ? values * (REAL)pass->weight : values;
}

KERNEL_INLINE void NAME(fold)(bpsr_type type, bpsr_rule rule, const struct bpsr_pass *pass,
                              size_t at, size_t vectors, REALS *block) {
    UNROLL_BLOCK
    for (size_t v = 0; v < vectors; v++) {
        if (pass->resume)
            memcpy(&block[v], (const REAL *)pass->carry + at + v * LANES(REAL), sizeof(REALS));
        else
            block[v] = NAME(term)(type, rule, pass, 0, at + v * LANES(REAL));
    }
    for (uint32_t input = pass->resume ? 0 : 1; input < pass->input_count; input++) {
        UNROLL_BLOCK
        for (size_t v = 0; v < vectors; v++) {
            REALS term = NAME(term)(type, rule, pass, input, at + v * LANES(REAL));
            block[v] = NAME(combine)(rule, block[v], term);
        }
    }
}

/* False if a quotient is NaN or out of range. */
KERNEL_INLINE bool NAME(divide)(bpsr_type type, const struct bpsr_pass *pass, size_t vectors,
                                REALS *block) {
    BITS fit = ~(BITS){0};
    UNROLL_BLOCK
    for (size_t v = 0; v < vectors; v++) {
        if (pass->reciprocal > 0)
            block[v] *= (REAL)pass->reciprocal;
        else
            block[v] /= (REAL)pass->divisor;
        fit &= NAME(within)(block[v], NAME(largest)(type));
    }
    words mask; /* A lone float64 lane is wider than this, and so can't be cast. */
    memcpy(&mask, &fit, sizeof(mask));
    return mask_all(mask);
}

/* Hardware prefetchers stop at each page, and follow few streams. This may point past a buffer. */
KERNEL_INLINE void NAME(prefetch)(bpsr_type type, const struct bpsr_pass *pass, size_t at) {
    const size_t bytes = NAME(element_bytes)(type);
    for (size_t line = 0; line < BLOCK_VECTORS * LANES(REAL) * bytes; line += CACHE_LINE_BYTES) {
        size_t ahead = at * bytes + line + PREFETCH_BYTES;
        for (uint32_t input = 0; input < pass->input_count; input++)
            __builtin_prefetch(BEYOND(pass->inputs[input], pass->input_start * bytes + ahead));
        if (pass->out != NULL)
            __builtin_prefetch(BEYOND(pass->out, ahead), 1);
    }
}

/* False, with nothing written, if the block needs a rescue. */
KERNEL_INLINE bool NAME(block)(bpsr_type type, bpsr_rule rule, const struct bpsr_pass *pass,
                               size_t at, size_t vectors) {
    REALS block[BLOCK_VECTORS];
    if (vectors == BLOCK_VECTORS && LANES(REAL) > 1)
        NAME(prefetch)(type, pass, at);
    NAME(fold)(type, rule, pass, at, vectors, block);

    if (pass->out == NULL) {
        UNROLL_BLOCK
        for (size_t v = 0; v < vectors; v++)
            memcpy((REAL *)pass->carry + at + v * LANES(REAL), &block[v], sizeof(REALS));
        return true;
    }
    if (pass->rule != BPSR_AVG) {
        UNROLL_BLOCK
        for (size_t v = 0; v < vectors; v++)
            block[v] = NAME(canonical)(block[v]);
    } else if (!NAME(divide)(type, pass, vectors, block)) {
        return false;
    }
    UNROLL_BLOCK
    for (size_t v = 0; v < vectors; v++) {
        char *to = (char *)pass->out + (at + v * LANES(REAL)) * NAME(element_bytes)(type);
        NAME(store)(type, to, block[v]);
    }
    return true;
}

KERNEL_INLINE size_t NAME(sweep)(bpsr_type type, bpsr_rule rule, const struct bpsr_pass *shared,
                                 size_t at, size_t to) {
    const struct bpsr_pass pass =
        *shared; /* No store can alias a copy, so it stays in registers. */
    const size_t lanes = LANES(REAL);
    while (to - at >= BLOCK_VECTORS * lanes && NAME(block)(type, rule, &pass, at, BLOCK_VECTORS))
        at += BLOCK_VECTORS * lanes;
    while (to - at >= lanes && NAME(block)(type, rule, &pass, at, 1))
        at += lanes;
    return at;
}

KERNEL_INLINE size_t NAME(pass)(bpsr_type type, const struct bpsr_pass *pass, size_t from,
                                size_t to) {
    if (pass->rule == BPSR_MIN)
        return NAME(sweep)(type, BPSR_MIN, pass, from, to);
    if (pass->rule == BPSR_MAX)
        return NAME(sweep)(type, BPSR_MAX, pass, from, to);
    if (pass->rule == BPSR_PROD)
        return NAME(sweep)(type, BPSR_PROD, pass, from, to);
    /* Weights of 1 fold as a sum, since some processors multiply subnormals very slowly. */
    if (pass->rule == BPSR_AVG && pass->weight != 1)
        return NAME(sweep)(type, BPSR_AVG, pass, from, to);
    return NAME(sweep)(type, BPSR_SUM, pass, from, to);
}

KERNEL size_t NAME(rescue)(const struct bpsr_rescue *rescue, size_t at, size_t to) {
    const REAL finite = _Generic((REAL)0, float : FLT_MAX, double : DBL_MAX);
    const REALS largest = (REALS){0} + NAME(largest)(rescue->type);
    const REAL divisor = (REAL)rescue->divisor;

    for (; to - at >= LANES(REAL); at += LANES(REAL)) {
        REALS sums, scaled_sums;
        memcpy(&sums, (const REAL *)rescue->sums + at, sizeof(sums));
        memcpy(&scaled_sums, (const REAL *)rescue->scaled_sums + at, sizeof(scaled_sums));
        REALS means = NAME(select)(NAME(within)(sums, finite), sums / divisor,
                                   scaled_sums / divisor * (REAL)rescue->scale);

        /* A scaled sum is finite just when all its inputs are. */
        BITS inputs_finite = NAME(within)(scaled_sums, finite);
        means = NAME(select)(inputs_finite & (BITS)(means > largest), largest, means);
        means = NAME(select)(inputs_finite & (BITS)(means < -largest), -largest, means);
        char *out = (char *)rescue->out + at * NAME(element_bytes)(rescue->type);
        NAME(store)(rescue->type, out, NAME(canonical)(means));
    }
    return at;
}

#undef BITS
#undef REALS
#undef REAL_NAN_BITS
#undef REAL_BITS
#undef REAL
#undef NAME

/* Seeded random numbers (SplitMix64). C leaves the order of arguments and of initializers open, so
 * make one draw in each expression, or two compilers will give two traces. */
#ifndef BPSR_T_SIM_KERNEL_RANDOM_H
#define BPSR_T_SIM_KERNEL_RANDOM_H

#include <stdbool.h>
#include <stdint.h>

struct dice {
    uint64_t state;
};

static inline uint64_t dice_roll(struct dice *dice) {
    uint64_t bits = dice->state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

/* A hash of two numbers. */
static inline uint64_t mix(uint64_t first, uint64_t second) {
    struct dice dice = {first};
    dice.state = dice_roll(&dice) ^ second;
    return dice_roll(&dice);
}

/* Both ends are included. */
static inline int64_t dice_between(struct dice *dice, int64_t least, int64_t most) {
    return most <= least ? least
                         : least + (int64_t)(dice_roll(dice) % (uint64_t)(most - least + 1));
}

static inline int dice_below(struct dice *dice, int count) {
    return (int)dice_between(dice, 0, count - 1);
}

/* Never, if odds is 0. */
static inline bool dice_one_in(struct dice *dice, int odds) {
    return odds > 0 && dice_below(dice, odds) == 0;
}

/* Each power of two is about as likely as any other. least must be positive. */
static inline int64_t dice_spread(struct dice *dice, int64_t least, int64_t most) {
    int64_t ceiling = most >> dice_below(dice, 64 - __builtin_clzll((most / least) | 1));
    return dice_between(dice, ceiling / 2 > least ? ceiling / 2 : least, ceiling);
}

#endif

// out[i] = the element of some rank among image[i + tap - before], for the taps in the footprint
//
// Elements become unsigned keys that ascend as they do, with NaN last. There are three methods:
//   EXTREME  The least key. For the highest element, keys are inverted.
//   NETWORK  A small window lies in registers, and goes through a fixed network of comparisons.
//   BITS     The key is found a bit at a time, by counting the keys below a guess, so a window may have any size.
#define EXTREME 0
#define NETWORK 1
#define BITS 2
const uint KEY_BITS = $key_bits;
#define RANK own(7u)
#define INVERSION (RANK == ~0u ? ALL : Value(0u))

#if $key_bits == 64
#define Value uvec2
const Value ALL = uvec2(~0u), TOP = uvec2(0u, F32_SIGN), INFINITY = uvec2(0u, 0x7ff00000u);
#define is_less less_u64
#define least(a, b) (is_less(a, b) ? a : b)
#define greatest(a, b) (is_less(a, b) ? b : a)
#define with_bit(n) shift_left_u64(uvec2(1u, 0u), n)
#define as_bits(key) (key)
#else
#define Value uint
const Value ALL = ~0u >> (32u - KEY_BITS), TOP = 1u << (KEY_BITS - 1u), INFINITY = F32_INF;
#define is_less(a, b) ((a) < (b))
#define least min
#define greatest max
#define with_bit(n) (1u << (n))
#define as_bits(key) uvec2(key, 0u)
#endif

#if $is_floating
const Value LEAST_KEY = ~(INFINITY | TOP);
Value as_key(Value bits) { return is_less(INFINITY, bits & ~TOP) ? ALL : is_less(bits, TOP) ? bits | TOP : ~bits; }
Value from_key(Value key) { return is_less(key, TOP) ? ~greatest(key, LEAST_KEY) : key ^ TOP; }
#else
#define as_key(bits) ((bits) ^ ($is_signed == 1 ? TOP : Value(0u)))
#define from_key as_key
#endif

#if $method == EXTREME
#define as_value(bits) (as_key(Value(bits) & ALL) ^ INVERSION)
#else
#define as_value(bits) as_key(Value(bits) & ALL)
#endif

$sliding

#if $has_footprint
#define counts(line, tap) ((tap) < TAPS && read_$table(TABLE + (line) * TAPS + (tap)).x != 0u)
#else
#define counts(line, tap) ((tap) < TAPS)
#endif

// Does `action` with each `key` in the window of each output `n`.
#define for_each_key(action) for (uint line = 0u; line < LINES; line++) { \
    next_line(); \
    load(STEP, RUN - 1u, 0u); \
    for (uint tap = 0u; tap < TAPS; tap += STEP) { \
        step_to(tap) \
        [[unroll]] for (uint t = 0u; t < STEP; t++) if (counts(line, tap + t)) { \
            [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) { Value key = held[n + t * WIDTH]; action; } \
        } \
    } \
}

void main() {
    if (!find_outputs()) return;
    outside = as_value($outside);
    Value found[OUTPUTS];
#if $method == EXTREME
    [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) found[n] = ALL;
    for_each_key(found[n] = least(found[n], key))
    [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) found[n] ^= INVERSION;
#elif $method == NETWORK
    // By columns, which neighbouring outputs share. The compiler then makes the comparisons that they share only once.
    const uint HEIGHT = $lines, COUNT = HEIGHT * $taps;
    Value columns[HELD * HEIGHT];
    [[unroll]] for (uint line = 0u; line < HEIGHT; line++) {
        next_line();
        load(0u, HELD, 0u);
        [[unroll]] for (uint n = 0u; n < HELD; n++) columns[n * HEIGHT + line] = held[n];
    }
#define ORDER(a, b) { Value low = least(keys[a], keys[b]); keys[b] = greatest(keys[a], keys[b]); keys[a] = low; }
    [[unroll]] for (uint n = 0u; n < RUN; n++) {
        Value keys[COUNT];
        [[unroll]] for (uint k = 0u; k < COUNT; k++)
            keys[k] = $has_footprint == 0 || counts(k % HEIGHT, k / HEIGHT) ? columns[n * HEIGHT + k] : ALL;
        $network
    }
#else
    [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) found[n] = Value(0u);
    [[dont_unroll]] for (uint bit = KEY_BITS; bit-- > 0u;) {
        uint below[OUTPUTS];
        [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) {
            found[n] |= with_bit(bit);
            below[n] = 0u;
        }
        for_each_key(below[n] += uint(is_less(key, found[n])))
        [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) if (below[n] > RANK) found[n] ^= with_bit(bit);
    }
#endif
    [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) results[n] = as_bits(from_key(found[n]));
    store_results();
}

// out[i] = cast(sum over taps of weights[tap] * image[i + tap - before] / divisor)
//
// `precise` stands only in functions of plain numbers: glslang crashes as it follows one into these arrays.
// In float64 the terms are added one by one in the order asked for, so that every device truncates to the same integer.
// In float32 short partial sums join a total in two parts, and a sum that overflows is taken again at a smaller scale.
#define Value $real
Value as_value(uvec2 bits) { return $as_value; }

$sliding

layout(constant_id = 13) const bool IS_PAIRED = false;
#define LEADING_TAP $schedule.x  // past the window if there is none
#define LATER_TAPS $schedule.y
#define PAIR_SIGN (own(7u) & F32_SIGN)
#define IS_SPARSE ((own(7u) & 1u) != 0u)
#define weight_at(tap) as_weight(read_$table(TABLE + (tap)))
Value as_weight(uvec2 bits) { return $as_weight; }

Value sums[OUTPUTS];

#if $is_double
#define scaled(weight) (weight)
double with_term(double sum, double weight, double value) {
    precise double next = add_f64(sum, multiply_f64(weight, value));
    return next;
}
#else
const uint PARTIAL_TERMS = 12u;
const float SHRINK = 1.0 / 18446744073709551616.0;
float scale = 1.0, totals[OUTPUTS], errors[OUTPUTS];
#define scaled(weight) ((weight) * scale)
#define with_term(sum, weight, value) add_f32(multiply_f32(weight, value), sum)

// What rounding took from the addend, if the total was the larger. If not, the error is small beside the addend.
vec2 sum_and_loss(float total, float addend) {
    precise float sum = add_f32(total, addend), lost = add_f32(subtract_f32(total, sum), addend);
    return vec2(sum, lost);
}

void join_sums() {
    [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) {
        vec2 joined = sum_and_loss(totals[n], sums[n]);
        totals[n] = joined.x;
        errors[n] = add_f32(errors[n], joined.y);
        sums[n] = 0.0;
    }
}
#endif

void add_window() {
    uint pending = 0u;
    [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) sums[n] = 0.0;
    for (uint line = 0u; line < LINES; line++) {
        next_line();
#if $is_double
        if (LEADING_TAP < TAPS) {
            load(0u, RUN, LEADING_TAP);
            double weight = weight_at(LEADING_TAP);
            [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) sums[n] = with_term(-0.0LF, weight, held[n]);
        }
        // The far ends of the pairs slide the other way, in the second half of `held`.
        if (IS_PAIRED) load(SPAN, RUN - 1u, TAPS);
#endif
        load(STEP, RUN - 1u, 0u);
        for (uint tap = 0u; tap < LATER_TAPS; tap += STEP) {
            Value weights[STEP];
            [[unroll]] for (uint t = 0u; t < STEP; t++) weights[t] = weight_at(line * TAPS + min(tap + t, TAPS - 1u));
            step_to(tap)
            if (IS_PAIRED) {
                [[unroll]] for (uint n = 1u; n <= (RUN - 1u) * WIDTH; n++)
                    held[HELD * WIDTH - n] = held[(HELD - STEP) * WIDTH - n];
                load(SPAN, STEP, TAPS - tap - STEP);
            }
            [[unroll]] for (uint t = 0u; t < STEP; t++) {
                if (tap + t >= LATER_TAPS || (IS_SPARSE && !(abs(weights[t]) > $negligible))) continue;
                [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) {
                    Value value = held[n + t * WIDTH];
                    if (IS_PAIRED) value = add_$f(value, flip_sign_$f(held[n + (HELD - RUN - t) * WIDTH], PAIR_SIGN));
                    sums[n] = with_term(sums[n], scaled(weights[t]), value);
                }
            }
#if !$is_double
            if ((pending += STEP) >= PARTIAL_TERMS) {
                join_sums();
                pending = 0u;
            }
#endif
        }
    }
}

#if $divides
#define divided(sum) divide_$f(sum, $divisor)
#else
#define divided(sum) (sum)
#endif
uvec2 as_result(Value sum) { return $as_result; }

void main() {
    if (!find_outputs()) return;
    outside = $outside;
#if $is_double
    add_window();
    [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) results[n] = as_result(divided(sums[n]));
#else
    float found[OUTPUTS];
    for (bool is_first = true;; is_first = false) {
        [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) totals[n] = errors[n] = 0.0;
        add_window();
        bool are_finite = true;
        [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) {
            float sum = add_f32(totals[n], isfinite_f32(errors[n]) ? add_f32(sums[n], errors[n]) : sums[n]);
            sum = divided(sum);
            found[n] = is_first ? sum : isfinite_f32(found[n]) || isnan_f32(sum) ? found[n] : sum * (1.0 / SHRINK);
            are_finite = are_finite && isfinite_f32(sum);
        }
        if (are_finite || !is_first) break;
        scale = SHRINK;
    }
    [[unroll]] for (uint n = 0u; n < OUTPUTS; n++) results[n] = as_result(found[n]);
#endif
    store_results();
}

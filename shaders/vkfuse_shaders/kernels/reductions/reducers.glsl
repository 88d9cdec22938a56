// The running states of floating-point reductions. Each is the bits of four numbers, so that all travel alike.

// Shrunk by this, the terms of the longest array cannot overflow together.
const $real SHRINK_$f = 1.0 / F32_TWO_64;

// On a device that flushes, terms are lifted until even what rounding loses of them is a normal number.
#ifdef FLUSHES_$f
#define as_term_$f(x) lifted_$f(x, PLACES_$f + 2)
#define from_terms_$f(x) lowered_$f(x, 0.0, PLACES_$f + 2)
#else
#define as_term_$f(x) (x)
#define from_terms_$f(x) (x)
#endif

// (sum, what rounding has lost of it), and the same of the shrunk terms, which stands in if the first overflows.
// Knuth's two-sum makes the error independent of the length. The stand-in has Dekker's, which is half the work.
Quad total_added_$f($real4 old, $real x, $real unshrunk, $real shrink) {
    precise $real sum = old.x + x;
    precise $real taken = sum - old.x;
    precise $real lost = old.y + ((old.x - (sum - taken)) + (x - taken));
    $real shrunk_sum = mad_$f(unshrunk, shrink, old.z);
    precise $real shrunk_lost = old.w + mad_$f(unshrunk, shrink, old.z - shrunk_sum);
    return quad_$f($real4(sum, lost, shrunk_sum, shrunk_lost));
}

Quad total_push_$f(Quad state, $real x) { return total_added_$f(values_$f(state), as_term_$f(x), x, SHRINK_$f); }

// Terms that were float16 cannot overflow, so Dekker's sum alone will do. Its shrunk copy only has to pass on infinity.
Quad halves_push_$f(Quad state, $real x) {
    $real4 old = values_$f(state);
    precise $real term = as_term_$f(x), sum = old.x + term;
    precise $real lost = old.y + ((old.x - sum) + term);
    return quad_$f($real4(sum, lost, 0.0, 0.0));
}

Quad halves_sealed_$f(Quad state) {
    $real4 parts = values_$f(state);
    return quad_$f($real4(parts.xy, parts.x * SHRINK_$f, 0.0));
}

Quad total_merge_$f(Quad first, Quad second) {
    $real4 a = values_$f(first), b = values_$f(second);
    precise $real lost = a.y + b.y, shrunk_lost = a.w + b.w;
    return total_added_$f($real4(a.x, lost, a.z, shrunk_lost), b.x, b.z, 1.0);
}

// Whether the sum fits. If not, `total` is the shrunk one. Once that is infinite, its lost part is NaN.
bool total_fits_$f(Quad state, out $real total) {
    $real4 parts = values_$f(state);
    precise $real sum = parts.x + parts.y, shrunk = parts.z + parts.w;
    total = isfinite_$f(sum) ? sum : isfinite_$f(shrunk) ? shrunk : parts.z;
    return isfinite_$f(sum);
}

$real total_$f(Quad state) {
    $real total;
    bool fits = total_fits_$f(state, total);
    precise $real grown = total * F32_TWO_64;
    return fits ? from_terms_$f(total) : grown;
}

$real mean_$f(Quad state, $real count) {
    $real total;
    bool fits = total_fits_$f(state, total);
    precise $real mean = divide_$f(total, count), grown = mean * F32_TWO_64;
    return fits ? from_terms_$f(mean) : grown;
}

// (m, what rounding has lost of it, k) for the product m * 2^k, with |m| from 1 to 2 unless it is zero, infinite or
// NaN. Partial products come in no useful order, so they must not overflow.
bool has_exponent_$f($real x) { return isfinite_$f(x) && abs(x) > 0.25; }

Quad product_merge_$f(Quad first, Quad second) {
    $real4 a = values_$f(first), b = values_$f(second);
    precise $real rounded = a.x * b.x;
    if (!has_exponent_$f(rounded)) return quad_$f($real4(rounded, 0.0, 0.0, 0.0));
    $real lost = mad_$f(a.x, b.y, mad_$f(a.y, b.x, -residual_$f(a.x, b.x, rounded)));
    precise $real high = rounded + lost;
    precise $real low = lost - (high - rounded);
    $real moved = $real(abs(high) >= 2.0) - $real(abs(high) < 1.0), scale = moved > 0.0 ? 0.5 : moved < 0.0 ? 2.0 : 1.0;
    return quad_$f($real4(high * scale, low * scale, a.z + b.z + moved, 0.0));
}

Quad product_push_$f(Quad state, $real x) {
    int exponent = 0;
#if $is_double
    if (is_ordinary_f64(x)) x = copysign_f64(significand_f64(x, exponent), x);
#else
    if (magnitude_f32(x) - 1u < F32_INF - 1u) {
        uint significand = significand_f32(x, exponent);
        int shift = 23 - findMSB(significand);
        exponent -= 127 + shift;
        x = copysign_f32(uintBitsToFloat((significand << shift) + (126u << 23)), x);
    }
#endif
    return product_merge_$f(state, quad_$f($real4(x, 0.0, exponent, 0.0)));
}

$real product_$f(Quad state) {
    $real4 parts = values_$f(state);
    $real reach = $is_double == 1 ? 1200.0 : 250.0;
    return has_exponent_$f(parts.x) ? scale_$f(parts.x, int(clamp(parts.z, -reach, reach))) : parts.x;
}

// (count, mean, what rounding has lost of the mean, sum of squared deviations): Welford's update and Chan's merge.
// With the mean in one float32, a spread of 1 about a mean of 1e6 would be wrong in the third digit.
// They are those of half of each term, so that no deviation overflows.
//
// float32 has too little range for the squares, so they are summed shrunk too. That sum is negative, and takes the
// other's place once they near overflow. Until the state is sealed, it has a fifth word.
#if defined(FLUSHES_$f) && !$is_double
const $real LIFT_SQUARES_$f = 4294967296.0;
#else
const $real LIFT_SQUARES_$f = 1.0;
#endif
#if $is_double
#define fitting_squares_f64(lifted, shrunk) (lifted)
#else
#define fitting_squares_f32(lifted, shrunk) (shrunk > -16.0 && lifted >= 0.0 ? lifted : shrunk)
#endif
#define shrunk_squares_$f(kept) min(kept, kept * (-SHRINK_$f / LIFT_SQUARES_$f))

Quad moments_moved_$f($real4 old, $real count, $real step, $real squares) {
    precise $real low = old.z + step;
    precise $real mean = old.y + low;
    precise $real taken = mean - old.y;
    precise $real lost = low - taken;
    return quad_$f($real4(count, mean, lost, squares));
}

#if $is_double
#define share_f64 divide_f64
#else
#define share_f32(part, whole) (part * reciprocal_of_large_f32(whole))
#endif

Quad moments_push_$f(Quad state, $real x) {
    $real4 old = values_$f(state);
    $real count = old.x + 1.0;
    precise $real deviation = mad_$f(x, 0.5, -old.y) - old.z;
    precise $real step = share_$f(deviation, count);
    precise $real left = deviation - step;
    precise $real lifted = deviation * LIFT_SQUARES_$f;
    Quad pushed = moments_moved_$f(old, count, step, lifted * left + old.w);  // not fma, which may flush
#if !$is_double
    pushed.high.x = floatBitsToUint(mad_f32(deviation * -SHRINK_f32, left, uintBitsToFloat(state.high.x)));
#endif
    return pushed;
}

Quad moments_push_number_$f(Quad state, $real x) { return isnan_$f(x) ? state : moments_push_$f(state, x); }

Quad moments_sealed_$f(Quad state) {
    $real4 parts = values_$f(state);
    return quad_$f($real4(parts.xyz, fitting_squares_$f(parts.w, uintBitsToFloat(state.high.x))));
}

Quad moments_merge_$f(Quad first, Quad second) {
    $real4 a = values_$f(first), b = values_$f(second);
    if (a.x == 0.0) return second;
    if (b.x == 0.0) return first;
    precise $real deviation = (b.y - a.y) + (b.z - a.z);
    precise $real step = deviation * share_$f(b.x, a.x + b.x);
    precise $real lifted = (a.w + b.w) + (deviation * LIFT_SQUARES_$f * a.x) * step;
    precise $real shrunk = (shrunk_squares_$f(a.w) + shrunk_squares_$f(b.w)) + (deviation * -SHRINK_$f * a.x) * step;
    return moments_moved_$f(a, a.x + b.x, step, fitting_squares_$f(lifted, shrunk));
}

$real variance_$f(Quad state, $real ddof) {
    $real4 parts = values_$f(state);
    $real scale = parts.w < 0.0 ? 4.0 / SHRINK_$f : 4.0 / LIFT_SQUARES_$f;
    precise $real variance = multiply_$f(divide_$f(abs(parts.w), max(parts.x - ddof, 0.0)), scale);
    return variance;
}

$real variance_of_numbers_$f(Quad state, $real ddof) {
    return values_$f(state).x > max(ddof, 0.0) ? variance_$f(state, ddof) : nan_$f();
}

$real least_number_$f($real a, $real b) { return isnan_$f(a) ? b : isnan_$f(b) ? a : minimum_$f(a, b); }
$real greatest_number_$f($real a, $real b) { return isnan_$f(a) ? b : isnan_$f(b) ? a : maximum_$f(a, b); }

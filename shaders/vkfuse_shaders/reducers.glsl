// The running states of floating-point reductions. Each is the bits of four numbers, so that all travel alike.

// (sum, what rounding has lost of it). Knuth's two-sum makes the error independent of the length.
Quad total_added_$f($real old_sum, $real old_lost, $real x) {
    precise $real sum = old_sum + x;
    precise $real taken = sum - old_sum;
    precise $real lost = old_lost + ((old_sum - (sum - taken)) + (x - taken));
    return quad_$f($real4(sum, lost, 0.0, 0.0));
}

Quad total_push_$f(Quad state, $real x) { return total_added_$f(values_$f(state).x, values_$f(state).y, x); }

Quad total_merge_$f(Quad first, Quad second) {
    $real4 a = values_$f(first), b = values_$f(second);
    precise $real lost = a.y + b.y;
    return total_added_$f(a.x, lost, b.x);
}

// Once the sum is infinite, the lost part is NaN and means nothing.
$real total_$f(Quad state) {
    $real4 parts = values_$f(state);
    precise $real sum = parts.x + parts.y;
    return isfinite_$f(parts.y) ? sum : parts.x;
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
    if (magnitude_f32(x) < 1u << 23) {
        x = copysign_f32(0.0, x);
    } else if (isfinite_f32(x)) {
        exponent = int(magnitude_f32(x) >> 23) - 127;
        x = intBitsToFloat(floatBitsToInt(x) - (exponent << 23));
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
Quad moments_moved_$f($real4 old, $real count, $real step, $real squares) {
    precise $real low = old.z + step;
    precise $real mean = old.y + low;
    precise $real taken = mean - old.y;
    precise $real lost = low - taken;
    return quad_$f($real4(count, mean, lost, squares));
}

$real share_$f($real part, $real whole) {
#if $is_double
    return divide_f64(part, whole);
#else
    return part / whole;
#endif
}

Quad moments_push_$f(Quad state, $real x) {
    $real4 old = values_$f(state);
    $real count = old.x + 1.0;
    precise $real deviation = (x - old.y) - old.z;
    precise $real step = share_$f(deviation, count);
    precise $real left = deviation - step;
    return moments_moved_$f(old, count, step, fma(deviation, left, old.w));
}

Quad moments_push_number_$f(Quad state, $real x) { return isnan_$f(x) ? state : moments_push_$f(state, x); }

Quad moments_merge_$f(Quad first, Quad second) {
    $real4 a = values_$f(first), b = values_$f(second);
    if (a.x == 0.0) return second;
    if (b.x == 0.0) return first;
    precise $real deviation = (b.y - a.y) + (b.z - a.z);
    precise $real step = deviation * share_$f(b.x, a.x + b.x);
    precise $real squares = (a.w + b.w) + (deviation * a.x) * step;
    return moments_moved_$f(a, a.x + b.x, step, squares);
}

$real variance_$f(Quad state, $real ddof) {
    return divide_$f(values_$f(state).w, max(values_$f(state).x - ddof, 0.0));
}

$real variance_of_numbers_$f(Quad state, $real ddof) {
    return values_$f(state).x > max(ddof, 0.0) ? variance_$f(state, ddof) : nan_$f();
}

$real least_number_$f($real a, $real b) { return isnan_$f(a) ? b : isnan_$f(b) ? a : min(a, b); }
$real greatest_number_$f($real a, $real b) { return isnan_$f(a) ? b : isnan_$f(b) ? a : max(a, b); }

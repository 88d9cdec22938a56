// IEEE 754's answers on a device whose arithmetic takes subnormal numbers for zero. They are lifted among the normal
// numbers by their bits, computed with there, and lowered again. Magnitudes are those of `magnitude_$f`.
#if $is_double
const uint FIELD_f64 = 1u << 20;
const int LIFT_f64 = 192, BIAS_f64 = 1023, PLACES_f64 = 52;
#define from_magnitude_f64(word) packDouble2x32(uvec2(0u, word))
#define plus_fields_f64(x, n) packDouble2x32(unpackDouble2x32(x) + uvec2(0u, uint(n) << 20))
#else
const uint FIELD_f32 = 1u << 23;
const int LIFT_f32 = 96, BIAS_f32 = 127, PLACES_f32 = 23;
#define from_magnitude_f32(word) uintBitsToFloat(word)
#define plus_fields_f32(x, n) uintBitsToFloat(floatBitsToUint(x) + (uint(n) << 23))
#endif
#define with_field_$f(n) from_magnitude_$f(uint(n) * FIELD_$f)

$real off_zero_$f($real x) { return magnitude_$f(x) - 1u < FIELD_$f - 1u ? plus_fields_$f(x, 1) : x; }

#if $flushes
// x * 2^n.
$real lifted_$f($real x, int n) {
    precise $real subnormal = plus_fields_$f(abs_$f(x), n + 1) - with_field_$f(n + 1);
    precise $real normal = x * with_field_$f(BIAS_$f + n);
    return magnitude_$f(x) < FIELD_$f ? copysign_$f(subnormal, x) : normal;
}

// (x + lost) / 2^n, where `lost` is what rounding took from x. Only its sign counts, and only at a tie.
$real lowered_$f($real x, $real lost, int n) {
    $real least = with_field_$f(n + 1), size = abs_$f(x);
    precise $real sum = size + least;
    precise $real rest = size - (sum - least);
    bool goes_on = lost != 0.0 && signbit_$f(rest) == (signbit_$f(lost) != signbit_$f(x));
    if (goes_on && abs(rest) == with_field_$f(n - PLACES_$f)) sum += 2.0 * rest;
    precise $real normal = x * with_field_$f(BIAS_$f - n);
    return size < least ? copysign_$f(plus_fields_$f(sum, -n - 1), x) : normal;
}

// Beside a larger number, a subnormal is lost to rounding anyway.
$real add_$f($real a, $real b) {
    precise $real sum = a + b;
    [[dont_flatten]] if (max(magnitude_$f(a), magnitude_$f(b)) < uint(PLACES_$f + 4) * FIELD_$f) {
        precise $real lifted = lifted_$f(a, LIFT_$f) + lifted_$f(b, LIFT_$f);
        sum = lowered_$f(lifted, 0.0, LIFT_$f);
    }
    return sum;
}

$real multiply_$f($real a, $real b) {
    precise $real product = a * b;
    [[dont_flatten]] if (min(min(magnitude_$f(a), magnitude_$f(b)), magnitude_$f(product)) < 2u * FIELD_$f) {
        bool is_first = magnitude_$f(a) < magnitude_$f(b);
        $real smaller = lifted_$f(is_first ? a : b, LIFT_$f), larger = is_first ? b : a;
        precise $real lifted = smaller * larger;
        product = lowered_$f(lifted, -residual_$f(smaller, larger, lifted), LIFT_$f);
    }
    return product;
}

// Whether x is not zero, and so small that rounding its square loses a subnormal number.
bool is_tiny_$f($real x) { return magnitude_$f(x) - 1u < uint(BIAS_$f / 2 + PLACES_$f) * FIELD_$f; }

// a, or a lifted if it takes that to compare it with b.
$real comparable_$f($real a, $real b) {
    return max(magnitude_$f(a), magnitude_$f(b)) < FIELD_$f ? lifted_$f(a, LIFT_$f) : a;
}

#if !$is_double
// A subnormal quotient needs a lifted, and a subnormal divisor needs both, unless the quotient overflows anyway.
float divide_f32(float a, float b) {
    bool is_small = magnitude_f32(a) + 100u * FIELD_f32 < magnitude_f32(b);
    bool lifts_both = min(magnitude_f32(a), magnitude_f32(b)) < FIELD_f32 && abs(a) < 1073741824.0 && !is_small;
    float top = is_small || lifts_both ? lifted_f32(a, LIFT_f32) : a, bottom = lifts_both ? lifted_f32(b, LIFT_f32) : b;
    float quotient = divide_normal_f32(top, bottom);
    return is_small ? lowered_f32(quotient, 0.0, LIFT_f32) : quotient;
}
#endif
#endif

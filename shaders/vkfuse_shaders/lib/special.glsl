// The functions that few shaders need, built on maths.glsl and maths64.glsl and held to the same bounds.

// The next float from a towards b, by one step of its bits.
$real nextafter_$f($real a, $real b) {
    if (!ordered_$f(a, b)) return isnan_$f(a) ? a : b;
#if $is_double
    uvec2 from = rank_f64(a), to = rank_f64(b);
    if (from == to) return b;
    if (iszero_f64(a)) return copysign_f64(packDouble2x32(uvec2(1u, 0u)), b);
    return packDouble2x32(add_u64(unpackDouble2x32(a), widen_i32(less_i64(from, to) != signbit_f64(a) ? 1 : -1)));
#else
    if (rank_f32(a) == rank_f32(b)) return b;
    if (magnitude_f32(a) == 0u) return copysign_f32(uintBitsToFloat(1u), b);
    return intBitsToFloat(floatBitsToInt(a) + ((rank_f32(a) < rank_f32(b)) != signbit_f32(a) ? 1 : -1));
#endif
}

#if !$is_double
// The same for float16.
float nextafter_f16(float a, float b) {
    if (!ordered_f32(a, b) || rank_f32(a) == rank_f32(b)) return isnan_f32(a) ? a : b;
    if (magnitude_f32(a) == 0u) return copysign_f32(1.0 / 16777216.0, b);
    return decode_f16((encode_f16(a) + ((rank_f32(a) < rank_f32(b)) != signbit_f32(a) ? 1u : 0xffffu)) & 0xffffu);
}
#endif

// sqrt(a^2 + b^2), with both scaled by the power of two that brings the larger near 1. Infinity wins over NaN.
$real hypot_$f($real a, $real b) {
    const uint last = uint(2 * BIAS_$f), infinite = (last + 1u) * FIELD_$f;
    uint first = magnitude_$f(a), second = magnitude_$f(b), larger = max(first, second);
    uint field = clamp(larger / FIELD_$f, 1u, last - 1u);
    $real down = with_field_$f(last - field), up = with_field_$f(field);
    precise $real x = multiply_$f(a, down), y = multiply_$f(b, down);
    precise $real square = mad_$f(x, x, y * y);
    precise $real root = multiply_$f(sqrt_moderate_$f(square), up);
    uint special = first == infinite || second == infinite ? infinite : larger == 0u ? 0u : infinite + FIELD_$f / 2u;
    return larger - 1u < infinite - 1u ? root : from_magnitude_$f(special);
}

// From here on, asinh and acosh are ln(2x) to the last place, and x^2 would in the end overflow.
const $real HYPERBOLA_END_$f = 268435456.0;

$real log1p_or_doubled_$f($real x, $real near) {
    bool far = x > HYPERBOLA_END_$f;
    $real logarithm = log1p_$f(far ? x - 1.0 : near);
#if $is_double
    return add_ln2_f64(int(far), logarithm);
#else
    return mad_f32(float(far), 0.6931472, logarithm);
#endif
}

// ln(1 + |x| + x^2 / (1 + sqrt(1 + x^2))).
$real asinh_$f($real x) {
    precise $real square = x * x;
    precise $real near = abs(x) + divide_$f(square, 1.0 + sqrt_moderate_$f(1.0 + square));
    return isnan_$f(x) || abs(x) < 1e-9 ? x : copysign_$f(log1p_or_doubled_$f(abs(x), near), x);
}

// ln(1 + t + sqrt(t^2 + 2t)) with t = x - 1.
$real acosh_$f($real x) {
    precise $real t = x - 1.0;
    precise $real near = t + sqrt_$f(mad_$f(t, t, t + t));
    return isnan_$f(x) || x < 1.0 ? nan_$f() : log1p_or_doubled_$f(x, near);
}

// ln(1 + 2|x| / (1 - |x|)) / 2.
$real atanh_$f($real x) {
    precise $real rest = 1.0 - abs(x);
    $real size = 0.5 * log1p_$f(divide_$f(2.0 * abs(x), rest));
    return isnan_$f(x) || abs(x) < 1e-9 ? x : rest < 0.0 ? nan_$f() : copysign_$f(size, x);
}

#if $is_double
// x + x P(x^2) below 1, then 1 - e^(-x^2) Q(2 / (|x| + 2) - 1 / 2) until that is 1.
// P and Q interpolate at Chebyshev's nodes.
double erf_f64(double x) {
    precise double s = x * x;
    double u = divide_f64(2.0, abs(x) + 2.0) - 0.5;
    double p = mad_f64(s, -7.795898827002142e-10lf, 1.3720064546777686e-08lf);
    p = horner_f64(s, p, -1.6208483801871705e-07lf, 1.6447424703317362e-06lf, -1.492473690741966e-05lf);
    p = horner_f64(s, p, 0.00012055294904839707lf, -0.0008548325975389692lf, 0.0052239776071164225lf);
    p = horner_f64(s, p, -0.02686617064323777lf, 0.11283791670945006lf);
    p = horner_f64(s, p, -0.37612638903183543lf, 0.12837916709551256lf);
    double q = horner_f64(u, 0.06417709956997757lf, -0.014910613061427274lf, -0.05762061391700811lf);
    q = horner_f64(u, q, 0.05662168154851339lf, 0.02820416326212272lf, -0.08927588983268794lf);
    q = horner_f64(u, q, 0.01114987582789271lf, 0.12569309706407708lf, -0.054217164676866714lf);
    q = horner_f64(u, q, -0.22391877592811435lf, 0.05972627845587584lf, 0.6318286481268203lf);
    q = horner_f64(u, q, 0.9666327769698795lf, 0.8543716948279158lf, 0.25539567631050575lf);
    double bell = exp_f64(-s);
    precise double near = add_f64(x, multiply_f64(x, p));
    double far = abs(x) < 6.0 ? mad_f64(-bell, q, 1.0) : 1.0lf;
    return isnan_f64(x) ? x : copysign_f64(abs(x) < 1.0 ? near : far, x);
}
#else
// x + x P(x^2) up to 1, within 2^-24; then 1 - 2^Q(|x|), within 2^-25, where Q falls without end. The power is so
// small a part of the result that the guaranteed error of the built-in exp2 fits.
float erf_f32(float x) {
    precise float s = x * x;
    float p = horner_f32(s, horner_f32(s, -0.00056312163, 0.004917484, -0.026711227), 0.11280175, -0.37612325, 0.12837912);
    float q = horner_f32(abs(x), -0.0016597444, 0.02132062, -0.12787306);
    precise float near = add_f32(x, multiply_f32(x, p));
    precise float far = 1.0 - exp2(horner_f32(abs(x), q, -0.9442264, -1.6121242, -0.0038540617));
    return mix(near, signed_as_f32(far, x), abs(x) > 1.0);
}
#endif

#if !$is_double
// Numbers in two parts, the leading one in x: a + b, and a * b + c.
vec2 add_parts_f32(vec2 a, vec2 b) {
    precise float sum = a.x + b.x;
    precise float taken = sum - a.x;
    precise float lost = ((a.x - (sum - taken)) + (b.x - taken)) + (a.y + b.y);
    precise float high = sum + lost;
    precise float low = lost - (high - sum);
    return vec2(high, low);
}

vec2 mad_parts_f32(vec2 a, vec2 b, vec2 c) {
    precise float product = a.x * b.x;
    return add_parts_f32(vec2(product, mad_f32(a.x, b.y, mad_f32(a.y, b.x, -residual_f32(a.x, b.x, product)))), c);
}

// (e^x + offset) * 2^64 in two parts, to about 2^-46, for x from -130 to 1. The scale keeps the low part from flushing.
vec2 scaled_exp_parts_f32(float x, float offset) {
    precise float k = mad_f32(x, F32_LOG2_E, F32_ROUNDER) - F32_ROUNDER;
    vec2 r = mad_parts_f32(vec2(-k, 0.0), vec2(F32_LN2_LOW, 5.497923e-14), vec2(mad_f32(k, -F32_LN2_HIGH, x), 0.0));
    float upper = horner_f32(r.x, 2.0876756e-09, 2.5052108e-08, 2.755732e-07, 2.7557319e-06);
    vec2 p = vec2(horner_f32(r.x, upper, 2.4801588e-05, 0.0001984127), 0.0);
    p = mad_parts_f32(p, r, vec2(0.0013888889, -3.3631094e-11));
    p = mad_parts_f32(p, r, vec2(0.008333334, -4.346172e-10));
    p = mad_parts_f32(p, r, vec2(0.041666668, -1.2417635e-09));
    p = mad_parts_f32(p, r, vec2(0.16666667, -4.967054e-09));
    p = mad_parts_f32(mad_parts_f32(p, r, vec2(0.5, 0.0)), r, vec2(1.0, 0.0));
    float scale = intBitsToFloat((int(k) + 64 + 127) << 23);
    return mad_parts_f32(p, r * scale, vec2(mad_f32(offset, F32_TWO_64, scale), 0.0));
}
#endif

// The larger + ln(1 + e^-(their distance)). Where those two cancel, float32 goes by ln(1 + (e^larger - 1) + e^smaller)
// in two parts. float64 cancels there as NumPy's does.
$real logaddexp_$f($real a, $real b) {
    if (!ordered_$f(a, b)) return isnan_$f(a) ? a : b;
    $real larger = maximum_$f(a, b), smaller = minimum_$f(a, b);
    if (isinf_$f(larger)) return larger;
    // The exponential would magnify what rounding the distance loses.
    precise $real distance = smaller - larger;
    precise $real taken = distance - smaller;
    precise $real lost = (smaller - (distance - taken)) - (larger + taken);
    $real ratio = exp_$f(distance);
    precise $real refined = add_$f(ratio, multiply_$f(ratio, lost));
    $real gain = log1p_$f(distance > -1000.0 ? refined : ratio);
    precise $real result = add_$f(larger, gain);
#if !$is_double
    [[dont_flatten]] if (larger <= -F32_LEAST_NORMAL && larger > -3.0 * gain - 1e-30 && smaller > -130.0) {
        vec2 excess = add_parts_f32(scaled_exp_parts_f32(larger, -1.0), scaled_exp_parts_f32(smaller, 0.0));
        result = log1p_f32(multiply_f32(excess.x, 1.0 / F32_TWO_64));
    }
#endif
    return result;
}

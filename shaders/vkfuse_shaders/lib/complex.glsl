// Complex arithmetic and order, with NumPy's answers. A value is a $real2: its real part in x, its imaginary part in y.
#if $is_double
dvec2 decode_c128(uvec4 bits) { return dvec2(packDouble2x32(bits.xy), packDouble2x32(bits.zw)); }
uvec4 encode_c128(dvec2 z) { return uvec4(unpackDouble2x32(z.x), unpackDouble2x32(z.y)); }
#endif

#define minus_$f(x) flip_sign_$f(x, F32_SIGN)
#define hidden_$c(z, zero) $real2(hidden_$f((z).x, zero), hidden_$f((z).y, zero))
// That of the larger part, as `magnitude_$f` gives it.
#define magnitude_$c(z) max(magnitude_$f((z).x), magnitude_$f((z).y))
#define two_to_$f(k) with_field_$f(BIAS_$f + (k))
#define INFINITE_$f (uint(2 * BIAS_$f + 1) * FIELD_$f)

bool isnan_$c($real2 z) { return magnitude_$c(z) > INFINITE_$f; }
bool isinf_$c($real2 z) { return any(bvec2(isinf_$f(z.x), isinf_$f(z.y))); }
bool isfinite_$c($real2 z) { return magnitude_$c(z) < INFINITE_$f; }
bool iszero_$c($real2 z) { return magnitude_$c(z) == 0u; }

$real2 conj_$c($real2 z) { return $real2(z.x, minus_$f(z.y)); }
$real2 negative_$c($real2 z) { return $real2(minus_$f(z.x), minus_$f(z.y)); }
$real2 round_$c($real2 z) { return $real2(round_$f(z.x), round_$f(z.y)); }

$real2 add_$c($real2 a, $real2 b) {
    precise $real x = add_$f(a.x, b.x), y = add_$f(a.y, b.y);
    return $real2(x, y);
}

$real2 subtract_$c($real2 a, $real2 b) {
    precise $real x = subtract_$f(a.x, b.x), y = subtract_$f(a.y, b.y);
    return $real2(x, y);
}

// z times a real number.
$real2 scaled_$c($real2 z, $real factor) {
    precise $real x = multiply_$f(z.x, factor), y = multiply_$f(z.y, factor);
    return $real2(x, y);
}

// In float64 it is fused as NumPy's is, so that a chaotic iteration takes the same course. float32's fma may flush.
$real2 multiply_$c($real2 a, $real2 b) {
#if $is_double && !defined(FLUSHES_f64)
    precise double across = a.y * b.y, along = a.y * b.x;
    return dvec2(mad_f64(a.x, b.x, -across), mad_f64(a.x, b.y, along));
#else
    precise $real x = subtract_$f(multiply_$f(a.x, b.x), multiply_$f(a.y, b.y));
    precise $real y = add_$f(multiply_$f(a.x, b.y), multiply_$f(a.y, b.x));
    return $real2(x, y);
#endif
}

// An even k such that z * 2^k keeps clear of both ends of the range. It is 0 for nearly all numbers.
int moderation_$c($real2 z) {
    const int margin = PLACES_$f + 4;
    uint size = magnitude_$c(z);
    return size < uint(margin) * FIELD_$f ? 2 * margin : size > uint(2 * BIAS_$f - 4) * FIELD_$f ? -8 : 0;
}

// Smith's method: both are divided by the larger part of b.
$real2 divide_$c($real2 a, $real2 b) {
    int top = moderation_$c(a), bottom = moderation_$c(b);
    a = scaled_$c(a, two_to_$f(top));
    b = scaled_$c(b, two_to_$f(bottom));
    bool is_steep = abs(b.y) > abs(b.x), by_zero = iszero_$c(b);
    $real larger = is_steep ? b.y : b.x, smaller = is_steep ? b.x : b.y;
    $real ratio = divide_$f(smaller, larger);
    precise $real size = larger + smaller * ratio;
    $real inverse = divide_$f(1.0, by_zero ? 0.0 : size);
    $real2 leaning = scaled_$c(a, ratio), first = is_steep ? leaning : a, second = is_steep ? a : leaning;
    $real2 turned = add_$c(first, $real2(second.y, minus_$f(second.x)));
    return scaled_$c(scaled_$c(by_zero ? a : turned, inverse), two_to_$f(bottom - top));
}

// The same for a = 1, except that NumPy gives NaN for zero.
$real2 reciprocal_$c($real2 b) {
    $real factor = two_to_$f(moderation_$c(b));
    b = scaled_$c(b, factor);
    bool is_steep = abs(b.y) > abs(b.x);
    $real larger = is_steep ? b.y : b.x, smaller = is_steep ? b.x : b.y;
    $real ratio = divide_$f(smaller, larger);
    precise $real size = larger + smaller * ratio;
    $real major = divide_$f(1.0, size), minor = divide_$f(ratio, size);
    return scaled_$c(conj_$c(is_steep ? $real2(minor, major) : $real2(major, minor)), factor);
}

// The k for which the larger part of z / 2^k lies from 3/4 up to 3/2, for a finite z that is not zero.
int exponent_$c($real2 z) {
    bool is_tiny = magnitude_$c(z) < FIELD_$f;
    precise $real2 lifted = $real2(lifted_$f(z.x, 64), lifted_$f(z.y, 64));
    uint size = is_tiny ? magnitude_$c(lifted) : magnitude_$c(z);
    return int((size + FIELD_$f / 2u) / FIELD_$f) - BIAS_$f - 64 * int(is_tiny);
}

// z * 2^k, for any k.
$real2 shifted_$c($real2 z, int k) {
    k = clamp(k, 9 - 3 * BIAS_$f, 3 * BIAS_$f - 9);
    int third = k / 3;
    return scaled_$c(scaled_$c(scaled_$c(z, two_to_$f(third)), two_to_$f(third)), two_to_$f(k - 2 * third));
}

// ---- Numbers in two parts, the leading one first ----

// a * b + c, for real ones.
$real2 long_mad_$f($real2 a, $real2 b, $real2 c) {
    precise $real product = a.x * b.x, sum = product + c.x;
    precise $real taken = sum - product;
    precise $real lost = ((product - (sum - taken)) + (c.x - taken)) + c.y;
    precise $real rest = lost + mad_$f(a.x, b.y, mad_$f(a.y, b.x, -residual_$f(a.x, b.x, product)));
    precise $real high = sum + rest;
    precise $real low = rest - (high - sum);
    return $real2(high, low);
}

// The same for complex ones, whose real part is xy and whose imaginary part is zw.
#define long_mad_$c(a, b, c) $real4(long_mad_$f((a).xy, (b).xy, long_mad_$f(-(a).zw, (b).zw, (c).xy)), \
                                    long_mad_$f((a).xy, (b).zw, long_mad_$f((a).zw, (b).xy, (c).zw)))
$real4 long_$c($real2 z) { return $real4(z.x, 0.0, z.y, 0.0); }

// ---- Order: by the real parts, then the imaginary ones ----

#define is_less_$f(a, b) all(bvec2(comparable_$f(a, b) < comparable_$f(b, a), ordered_$f(a, b)))
#define is_equal_$f(a, b) all(bvec2(comparable_$f(a, b) == comparable_$f(b, a), ordered_$f(a, b)))

bool equal_$c($real2 a, $real2 b) { return all(bvec2(is_equal_$f(a.x, b.x), is_equal_$f(a.y, b.y))); }

bool less_$c($real2 a, $real2 b) {
    bool by_real = is_less_$f(a.x, b.x), ties = is_equal_$f(a.x, b.x), by_imag = is_less_$f(a.y, b.y);
    return ordered_$f(a.y, b.y) && (by_real || (ties && by_imag));
}

bool less_equal_$c($real2 a, $real2 b) { return any(bvec2(less_$c(a, b), equal_$c(a, b))); }

// The first that has a NaN, or else the first extreme.
$real2 minimum_$c($real2 a, $real2 b) { return any(bvec2(isnan_$c(a), less_equal_$c(a, b))) ? a : b; }
$real2 maximum_$c($real2 a, $real2 b) { return any(bvec2(isnan_$c(a), less_equal_$c(b, a))) ? a : b; }

// float32 functions with NumPy's answers: within 4 ULP (pow: 16) over the whole domain, with NaN, infinity and the
// sign of zero exact. That holds for subnormal operands and results too.
//
// From Vulkan this takes that + - * are correctly rounded and kept in order when `precise`, that / is within
// 2.5 ULP for divisors from 2^-126 to 2^126, inversesqrt within 2 ULP and exp2(x) within 3 + 2|x| ULP,
// or 2 ULP with HAS_CLOSE_EXP2.
// It also takes what float controls promise, and all GPUs do at run time: rounding is to nearest, infinity and NaN
// pass through as in IEEE 754, and < and > are false for NaN.
// It never counts on x != x, on the negation of a comparison or on min and max with NaN, which compilers rewrite.
//
// Each polynomial is a minimax fit for relative error, with its coefficients rounded to float32 one at a time from
// the lowest up and the rest fitted again. The error quoted is that of the fit.

const float F32_MAX = 3.4028235e38, F32_LEAST_NORMAL = 1.17549435e-38;
const float F32_TWO_64 = 18446744073709551616.0;
// Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, at an eighth of the cost of a conversion.
const float F32_ROUNDER = 12582912.0;
// Constants in two parts. LN2_HIGH and LOG10_2_HIGH have 15 bits, so that their products with exponents are exact.
const float F32_PI_HIGH = 3.1415927, F32_PI_LOW = -8.742278e-08;
const float F32_LN2_HIGH = 0.693145751953125, F32_LN2_LOW = 1.4286068e-06;
const float F32_LOG10_2_HIGH = 0.301025390625, F32_LOG10_2_LOW = 4.605039e-06;
const float F32_LOG2_E = 1.442695, F32_LOG2_E_LOW = 1.925963e-08;

// In haste, a function may leave a rare operand unanswered and ask for care. Its other answers have the same bits.
// Divisors have a flag of their own: they are often the same for all elements, and so is then the flag.
bool is_in_haste = false, needs_care = false, has_rare_divisor = false;

// ---- Building blocks ----

// a * b + c, rounded once or twice. A driver that splits fma() would be free to reorder the pieces.
float mad_f32(float a, float b, float c) {
    precise float result = FUSED_FMA ? fma(a, b, c) : a * b + c;
    return result;
}

// c - a * b without rounding the product, for c close to it. Unfused, the factors are cut into 12-bit halves,
// whose products are exact as long as none underflows.
float residual_f32(float a, float b, float c) {
    float a_high = uintBitsToFloat(floatBitsToUint(a) & 0xfffff000u);
    float b_high = uintBitsToFloat(floatBitsToUint(b) & 0xfffff000u);
    precise float a_low = a - a_high, b_low = b - b_high;
    precise float result =
        FUSED_FMA ? fma(a, -b, c) : c - a_high * b_high - a_high * b_low - a_low * b_high - a_low * b_low;
    return result;
}

// The polynomial in x with these coefficients, highest first. They make no calls, because NVIDIA's compiler ignores
// [[unroll]] in a shader whose calls nest more than seven deep, and arrays then leave the registers.
float horner_f32(float x, float a, float b, float c) {
    precise float result = FUSED_FMA ? fma(fma(a, x, b), x, c) : (a * x + b) * x + c;
    return result;
}

float horner_f32(float x, float a, float b, float c, float d) {
    precise float result = FUSED_FMA ? fma(fma(fma(a, x, b), x, c), x, d) : ((a * x + b) * x + c) * x + d;
    return result;
}

float horner_f32(float x, float a, float b, float c, float d, float e) {
    precise float result =
        FUSED_FMA ? fma(fma(fma(fma(a, x, b), x, c), x, d), x, e) : (((a * x + b) * x + c) * x + d) * x + e;
    return result;
}

// x * 2^k for x near 1 and |k| <= 250, in two halves so that it overflows and underflows as a product does.
float scale_f32(float x, int k) {
    int first = k >> 1;
    float halfway = intBitsToFloat(floatBitsToInt(x) + (first << 23));
    precise float result = multiply_f32(halfway, intBitsToFloat((k - first + 127) << 23));
    return result;
}

// The integer that adding F32_ROUNDER left in `shifted`.
int rounded_integer_f32(float shifted) { return floatBitsToInt(shifted) - floatBitsToInt(F32_ROUNDER); }

// ---- Comparisons ----

// Neither is NaN. Comparisons that a plan may negate are guarded by this.
bool ordered_f32(float a, float b) { return max(magnitude_f32(a), magnitude_f32(b)) <= F32_INF; }

// An integer ordered as x is. A GPU that flushes subnormals in comparisons would let maximum(0, x) be negative.
int rank_f32(float x) { return mix(floatBitsToInt(x), -int(magnitude_f32(x)), signbit_f32(x)); }

// The smaller or larger, or NaN if either is. Of two zeros it is the second, as in NumPy.
#ifdef FLUSHES_f32
// A NaN if either is one, and otherwise a if it wins. A call to the right of || or && would become a branch.
float winner_f32(float a, float b, bool a_wins) {
    bool a_is_nan = isnan_f32(a), b_is_nan = isnan_f32(b);
    return mix(b, a, a_is_nan || (a_wins && !b_is_nan));
}

float minimum_f32(float a, float b) { return winner_f32(a, b, rank_f32(a) < rank_f32(b)); }
float maximum_f32(float a, float b) { return winner_f32(a, b, rank_f32(a) > rank_f32(b)); }
#else
float minimum_f32(float a, float b) { return mix(b, a, isnan_f32(a) || a < b); }
float maximum_f32(float a, float b) { return mix(b, a, isnan_f32(a) || a > b); }
#endif

// -1, +0, 1 or NaN.
float sign_f32(float x) { return isnan_f32(x) ? x : magnitude_f32(x) == 0u ? 0.0 : copysign_f32(1.0, x); }

// ---- Whole numbers ----

// GLSL's own, with the sign that they may lose from a zero result.
float floor_f32(float x) { return copysign_f32(floor(off_zero_f32(x)), x); }
float ceil_f32(float x) { return copysign_f32(ceil(off_zero_f32(x)), x); }
float round_f32(float x) { return copysign_f32(roundEven(x), x); }
float trunc_f32(float x) { return copysign_f32(trunc(x), x); }

// ---- Division and roots ----

// q + (a - q * b) / b for an approximate q = a / b: correctly rounded but for near ties, so exact quotients are exact.
// A huge divisor is scaled into the domain of /, and a tiny one so that the residual does not underflow. It still does
// for |a| < 2^-102, where the error is q's: 2.5 ULP, as all GPUs have reciprocals within 1 ULP. The scale depends on
// b alone, so that division by a scalar computes it and the reciprocal once. `hasty` is 1 / b, for haste.
#define divide_normal_f32(a, b) divide_by_f32(a, b, 1.0 / (b))
float divide_by_f32(float a, float b, float hasty) {
    bool is_huge = abs(b) > 8.507059e37, is_tiny = abs(b) < 1.0 / F32_TWO_64;
    has_rare_divisor = has_rare_divisor || is_huge || is_tiny;
    float scale = is_in_haste ? 1.0 : is_huge ? 0.25 : is_tiny ? F32_TWO_64 : 1.0;
    precise float top = a * scale, bottom = b * scale;
    precise float reciprocal = is_in_haste ? hasty : 1.0 / bottom;
    precise float quotient = FUSED_FMA ? top * reciprocal : top / bottom;
    float rest = residual_f32(quotient, bottom, top);
    // This fails for zeros, infinities and NaN, where the first quotient is already right.
    bool refines = abs(rest) < abs(top);
    // Near underflow, fma may flush the result, and the residual without it is not exact.
    float least = FUSED_FMA ? abs(quotient) : min(abs(top), min(abs(bottom), abs(quotient)));
    refines = refines && least > (FUSED_FMA ? 2.0 * F32_LEAST_NORMAL : 1e-23);
    return refines ? mad_f32(rest, reciprocal, quotient) : quotient;
}

// The same for two that hold float16, which are far from the ends of the range. It is left to be rounded.
float divide_f16(float a, float b) {
    precise float reciprocal = 1.0 / b, quotient = a * reciprocal;
    float rest = residual_f32(quotient, b, a);
    return abs(rest) < abs(a) ? mad_f32(rest, reciprocal, quotient) : quotient;
}

#ifndef FLUSHES_f32
#define divide_f32(a, b) divide_normal_f32(a, b)
#endif

// 1 / x within 2.5 ULP, for x from 1 to 2^63, and 0 soon after. Where subnormals are kept, / takes more steps for them.
#define reciprocal_of_large_f32(x) inversesqrt((x) * (x))

// s + (x - s^2) / 2s for an approximate root s, for x from 2^-90 to 2^100.
float sqrt_moderate_f32(float x) {
    float reciprocal = inversesqrt(x);
    precise float root = x * reciprocal;
    return mad_f32(residual_f32(root, root, x), 0.5 * reciprocal, root);
}

// sqrt(x * 2^64) / 2^32 or the reverse, so that the residual neither underflows nor overflows.
float sqrt_f32(float x) {
    bool small = x < 1.0;
    precise float scaled = mix(x * (1.0 / F32_TWO_64), lifted_f32(x, 64), small);
    precise float root = sqrt_moderate_f32(scaled) * (small ? 1.0 / 4294967296.0 : 4294967296.0);
    bool ordinary = floatBitsToUint(scaled) - 1u < F32_INF - 1u;
    return ordinary ? root : scaled < 0.0 ? uintBitsToFloat(F32_NAN) : scaled;
}

// The significand of a finite x as an integer, with |x| = significand * 2^(exponent - 150).
uint significand_f32(float x, out int exponent) {
    exponent = max(int(magnitude_f32(x) >> 23), 1);
    return magnitude_f32(x) - (uint(exponent - 1) << 23);
}

// (floor(a / b), a - b * floor(a / b)), by long division of the significands, which is exact. It takes a round for
// each 8 bits of the quotient, so at most 32.
vec2 divmod_f32(float a, float b) {
    uint signs = floatBitsToUint(a) ^ floatBitsToUint(b);
    bool opposed = signs >= F32_SIGN;
    float ratio = divide_f32(a, b);
    float nan = uintBitsToFloat(F32_NAN);
    if (!ordered_f32(a, b)) return vec2(nan, nan);
    if (magnitude_f32(b) == 0u) return vec2(ratio, nan);
    if (isinf_f32(a)) return vec2(nan, nan);
    if (magnitude_f32(a) < magnitude_f32(b)) {
        precise float wrapped = add_f32(a, b);
        if (opposed && magnitude_f32(a) != 0u) return vec2(-1.0, wrapped);
        return vec2(flip_sign_f32(0.0, signs), copysign_f32(a, b));
    }
    int a_exponent, b_exponent;
    uint rest = significand_f32(a, a_exponent), divisor = significand_f32(b, b_exponent), quotient = 0u;
    int places = a_exponent - b_exponent;
    do {
        int taken = min(places, 8);
        uint digit = (rest << taken) / divisor;
        rest = (rest << taken) - digit * divisor;
        quotient = (quotient << taken) + digit;
        places -= taken;
    } while (places > 0);
    if (opposed && rest != 0u) {
        quotient += 1u;
        rest = divisor - rest;
    }
    // A quotient too long for the integer has no fraction to lose.
    float whole = abs(ratio) < 1073741824.0 ? flip_sign_f32(float(quotient), signs) : ratio;
    precise float left = multiply_f32(float(rest) * (1.0 / 8388608.0), intBitsToFloat(b_exponent << 23));
    return vec2(whole, copysign_f32(left, b));
}

// ---- Exponentials ----

// r = x - k ln 2 with |r| <= ln(2) / 2, for |x| < 170. `shifted` is k + lift + F32_ROUNDER, for an even `lift`.
float exp_reduce_f32(float x, float lift, out float shifted) {
    shifted = mad_f32(x, F32_LOG2_E, F32_ROUNDER + lift);
    precise float k = shifted - (F32_ROUNDER + lift);
    return mad_f32(k, -F32_LN2_LOW, mad_f32(k, -F32_LN2_HIGH, x));
}

// (e^r - 1 - r) / r^2 for a reduced r; e^r - 1 is then within 2^-26.
float exp_tail_f32(float r) { return horner_f32(r, 0.0013870646, 0.008366259, 0.041667435, 0.16666546, 0.49999997); }

// A last product overflows and underflows as the result does. Past 104 it takes 0 or x itself there. Before it,
// e^x = near_one * 2^k has k and an offset added straight into its exponent, which leaves a normal number.
float exp_f32(float x) {
    bool fits = x < 70.0;
    needs_care = needs_care || !fits;
    float held = is_in_haste ? max(x, -104.0) : x, shifted;
    float r = exp_reduce_f32(held, 26.0, shifted);
    float near_one = horner_f32(r, exp_tail_f32(r), 1.0, 1.0);
#ifdef HAS_CLOSE_EXP2
    precise float minus_k = (F32_ROUNDER + 26.0) - shifted;
    if (FUSED_FMA) near_one = exp2(mad_f32(held, F32_LOG2_E_LOW, mad_f32(held, F32_LOG2_E, minus_k)));
#endif
    uint scale = is_in_haste ? 101u << 23 : x < 0.0 ? 63u << 23 : 249u << 23;
    float scaled = uintBitsToFloat(floatBitsToUint(near_one) + (floatBitsToUint(shifted) << 23) + (101u << 23) - scale);
    precise float result = multiply_f32(is_in_haste || abs(x) < 104.0 ? scaled : x < 0.0 ? 0.0 : x, uintBitsToFloat(scale));
    return result;
}

// 2^r for high + low = r + k, with k = round(high); within 2^-28 for |r| <= 1/2. `shifted` is k + F32_ROUNDER.
float exp2_fraction_f32(float high, float low, out float shifted) {
    precise float sum = high + F32_ROUNDER;
    precise float r = (high - (sum - F32_ROUNDER)) + low;
    shifted = sum;
    return horner_f32(r, horner_f32(r, 0.00015326493, 0.0013390812, 0.009618506), 0.0555036, 0.24022648, 0.6931472, 1.0);
}

// 2^(high + low). Exact for integers.
float exp2_sum_f32(float high, float low) {
    float shifted;
    float near_one = exp2_fraction_f32(high, low, shifted);
    precise float beyond = high * F32_MAX;
    return abs(high) < 200.0 ? scale_f32(near_one, rounded_integer_f32(shifted)) : high < 0.0 ? 0.0 : beyond;
}

// 2^x.
float exp2_f32(float x) { return exp2_sum_f32(x, 0.0); }

// 2^k (e^r - 1) + (2^k - 1), computed at half size because k reaches 128.
float expm1_f32(float x) {
    float shifted;
    float r = exp_reduce_f32(clamp(x, -30.0, 89.0), 0.0, shifted);
    float half_scale = intBitsToFloat((rounded_integer_f32(shifted) + 126) << 23);
    precise float result = 2.0 * mad_f32(half_scale, mad_f32(r * r, exp_tail_f32(r), r), half_scale - 0.5);
    return isnan_f32(x) || abs(x) < 1e-8 ? x : result;
}

// (e^|x| + side * e^-|x|) / 2. The half goes into the exponent, as e^|x| overflows before the result does.
float hyperbolic_f32(float x, float side) {
    float shifted;
    float r = exp_reduce_f32(min(abs(x), 90.0), 0.0, shifted);
    float rising = scale_f32(horner_f32(r, exp_tail_f32(r), 1.0, 1.0), rounded_integer_f32(shifted) - 1);
    precise float result = rising + divide_normal_f32(0.25 * side, rising);
    return isnan_f32(x) ? x : result;
}

// (e^x + e^-x) / 2.
float cosh_f32(float x) { return hyperbolic_f32(x, 1.0); }

// x + x^3 P(x^2) below 1, where the exponentials would cancel; within 2^-25.
float sinh_f32(float x) {
    float s = x * x;
    float small = mad_f32(x * s, horner_f32(s, 0.0002037334, 0.008330271, 0.16666716), x);
    return copysign_f32(abs(x) < 1.0 ? small : hyperbolic_f32(x, -1.0), x);
}

// x + x^3 P(x^2) up to 1.2, within 2^-24; then 1 - 2 / (1 + e^2|x|). From 1.2 on, the fraction is so small a
// part of the result that the guaranteed error of the built-in exp2 fits.
float tanh_f32(float x) {
    float s = x * x;
    float upper = horner_f32(s, -0.00021359054, 0.0017420639, -0.007096681, 0.020848788);
    precise float small = multiply_f32(x, horner_f32(s, upper, -0.05363666, 0.13328072, -0.33333045, 1.0));
    float large = mad_f32(reciprocal_of_large_f32(1.0 + exp2(abs(x) * (2.0 * F32_LOG2_E))), -2.0, 1.0);
    return mix(small, signed_as_f32(large, x), abs(x) > 1.2);
}

// ---- Logarithms and powers ----

// f such that x = (1 + f) * 2^k with sqrt(1/2) <= 1 + f < sqrt(2), for a positive x.
float log_reduce_f32(float x, bool may_be_subnormal, out float k) {
    bool is_subnormal = may_be_subnormal && x < F32_LEAST_NORMAL;
    x = mix(x, lifted_f32(x, 24), is_subnormal);
    int exponent = (floatBitsToInt(x) - floatBitsToInt(0.70710677)) >> 23;
    float offset = is_subnormal ? F32_ROUNDER + 24.0 : F32_ROUNDER;
    precise float whole = intBitsToFloat(floatBitsToInt(F32_ROUNDER) + exponent) - offset;
    precise float f = intBitsToFloat(floatBitsToInt(x) - (exponent << 23)) - 1.0;
    k = whole;
    return f;
}

// ln(1 + f) = f + f^2 P(f) for a reduced f; within 2^-25.
float log_series_f32(float f) {
    float upper = horner_f32(f, 0.08739714, -0.14310102, 0.14917165, -0.16570061);
    return mad_f32(f * f, horner_f32(f, upper, 0.19962133, -0.25001782, 0.33333948, -0.4999999), f);
}

// `ordinary` for a positive finite x, and otherwise what every logarithm gives.
float log_special_f32(float x, float ordinary) {
    float special = signbit_f32(x) ? uintBitsToFloat(F32_NAN) : x;
    if (magnitude_f32(x) == 0u) special = uintBitsToFloat(F32_INF | F32_SIGN);
    return floatBitsToUint(x) - 1u < F32_INF - 1u ? ordinary : special;
}

// k ln(2) + ln(1 + f), the small terms first.
float log_f32(float x) {
    float k;
    float series = log_series_f32(log_reduce_f32(x, true, k));
    return log_special_f32(x, mad_f32(k, F32_LN2_HIGH, mad_f32(k, F32_LN2_LOW, series)));
}

// k + ln(1 + f) log2(e). Exact for powers of two.
float log2_f32(float x) {
    float k;
    float series = log_series_f32(log_reduce_f32(x, true, k));
    return log_special_f32(x, mad_f32(series, F32_LOG2_E, k));
}

// k log10(2) + ln(1 + f) log10(e). Exact for powers of ten.
float log10_f32(float x) {
    float k;
    float series = log_series_f32(log_reduce_f32(x, true, k));
    return log_special_f32(x, mad_f32(k, F32_LOG10_2_HIGH, mad_f32(series, 0.4342945, k * F32_LOG10_2_LOW)));
}

// ln(1 + x), with what rounding the sum lost put back into f.
float log1p_f32(float x) {
    precise float sum = 1.0 + x;
    precise float lost = x - (sum - 1.0);
    float k;
    float f = log_reduce_f32(sum, false, k);
    // Past 2^24 the loss is below the result's last place, and 2^-k would soon underflow.
    f = k < 24.0 ? mad_f32(lost, intBitsToFloat((127 - int(k)) << 23), f) : f;
    float result = mad_f32(k, F32_LN2_HIGH, mad_f32(k, F32_LN2_LOW, log_series_f32(f)));
    return abs(x) < 1e-8 ? x : log_special_f32(sum, result);
}

// log2(x) as a sum of two floats, to about 2^-28: k + 2 log2(e) atanh(s) with s = f / (2 + f). The leading term
// carries its rounding errors along; the rest is under 1% of it, and fitted to within 2^-30.
float log2_sum_f32(float x, out float low) {
    const float slope = 2.0 * F32_LOG2_E;
    float k;
    float f = log_reduce_f32(x, !is_in_haste, k);
    precise float reciprocal = reciprocal_of_large_f32(2.0 + f);
    precise float s = f * reciprocal;
    precise float s_low = residual_f32(s, f, mad_f32(s, -2.0, f)) * reciprocal;
    precise float square = s * s;
    precise float lead = s * slope;
    float rest = mad_f32(s_low, mad_f32(square, slope, slope), -residual_f32(s, slope, lead));
    rest = mad_f32(s, horner_f32(square, 0.43090346, 0.5767565, 0.96179825, 2.0 * F32_LOG2_E_LOW), rest);
    precise float high = k + (lead + rest);
    precise float remaining = ((k - high) + lead) + rest;
    low = remaining;
    return high;
}

// x^n for n below 16, by squaring: exact whenever the result can be, and at most 14 roundings from it otherwise.
float pow_small_f32(float x, int n) {
    precise float product = 1.0;
    precise float factor = x;
    [[unroll]] for (int bit = 1; bit < 16; bit *= 2) {
        product = multiply_f32(product, (n & bit) != 0 ? factor : 1.0);
        factor = multiply_f32(factor, factor);
    }
    return product;
}

// For a positive x and a result far from overflow and underflow, and for the zeros that come out of a rectifier.
float pow_in_haste_f32(float x, float y) {
    float low, shifted;
    float high = log2_sum_f32(x, low);
    precise float product = y * high;
    float near_one = exp2_fraction_f32(product, mad_f32(y, low, -residual_f32(y, high, product)), shifted);
    bool is_zero = floatBitsToUint(x) == 0u && floatBitsToUint(y) - 1u < F32_INF;
    bool is_normal = floatBitsToUint(x) - (1u << 23) < F32_INF - (1u << 23);
    if (!is_zero && !(is_normal && magnitude_f32(product) < floatBitsToUint(125.0))) needs_care = true;
    return is_zero ? 0.0 : uintBitsToFloat(floatBitsToUint(near_one) + (floatBitsToUint(shifted) << 23));
}

// 2^(y log2|x|). The product reaches 128, so the logarithm needs 7 bits more than a float has. The one branch is on
// y, which is usually the same for all elements; zeros and other special bases take the common path.
float pow_f32(float x, float y) {
    y = off_zero_f32(y);
    bool whole = floor(y) == y;
    if (whole && abs(y - 7.5) < 8.0) return pow_small_f32(x, int(y));
    if (is_in_haste) return pow_in_haste_f32(x, y);
    float low;
    float high = log_special_f32(abs(x), log2_sum_f32(abs(x), low));
    precise float product = y * high;
    float result = exp2_sum_f32(product, mad_f32(y, low, -residual_f32(y, high, product)));
    // These are 0 * infinity or 0 * NaN above, and 1 by definition.
    if (floatBitsToUint(isinf_f32(y) ? abs(x) : x) == floatBitsToUint(1.0)) result = 1.0;
    bool odd = whole && floor(0.5 * y) != 0.5 * y;
    bool negative = floatBitsToUint(x) - (F32_SIGN | 1u) < F32_INF - 1u;
    return negative && !whole ? uintBitsToFloat(F32_NAN) : flip_sign_f32(result, odd ? floatBitsToUint(x) : 0u);
}

// ---- Trigonometry ----

// Whether to reduce this size the long way: it is past where trig_reduce_f32 is accurate, and there is no haste.
bool goes_far_f32(float size) {
    bool is_far = size > (FUSED_FMA ? 32768.0 : 6000.0);
    if (is_far) needs_care = true;
    return is_far && !is_in_haste;
}

// x - k pi, with pi in pieces (Cody and Waite). Unfused, the pieces are short enough for exact products.
float trig_reduce_f32(float x, float k) {
    if (FUSED_FMA) return mad_f32(k, 3.430249e-15, mad_f32(k, -F32_PI_LOW, mad_f32(k, -F32_PI_HIGH, x)));
    precise float r = x - k * 3.1416015625 + k * 8.907169103622437e-06 + k * 1.7412276065442711e-09 - k * 1.2446744e-13;
    return r;
}

// r such that x * 2^doublings = (n + phase / 2) pi + r, for x >= 2; the last bit of n is in `n` (Payne and Hanek).
// x / pi modulo 2 needs only the 96 bits of 1 / pi that start at x's last place: earlier ones add even integers.
float trig_reduce_far_f32(float x, uint doublings, uint phase, out uint n) {
    uint place = (floatBitsToUint(x) >> 23) + doublings - 128u;
    // 2^201 / pi, high word first. Selecting, not indexing, keeps it out of memory.
    uvec4 words = place < 64u
        ? (place < 32u ? uvec4(0x000000a2u, 0xf9836e4eu, 0x441529fcu, 0x2757d1f5u)
                       : uvec4(0xf9836e4eu, 0x441529fcu, 0x2757d1f5u, 0x34ddc0dbu))
        : (place < 96u ? uvec4(0x441529fcu, 0x2757d1f5u, 0x34ddc0dbu, 0x6295993cu)
                       : uvec4(0x2757d1f5u, 0x34ddc0dbu, 0x6295993cu, 0x439041feu));
    uint up = place & 31u, down = 31u - up;
    uint first = (words.x << up) | (words.y >> 1 >> down);
    uint second = (words.y << up) | (words.z >> 1 >> down);
    uint third = (words.z << up) | (words.w >> 1 >> down);

    // The quotient in fixed point, with 63 bits of fraction. No float comes within 2^-32 of a whole quotient.
    uint significand = (floatBitsToUint(x) & 0x7fffffu) | 0x800000u;
    uint high, low;
    umulExtended(significand, third, high, low);
    uvec2 quotient = multiply_u64(uvec2(significand, 0u), uvec2(second, first));
    quotient = add_u64(quotient, uvec2(high, 0u - (phase << 30)));
    n = (quotient.y + (1u << 30)) >> 31;
    uvec2 fraction = shift_left_u64(quotient, 1u);

    // Times pi in integers too, so that there is a single rounding.
    uvec2 size = magnitude_i64(fraction);
    uint zeros = uint(31 - findMSB(size.y | 1u));
    umulExtended((size.y << zeros) | (size.x >> 1 >> (31u - zeros)), 0xc90fdaa2u, high, low);
    float r = float(high) * uintBitsToFloat((97u - zeros) << 23);
    return isfinite_f32(x) ? flip_sign_f32(r, fraction.y) : uintBitsToFloat(F32_NAN);
}

// sin(r) = r + r^3 P(r^2) for |r| <= pi / 2; within 2^-25. Half a turn wide, so that cosines need no second series.
// The top coefficient is nudged so that, with either rounding, pi / 2 gives exactly 1 and no r gives more.
float sin_series_f32(float r) {
    precise float s = r * r;
    precise float cube = r * s;
    float top = FUSED_FMA ? 2.6049805e-06 : 2.6051405e-06;
    return mad_f32(cube, horner_f32(s, top, -0.0001980944, 0.0083330665, -0.1666666), r);
}

// (-1)^n x. A sum does it in one step.
#define alternating_f32(x, n) uintBitsToFloat(floatBitsToUint(x) + ((n) << 31))

// (-1)^n sin(x - n pi). A zero may lose its sign.
float sin_f32(float x) {
    float shifted = mad_f32(x, 0.31830987, F32_ROUNDER);
    precise float k = shifted - F32_ROUNDER;
    float r = trig_reduce_f32(x, k);
    uint n = floatBitsToUint(shifted);
    [[dont_flatten]] if (goes_far_f32(abs(x))) r = flip_sign_f32(trig_reduce_far_f32(abs(x), 0u, 0u, n), floatBitsToUint(x));
    return alternating_f32(sin_series_f32(r), n);
}

// -(-1)^n sin(|x| - (n + 1/2) pi). Floats are whole from 2^23 up, so adding 2^23 - 1/2 gives n in one step.
float cos_f32(float x) {
    float shifted = max(mad_f32(abs(x), 0.31830987, 8388607.5), 8388608.0);
    precise float k = shifted - 8388607.5;
    float r = trig_reduce_f32(abs(x), k);
    uint n = floatBitsToUint(shifted);
    [[dont_flatten]] if (goes_far_f32(abs(x))) r = trig_reduce_far_f32(abs(x), 0u, 1u, n);
    return -alternating_f32(sin_series_f32(r), n);
}

// With r = |x| - n pi / 2: tan(r) = r + r^3 P(r^2), within 2^-25, for even n, and -1 / tan(r) for odd n.
float tan_f32(float x) {
    precise float twice = 2.0 * abs(x);
    float shifted = mad_f32(twice, 0.31830987, F32_ROUNDER);
    precise float k = shifted - F32_ROUNDER;
    float r = trig_reduce_f32(twice, k);
    uint n = floatBitsToUint(shifted);
    [[dont_flatten]] if (goes_far_f32(twice)) r = trig_reduce_far_f32(abs(x), 1u, 0u, n);
    r *= 0.5;
    float s = r * r;
    float upper = horner_f32(s, 0.009641466, 0.0026892954, 0.024697157);
    float tangent = mad_f32(r * s, horner_f32(s, upper, 0.05333693, 0.13339691, 0.33333123), r);
    return flip_sign_f32((n & 1u) == 0u ? tangent : divide_normal_f32(-1.0, tangent), floatBitsToUint(x));
}

// asin(t) = t + t^3 P(t^2), within 2^-27, of t = |x| up to 1/2 and of t = sqrt((1 - |x|) / 2) beyond. NaN past 1.
float asin_folded_f32(float x) {
    bool folded = abs(x) > 0.5;
    float s = folded ? mad_f32(abs(x), -0.5, 0.5) : x * x;
    float t = folded ? (s > 0.0 ? sqrt_moderate_f32(s) : 0.0) : abs(x);
    float angle = mad_f32(t * s, horner_f32(s, 0.042158306, 0.024184778, 0.04546915, 0.074953094, 0.16666752), t);
    return abs(x) > 1.0 ? uintBitsToFloat(F32_NAN) : angle;
}

// turns * pi + angle, for `turns` of 0, 1/2 or 1.
float add_pi_f32(float turns, float angle) { return mad_f32(turns, F32_PI_HIGH, mad_f32(turns, F32_PI_LOW, angle)); }

// asin|x| = pi / 2 - 2 asin(sqrt((1 - |x|) / 2)) beyond 1/2.
float asin_f32(float x) {
    float angle = asin_folded_f32(x);
    return copysign_f32(abs(x) > 0.5 ? add_pi_f32(0.5, -2.0 * angle) : angle, x);
}

// pi / 2 - asin(x), with the two right angles cancelled beforehand near 1.
float acos_f32(float x) {
    float angle = copysign_f32(asin_folded_f32(x), x);
    bool folded = abs(x) > 0.5;
    return add_pi_f32(folded ? float(signbit_f32(x)) : 0.5, folded ? 2.0 * angle : -angle);
}

// atan(t) = t + t^3 P(t^2), within 2^-25, of the smaller magnitude over the larger, reflected into its octant.
float atan2_f32(float y, float x) {
    bool steep = magnitude_f32(y) > magnitude_f32(x);
    float smaller = abs_f32(steep ? x : y), larger = abs_f32(steep ? y : x);
    float t = magnitude_f32(larger) == 0u ? 0.0 : isinf_f32(smaller) ? 1.0 : divide_f32(smaller, larger);
    float s = t * t;
    float upper = horner_f32(s, 0.0029203598, -0.01636652, 0.043209426, -0.075519934);
    float angle = mad_f32(t * s, horner_f32(s, upper, 0.10665893, -0.14211024, 0.19993769, -0.33333153), t);
    angle = add_pi_f32(steep ? 0.5 : float(signbit_f32(x)), steep != signbit_f32(x) ? -angle : angle);
    angle = steep || signbit_f32(x) ? angle : through_zero_f32(t, angle);
    return ordered_f32(x, y) ? copysign_f32(angle, y) : uintBitsToFloat(F32_NAN);
}

// The angle of the point (1, x).
float atan_f32(float x) { return atan2_f32(x, 1.0); }

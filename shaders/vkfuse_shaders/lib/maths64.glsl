// float64 casts and functions with NumPy's answers: within 4 ULP (pow: 16) over the whole domain, with NaN, infinity
// and the sign of zero exact, subnormal numbers included. Only shaders that use float64 get this file,
// since the mere mention of a double needs a device feature.
//
// It counts on what maths.glsl does, for doubles too. Vulkan holds their / and sqrt only to float32's precision, so
// neither is used: both start from a float32 estimate, and every device runs the same steps. Every bound holds whether
// or not fma is fused. A dvec2 is a number in two parts, their exact sum, with the leading part in x.
//
// The polynomials are fitted as those of maths.glsl are, and the error quoted is again that of the fit.

// High words. F32_SIGN serves as the sign bit.
const uint F64_INF = 0x7ff00000u;
const uint F64_NAN = 0x7ff80000u;
const uint F64_ONE = 0x3ff00000u;

const double F64_TWO_32 = 4294967296.0lf;
// Adding 1.5 * 2^52 rounds to an integer and leaves it in the low word.
const double F64_ROUNDER = 6755399441055744.0lf;
// Constants in two parts. LN2_HIGH and LOG10_2_HIGH have 42 bits, so that their products with exponents are exact.
const double F64_RIGHT_ANGLE_HIGH = 1.5707963267948966lf, F64_RIGHT_ANGLE_LOW = 6.123233995736766e-17lf;
const double F64_LN2_HIGH = 0.6931471805598903lf, F64_LN2_LOW = 5.497923018708371e-14lf;
const double F64_LOG10_2_HIGH = 0.30102999566395283lf, F64_LOG10_2_LOW = 2.8363394551044964e-14lf;
const double F64_LOG2_E = 1.4426950408889634lf;

// ---- Bits ----

// The word with the sign and the exponent, and the double that has only such a word.
uint high_word_f64(double x) { return unpackDouble2x32(x).y; }
double from_high_word_f64(uint word) { return packDouble2x32(uvec2(0u, word)); }

// The high word of |x|, its last bit standing in for the low word too. It compares with an even word as |x| does.
uint magnitude_f64(double x) { return (high_word_f64(x) & ~F32_SIGN) | min(unpackDouble2x32(x).x, 1u); }

// Tests on the bits, since a compiler that assumes finite values may fold the built-in ones away.
bool isnan_f64(double x) { return magnitude_f64(x) > F64_INF; }
bool isinf_f64(double x) { return magnitude_f64(x) == F64_INF; }
bool isfinite_f64(double x) { return (high_word_f64(x) & F64_INF) != F64_INF; }
bool iszero_f64(double x) { return magnitude_f64(x) == 0u; }
bool signbit_f64(double x) { return high_word_f64(x) >= F32_SIGN; }

// Finite and not zero.
bool is_ordinary_f64(double x) { return magnitude_f64(x) - 1u < F64_INF - 1u; }

// -x if the top bit of `flip` is set, else x.
double flip_sign_f64(double x, uint flip) { return packDouble2x32(unpackDouble2x32(x) ^ uvec2(0u, flip & F32_SIGN)); }

// |x|, and |x| with the sign of `source`.
double abs_f64(double x) { return flip_sign_f64(x, high_word_f64(x)); }
double copysign_f64(double x, double source) { return flip_sign_f64(x, high_word_f64(x) ^ high_word_f64(source)); }

// As hidden_f32.
#define hidden_f64(x, zero) packDouble2x32(unpackDouble2x32(x) + zero)

// 2^k for |k| <= 1022.
double power_of_two_f64(int k) { return from_high_word_f64(uint(k + 1023) << 20); }

// 1 + the 52 bits of x's fraction.
double one_plus_fraction_f64(double x) {
    return packDouble2x32((unpackDouble2x32(x) & uvec2(~0u, 0xfffffu)) | uvec2(0u, F64_ONE));
}

// m from 1 up to 2 with |x| = m * 2^exponent, for an ordinary x. A subnormal is lifted without arithmetic on it,
// so it keeps its value on devices that flush.
double significand_f64(double x, out int exponent) {
    bool subnormal = (high_word_f64(x) & F64_INF) == 0u;
    precise double lifted = subnormal ? one_plus_fraction_f64(x) - 1.0 : x;
    exponent = int((high_word_f64(lifted) & F64_INF) >> 20) - (subnormal ? 2045 : 1023);
    return one_plus_fraction_f64(lifted);
}

// x * 2^k for x within 2^60 of 1, in two halves so that it overflows and underflows as a product does.
double scale_f64(double x, int k) {
    k = clamp(k, -1200, 1200);
    precise double result = multiply_f64(x * power_of_two_f64(k >> 1), power_of_two_f64(k - (k >> 1)));
    return result;
}

// ---- Casts ----

// With 2^-97 added, a double's last place is that of a subnormal float.
double f64_from_f32(float x) {
    precise double subnormal = double(lifted_f32(x, 64)) * power_of_two_f64(-64);
    return magnitude_f32(x) < 1u << 23 ? subnormal : double(x);
}

float f32_from_f64(double x) {
    precise double counted = abs(x) + power_of_two_f64(-97);
    float subnormal = flip_sign_f32(uintBitsToFloat(unpackDouble2x32(counted).x), high_word_f64(x));
    return abs(x) < power_of_two_f64(-126) ? subnormal : float(x);
}

// The nearest double: both words convert exactly, so only their sum rounds.
double f64_from_words(double high, uint low) {
    precise double value = high * F64_TWO_32 + double(low);
    return value;
}

double f64_from_u64(uvec2 a) { return f64_from_words(double(a.y), a.x); }
double f64_from_i64(uvec2 a) { return f64_from_words(double(int(a.y)), a.x); }

// x cut to float32's 24 bits, the last of them standing in for any below, so that rounding it to float16 rounds once.
float sticky_f32_from_f64(double x) {
    uvec2 bits = unpackDouble2x32(x);
    return float(packDouble2x32(uvec2((bits.x & 0xe0000000u) | (min(bits.x << 3, 1u) << 29), bits.y)));
}

// trunc|x| for |x| < 2^64, by shifting the significand.
uvec2 truncate_u64(double x) {
    uvec2 top = shift_left_u64(unpackDouble2x32(x), 11u) | uvec2(0u, F32_SIGN);
    return shift_right_u64(top, 1086u - (magnitude_f64(x) >> 20));
}

// trunc(x). NaN and values out of range give the most negative integer, as NumPy does on x86-64.
int i32_from_f64(double x) { return int(magnitude_f64(x) < (1054u << 20) ? x : -2147483648.0lf); }

uvec2 i64_from_f64(double x) {
    uvec2 magnitude = magnitude_f64(x) < (1086u << 20) ? truncate_u64(x) : uvec2(0u, F32_SIGN);
    return signbit_f64(x) ? negative_u64(magnitude) : magnitude;
}

// trunc(x), again as on x86-64: the signed conversion below 2^63, and zero from 2^64 up.
uvec2 u64_from_f64(double x) {
    if (signbit_f64(x) || isnan_f64(x)) return i64_from_f64(x);
    return high_word_f64(x) < (1087u << 20) ? truncate_u64(x) : uvec2(0u);
}

// ---- Building blocks ----

// a * b + c, rounded once or twice. FUSED_FMA speaks for float32 alone, so here it is only a hint of what is faster.
double mad_f64(double a, double b, double c) {
    precise double result = FUSED_FMA ? fma(a, b, c) : a * b + c;
    return result;
}

// x rounded to 26 bits, which leaves a rest of 26 bits as well.
double upper_half_f64(double x) {
    return packDouble2x32(add_u64(unpackDouble2x32(x), uvec2(1u << 26, 0u)) & uvec2(0xf8000000u, ~0u));
}

// c - a * b without rounding the product, for c close to it: products of halves are exact unless they underflow.
double residual_f64(double a, double b, double c) {
    double a_high = upper_half_f64(a), b_high = upper_half_f64(b);
    precise double a_low = a - a_high, b_low = b - b_high;
    return mad_f64(-a_low, b_low, mad_f64(-a_low, b_high, mad_f64(-a_high, b_low, mad_f64(-a_high, b_high, c))));
}

// a * b in two parts.
dvec2 exact_product_f64(double a, double b) {
    precise double product = a * b;
    return dvec2(product, -residual_f64(a, b, product));
}

// a + b in two parts, for an a that is a multiple of b's last place, as any larger number is (Dekker).
dvec2 exact_sum_f64(double a, double b) {
    precise double sum = a + b;
    precise double lost = (a - sum) + b;
    return dvec2(sum, lost);
}

// The same for an a in two parts. Only the sum of the small parts rounds.
dvec2 exact_sum_f64(dvec2 a, double b) {
    precise dvec2 sum = exact_sum_f64(a.x, b);
    sum.y += a.y;
    return sum;
}

// The polynomial in x with these coefficients, highest first.
double horner_f64(double x, double a, double b, double c) {
    precise double result = FUSED_FMA ? fma(fma(a, x, b), x, c) : (a * x + b) * x + c;
    return result;
}

double horner_f64(double x, double a, double b, double c, double d) {
    precise double result = FUSED_FMA ? fma(fma(fma(a, x, b), x, c), x, d) : ((a * x + b) * x + c) * x + d;
    return result;
}

// round(x * factor), for a result below 2^31. `whole` is the same as an integer.
double nearest_multiple_f64(double x, double factor, out int whole) {
    double shifted = mad_f64(x, factor, F64_ROUNDER);
    whole = int(unpackDouble2x32(shifted).x);
    precise double rounded = shifted - F64_ROUNDER;
    return rounded;
}

// ---- Comparisons ----

// Neither is NaN. Comparisons that a plan may negate are guarded by this.
bool ordered_f64(double a, double b) { return max(magnitude_f64(a), magnitude_f64(b)) <= F64_INF; }

// An integer ordered as x is, subnormals included.
uvec2 rank_f64(double x) {
    uvec2 size = unpackDouble2x32(abs_f64(x));
    return signbit_f64(x) ? negative_u64(size) : size;
}

// The smaller or larger, or NaN if either is. Of two zeros it is the second, as in NumPy.
double minimum_f64(double a, double b) {
    return isnan_f64(a) || (less_i64(rank_f64(a), rank_f64(b)) && !isnan_f64(b)) ? a : b;
}

double maximum_f64(double a, double b) {
    return isnan_f64(a) || (less_i64(rank_f64(b), rank_f64(a)) && !isnan_f64(b)) ? a : b;
}

// -1, +0, 1 or NaN.
double sign_f64(double x) { return isnan_f64(x) ? x : iszero_f64(x) ? 0.0lf : copysign_f64(1.0, x); }

// ---- Whole numbers ----

// By way of floor, with the sign that it may lose from a zero result. lavapipe 22 gets trunc and roundEven of doubles
// wrong.
double floor_f64(double x) { return copysign_f64(floor(off_zero_f64(x)), x); }
double ceil_f64(double x) { return copysign_f64(floor(-off_zero_f64(x)), x); }
double trunc_f64(double x) { return copysign_f64(floor(abs(x)), x); }

// (|x| + 2^52) - 2^52, as doubles are whole from there up. Ties go to even.
double round_f64(double x) {
    precise double rounded = (abs(x) + 4503599627370496.0lf) - 4503599627370496.0lf;
    return magnitude_f64(x) < (1075u << 20) ? copysign_f64(rounded, x) : x;
}

// ---- Division and roots ----

// 1 / b to 2^-52, for b within 2^100 of 1: r (1 + e + e^2) with e = 1 - b r cubes the error of an estimate r.
double reciprocal_f64(double b) {
    double estimate = double(1.0 / float(b));
    double error = mad_f64(-b, estimate, 1.0);
    return mad_f64(estimate, mad_f64(error, error, error), estimate);
}

// q + (a - q * b) / b for an approximate q = a / b, of operands within 2^100 of 1. That is within 2^-102 before it
// rounds: correctly rounded but for near ties, so exact quotients are exact.
double divide_moderate_f64(double a, double b) {
    double reciprocal = reciprocal_f64(b);
    precise double quotient = a * reciprocal;
    return mad_f64(residual_f64(quotient, b, a), reciprocal, quotient);
}

// The quotient of the significands, scaled by the difference of the exponents.
double divide_f64(double a, double b) {
    int a_exponent, b_exponent;
    double quotient = divide_moderate_f64(significand_f64(a, a_exponent), significand_f64(b, b_exponent));
    uint top = magnitude_f64(a), bottom = magnitude_f64(b);
    // With a zero or an infinity on either side, the larger side wins outright.
    uint special = max(top, bottom) > F64_INF || top == bottom ? F64_NAN : top > bottom ? F64_INF : 0u;
    bool ordinary = max(top - 1u, bottom - 1u) < F64_INF - 1u;
    double size = ordinary ? scale_f64(quotient, a_exponent - b_exponent) : from_high_word_f64(special);
    return flip_sign_f64(size, high_word_f64(a) ^ high_word_f64(b));
}

// s + (x - s^2) / 2s with s = x y, for x within 2^100 of 1. An estimate y of 1 / sqrt(x) is first taken to
// y (1 + e / 2 + 3 e^2 / 8), with e = 1 - x y^2.
double sqrt_moderate_f64(double x) {
    double estimate = double(inversesqrt(float(x)));
    precise double square = estimate * estimate;
    double error = mad_f64(-x, square, 1.0);
    double reciprocal = mad_f64(estimate * error, mad_f64(error, 0.375, 0.5), estimate);
    precise double root = x * reciprocal;
    return mad_f64(residual_f64(root, root, x), 0.5 * reciprocal, root);
}

// sqrt(m * 4^k) = sqrt(m) * 2^k, with m from 1 up to 4.
double sqrt_f64(double x) {
    int exponent;
    double m = significand_f64(x, exponent);
    precise double root = sqrt_moderate_f64(m * power_of_two_f64(exponent & 1)) * power_of_two_f64(exponent >> 1);
    return signbit_f64(x) && !iszero_f64(x) ? from_high_word_f64(F64_NAN) : is_ordinary_f64(x) ? root : x;
}

// (floor(a / b), a - b * floor(a / b)), by long division of the significands. Each digit is the estimated quotient
// rounded, so the rest may be negative but stays below the divisor, and is exact. It takes a round for each 48 bits of
// the quotient, so at most 44.
dvec2 divmod_f64(double a, double b) {
    uint signs = high_word_f64(a) ^ high_word_f64(b);
    double nan = from_high_word_f64(F64_NAN);
    double infinity = from_high_word_f64(F64_INF | (signs & F32_SIGN));
    if (iszero_f64(b)) return dvec2(iszero_f64(a) || isnan_f64(a) ? nan : infinity, nan);
    if (!isfinite_f64(a) || isnan_f64(b)) return dvec2(nan);
    if (less_u64(unpackDouble2x32(abs_f64(a)), unpackDouble2x32(abs_f64(b)))) {
        precise double wrapped = add_f64(a, b);
        if (signs >= F32_SIGN && !iszero_f64(a)) return dvec2(-1.0, copysign_f64(wrapped, b));
        return dvec2(from_high_word_f64(signs & F32_SIGN), copysign_f64(a, b));
    }
    int a_exponent, b_exponent;
    precise double rest = flip_sign_f64(significand_f64(a, a_exponent), signs), quotient = 0.0;
    double divisor = significand_f64(b, b_exponent), reciprocal = reciprocal_f64(divisor);
    int places = a_exponent - b_exponent;
    do {
        double shift = power_of_two_f64(min(places, 48));
        rest *= shift;
        precise double digit = mad_f64(rest, reciprocal, F64_ROUNDER) - F64_ROUNDER;
        dvec2 taken = exact_product_f64(digit, divisor);
        rest = (rest - taken.x) - taken.y;
        quotient = mad_f64(quotient, shift, digit);
        places -= 48;
    } while (places > 0);
    if (rest < 0.0) {
        quotient -= 1.0;
        rest += divisor;
    }
    return dvec2(quotient, copysign_f64(scale_f64(rest, b_exponent), b));
}

// ---- Exponentials ----

// r = x - k ln 2 with |r| <= ln(2) / 2, both in two parts, for |x| < 1400.
dvec2 exp_reduce_f64(dvec2 x, out int k) {
    double multiple = nearest_multiple_f64(x.x, F64_LOG2_E, k);
    return exact_sum_f64(mad_f64(multiple, -F64_LN2_HIGH, x.x), mad_f64(multiple, -F64_LN2_LOW, x.y));
}

// e^r - 1 less r's leading part, as r^2 P(r) and the first-order effect of the small part; within 2^-61.
double exp_tail_f64(dvec2 r) {
    double p = horner_f64(r.x, 2.088941708304537e-09lf, 2.51091443407327e-08lf, 2.755735307259228e-07lf);
    p = horner_f64(r.x, p, 2.7557243873048363e-06lf, 2.4801587237410576e-05lf, 0.00019841269886500186lf);
    p = horner_f64(r.x, p, 0.001388888888892383lf, 0.008333333333321459lf, 0.04166666666666661lf);
    p = horner_f64(r.x, p, 0.16666666666666677lf, 0.5);
    return horner_f64(r.x, p, r.y, r.y);
}

// e^r for a reduced r. The error before the last rounding is under half a place, so exact powers come out exact.
double exp_series_f64(dvec2 r) {
    dvec2 head = exact_sum_f64(1.0lf, r.x);
    precise double result = head.x + (head.y + exp_tail_f64(r));
    return result;
}

// `ordinary` for |x| < 1100, and beyond that what every exponential gives.
double exp_special_f64(double x, double ordinary) {
    return abs(x) < 1100.0 ? ordinary : isnan_f64(x) ? x : from_high_word_f64(signbit_f64(x) ? 0u : F64_INF);
}

// e^r * 2^k, for x in two parts.
double exp_sum_f64(dvec2 x) {
    int k;
    double near_one = exp_series_f64(exp_reduce_f64(x, k));
    return exp_special_f64(x.x, scale_f64(near_one, k));
}

// e^x.
double exp_f64(double x) { return exp_sum_f64(dvec2(x, 0.0)); }

// e^((x - k) ln 2) * 2^k with k = round(x). Exact for integers.
double exp2_f64(double x) {
    int k;
    precise double r = (x - nearest_multiple_f64(x, 1.0, k)) * 0.6931471805599453lf;
    return exp_special_f64(x, scale_f64(exp_series_f64(dvec2(r, 0.0)), k));
}

// (2^k - 1) + 2^k (e^r - 1) for x from -40 to 710, the large terms first, at half size because k reaches 1024.
double expm1_moderate_f64(double x) {
    int k;
    dvec2 r = exp_reduce_f64(dvec2(x, 0.0), k);
    double half_scale = power_of_two_f64(k - 1);
    precise double result = 2.0 * mad_f64(half_scale, exp_tail_f64(r), mad_f64(half_scale, r.x, half_scale - 0.5));
    return result;
}

// e^x - 1.
double expm1_f64(double x) {
    return isnan_f64(x) || abs(x) < 1e-17 ? x : expm1_moderate_f64(clamp(x, -40.0lf, 710.0lf));
}

// (e^|x| + side * e^-|x|) / 2 = (e^r + side * 4^-k / e^r) * 2^(k - 1): e^|x| overflows before the result does.
double hyperbolic_f64(double x, double side) {
    int k;
    double rising = exp_series_f64(exp_reduce_f64(dvec2(abs(x), 0.0), k));
    double sum = mad_f64(side * power_of_two_f64(-2 * min(k, 40)), reciprocal_f64(rising), rising);
    return exp_special_f64(abs_f64(x), scale_f64(sum, k - 1));
}

// (e^x + e^-x) / 2.
double cosh_f64(double x) { return hyperbolic_f64(x, 1.0); }

// x + x^3 P(x^2) below 1, where the exponentials would cancel; within 2^-61.
double sinh_f64(double x) {
    precise double s = x * x;
    double p = horner_f64(s, 7.766116394684343e-13lf, 1.6056993221604035e-10lf, 2.5052126949654326e-08lf);
    p = horner_f64(s, p, 2.7557319129808467e-06lf, 0.0001984126984153284lf);
    p = horner_f64(s, p, 0.008333333333332969lf, 0.16666666666666669lf);
    return copysign_f64(abs(x) < 1.0 ? mad_f64(x * s, p, x) : hyperbolic_f64(x, -1.0), x);
}

// t / (t + 2) with t = e^2|x| - 1, or 1 - 2 / (t + 2) once that is past a half and loses nothing.
double tanh_f64(double x) {
    double t = expm1_moderate_f64(2.0 * min(abs(x), 20.0lf));
    precise double bottom = t + 2.0;
    precise double size = double(t > 2.0) + divide_moderate_f64(t > 2.0 ? -2.0lf : t, bottom);
    return isnan_f64(x) || abs(x) < 1e-9 ? x : copysign_f64(size, x);
}

// ---- Logarithms and powers ----

// f such that |x| = (1 + f) * 2^k with sqrt(1/2) < 1 + f <= sqrt(2), for an ordinary x.
double log_reduce_f64(double x, out int k) {
    double m = significand_f64(x, k);
    bool halves = m > 1.4142135623730951lf;
    k += int(halves);
    return mad_f64(m, halves ? 0.5lf : 1.0lf, -1.0);
}

// Q such that 2 atanh(s) = 2s + 2s^3 / 3 + s^5 Q(s^2), for |s| <= 0.1716; within 2^-66.
double atanh_tail_f64(double square) {
    double q = horner_f64(square, 0.13196548918458595lf, 0.13256792270776624lf, 0.15386758515942084lf);
    q = horner_f64(square, q, 0.18181784338974594lf, 0.2222222252027991lf);
    return horner_f64(square, q, 0.2857142857009731lf, 0.4000000000000226lf);
}

// ln(1 + f) = 2 atanh(s) with s = f / (2 + f), for a reduced f. As 2s = f - s f, the error of s reaches only the
// correction to f, which is at most a fifth of it.
double log_series_f64(double f) {
    precise double s = f * reciprocal_f64(2.0 + f);
    precise double square = s * s;
    return mad_f64(s, horner_f64(square, atanh_tail_f64(square), 2.0lf / 3.0lf, -f), f);
}

// `ordinary` for a positive ordinary x, and otherwise what every logarithm gives.
double log_special_f64(double x, double ordinary) {
    if (iszero_f64(x)) return from_high_word_f64(F64_INF | F32_SIGN);
    return signbit_f64(x) ? from_high_word_f64(F64_NAN) : isfinite_f64(x) ? ordinary : x;
}

// k ln(2) + rest, the small terms first.
double add_ln2_f64(int k, double rest) {
    return mad_f64(double(k), F64_LN2_HIGH, mad_f64(double(k), F64_LN2_LOW, rest));
}

// k ln(2) + ln(1 + f).
double log_f64(double x) {
    int k;
    double series = log_series_f64(log_reduce_f64(x, k));
    return log_special_f64(x, add_ln2_f64(k, series));
}

// k + ln(1 + f) log2(e). Exact for powers of two.
double log2_f64(double x) {
    int k;
    double series = log_series_f64(log_reduce_f64(x, k));
    return log_special_f64(x, mad_f64(series, F64_LOG2_E, double(k)));
}

// k log10(2) + ln(1 + f) log10(e). Exact for powers of ten.
double log10_f64(double x) {
    int k;
    double series = log_series_f64(log_reduce_f64(x, k));
    double rest = mad_f64(series, 0.4342944819032518lf, double(k) * F64_LOG10_2_LOW);
    return log_special_f64(x, mad_f64(double(k), F64_LOG10_2_HIGH, rest));
}

// ln(1 + x), with what rounding the sum lost put back into f.
double log1p_f64(double x) {
    dvec2 sum = exact_sum_f64(1.0lf, x);
    int k;
    double f = log_reduce_f64(sum.x, k);
    // Past 2^53 the loss is below the result's last place, and 2^-k would in the end underflow.
    f = k < 53 ? mad_f64(sum.y, power_of_two_f64(-k), f) : f;
    return abs(x) < 1e-17 ? x : log_special_f64(sum.x, add_ln2_f64(k, log_series_f64(f)));
}

// ln|x| in two parts, to about 2^-63: k ln(2) + 2s + 2s^3 / 3 + s^5 Q(s^2) with s = f / (2 + f). All terms but the
// last, which is under 2^-12 of the sum, carry their rounding errors along.
dvec2 log_sum_f64(double x) {
    int k;
    double f = log_reduce_f64(x, k);
    double reciprocal = reciprocal_f64(2.0 + f);
    precise double s = f * reciprocal;
    precise double s_low = residual_f64(s, f, mad_f64(s, -2.0, f)) * reciprocal;
    dvec2 square = exact_product_f64(s, s), cube = exact_product_f64(s, square.x);
    precise double third = cube.x * (1.0lf / 3.0lf);
    precise double third_low = (mad_f64(third, -2.0, cube.x) - third + mad_f64(s, square.y, cube.y)) * (1.0lf / 3.0lf);
    // The slope of atanh is 1 + s^2 + s^4 + ...
    precise double rest = 2.0 * mad_f64(s_low, horner_f64(square.x, 1.0, 1.0, 1.0), third_low);
    rest = mad_f64(cube.x * square.x, atanh_tail_f64(square.x), mad_f64(double(k), F64_LN2_LOW, rest));
    dvec2 sum = exact_sum_f64(exact_sum_f64(double(k) * F64_LN2_HIGH, 2.0 * s), 2.0 * third);
    precise double low = sum.y + rest;
    return exact_sum_f64(sum.x, low);
}

// e^(y ln|x|). The product reaches 745, so the logarithm needs 10 bits more than a double has. Zeros and other
// special bases take the common path.
double pow_f64(double x, double y) {
    y = off_zero_f64(y);
    dvec2 logarithm = log_sum_f64(x);
    dvec2 product = exact_product_f64(y, log_special_f64(abs_f64(x), logarithm.x));
    double result = exp_sum_f64(dvec2(product.x, mad_f64(y, logarithm.y, product.y)));
    bool unit = magnitude_f64(x) == F64_ONE;
    // These may be 0 * infinity or 0 * NaN above, and are 1 by definition.
    if (isnan_f64(y) ? unit && !signbit_f64(x) : unit || y == 0.0) result = 1.0;
    bool whole = floor(y) == y;
    bool odd = whole && floor(0.5 * y) != 0.5 * y;
    if (signbit_f64(x) && is_ordinary_f64(x) && !whole) return from_high_word_f64(F64_NAN);
    return flip_sign_f64(result, odd ? high_word_f64(x) : 0u);
}

// ---- Trigonometry ----

// 2^1184 * 2 / pi, high word first, after two words of zeros for the smallest x that needs it.
const uint F64_TWO_OVER_PI[39] = {
    0x00000000u, 0x00000000u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u,
    0xfe5163abu, 0xdebbc561u, 0xb7246e3au, 0x424dd2e0u, 0x06492eeau, 0x09d1921cu, 0xfe1deb1cu, 0xb129a73eu,
    0xe88235f5u, 0x2ebb4484u, 0xe99c7026u, 0xb45f7e41u, 0x3991d639u, 0x835339f4u, 0x9c845f8bu, 0xbdf9283bu,
    0x1ff897ffu, 0xde05980fu, 0xef2f118bu, 0x5a0a6d1fu, 0x6d367ecfu, 0x27cb09b7u, 0x4f463f66u, 0x9e5fea2du,
    0x7527bac7u, 0xebe5f17bu, 0x3d0739f7u, 0x8a5292eau, 0x6bfb5fb1u, 0x1f8d5d08u, 0x56033046u,
};

// r such that x = n pi / 2 + r, for x >= 2^20; only the last two bits of n are right (Payne and Hanek).
// x * 2 / pi modulo 4 needs only some 200 bits of 2 / pi that start at x's last place: earlier ones add whole turns.
double trig_reduce_far_f64(double x, out int n) {
    // The bound keeps the table's index in range in lanes that only ride along.
    uint place = max(magnitude_f64(x) >> 20, 1013u) - 1013u, first = place >> 5, up = place & 31u;
    uvec2 significand = (unpackDouble2x32(x) & uvec2(~0u, 0xfffffu)) | uvec2(0u, 0x100000u);

    // Long multiplication from the low word up, keeping the top four words: the quotient with 126 bits of fraction.
    uvec4 quotient = uvec4(0u);
    uvec2 carry = uvec2(0u);
    uint below = 0u;
    [[dont_unroll]] for (int word = 6; word >= 0; word--) {
        uint above = F64_TWO_OVER_PI[first + uint(word)];
        uint factor = (above << up) | (below >> 1 >> (31u - up));
        below = above;
        uvec2 low = add_u64(multiply_u64(uvec2(factor, 0u), uvec2(significand.x, 0u)), uvec2(carry.x, 0u));
        carry = add_u64(multiply_u64(uvec2(factor, 0u), uvec2(significand.y, 0u)), uvec2(carry.y, 0u));
        carry = add_u64(carry, uvec2(low.y, 0u));
        quotient = uvec4(quotient.yzw, low.x);
    }
    n = int((quotient.w + (1u << 29)) >> 30);

    // No double comes within 2^-62 of a whole quotient, so the fraction keeps 64 good bits however much cancels.
    dvec2 fraction = exact_sum_f64(double(bitfieldExtract(int(quotient.w), 0, 30)) * F64_TWO_32, double(quotient.z));
    fraction = exact_sum_f64(fraction, double(quotient.y) * power_of_two_f64(-32));
    fraction = exact_sum_f64(fraction, double(quotient.x) * power_of_two_f64(-64));
    dvec2 r = exact_product_f64(fraction.x, F64_RIGHT_ANGLE_HIGH);
    double low = mad_f64(fraction.y, F64_RIGHT_ANGLE_HIGH, mad_f64(fraction.x, F64_RIGHT_ANGLE_LOW, r.y));
    precise double result = (r.x + low) * power_of_two_f64(-62);
    return isfinite_f64(x) ? result : from_high_word_f64(F64_NAN);
}

// r such that |x| = n pi / 2 + r with |r| <= pi / 4, rounded once. Below 2^20, pi / 2 is taken away in pieces of
// 33 bits, whose products with n are exact (Cody and Waite).
double trig_reduce_f64(double x, out int n) {
    [[dont_flatten]] if (abs(x) > 1048576.0) return trig_reduce_far_f64(x, n);
    double k = nearest_multiple_f64(abs(x), 0.6366197723675814lf, n);
    dvec2 r = exact_sum_f64(mad_f64(k, -1.5707963267341256lf, abs(x)), k * -6.077100506303966e-11lf);
    r = exact_sum_f64(r, k * -2.0222662487111665e-21lf);
    precise double result = r.x + mad_f64(k, -8.4784276603689e-32lf, r.y);
    return result;
}

// (sin x, cos x) by quadrant, from sin(r) = r + r^3 P(r^2), within 2^-57, and cos(r) = 1 - r^2 / 2 + r^4 Q(r^2),
// within 2^-63.
dvec2 sin_cos_f64(double x) {
    int n;
    double r = trig_reduce_f64(x, n);
    precise double s = r * r;
    double p = horner_f64(s, 1.5895938182780445e-10lf, -2.5050742221807933e-08lf, 2.755731358161895e-06lf);
    p = horner_f64(s, p, -0.00019841269829456727lf, 0.008333333333321917lf, -0.1666666666666663lf);
    double q = horner_f64(s, -1.135876479196895e-11lf, 2.0875705713706444e-09lf, -2.7557314219399377e-07lf);
    q = horner_f64(s, q, 2.4801587289009614e-05lf, -0.001388888888887335lf, 0.041666666666666595lf);
    dvec2 pair = dvec2(mad_f64(r * s, p, r), horner_f64(s, q, -0.5, 1.0));
    if ((n & 1) != 0) pair = pair.yx;
    return dvec2(flip_sign_f64(pair.x, (uint(n) << 30) ^ high_word_f64(x)), flip_sign_f64(pair.y, uint(n + 1) << 30));
}

// sin(x) and cos(x).
double sin_f64(double x) { return sin_cos_f64(x).x; }
double cos_f64(double x) { return sin_cos_f64(x).y; }

// sin(x) / cos(x).
double tan_f64(double x) {
    dvec2 pair = sin_cos_f64(x);
    return abs(x) < 1e-9 ? x : divide_moderate_f64(pair.x, pair.y);
}

// asin(t) = t + t^3 P(t^2), within 2^-55, of t = |x| up to 1/2 and of t = sqrt((1 - |x|) / 2) beyond. NaN past 1.
double asin_folded_f64(double x) {
    bool folded = abs(x) > 0.5;
    precise double s = folded ? mad_f64(abs(x), -0.5, 0.5) : x * x;
    double t = folded ? (s > 0.0 ? sqrt_moderate_f64(s) : 0.0lf) : abs(x);
    double p = horner_f64(s, 0.031910614837203054lf, -0.016221848085078913lf, 0.0195267472479312lf);
    p = horner_f64(s, p, 0.006528520490814071lf, 0.012169089093466945lf, 0.013885253311832131lf);
    p = horner_f64(s, p, 0.017359703080508118lf, 0.02237175814970644lf, 0.030381959133613665lf);
    p = horner_f64(s, p, 0.04464285682837931lf, 0.07500000000337015lf, 0.16666666666665408lf);
    return magnitude_f64(x) > F64_ONE ? from_high_word_f64(F64_NAN) : mad_f64(t * s, p, t);
}

// count * pi / 2 + angle, for a `count` of 0, 1 or 2.
double add_right_angles_f64(double count, double angle) {
    return mad_f64(count, F64_RIGHT_ANGLE_HIGH, mad_f64(count, F64_RIGHT_ANGLE_LOW, angle));
}

// asin|x| = pi / 2 - 2 asin(sqrt((1 - |x|) / 2)) beyond 1/2.
double asin_f64(double x) {
    double angle = asin_folded_f64(x);
    return copysign_f64(abs(x) > 0.5 ? add_right_angles_f64(1.0, -2.0 * angle) : angle, x);
}

// pi / 2 - asin(x), with the two right angles cancelled beforehand near 1.
double acos_f64(double x) {
    double angle = copysign_f64(asin_folded_f64(x), x);
    bool folded = abs(x) > 0.5;
    return add_right_angles_f64(folded ? (signbit_f64(x) ? 2.0lf : 0.0lf) : 1.0lf, folded ? 2.0 * angle : -angle);
}

// atan(t) = t + t^3 P(t^2), within 2^-57, of the smaller magnitude over the larger, reflected into its octant.
double atan2_f64(double y, double x) {
    bool steep = less_u64(unpackDouble2x32(abs_f64(x)), unpackDouble2x32(abs_f64(y)));
    double smaller = abs_f64(steep ? x : y), larger = abs_f64(steep ? y : x);
    double t = iszero_f64(larger) ? 0.0lf : isinf_f64(smaller) ? 1.0lf : divide_f64(smaller, larger);
    precise double s = t * t;
    double p = mad_f64(s, 1.3211988868665554e-05lf, -0.00015202913950867347lf);
    p = horner_f64(s, p, 0.000830708257082506lf, -0.002883163557797144lf, 0.007193055408796313lf);
    p = horner_f64(s, p, -0.013895627759218702lf, 0.021979539305980747lf, -0.029899459620305494lf);
    p = horner_f64(s, p, 0.0366390818530716lf, -0.04219036935425223lf, 0.04722266607843291lf);
    p = horner_f64(s, p, -0.05253501667437392lf, 0.05880523882411587lf, -0.06666403367310837lf);
    p = horner_f64(s, p, 0.07692279750221472lf, -0.09090906994841615lf, 0.11111111006524525lf);
    p = horner_f64(s, p, -0.1428571428255596lf, 0.19999999999951068lf, -0.33333333333333065lf);
    double angle = mad_f64(t * s, p, t);
    bool behind = signbit_f64(x);
    angle = add_right_angles_f64(steep ? 1.0lf : behind ? 2.0lf : 0.0lf, steep != behind ? -angle : angle);
    angle = steep || behind ? angle : through_zero_f64(t, angle);
    return ordered_f64(x, y) ? copysign_f64(angle, y) : from_high_word_f64(F64_NAN);
}

// The angle of the point (1, x).
double atan_f64(double x) { return atan2_f64(x, 1.0); }

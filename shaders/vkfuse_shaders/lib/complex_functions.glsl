// Complex functions within 8 ULP of the result's magnitude, with NumPy's special values and branch cuts. Where NumPy
// has no formula of its own, those are C's. They build on complex.glsl and special.glsl.
#if $is_double
const double EXP_STEP_f64 = 512.0, EXP_OF_STEP_f64 = 2.2844135865397565e+222lf;
const dvec2 LN2_f64 = dvec2(0.6931471805599453lf, 2.3190468138462996e-17lf);
#else
const float EXP_STEP_f32 = 64.0, EXP_OF_STEP_f32 = 6.2351491e+27;
const vec2 LN2_f32 = vec2(0.6931472, -1.9046542e-09);
#endif
const $real RIGHT_ANGLE_$f = $real(1.5707963267948966$suffix);
#define infinity_$f from_magnitude_$f(INFINITE_$f)
#define is_zero_$f(x) (magnitude_$f(x) == 0u)
// Beyond these, 1 is lost beside z^2, or z^2 beside 1.
#define is_far_$c(z) (magnitude_$c(z) > uint(BIAS_$f + 28) * FIELD_$f)
#define is_near_zero_$c(z) (magnitude_$c(z) < uint(BIAS_$f - 28) * FIELD_$f)

$real2 sign_$c($real2 z) {
    $real2 moderate = scaled_$c(z, two_to_$f(moderation_$c(z)));
    $real size = hypot_$f(moderate.x, moderate.y);
    if (isinf_$f(z.x)) return isinf_$f(z.y) ? $real2(nan_$f()) : $real2(copysign_$f(1.0, z.x), 0.0);
    if (isinf_$f(z.y)) return $real2(0.0, copysign_$f(1.0, z.y));
    return iszero_$c(z) ? $real2(0.0) : $real2(divide_$f(moderate.x, size), divide_$f(moderate.y, size));
}

// The larger part is sqrt((|x| + |z|) / 2), and the other |y| over twice that.
$real2 sqrt_$c($real2 z) {
    int k = moderation_$c(z);
    $real2 moderate = scaled_$c(z, two_to_$f(k));
    precise $real sum = 0.5 * (abs(moderate.x) + hypot_$f(moderate.x, moderate.y));
    precise $real larger = sqrt_$f(sum) * two_to_$f(-k / 2);
    $real smaller = iszero_$c(z) ? 0.0 : divide_$f(abs_$f(z.y), 2.0 * larger);
    if (isinf_$f(z.y)) return $real2(infinity_$f, z.y);
    return signbit_$f(z.x) ? $real2(smaller, copysign_$f(larger, z.y)) : $real2(larger, copysign_$f(smaller, z.y));
}

// ---- Exponentials ----

// (cos y, sin y).
$real2 cis_$c($real y) {
#if $is_double
    dvec2 both = sin_cos_f64(y).yx;
#else
    vec2 both = vec2(cos_f32(y), sin_f32(y));
#endif
    return $real2(both.x, through_zero_$f(y, both.y));
}

// Takes steps off a large x and puts their exponentials into the factor, as e^x overflows before their product does.
void split_exponential_$c(inout $real x, inout $real2 factor) {
    [[unroll]] for (int step = 0; step < 2; step++) {
        if (x > EXP_STEP_$f + 1.0) {
            x -= EXP_STEP_$f;
            factor = scaled_$c(factor, EXP_OF_STEP_$f);
        }
    }
}

// `ordinary` is e^x (cos y + i sin y) as arithmetic gives it.
$real2 exp_special_$c($real2 z, $real2 ordinary) {
    if (isinf_$f(z.x) && !isfinite_$f(z.y)) return z.x > 0.0 ? $real2(z.x, nan_$f()) : $real2(0.0, copysign_$f(0.0, z.y));
    return $real2(ordinary.x, is_zero_$f(z.y) ? z.y : ordinary.y);
}

$real2 exp_$c($real2 z) {
    $real x = z.x;
    $real2 factor = cis_$c(z.y);
    split_exponential_$c(x, factor);
    return exp_special_$c(z, scaled_$c(factor, exp_$f(x)));
}

// (e^x - 1) cos y - 2 sin^2(y / 2) is the real part where e^z may be near 1, and NumPy's for all that is not finite.
$real2 expm1_$c($real2 z) {
    $real x = z.x, half_sine = sin_$f(0.5 * z.y);
    $real2 turn = cis_$c(z.y), factor = turn;
    split_exponential_$c(x, factor);
    $real2 power = scaled_$c(factor, exp_$f(x));
    precise $real near = subtract_$f(multiply_$f(expm1_$f(z.x), turn.x), 2.0 * half_sine * half_sine);
    bool is_far = isfinite_$c(z) && (abs(z.x) > 0.5 || turn.x < 0.5);
    return $real2(is_far ? power.x - 1.0 : near, isfinite_$f(z.x) && is_zero_$f(z.y) ? z.y : power.y);
}

// (sinh x cos y, cosh x sin y), or with sinh x and cosh x exchanged. A factor of zero wins over infinity and NaN.
$real2 hyperbolic_$c($real2 z, bool is_cosh) {
    $real x = abs_$f(z.x);
    $real2 factor = cis_$c(z.y);
    split_exponential_$c(x, factor);
    bool is_split = abs(z.x) > EXP_STEP_$f + 1.0;
    $real odd = through_zero_$f(x, sinh_$f(x)), even = cosh_$f(x);
    precise $real rising = 0.5 * odd + 0.5 * even;
    odd = copysign_$f(is_split ? rising : odd, z.x);
    even = is_split ? rising : even;
    precise $real real = multiply_$f(is_cosh ? even : odd, factor.x), imag = multiply_$f(is_cosh ? odd : even, factor.y);
    if (is_zero_$f(z.y)) imag = is_cosh && signbit_$f(z.x) && !isnan_$f(z.x) ? minus_$f(z.y) : z.y;
    if (isfinite_$f(z.y)) return $real2(real, imag);
    if (is_zero_$f(z.x)) return is_cosh ? $real2(nan_$f(), 0.0) : $real2(z.x, nan_$f());
    return $real2(isinf_$f(z.x) ? infinity_$f : nan_$f(), nan_$f());
}

#define sinh_$c(z) hyperbolic_$c(z, false)
#define cosh_$c(z) hyperbolic_$c(z, true)
#define cos_$c(z) hyperbolic_$c(conj_$c(z).yx, true)
#define sin_$c(z) hyperbolic_$c((z).yx, false).yx

// (sinh x cosh x + i sin y cos y) / (sinh^2 x + cos^2 y), in which nothing cancels.
$real2 tanh_$c($real2 z) {
    $real2 turn = cis_$c(z.y);
    $real odd = through_zero_$f(z.x, sinh_$f(z.x));
    precise $real both = multiply_$f(turn.x, turn.y), square = odd * odd;
    precise $real top = multiply_$f(odd, sqrt_moderate_$f(1.0 + square)), bottom = mad_$f(turn.x, turn.x, square);
    $real2 result = $real2(divide_$f(top, bottom), divide_$f(both, bottom));
    if (abs(z.x) > 22.0) result = $real2(copysign_$f(1.0, z.x), multiply_$f(4.0 * both, exp_$f(-2.0 * abs(z.x))));
    if (isfinite_$f(z.y)) return $real2(result.x, is_zero_$f(z.y) ? z.y : result.y);
    if (isinf_$f(z.x)) return $real2(result.x, copysign_$f(0.0, z.y));
    return $real2(is_zero_$f(z.x) ? z.x : nan_$f(), nan_$f());
}

#define tan_$c(z) tanh_$c((z).yx).yx

// ---- Logarithms ----

// ln|z| for a z whose larger part is near 1, as ln(1 + (larger - 1) (larger + 1) + smaller^2) / 2.
$real log_near_one_$c($real2 z) {
    $real larger = max(abs(z.x), abs(z.y)), smaller = min(abs(z.x), abs(z.y));
    precise $real excess = (larger - 1.0) * (larger + 1.0);
    return 0.5 * log1p_$f(mad_$f(smaller, smaller, excess));
}

// ln|z| + doublings * ln(2).
$real log_size_$c($real2 z, int doublings) {
    int k = exponent_$c(z);
    $real count = $real(k + doublings);
    $real size = mad_$f(count, LN2_$f.x, mad_$f(count, LN2_$f.y, log_near_one_$c(shifted_$c(z, -k))));
    return isinf_$c(z) ? infinity_$f : isnan_$c(z) ? nan_$f() : iszero_$c(z) ? minus_$f(infinity_$f) : size;
}

#define log_$c(z) $real2(log_size_$c(z, 0), atan2_$f((z).y, (z).x))
#define log2_$c(z) scaled_$c(log_$c(z), $real(1.4426950408889634$suffix))
#define log10_$c(z) scaled_$c(log_$c(z), $real(0.4342944819032518$suffix))

$real2 log1p_$c($real2 z) {
    precise $real x = z.x + 1.0, excess = add_$f(multiply_$f(z.x, 2.0 + z.x), z.y * z.y);
    bool is_small = magnitude_$c(z) < uint(BIAS_$f - 1) * FIELD_$f;
    precise $real size = is_small ? multiply_$f(0.5, log1p_$f(excess)) : log_size_$c($real2(x, z.y), 0);
    return $real2(size, atan2_$f(z.y, x));
}

// ---- Inverse functions ----

// asin(z), or acos(z), by Kahan's formulas in sqrt(1 - z) and sqrt(1 + z), which get the cuts right by themselves.
$real2 arc_$c($real2 z, bool is_cosine) {
    $real2 below = sqrt_$c($real2(1.0 - z.x, minus_$f(z.y))), above = sqrt_$c($real2(1.0 + z.x, z.y));
    precise $real across = below.x * above.x - below.y * above.y;
    precise $real rise = add_$f(multiply_$f(below.x, above.y), minus_$f(multiply_$f(below.y, above.x)));
    bool is_far = is_far_$c(z);
    $real2 legs = is_far ? $real2(z.x, abs_$f(z.y)) : is_cosine ? $real2(above.x, below.x) : $real2(z.x, across);
    precise $real angle = is_cosine ? atan2_$f(legs.y, legs.x) * (is_far ? 1.0 : 2.0) : atan2_$f(legs.x, legs.y);
    $real height = copysign_$f(is_far ? log_size_$c(z, 1) : asinh_$f(rise), z.y);
    if (is_near_zero_$c(z)) return is_cosine ? $real2(RIGHT_ANGLE_$f - z.x, minus_$f(z.y)) : z;
    if (is_zero_$f(z.x)) angle = is_cosine ? RIGHT_ANGLE_$f : z.x;
    return $real2(angle, is_cosine ? minus_$f(height) : height);
}

#define asin_$c(z) arc_$c(z, false)
#define acos_$c(z) arc_$c(z, true)
#define asinh_$c(z) arc_$c((z).yx, false).yx

$real2 acosh_$c($real2 z) {
    $real2 arc = arc_$c(z, true);
    return $real2(abs_$f(arc.y), isnan_$f(z.y) ? arc.x : copysign_$f(arc.x, z.y));
}

// ln(1 + 4|x| / ((1 - |x|)^2 + y^2)) / 4, and half the angle of (1 - |z|^2, 2y).
$real2 atanh_$c($real2 z) {
    $real x = abs_$f(z.x), y = abs_$f(z.y);
    precise $real rest = 1.0 - x, square = y * y;
    precise $real size = multiply_$f(0.25, log1p_$f(divide_$f(4.0 * x, mad_$f(rest, rest, square))));
    precise $real angle = multiply_$f(0.5, atan2_$f(multiply_$f(2.0, y), mad_$f(rest, 1.0 + x, -square)));
    if (x == 1.0 && y < 1e-9) size = 0.5 * (LN2_$f.x - log_$f(y));
    if (is_far_$c(z)) {
        $real2 inverse = isinf_$c(z) ? $real2(0.0) : reciprocal_$c(z);
        size = is_zero_$f(x) ? 0.0 : inverse.x;
        angle = isnan_$f(y) ? y : RIGHT_ANGLE_$f - abs(inverse.y);
    }
    return is_near_zero_$c(z) ? z : $real2(copysign_$f(size, z.x), copysign_$f(angle, z.y));
}

#define atan_$c(z) atanh_$c((z).yx).yx

// ---- Powers ----
// An exponential magnifies the error of its argument, so these work on numbers in two parts.

// (cos y, sin y) for a y in two parts.
$real2 long_cis_$c($real2 y) {
    $real2 turn = cis_$c(y.x);
    return isfinite_$f(y.y) && !is_zero_$f(y.y) ? multiply_$c(turn, cis_$c(y.y)) : turn;
}

// The angle is y ln(2). A large x is halved, as 2^x overflows before the result does.
$real2 exp2_$c($real2 z) {
    bool is_plain = magnitude_$f(z.y) - 64u * FIELD_$f > uint(2 * BIAS_$f - 96) * FIELD_$f;
    $real2 angle = is_plain ? $real2(multiply_$f(z.y, LN2_$f.x), 0.0) : long_mad_$f($real2(z.y, 0.0), LN2_$f, $real2(0.0));
    int k = z.x > $real(BIAS_$f) ? BIAS_$f : 0;
    return exp_special_$c(z, scaled_$c(scaled_$c(long_cis_$c(angle), two_to_$f(k)), exp2_$f(z.x - $real(k))));
}

// ln(z), by one step of Newton's method: w + (z e^-w - 1). e^-w - 1 is a short series, squared up twelve times.
$real4 long_log_$c($real2 z) {
    int k = exponent_$c(z);
    $real2 near_one = shifted_$c(z, -k), w = $real2(log_near_one_$c(near_one), atan2_$f(z.y, z.x)), t = w * (-1.0 / 4096.0);
    $real2 tail = $real2(1.0, 0.0) + t * $real(1.0$suffix / 6.0);
    tail = $real2(1.0, 0.0) + multiply_$c(t, tail) * $real(0.2$suffix);
    tail = $real2(1.0, 0.0) + multiply_$c(t, tail) * 0.25;
    tail = multiply_$c(t, tail) * $real(1.0$suffix / 6.0);
    $real4 small = long_$c(t), none = $real4(0.0), rest = long_mad_$c(small, small, none);
    $real2 cubic = multiply_$c(rest.xz, tail);
    $real4 excess = $real4(long_mad_$f(rest.xy, $real2(0.5, 0.0), $real2(t.x, cubic.x)),
                           long_mad_$f(rest.zw, $real2(0.5, 0.0), $real2(t.y, cubic.y)));
    [[dont_unroll]] for (int n = 0; n < 12; n++) excess = long_mad_$c(excess, excess, 2.0 * excess);
    $real4 given = long_$c(near_one), offset = given;
    offset.xy = long_mad_$f(given.xy, $real2(1.0, 0.0), $real2(-1.0, 0.0));
    $real2 step = long_mad_$c(given, excess, offset).xz;
    if (is_zero_$f(w.x) && (is_zero_$f(z.x) || is_zero_$f(z.y))) step.x = 0.0;  // |z| is exactly 1
    return $real4(long_mad_$f($real2(k, 0.0), LN2_$f, $real2(w.x, step.x)), w.y, step.y);
}

// z^n by repeated squaring, so that exact powers come out exact.
$real2 whole_power_$c($real2 z, int n) {
    if (n == 1) return z;
    if (n == 2 || n == 3) return multiply_$c(z, n == 2 ? z : multiply_$c(z, z));
    int k = exponent_$c(z);
    $real4 square = long_$c(shifted_$c(z, -k)), power = $real4(1.0, 0.0, 0.0, 0.0), none = $real4(0.0);
    [[dont_unroll]] for (int left = abs(n); left != 0; left >>= 1) {
        if ((left & 1) != 0) power = long_mad_$c(power, square, none);
        square = long_mad_$c(square, square, none);
    }
    return shifted_$c(n < 0 ? divide_$c($real2(1.0, 0.0), power.xz) : power.xz, n * k);
}

// C's product: where an infinity would give NaN in both parts, it gives an infinity in the right direction.
$real2 product_of_infinite_$c($real2 a, $real2 b) {
    $real2 product = multiply_$c(a, b), factors[2] = $real2[2](a, b);
    if (!isnan_$f(product.x) || !isnan_$f(product.y) || !(isinf_$c(a) || isinf_$c(b))) return product;
    [[unroll]] for (int n = 0; n < 2; n++) {
        $real2 z = factors[n];
        if (isinf_$c(z)) z = $real2(copysign_$f($real(isinf_$f(z.x)), z.x), copysign_$f($real(isinf_$f(z.y)), z.y));
        factors[n] = $real2(isnan_$f(z.x) ? 0.0 : z.x, isnan_$f(z.y) ? 0.0 : z.y);
    }
    return scaled_$c(multiply_$c(factors[0], factors[1]), infinity_$f);
}

$real2 pow_$c($real2 a, $real2 b) {
    if (iszero_$c(b)) return $real2(1.0, 0.0);
    if (iszero_$c(a)) return is_less_$f($real(0.0), b.x) ? $real2(0.0) : $real2(nan_$f());
    if (is_zero_$f(b.y) && abs(b.x) < 100.0 && abs(b.x) >= 1.0 && round_$f(b.x) == b.x) return whole_power_$c(a, int(b.x));
    $real4 logarithm = long_log_$c(a), exponent = long_$c(b), none = $real4(0.0);
    $real4 product = long_mad_$c(exponent, logarithm, none);
    if (!isfinite_$c(a)) logarithm.x = isinf_$c(a) ? infinity_$f : nan_$f();
    $real2 rough = product_of_infinite_$c(b, logarithm.xz);
    if (!isfinite_$c(product.xz) || !isfinite_$c(a)) product = long_$c(rough);
    if (is_zero_$f(product.z)) product.z = copysign_$f(0.0, rough.y);
    $real x = product.x;
    $real2 factor = scaled_$c(long_cis_$c(product.zw), abs(x) < 2000.0 ? 1.0 + product.y : 1.0);
    split_exponential_$c(x, factor);
    return exp_special_$c(product.xz, scaled_$c(factor, exp_$f(x)));
}

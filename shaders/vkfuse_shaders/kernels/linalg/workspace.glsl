// What the kernels of linear algebra share: a Scalar that is real or complex, and views of the one array that they work in.
#define real $real
#define real2 $real2
#define real4 $real4
#define IS_COMPLEX $is_complex
#define is_finite_real isfinite_$f
#define square_root sqrt_$f
#define logarithm log_$f
#define with_sign_of copysign_$f
// By its bits: negating a double is otherwise one more step of arithmetic.
#define minus(x) flip_sign_$f(x, F32_SIGN)

// The columns of a panel, and the side of the triangles that are solved in one piece.
const uint BLOCK = ${block}u;
uint thread = gl_LocalInvocationID.x;

#if $is_double
const int MAX_EXPONENT = 1022, FRACTION_BITS = 20;  // those of the high word
const real EPSILON = 2.220446049250313e-16lf, LN2 = 0.6931471805599453lf;
real two_to(int k) { return power_of_two_f64(k); }
uvec2 words_of(real x) { return unpackDouble2x32(x); }
real moderate_inverse(real x) { return reciprocal_f64(x); }
// NVIDIA's compiler does not fuse doubles unasked.
#define mad(a, b, c) (FUSED_FMA ? fma(a, b, c) : (a) * (b) + (c))
#else
const int MAX_EXPONENT = 126, FRACTION_BITS = 23;
const real EPSILON = 1.1920929e-7, LN2 = 0.69314718;
real two_to(int k) { return intBitsToFloat((k + 127) << 23); }
uvec2 words_of(real x) { return uvec2(0u, floatBitsToUint(x)); }
real moderate_inverse(real x) { return 1.0 / x; }
#define mad(a, b, c) ((a) * (b) + (c))
#endif
#define INFINITE (uint(2 * MAX_EXPONENT + 3) << FRACTION_BITS)
#define NOT_A_NUMBER real(uintBitsToFloat(F32_NAN + HIDDEN_ZERO))
// c - a * b, where nearly all of it cancels.
#define exactly_less(c, a, b) (FUSED_FMA ? fma(a, minus(b), c) : residual_$f(a, b, c))

#if IS_COMPLEX
#define Scalar real2
#define Choice bvec2
Scalar scalar(real x) { return Scalar(x, 0.0); }
real2 parts(Scalar z) { return z; }
Scalar of_parts(real2 z) { return z; }
Scalar conjugate(Scalar z) { return Scalar(z.x, minus(z.y)); }
Scalar negated(Scalar z) { return Scalar(minus(z.x), minus(z.y)); }
Scalar times(Scalar a, Scalar b) { return Scalar(mad(a.x, b.x, a.y * minus(b.y)), mad(a.x, b.y, a.y * b.x)); }
real squared(Scalar z) { return mad(z.x, z.x, z.y * z.y); }
// What LAPACK compares pivots by.
real size_of(Scalar z) { return abs(z.x) + abs(z.y); }
uint magnitude(Scalar z) { return max(magnitude_$f(z.x), magnitude_$f(z.y)); }
Scalar moderate_inverse(Scalar z) { return conjugate(z) * moderate_inverse(squared(z)); }

Scalar plus_product(Scalar c, Scalar a, Scalar b) {
    real x = mad(a.x, b.x, c.x), y = mad(a.x, b.y, c.y);
    return Scalar(mad(minus(a.y), b.y, x), mad(a.y, b.x, y));
}

Scalar rest_of(Scalar c, Scalar a, Scalar b) {
    real x = exactly_less(c.x, a.x, b.x), y = exactly_less(c.y, a.x, b.y);
    return Scalar(mad(a.y, b.y, x), mad(a.y, minus(b.x), y));
}
#else
#define Scalar real
#define Choice bool
Scalar scalar(real x) { return x; }
real2 parts(Scalar x) { return real2(x, 0.0); }
Scalar of_parts(real2 z) { return z.x; }
Scalar conjugate(Scalar x) { return x; }
#define negated minus
Scalar times(Scalar a, Scalar b) { return a * b; }
Scalar plus_product(Scalar c, Scalar a, Scalar b) { return mad(a, b, c); }
real squared(Scalar x) { return x * x; }
real size_of(Scalar x) { return abs(x); }
uint magnitude(Scalar x) { return magnitude_$f(x); }
Scalar rest_of(Scalar c, Scalar a, Scalar b) { return exactly_less(c, a, b); }
#endif

#define ZERO Scalar(0.0)
#define ONE scalar(1.0)
#define less_product(c, a, b) plus_product(c, negated(a), b)
// For a `precise` variable, which does not reach into functions. Mesa would otherwise regroup the sums that follow.
#define rounded_product(a, b) (IS_COMPLEX == 1 ? times(a, b) : (a) * (b))
// `?:` would be compiled to a branch.
#define either(condition, a, b) mix(b, a, Choice(condition))
#define real_part(z) parts(z).x
#define is_zero(z) (magnitude(z) == 0u)
#define is_finite(z) (magnitude(z) < INFINITE)

// c - a * b for a step of LU. Fused, it would keep the rounding error of a quotient such as 1 / 3, and so miss the zero
// pivot of [[1, 2], [3, 6]].
Scalar less_rounded_product(Scalar c, Scalar a, Scalar b) {
    precise Scalar product = rounded_product(a, b), rest = c - product;
    return rest;
}

// A k that brings z * 2^-k near 1, and for which both 2^k and 2^-k are normal numbers.
int exponent_of(Scalar z) {
    return clamp(int(magnitude(z) >> FRACTION_BITS) - MAX_EXPONENT - 1, -MAX_EXPONENT, MAX_EXPONENT);
}

// 2^k for any k that is not positive.
real shrinking(int k) { return k < -MAX_EXPONENT ? real(0.0) : two_to(k); }

// 1 / sqrt(x), to about the last place. It is NaN unless x is positive.
real inverse_root(real x) {
    int half_exponent = exponent_of(scalar(x)) >> 1;
    real moderate = x * two_to(-2 * half_exponent), estimate = real(inversesqrt(float(moderate)));
    real error = mad(minus(moderate), estimate * estimate, real(1.0));
    real refined = mad(estimate * error, mad(error, real(0.375), real(0.5)), estimate);
    return mix(refined * two_to(-half_exponent), real(0.0), magnitude_$f(x) == INFINITE);
}

// A number made ready for many divisions. Its inverse alone could overflow, and would not give x / x as exactly 1.
struct Divisor { Scalar unit; Scalar inverse; real scale; };

Divisor divisor(Scalar z) {
    real scale = two_to(-exponent_of(z));
    Scalar unit = z * scale;
    return Divisor(unit, either(magnitude(z) == INFINITE, ZERO, moderate_inverse(unit)), scale);
}

Scalar quotient(Scalar z, Divisor by) {
    precise Scalar scaled = z * by.scale, rough = rounded_product(scaled, by.inverse);
    Scalar fine = plus_product(rough, rest_of(scaled, rough, by.unit), by.inverse);
#if IS_COMPLEX
    // Rounding would leave an imaginary part, and so a row would not cancel its copy.
    fine = either(all(equal(scaled, by.unit)) && is_finite(fine), ONE, fine);
#endif
    return either(is_finite(fine), fine, rough);
}

// A matrix among those of one member of the stack. Steps may be negative, and wrap around.
struct View { uint at; uint down; uint across; };

$parameters

// Where the member of the stack begins that this thread works on.
uint base = 0u;

uint place(View view, uint row, uint column) { return view.at + row * view.down + column * view.across; }
View from(View view, uint row, uint column) { return View(place(view, row, column), view.down, view.across); }
View transposed(View view) { return View(view.at, view.across, view.down); }

$access

#if $is_in_place
Scalar load(View view, uint row, uint column) { return read_work(base + place(view, row, column)); }
// For elements that may lie past the view's edge, and are then of no account. It saves clamping each index.
Scalar load_near(uint at) { return read_work(min(base + at, last_place)); }
void store(View view, uint row, uint column, Scalar value) { write_work(base + place(view, row, column), value); }
#endif

// Row numbers are kept as scalars.
Scalar as_scalar(uint index) { return scalar(real(index)); }
uint as_index(Scalar z) { return uint(real_part(z)); }

// After this, each thread sees what the others of its workgroup have stored.
void share_stores() { groupMemoryBarrier(); barrier(); }

// Makes the routine raise LinAlgError.
void fail() { write_fault(1u); }

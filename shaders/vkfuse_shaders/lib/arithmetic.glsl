// The steps that may meet a subnormal number. Any device may take one for zero in a built-in function or a conversion,
// as NVIDIA's do in fma. One that FLUSHES does so in + - * and < too, and subnormals.glsl stands in for those.

// For where it only matters that x is tiny and not zero.
$real off_zero_$f($real x);
// The value at x of a function that passes through zero with slope 1.
#define through_zero_$f(x, value) mix(value, x, abs(x) < 1e-30)

#if $flushes
#define FLUSHES_$f
$real lifted_$f($real x, int n);
$real add_$f($real a, $real b);
$real multiply_$f($real a, $real b);
$real divide_$f($real a, $real b);
#define subtract_$f(a, b) add_$f(a, flip_sign_$f(b, F32_SIGN))
#else
#define lifted_$f(x, n) ((x) * uintBitsToFloat(uint(127 + (n)) << 23))
#define add_$f(a, b) ((a) + (b))
#define subtract_$f(a, b) ((a) - (b))
#define multiply_$f(a, b) ((a) * (b))
#define comparable_$f(a, b) (a)
#endif

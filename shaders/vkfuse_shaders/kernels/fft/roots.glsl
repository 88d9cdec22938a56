// Roots of unity to the last bit or two. The angle is reduced in integers, and the driver's sin and cos are not used.
#define Real $real
#define Complex $real2

// NVIDIA fuses in float32 unasked, and flushes subnormal numbers if it is asked. In float64 it does neither.
#if $is_double
double mad(double a, double b, double c) { return FUSED_FMA ? fma(a, b, c) : a * b + c; }
#else
#define mad(a, b, c) ((a) * (b) + (c))
#endif
#define horner(tail, z, a, b) Complex(mad(tail.x, z, 1.0$suffix / a), mad(tail.y, z, 1.0$suffix / b))

Complex times(Complex a, Complex b) { return Complex(mad(a.x, b.x, -(a.y * b.y)), mad(a.x, b.y, a.y * b.x)); }
Complex squared(Complex a) { return Complex(mad(a.x, a.x, -(a.y * a.y)), (a.x + a.x) * a.y); }
Complex conjugate(Complex a) { return Complex(a.x, -a.y); }
Complex times_minus_i(Complex a) { return Complex(a.y, -a.x); }

// A turn in `parts` parts. `quarter` is the angle of a quarter of one.
struct Circle { uint parts; Real quarter; };

// exp(-2 pi i k / parts), for k up to a few turns.
Complex root(uint k, Circle circle) {
    uint quadrant = uint(float(k) * (float(circle.quarter) * 2.546479) + 0.5);  // 8 / pi
    Real x = Real(int(4u * k - quadrant * circle.parts)) * circle.quarter, z = x * x;
    // Taylor's series, for angles up to an eighth of a turn.
#if $is_double
    Complex tail = Complex(1.0lf / 20922789888000.0lf, 1.0lf / 355687428096000.0lf);
    tail = horner(tail, z, -87178291200.0lf, -1307674368000.0lf);
    tail = horner(tail, z, 479001600.0lf, 6227020800.0lf);
    tail = horner(tail, z, -3628800.0lf, -39916800.0lf);
    tail = horner(tail, z, 40320.0lf, 362880.0lf);
#else
    Complex tail = Complex(1.0 / 40320.0 - z * (1.0 / 3628800.0), 1.0 / 362880.0);
#endif
    tail = horner(tail, z, -720.0, -5040.0);
    tail = horner(tail, z, 24.0, 120.0);
    tail = horner(tail, z, -2.0, -6.0);
    Complex near = Complex(mad(tail.x, z, 1.0), mad(tail.y * z, -x, -x));
    near = mix(near, times_minus_i(near), bvec2((quadrant & 1u) != 0u));
    return mix(near, -near, bvec2((quadrant & 2u) != 0u));
}

// exp(-2 pi i t^2 / parts), for t below parts / 2. `inverse` is 2^64 / parts, with its low word first.
Complex chirp(uint t, Circle circle, uvec2 inverse) {
    uint high, turns, low;
    umulExtended(t, inverse.x, high, low);
    umulExtended(t, t * inverse.y + high, turns, low);  // at most one too few
    return root(t * t - turns * circle.parts, circle);
}

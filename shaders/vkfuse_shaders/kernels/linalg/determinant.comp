// From LU factors: the determinant, its sign and the logarithm of its size, in three rows of `results`.
// The product is kept as a fraction and an exponent, so that it overflows only if the whole does.
struct Product { Scalar fraction; int exponent; };

shared Product products[THREADS];

void multiply(inout Product product, Scalar factor, int exponent) {
    int own = exponent_of(factor);
    Scalar fraction = times(product.fraction, factor * two_to(-own));
    int gained = is_finite(fraction) && !is_zero(fraction) ? exponent_of(fraction) : 0;
    product = Product(fraction * two_to(-gained), product.exponent + exponent + own + gained);
}

void main() {
    if (is_spare_group()) return;
    take_matrices();
    Product product = Product(ONE, 0);
    FOR_LANES(step, 0u, rows) {
        Scalar pivot = load(a, step, step);
        if (as_index(load(pivots, step, 0u)) != step) pivot = -pivot;
        multiply(product, pivot, 0);
    }
    products[thread] = product;
    barrier();
    if (lane != 0u || member >= count) return;
    for (uint other = 1u; other < team_size; other++) multiply(product, products[thread + other].fraction, products[thread + other].exponent);

    // Centred on 1, so that a logarithm near zero does not cancel.
    bool is_high = squared(product.fraction) > 2.0;
    Scalar fraction = product.fraction * (is_high ? 0.5 : 1.0);
    int exponent = product.exponent + int(is_high), limited = clamp(exponent, -2 * MAX_EXPONENT, 2 * MAX_EXPONENT);
    precise Scalar halfway = fraction * two_to(limited >> 1), whole = halfway * two_to(limited - (limited >> 1));
#if IS_COMPLEX
    real size = square_root(squared(fraction));
    Scalar sign = quotient(fraction, divisor(scalar(size)));
#else
    real size = abs(fraction), sign = fraction < 0.0 ? -1.0 : 1.0;
#endif
    store(results, 0u, 0u, is_zero(fraction) ? ZERO : whole);
    store(results, 1u, 0u, is_zero(fraction) ? ZERO : sign);
    store(results, 2u, 0u, scalar(logarithm(size) + real(exponent) * LN2));
}

// Householder reflections H = I - tau * v * v^H with v[0] = 1, and with LAPACK's signs: H^H * (head, tail) = (beta, 0).
const int NO_TAIL = -4 * MAX_EXPONENT;

int tail_exponent(Scalar z) { return is_zero(z) ? NO_TAIL : exponent_of(z); }
real tail_scale(int exponent) { return two_to(-max(exponent, -MAX_EXPONENT)); }

// The rest of v is tail * tail_scale * factor.
struct Reflection { Scalar tau; Scalar factor; real beta; };

// `exponent` is the largest in the tail, and `squares` the sum of its squares after scaling.
Reflection reflection(Scalar head, int exponent, real squares) {
    if (exponent == NO_TAIL && parts(head).y == 0.0) return Reflection(ZERO, ZERO, real_part(head));
    int whole = max(exponent, exponent_of(head));
    real shrink = shrinking(exponent - whole);
    Scalar alpha = head * two_to(-whole);
    real beta = -with_sign_of(square_root(squared(alpha) + squares * shrink * shrink), real_part(alpha));
    Scalar gap = alpha - scalar(beta);
    return Reflection(quotient(-gap, divisor(scalar(beta))), quotient(scalar(shrink), divisor(gap)), beta * two_to(whole));
}

// Replaces the upper triangle of `a` by R, and writes the first `q_columns` of Q. With `takes_signs`, Q is that of an R
// whose diagonal is not negative.

// target -= tau * v * v^H * target, for the vector that lies below the diagonal of `a` in column `step`.
void reflect(uint step, Scalar tau, View target, uint first, uint end) {
    for (uint left = first; left < end; left += lanes_across) {
        uint column = left + y, last = column < end && !is_zero(tau) ? rows : 0u;
#define entry(row) either(row == step, ONE, get(a, row, step))
        Scalar product = ZERO;
        FOR_DOWN(row, step, last) product = plus_product(product, conjugate(entry(row)), get(target, row, column));
        product = times(tau, sum_down(product));
        FOR_DOWN(row, step, last) set(target, row, column, less_product(get(target, row, column), entry(row), product));
    }
    meet();
}

void main() {
    if (is_spare_group()) return;
    take_matrices();
    uint steps = min(rows, columns);
    for (uint step = 0u; step < steps; step++) {
        int exponent = NO_TAIL;
        FOR_DOWN(row, step + 1u, rows) exponent = max(exponent, tail_exponent(get(a, row, step)));
        exponent = largest_of(exponent, lanes_down);
        real squares = 0.0, scale = tail_scale(exponent);
        FOR_DOWN(row, step + 1u, rows) squares += squared(get(a, row, step) * scale);
        Reflection h = reflection(get(a, step, step), exponent, real_part(sum_down(scalar(squares))));
        meet();
        FOR_LANES(row, step, rows) set(a, row, step, row == step ? scalar(h.beta) : times(get(a, row, step) * scale, h.factor));
        if (lane == 0u) set(taus, step, 0u, h.tau);
        meet();
        reflect(step, conjugate(h.tau), a, step + 1u, columns);
    }
    FOR_ACROSS(column, 0u, q_columns) {
        bool is_negative = takes_signs != 0u && column < steps && real_part(get(a, column, column)) < 0.0;
        FOR_DOWN(row, 0u, rows) set(q, row, column, row != column ? ZERO : is_negative ? -ONE : ONE);
    }
    meet();
    for (uint step = steps; step-- > 0u;) reflect(step, get(taus, step, 0u), q, step, q_columns);
    return_matrices();
}

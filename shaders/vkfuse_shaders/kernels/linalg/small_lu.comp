// `steps` steps of LU with partial pivoting in `a`, and then b = inverse(lower triangle of t) @ b for `solved` columns.
void eliminate(uint step) {
    uint winner = step;
    real best = size_of(get(a, step, step));
    for (uint row = step + 1u; row < rows; row++) {
        Scalar value = get(a, row, step);
        bool wins = any(bvec2(size_of(value) > best, magnitude(value) > INFINITE));
        best = mix(best, size_of(value), wins);
        winner = mix(winner, row, wins);
    }
    Scalar pivot = get(a, winner, step);
    meet();
    if (lane == 0u) set(pivots, step, 0u, as_scalar(winner));
    if (lane == 0u && is_zero(pivot)) fail();
    if (winner != step) FOR_LANES(column, 0u, columns) {
        Scalar upper = get(a, step, column);
        set(a, step, column, get(a, winner, column));
        set(a, winner, column, upper);
    }
    meet();
    if (!is_zero(pivot)) FOR_LANES(row, step + 1u, rows) set(a, row, step, quotient(get(a, row, step), divisor(pivot)));
    meet();
    FOR_DOWN(row, step + 1u, rows) {
        Scalar factor = get(a, row, step);
        FOR_ACROSS(column, step + 1u, columns)
            set(a, row, column, less_rounded_product(get(a, row, column), factor, get(a, step, column)));
    }
    meet();
}

void substitute(uint step) {
    Scalar pivot = get(t, step, step);
    if (lane == 0u && is_zero(pivot)) fail();
    FOR_LANES(column, 0u, solved) set(b, step, column, quotient(get(b, step, column), divisor(pivot)));
    meet();
    FOR_DOWN(row, step + 1u, rows) {
        Scalar factor = get(t, row, step);
        FOR_ACROSS(column, 0u, solved) set(b, row, column, less_product(get(b, row, column), factor, get(b, step, column)));
    }
    meet();
}

void main() {
    if (is_spare_group()) return;
    take_matrices();
    for (uint step = 0u; step < steps; step++) eliminate(step);
    for (uint step = 0u; step < (solved > 0u ? rows : 0u); step++) substitute(step);
    return_matrices();
}

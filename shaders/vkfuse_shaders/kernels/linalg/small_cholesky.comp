// Replaces the lower triangle of `a` by its Cholesky factor.
void main() {
    if (is_spare_group()) return;
    take_matrices();
    for (uint step = 0u; step < rows; step++) {
        real square = real_part(get(a, step, step));
        if (lane == 0u && square <= 0.0) fail();
        meet();
        FOR_LANES(row, step, rows) {
            Scalar root = scalar(square_root(square));
            set(a, row, step, row == step ? root : quotient(get(a, row, step), divisor(root)));
        }
        meet();
        FOR_DOWN(row, step + 1u, rows) {
            Scalar factor = get(a, row, step);
            FOR_ACROSS(column, step + 1u, row + 1u)
                set(a, row, column, less_product(get(a, row, column), factor, conjugate(get(a, column, step))));
        }
        meet();
    }
    return_matrices();
}

// Rotates the columns of `a`, which is not wide, until they are orthogonal. Their lengths are the singular values.
// `sorted_a` gets them as they are, since short ones have no direction to speak of, and `sorted_v` the conjugate of `v`.
void rotate_pairs(uint round) {
    // Columns that depend on others would go on shrinking.
    const real NEGLIGIBLE = EPSILON * EPSILON * EPSILON * EPSILON;
    real tolerance = EPSILON * real(2.0 + sqrt(float(rows)));
    for (uint first_pair = 0u; first_pair < pairs; first_pair += lanes_across) {
        uvec2 at = pair_of(round, first_pair + y);
        real4 sums = real4(0.0);
        uint height = first_pair + y < pairs && at.y < columns ? rows : 0u;
        FOR_DOWN(row, 0u, height) {
            Scalar first = get(a, row, at.x), second = get(a, row, at.y);
            sums.x = real_part(plus_product(scalar(sums.x), conjugate(first), first));
            sums.y = real_part(plus_product(scalar(sums.y), conjugate(second), second));
            sums.zw = parts(plus_product(of_parts(sums.zw), conjugate(first), second));
        }
        sums = joined(sums, lanes_down, false);
        Scalar across = of_parts(sums.zw);
        // Scaled so that neither side underflows.
        real scale = two_to(-((exponent_of(scalar(sums.x)) + exponent_of(scalar(sums.y))) >> 1));
        if (min(sums.x, sums.y) > NEGLIGIBLE && squared(across * scale) > tolerance * tolerance * (sums.x * scale) * (sums.y * scale)) {
            Rotation by = rotation(sums.x, sums.y, across);
            rotate_columns(by, a, rows, at);
            rotate_columns(by, v, v_rows, at);
        }
    }
    meet();
}

void note_values() {
    for (uint left = 0u; left < columns; left += lanes_across) {
        uint column = left + y, height = column < columns ? rows : 0u;
        int exponent = -MAX_EXPONENT;
        FOR_DOWN(row, 0u, height) exponent = max(exponent, exponent_of(get(a, row, column)));
        exponent = largest_of(exponent, lanes_down);
        real squares = 0.0;
        FOR_DOWN(row, 0u, height) squares += squared(get(a, row, column) * two_to(-exponent));
        squares = real_part(sum_down(scalar(squares)));
        if (x == 0u && column < columns) set(notes, column, 0u, scalar(square_root(squares) * two_to(exponent)));
    }
}

bool precedes(real first, real second) { return first > second; }
bool tolerates_nan() { return false; }

void write_vectors(uint column, uint rank, real unit) {
    FOR_DOWN(row, 0u, v_rows > 0u ? rows : 0u) store(sorted_a, row, rank, get(a, row, column));
    FOR_DOWN(row, 0u, v_rows) store(sorted_v, row, rank, conjugate(get(v, row, column)));
}

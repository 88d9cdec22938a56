// The eigenvalues and vectors of the Hermitian matrix whose lower triangle is in `a`, by rotations from both sides.
Scalar entry(uint row, uint column) {
    Scalar value = get(a, min(max(row, column), rows - 1u), min(row, column) - uint(min(row, column) == rows));
    return either(max(row, column) >= rows, ZERO, either(row < column, conjugate(value), value));
}

void set_entry(uint row, uint column, Scalar value) {
    if (max(row, column) < rows) set(a, max(row, column), min(row, column), either(row < column, conjugate(value), value));
}

Rotation noted(uint pair) { return Rotation(real_part(get(notes, 2u * pair, 0u)), get(notes, 2u * pair + 1u, 0u)); }

void rotate_pairs(uint round) {
    FOR_LANES(pair, 0u, pairs) {
        uvec2 at = pair_of(round, pair);
        real first = real_part(entry(at.x, at.x)), second = real_part(entry(at.y, at.y));
        Scalar across = entry(at.x, at.y);
        Rotation by = Rotation(1.0, ZERO);
        if (squared(across * (1.0 / EPSILON)) > max(abs(first * second), EPSILON * EPSILON)) {
            by = rotation(first, second, across);
            real shift = real_part(times(conjugate(by.s), across)) * moderate_inverse(by.c);
            set_entry(at.x, at.x, scalar(first - shift));
            set_entry(at.y, at.y, scalar(second + shift));
            set_entry(at.x, at.y, ZERO);
        }
        set(notes, 2u * pair, 0u, scalar(by.c));
        set(notes, 2u * pair + 1u, 0u, by.s);
    }
    meet();
    // Two pairs cross in four elements. Each pair takes its crossings with the half of the others that follow it.
    FOR_ACROSS(pair, 0u, pairs) {
        uvec2 at = pair_of(round, pair);
        Rotation by = noted(pair);
        FOR_DOWN(ahead, 1u, (pairs + uint(2u * pair < pairs) + 1u) / 2u) {
            uint other = min(pair + ahead, pair + ahead - pairs);
            uvec2 lines = pair_of(round, other);
            Rotation from_left = noted(other);
            if (is_zero(by.s) && is_zero(from_left.s)) continue;
            from_left.s = conjugate(from_left.s);
            Scalar xx = entry(lines.x, at.x), xy = entry(lines.x, at.y), yx = entry(lines.y, at.x), yy = entry(lines.y, at.y);
            rotate(by, xx, xy);
            rotate(by, yx, yy);
            rotate(from_left, xx, yx);
            rotate(from_left, xy, yy);
            set_entry(lines.x, at.x, xx);
            set_entry(lines.x, at.y, xy);
            set_entry(lines.y, at.x, yx);
            set_entry(lines.y, at.y, yy);
        }
        if (!is_zero(by.s)) rotate_columns(by, v, v_rows, at);
    }
    meet();
}

void note_values() { FOR_LANES(column, 0u, columns) set(notes, column, 0u, get(a, column, column)); }
bool precedes(real first, real second) { return first < second; }
// LAPACK has formulas for these sizes, and so nothing that could fail to converge.
bool tolerates_nan() { return rows <= 2u; }

void write_vectors(uint column, uint rank, real unit) {
    FOR_DOWN(row, 0u, v_rows) store(sorted_v, row, rank, is_finite_real(unit) ? get(v, row, column) : scalar(unit));
}

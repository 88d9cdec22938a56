// Jacobi's method: pairs of columns are rotated until none needs it. In each round, every column is in one pair.
//
// A dispatch makes up to `sweeps` passes over all pairs, and the last one writes the values in order. `v` gathers the
// rotations, if it has `v_rows`. `notes` has a cell for each column, then what `a` was scaled by and whether it has settled.
uint pairs = (columns + 1u) / 2u, UNIT = 2u * pairs, SETTLED = UNIT + 1u;

shared uint has_rotated;

// What each kind of problem supplies.
void rotate_pairs(uint round);
void note_values();
bool precedes(real first, real second);
void write_vectors(uint column, uint rank, real unit);
bool tolerates_nan();

// Of a tournament in which one stays and the others move round. With an odd number, the second may be past the end.
uvec2 pair_of(uint round, uint pair) {
    uint moving = 2u * pairs - 1u, first = round + pair, second = round + moving - pair;
    first = min(first, first - moving);  // which wraps around if it is not past the end
    second = mix(min(second, second - moving), moving, pair == 0u);
    return uvec2(min(first, second), max(first, second));
}

struct Rotation { real c; Scalar s; };

// The lesser one that makes the Hermitian [[first, across], [., second]] diagonal.
Rotation rotation(real first, real second, Scalar across) {
    real gap = 0.5 * (second - first), scale = two_to(-max(exponent_of(scalar(gap)), exponent_of(across)));
    gap *= scale;
    across *= scale;
    real square = gap * gap + squared(across);
    Scalar tangent = across * with_sign_of(moderate_inverse(abs(gap) + square * inverse_root(square)), gap);
    real c = inverse_root(1.0 + squared(tangent));
    has_rotated = 1u;
    return Rotation(c, tangent * c);
}

void rotate(Rotation by, inout Scalar first, inout Scalar second) {
    Scalar turned = less_product(first * by.c, conjugate(by.s), second);
    second = plus_product(second * by.c, by.s, first);
    first = turned;
}

void rotate_columns(Rotation by, View view, uint height, uvec2 pair) {
    FOR_DOWN(row, 0u, height) {
        Scalar first = get(view, row, pair.x), second = get(view, row, pair.y);
        rotate(by, first, second);
        set(view, row, pair.x, first);
        set(view, row, pair.y, second);
    }
}

// Scales `a` to about 1, so that no square overflows. A matrix with NaN or infinity is replaced by zeros.
void begin() {
    int exponent = -MAX_EXPONENT;
    FOR_ACROSS(column, 0u, columns) FOR_DOWN(row, 0u, rows) {
        Scalar value = get(a, row, column);
        exponent = max(exponent, is_finite(value) ? exponent_of(value) : MAX_EXPONENT + 1);
    }
    exponent = largest_of(exponent, team_size);
    bool is_lost = exponent > MAX_EXPONENT;
    if (is_lost && !tolerates_nan()) fail();
    if (is_lost && rows == 1u && tolerates_nan()) { is_lost = false; exponent = 0; }
    FOR_ACROSS(column, 0u, columns) {
        FOR_DOWN(row, 0u, rows) set(a, row, column, is_lost ? ZERO : get(a, row, column) * two_to(-exponent));
        FOR_DOWN(row, 0u, v_rows) set(v, row, column, row == column ? ONE : ZERO);
    }
    if (lane == 0u) set(notes, UNIT, 0u, scalar(is_lost ? NOT_A_NUMBER : two_to(exponent)));
    if (lane == 0u) set(notes, SETTLED, 0u, ZERO);
    meet();
}

void write_in_order() {
    note_values();
    meet();
    real unit = real_part(get(notes, UNIT, 0u));
    if (member < count) FOR_ACROSS(column, 0u, columns) {
        real own = real_part(get(notes, column, 0u));
        uint rank = 0u;
        for (uint other = 0u; other < columns; other++) {
            real value = real_part(get(notes, other, 0u));
            rank += uint(precedes(value, own) || (value == own && other < column));
        }
        if (x == 0u) store(values, rank, 0u, scalar(own * unit));
        write_vectors(column, rank, unit);
    }
}

void main() {
    if (is_spare_group()) return;
    take_matrices();
    if (is_first != 0u) begin();
    // The teams of a workgroup settle together. Further sweeps change nothing in a matrix that needs none.
    if (thread == 0u) has_rotated = uint(is_zero(get(notes, SETTLED, 0u)));
    barrier();
    for (uint sweep = 0u; sweep < sweeps && has_rotated != 0u; sweep++) {
        barrier();
        if (thread == 0u) has_rotated = 0u;
        barrier();
        for (uint round = 0u; round < 2u * pairs - 1u; round++) rotate_pairs(round);
    }
    if (is_last != 0u) {
        if (thread == 0u && has_rotated != 0u) fail();
        write_in_order();
    } else {
        if (lane == 0u) set(notes, SETTLED, 0u, has_rotated == 0u ? ONE : ZERO);
        return_matrices();
    }
}

// Factors the BLOCK columns of `a` from `done` on, after subtracting what the columns before them contribute.
//
// Each workgroup factors the diagonal block for itself, with BLOCK rows of its own below it, so none waits for another.
// As they all read that block, its factor waits in `spare` until the next panel's dispatch puts it in place.
shared Scalar pivot_column[2][TILE_M];

// A thread has two columns. They change places half way, as an index that is not a constant would move them to memory.
// The diagonal keeps its squares.
void eliminate(uint width) {
    uvec2 own = uvec2(column_of(0u), column_of(1u));
    [[dont_unroll]] for (uint first = 0u; first < BLOCK; first += ALONG) {
        [[dont_unroll]] for (uint step = first; step < min(first + ALONG, width); step++) {
            if (own.x == step) FOR_ROWS(i) pivot_column[step % 2u][row_of(i)] = held(i, 0u);
            barrier();
            real inverse = inverse_root(real_part(pivot_column[step % 2u][step]));
            Scalar down[PER_M];
            FOR_ROWS(i) down[i] = pivot_column[step % 2u][row_of(i)] * inverse;
            FOR_COLUMNS(j) {
                Scalar across = conjugate(pivot_column[step % 2u][own[j]]) * inverse;
                FOR_ROWS(i) held(i, j) = either(own[j] > step, less_product(held(i, j), across, down[i]), held(i, j));
            }
            FOR_ROWS(i) held(i, 0u) = either(all(bvec2(own.x == step, row_of(i) > step)), down[i], held(i, 0u));
        }
        own = own.yx;
        FOR_ROWS(i) exchange(held(i, 0u), held(i, 1u));
    }
}

void main() {
    if (is_spare_group()) return;
    base = group_number() / groups * stack_step;
    uint gap = group_number() % groups * BLOCK, width = min(rows, BLOCK);
    View panel = from(a, 0u, done);
#define own_row(i) (row_of(i) + gap * (i / (PER_M / 2u)))
    FOR_COLUMNS(j) FOR_ROWS(i) held(i, j) = load_near(place(panel, own_row(i), column_of(j)));
    if (gap == 0u && follows_panel != 0u) FOR_COLUMNS(j) FOR_ROWS(i)
        if (i < PER_M / 2u) store(panel, row_of(i) - BLOCK, column_of(j) - BLOCK, load(spare, row_of(i), column_of(j)));
    Feed lines = feed_a(a, false);
    // Each thread fetches from one row, as `a` is stored by columns.
    if ((IS_COMPLEX == 1 ? thread % TILE_M / BLOCK : lines.half_of_cell) == 1u) lines.at.x += gap * a.down;
    subtract_product(lines, feed_b(transposed(a), true), done);
    eliminate(width);

    View own = from(panel, gap, 0u), corner = rows > BLOCK ? spare : panel;
    FOR_COLUMNS(j) {
        // DOWN and ALONG are equal, so a thread's j-th row and column meet on the diagonal or not at all.
        if (x == y && column_of(j) < width) {
            real square = real_part(held(j, j));
            if (square <= 0.0) fail();
            held(j, j) = scalar(square_root(square));
        }
        FOR_ROWS(i) if (own_row(i) < rows && column_of(j) < width && (i >= PER_M / 2u || gap == 0u))
            store(i < PER_M / 2u ? corner : own, row_of(i), column_of(j), held(i, j));
    }
}

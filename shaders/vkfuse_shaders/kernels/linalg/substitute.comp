// b = inverse(lower triangle of t) @ b, for the columns from `solved_from` up to `solved_to`. Before that, a panel's swaps
// of rows are made in all columns but its own, which have had them. So with swaps, only the panel can hold the triangle.
//
// Columns do not depend on each other, so a workgroup takes a strip of them down the whole triangle, a block at a time.
const uint MOVED = 2u * BLOCK * TILE_N / (DOWN * ALONG), LOADED = BLOCK * BLOCK / (DOWN * ALONG);

shared uint pivot_rows[BLOCK], sources[2u * BLOCK];
shared Scalar triangle[BLOCK * (BLOCK - 1u) / 2u + 1u], solved[2][TILE_N];
shared Divisor diagonal[BLOCK];

#define below_diagonal(row, column) triangle[(row) * ((row) - 1u) / 2u + (column)]

// The rows that can change are those of the panel's top, and those of its pivots.
uint moved_row(uint index) { return index < BLOCK ? first_swap + index : pivot_rows[index - BLOCK]; }

void swap_rows(uint left) {
    if (thread < BLOCK) pivot_rows[thread] = thread < swaps ? as_index(load(pivots, first_swap + thread, 0u)) : first_swap + thread;
    barrier();
    if (thread < 2u * BLOCK && thread % BLOCK < swaps) {
        uint row = moved_row(thread);
        [[UNROLLING]] for (uint back = 1u; back <= BLOCK; back++) {
            uint own = first_swap + BLOCK - back, other = pivot_rows[BLOCK - back];
            row = mix(mix(row, own, row == other), other, row == own);
        }
        sources[thread] = row;
    }
    barrier();
    uint index = thread % (2u * BLOCK), first = left + thread / (2u * BLOCK);
    bool moves = index % BLOCK < swaps && sources[index] != moved_row(index);
    uint source = moves ? sources[index] : first_swap, target = moved_row(index);
    Scalar values[MOVED];
    [[unroll]] for (uint n = 0u; n < MOVED; n++) values[n] = load(b, source, min(first + n * (TILE_N / MOVED), columns - 1u));
    share_stores();
    [[unroll]] for (uint n = 0u; n < MOVED; n++) {
        uint column = first + n * (TILE_N / MOVED);
        if (moves && column < columns && column - first_swap >= swaps) store(b, target, column, values[n]);
    }
    share_stores();
}

// A thread has two rows. They change places half way, as an index that is not a constant would move them to memory.
void solve_rows(uint height) {
    uvec2 own = uvec2(row_of(0u), row_of(1u));
    [[dont_unroll]] for (uint first = 0u; first < BLOCK; first += DOWN) {
        [[dont_unroll]] for (uint step = first; step < min(first + DOWN, height); step++) {
            Scalar factors[PER_M];
            FOR_ROWS(i) factors[i] = below_diagonal(own[i], step);
            if (own.x == step) FOR_COLUMNS(j) {
                if (is_unit == 0u) held(0u, j) = quotient(held(0u, j), diagonal[step]);
                solved[step % 2u][column_of(j)] = held(0u, j);
            }
            barrier();
            FOR_ROWS(i) FOR_COLUMNS(j)
                held(i, j) = either(own[i] > step, less_product(held(i, j), factors[i], solved[step % 2u][column_of(j)]), held(i, j));
        }
        own = own.yx;
        FOR_COLUMNS(j) exchange(held(0u, j), held(1u, j));
    }
}

void solve_block(View strip, uint left, uint top) {
    uint height = min(rows - top, BLOCK);
    Scalar entries[LOADED];
    [[unroll]] for (uint n = 0u; n < LOADED; n++)
        entries[n] = load_near(place(t, top + thread % BLOCK, top + thread / BLOCK + n * (BLOCK / LOADED)));
    Scalar pivot = is_unit != 0u ? ONE : load_near(place(t, top + thread % BLOCK, top + thread % BLOCK));
    load_tile(from(strip, top, 0u));
    [[unroll]] for (uint n = 0u; n < LOADED; n++) {
        uint row = thread % BLOCK, column = thread / BLOCK + n * (BLOCK / LOADED);
        if (row > column) below_diagonal(row, column) = either(conjugates != 0u, conjugate(entries[n]), entries[n]);
    }
    if (thread < height) {
        if (is_zero(pivot)) fail();
        diagonal[thread] = divisor(conjugates != 0u ? conjugate(pivot) : pivot);
    }
    barrier();
    subtract_product(feed_a(from(t, top, 0u), conjugates != 0u), feed_b(strip, false), top);
    solve_rows(height);
    FOR_COLUMNS(j) FOR_ROWS(i) {
        uint column = left + column_of(j);
        if (row_of(i) < height && column >= solved_from && column < solved_to) store(strip, top + row_of(i), column_of(j), held(i, j));
    }
    share_stores();
}

void main() {
    if (is_spare_group()) return;
    base = group_number() / strips * stack_step;
    uint left = group_number() % strips * TILE_N;
    if (swaps > 0u) swap_rows(left);
    if (max(left, solved_from) >= min(left + TILE_N, solved_to)) return;
    [[dont_unroll]] for (uint top = 0u; top < rows; top += BLOCK) solve_block(from(b, first_row, left), left, top);
}

// LU with partial pivoting of a panel of up to BLOCK columns, by one workgroup. It holds WIDTH columns at a time in registers.
//
// Rows only keep track of their positions, and move once at the end.
layout(constant_id = 7) const uint ROWS = 1u;
layout(constant_id = 8) const uint WIDTH = 8u;

#define FOR_ROWS(r) [[unroll]] for (uint r = 0u; r < ROWS; r++)
#define FOR_HELD(c) [[unroll]] for (uint c = 0u; c < WIDTH; c++)
#define own_row(r) (thread + (r) * THREADS)
#define held(r, c) columns[(r) * WIDTH + (c)]

// The pivots' rows, and where each lies.
shared Scalar top[BLOCK][BLOCK + 1u], pivot_row[WIDTH];
shared uint origins[BLOCK], destinations[BLOCK];

// The first is the next to be eliminated. Those of rows that have been pivots mean nothing.
Scalar columns[ROWS * WIDTH];
// Negative for a row past the end.
int positions[ROWS];

// Rows follow each other in memory.
#define own_place(r, column) (a.at + (column) * a.across + own_row(r))

void load_columns(uint first) {
    const uint AT_ONCE = ROWS * WIDTH * (IS_COMPLEX + 1) > 32u || WIDTH < 4u ? 2u : 4u;
    FOR_HELD(c) FOR_ROWS(r) held(r, c) = positions[r] >= 0 ? load_near(own_place(r, first + c)) : ZERO;
    [[dont_unroll]] for (uint earlier = 0u; earlier < first; earlier += AT_ONCE) {
        Scalar factors[AT_ONCE * ROWS];
        [[unroll]] for (uint k = 0u; k < AT_ONCE; k++) FOR_ROWS(r)
            factors[k * ROWS + r] = positions[r] >= 0 ? read_work(base + own_place(r, earlier + k)) : ZERO;
        [[unroll]] for (uint k = 0u; k < AT_ONCE; k++) FOR_HELD(c) {
            Scalar above = top[earlier + k][first + c];
            FOR_ROWS(r) held(r, c) = less_product(held(r, c), factors[k * ROWS + r], above);
        }
    }
}

// The columns move up by one, so that the loop over them needs no unrolling to keep them in registers.
void eliminate(int step, uint end) {
    Candidate best = NO_CANDIDATE;
    FOR_ROWS(r) consider(best, positions[r] >= step ? held(r, 0u) : ZERO, positions[r] >= step ? uint(positions[r]) : NO_ROW);
    int winner = int(winning_row(step, best));
    if (best.row == winner) FOR_ROWS(r) if (positions[r] == winner) {
        FOR_HELD(c) pivot_row[c] = held(r, c);
        origins[step] = own_row(r);
    }
    FOR_ROWS(r) positions[r] = positions[r] == winner ? step : positions[r] == step ? winner : positions[r];
    barrier();
    if (step + thread < end) store(a, origins[step], step + thread, pivot_row[thread]);
    Divisor pivot = pivot_divisor(pivot_row[0]);
    FOR_ROWS(r) {
        Scalar factor = quotient(held(r, 0u), pivot);
        if (positions[r] > step) write_work(base + own_place(r, step), factor);
        FOR_HELD(c) if (c > 0u) held(r, c - 1u) = less_product(held(r, c), factor, pivot_row[c]);
    }
}

// The new pivots' rows of U, in the columns that are still to come.
void finish_top(uint first) {
    uint column = thread % BLOCK, end = first + WIDTH;
#define FOR_NEW(row) for (uint row = first + thread / BLOCK; row < end; row += THREADS / BLOCK)
    if (column < width) FOR_NEW(row) top[row][column] = load(a, origins[row], column);
    barrier();
    if (column >= end) FOR_NEW(row) {
        Scalar value = top[row][column];
        for (uint earlier = 0u; earlier < first; earlier++) value = less_product(value, top[row][earlier], top[earlier][column]);
        top[row][column] = value;
    }
    barrier();
    if (thread >= end && thread < width) {
        Scalar values[WIDTH];
        FOR_HELD(r) {
            values[r] = top[first + r][thread];
            FOR_HELD(c) if (c < r) values[r] = less_product(values[r], top[first + r][first + c], values[c]);
        }
        FOR_HELD(r) store(a, origins[first + r], thread, top[first + r][thread] = values[r]);
    }
    share_stores();
}

// The pivots' rows go to the top, and the others from there to where those were.
void move_rows() {
    const uint COUNT = BLOCK * BLOCK / THREADS;
    if (thread < width) destinations[thread] = positions[0];
    uint row = min(thread % BLOCK, width - 1u);
    Scalar rising[COUNT], sinking[COUNT];
#define own_column(n) min(thread / BLOCK + n * (BLOCK / COUNT), width - 1u)
    [[unroll]] for (uint n = 0u; n < COUNT; n++) {
        rising[n] = load(a, origins[row], own_column(n));
        sinking[n] = load(a, row, own_column(n));
    }
    share_stores();
    [[unroll]] for (uint n = 0u; n < COUNT; n++) {
        store(a, row, own_column(n), rising[n]);
        if (destinations[row] >= width) store(a, destinations[row], own_column(n), sinking[n]);
    }
}

void main() {
    if (is_spare_group()) return;
    base = group_number() * stack_step;
    clear_searches();
    barrier();
    FOR_ROWS(r) positions[r] = own_row(r) < rows ? int(own_row(r)) : -1;
    [[dont_unroll]] for (uint first = 0u; first < width; first += WIDTH) {
        load_columns(first);
        uint end = min(first + WIDTH, width);
        [[dont_unroll]] for (uint step = first; step < end; step++) eliminate(int(step), end);
        share_stores();
        if (first + WIDTH < width) finish_top(first);
    }
    move_rows();
    if (thread < width) store(pivots, first_row + thread, 0u, as_scalar(first_row + ~searches[thread][2]));
}

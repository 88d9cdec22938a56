// LU with partial pivoting of a panel of up to BLOCK columns, by one workgroup. It holds WIDTH columns at a time in registers.
//
// Rows only keep track of their positions, and move once at the end.
layout(constant_id = 7) const uint ROWS = 1u;
layout(constant_id = 8) const uint WIDTH = 8u;

#define FOR_ROWS(r) [[unroll]] for (uint r = 0u; r < ROWS; r++)
#define FOR_HELD(c) [[unroll]] for (uint c = 0u; c < WIDTH; c++)
#define own_row(r) (thread + (r) * THREADS)
#define held(r, c) columns[(r) * WIDTH + (c)]

// The pivots' rows: their values, where each lies, the position that it had, and how many were about as large.
shared Scalar top[BLOCK][BLOCK + 1u], pivot_row[WIDTH];
shared uint origins[BLOCK], winners[BLOCK], rivals[BLOCK], destinations[BLOCK];

// The first is the next to be eliminated. Those of rows that have been pivots mean nothing.
Scalar columns[ROWS * WIDTH];
// Negative for a row past the end.
int positions[ROWS];

// Rows follow each other in memory.
#define own_place(r, column) (base + a.at + (column) * a.across + min(own_row(r), rows - 1u))

void load_columns(uint first) {
    const uint AT_ONCE = THREADS * ROWS * WIDTH * (IS_COMPLEX + 1) > 8192u || WIDTH < 4u ? 2u : 4u;
    FOR_HELD(c) FOR_ROWS(r) held(r, c) = read_work(own_place(r, min(first + c, width - 1u)));
    [[dont_unroll]] for (uint earlier = 0u; earlier < first; earlier += AT_ONCE) {
        Scalar factors[AT_ONCE * ROWS];
        [[unroll]] for (uint k = 0u; k < AT_ONCE; k++) FOR_ROWS(r) factors[k * ROWS + r] = read_work(own_place(r, earlier + k));
        [[unroll]] for (uint k = 0u; k < AT_ONCE; k++) FOR_HELD(c) {
            Scalar above = top[earlier + k][first + c];
            FOR_ROWS(r) held(r, c) = less_product(held(r, c), above, factors[k * ROWS + r]);
        }
    }
}

void offer_row(int step, uint position) {
    winners[step] = position;
    FOR_ROWS(r) if (positions[r] == position) {
        FOR_HELD(c) pivot_row[c] = held(r, c);
        origins[step] = own_row(r);
    }
}

// Nearly always one row leads by the high word of its size, which takes two barriers to find out.
void choose_pivot(int step) {
    uint sizes[ROWS], most = 0u, position = 0u, count = 0u;
    FOR_ROWS(r) {
        sizes[r] = mix(0u, size_words(held(r, 0u)).y, positions[r] >= step);
        most = max(most, sizes[r]);
    }
    atomicMax(searches[step][0], most);
    barrier();
    if (most == searches[step][0]) {
        FOR_ROWS(r) {
            bool is_rival = all(bvec2(sizes[r] == most, positions[r] >= step));
            position = mix(position, uint(positions[r]), is_rival);
            count += uint(is_rival);
        }
        atomicAdd(rivals[step], count);
    }
    [[dont_unroll]] for (bool is_decided = false;; is_decided = true) {
        if (count > 0u) offer_row(step, position);
        barrier();
        if (is_decided || rivals[step] == 1u) break;
        Candidate best = NO_CANDIDATE;
        FOR_ROWS(r) if (positions[r] >= step) consider(best, held(r, 0u), uint(positions[r]));
        position = winning_row(step, best);
        count = uint(best.row == position);
    }
}

// The columns move up by one, so that the loop over them needs no unrolling to keep them in registers.
void eliminate(int step, uint end) {
    choose_pivot(step);
    int winner = int(winners[step]);
    FOR_ROWS(r) positions[r] = mix(mix(positions[r], winner, positions[r] == step), step, positions[r] == winner);
    if (step + thread < end) store(a, origins[step], step + thread, pivot_row[thread]);
    Scalar above[WIDTH];
    FOR_HELD(c) above[c] = pivot_row[c];
    Divisor pivot = pivot_divisor(above[0]);
    FOR_ROWS(r) {
        Scalar factor = quotient(held(r, 0u), pivot);
        if (positions[r] > step) write_work(own_place(r, step), factor);
        // A small matrix comes here if it has many right sides.
        FOR_HELD(c) if (c > 0u)
            held(r, c - 1u) = THREADS * ROWS > 256u ? less_product(held(r, c), above[c], factor) : less_rounded_product(held(r, c), factor, above[c]);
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
        for (uint earlier = 0u; earlier < first; earlier += WIDTH)
            FOR_HELD(k) value = less_product(value, top[row][earlier + k], top[earlier + k][column]);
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
    if (thread < BLOCK) rivals[thread] = 0u;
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
    if (thread < width) store(pivots, first_row + thread, 0u, as_scalar(first_row + winners[thread]));
}

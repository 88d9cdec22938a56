// One step of LU in a panel that is too tall for one workgroup: eliminates the column before `next`, and offers a pivot in `next`.
//
// Each workgroup leaves a copy of its best row in a row of `offers`, with its number behind it. The first also leaves
// row `next`. So the next dispatch swaps the two without reading a row that another workgroup writes.
shared Scalar pivot_row[BLOCK], displaced_row[BLOCK];

uint take_pivot(uint step) {
    Candidate best = NO_CANDIDATE;
    if (thread < groups) consider(best, load(offered, thread, step), as_index(load(offered, thread, BLOCK)));
    uint winner = winning_row(0u, best);
    if (thread < width) {
        pivot_row[thread] = load(offered, winner / chunk, thread);
        displaced_row[thread] = load(offered, groups, thread);
    }
    barrier();
    return winner;
}

void main() {
    if (is_spare_group()) return;
    base = group_number() / groups * stack_step;
    uint group = group_number() % groups, step = next - 1u, winner = NO_ROW;
    clear_searches();
    barrier();
    if (next > 0u) winner = take_pivot(step);
    Divisor pivot = pivot_divisor(next > 0u ? pivot_row[step] : ONE);
    if (next > 0u && group == winner / chunk && thread < step && winner != step) store(a, winner, thread, displaced_row[thread]);
    if (group == 0u && next > 0u) {
        if (thread < width) store(a, step, thread, pivot_row[thread]);
        if (thread == 0u) store(pivots, first_row + step, 0u, as_scalar(first_row + winner));
    }

    Candidate best = NO_CANDIDATE;
    for (uint row = group * chunk + thread; row < min((group + 1u) * chunk, rows); row += THREADS) {
        if (row < next) continue;
        if (next == 0u) {
            consider(best, load(a, row, 0u), row);
            continue;
        }
        const uint AT_ONCE = 16u;
        Scalar leading = load(a, row, step), factor, candidate = ZERO;
        [[dont_unroll]] for (uint first = next; first <= width; first += AT_ONCE) {
            Scalar values[AT_ONCE];
            [[unroll]] for (uint n = 0u; n < AT_ONCE; n++) values[n] = load(a, row, min(first + n, width - 1u));
            factor = quotient(row == winner ? displaced_row[step] : leading, pivot);
            [[unroll]] for (uint n = 0u; n < AT_ONCE; n++) {
                uint column = min(first + n, BLOCK - 1u);
                values[n] = less_product(row == winner ? displaced_row[column] : values[n], factor, pivot_row[column]);
            }
            [[unroll]] for (uint n = 0u; n < AT_ONCE; n++) if (first + n < width) store(a, row, first + n, values[n]);
            if (first == next) candidate = values[0];
        }
        store(a, row, step, factor);
        consider(best, candidate, row);
    }
    if (next == width) return;
    groupMemoryBarrier();
    uint offer = winning_row(1u, best);
    if (thread < width) store(offers, group, thread, load(a, offer, thread));
    if (thread < width && group == 0u) store(offers, groups, thread, load(a, next, thread));
    if (thread == 0u) store(offers, group, BLOCK, as_scalar(offer));
}

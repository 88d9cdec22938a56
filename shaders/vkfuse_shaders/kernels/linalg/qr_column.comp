// One step of QR in a panel: reflects by the column before `next`, and sums what the reflection of `next` will need.
//
// A workgroup takes a chunk of rows. In its row of `sums` it leaves the products of the tail of `next` with every
// column, and the exponent that they are scaled by. The first workgroup also leaves row `next`. The vectors go to `v`.
// `gram` gets v^H * v, with 1 / conj(tau) on the diagonal, so the panel's reflections are I - v * inverse(lower(gram)) * v^H.
const uint LANES_DOWN = 32u, LANES_ACROSS = 8u, OWN = BLOCK / LANES_ACROSS;
uint x = thread % LANES_DOWN, y = thread / LANES_DOWN;

#define FOR_OWN(n) [[unroll]] for (uint n = 0u; n < OWN; n++)
#define own_column(n) (y + (n) * LANES_ACROSS)

shared Scalar shares[BLOCK][LANES_DOWN + 1u], totals[BLOCK];
shared int exponents[2];

void add_up(Scalar own[OWN]) {
    FOR_OWN(n) shares[own_column(n)][x] = own[n];
    barrier();
    if (thread < BLOCK) {
        Scalar total = ZERO;
        [[UNROLLING]] for (uint lane = 0u; lane < LANES_DOWN; lane++) total += shares[thread][lane];
        totals[thread] = total;
    }
    barrier();
}

int exponent_of_group(uint group) { return int(real_part(load(summed, group, BLOCK))); }

void reflect(uint step, uint first, uint end) {
    if (thread < groups) atomicMax(exponents[0], exponent_of_group(thread));
    Scalar heads[OWN], own[OWN], head = load(summed, groups, step);
    FOR_OWN(n) { heads[n] = load(summed, groups, own_column(n)); own[n] = ZERO; }
    barrier();
    int exponent = exponents[0];
    for (uint group = x; group < groups; group += LANES_DOWN) {
        real shrink = shrinking(exponent_of_group(group) - exponent);
        FOR_OWN(n) own[n] += load(summed, group, own_column(n)) * (own_column(n) == step ? shrink * shrink : shrink);
    }
    add_up(own);
    Reflection h = reflection(head, exponent, real_part(totals[step]));
    bool is_identity = is_zero(h.tau);
    FOR_OWN(n) {
        uint column = own_column(n);
        Scalar product = is_identity ? ZERO : heads[n] + times(conjugate(h.factor), totals[column]);
        if (first == 0u && x == 0u && column <= step) {
            if (column == step) product = is_identity ? ONE : quotient(ONE, divisor(conjugate(h.tau)));
            store(gram, column, step, conjugate(product));
            store(gram, step, column, product);
        }
        own[n] = times(conjugate(h.tau), product);
    }
    for (uint row = first + x; row < end; row += LANES_DOWN) {
        Scalar values[OWN], entry = ZERO;
        FOR_OWN(n) values[n] = own_column(n) > step && own_column(n) < width ? load(a, row, own_column(n)) : ZERO;
        if (row > step) entry = times(load(a, row, step) * tail_scale(exponent), h.factor);
        if (row == step && !is_identity) entry = ONE;
        if (y == 0u) store(v, row, step, entry);
        if (y == 0u && row == step) store(a, row, step, scalar(h.beta));
        FOR_OWN(n) if (row >= step && own_column(n) > step && own_column(n) < width) {
            values[n] = less_product(values[n], entry, own[n]);
            store(a, row, own_column(n), values[n]);
        }
    }
    share_stores();
}

Scalar entry_at(uint row, uint column) { return load(column < next ? v : a, row, min(column, width - 1u)); }

void main() {
    if (is_spare_group()) return;
    base = group_number() / groups * stack_step;
    uint group = group_number() % groups, first = group * chunk, end = min(first + chunk, rows);
    if (thread < 2u) exponents[thread] = NO_TAIL;
    barrier();
    if (next > 0u) reflect(next - 1u, first, end);
    if (next == width) return;

    int exponent = NO_TAIL;
    first = max(first, next + 1u);
    for (uint row = first + thread; row < end; row += THREADS) exponent = max(exponent, tail_exponent(load(a, row, next)));
    atomicMax(exponents[1], exponent);
    barrier();
    real scale = tail_scale(exponents[1]);
    Scalar own[OWN];
    FOR_OWN(n) own[n] = ZERO;
    for (uint row = first + x; row < end; row += LANES_DOWN) {
        Scalar tail = load(a, row, next) * scale;
        FOR_OWN(n) own[n] = plus_product(own[n], conjugate(tail), own_column(n) == next ? tail : entry_at(row, own_column(n)));
    }
    add_up(own);
    if (thread < BLOCK) store(sums, group, thread, totals[thread]);
    if (thread < BLOCK && group == 0u) store(sums, groups, thread, entry_at(next, thread));
    if (thread == 0u) store(sums, group, BLOCK, scalar(real(exponents[1])));
}

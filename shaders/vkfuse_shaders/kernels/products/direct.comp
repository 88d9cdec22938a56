// A product whose threads each sum ROWS by COLUMNS of the output, straight from memory. That suits few rows, which use
// each element of w only a few times, and stacks of small matrices. Threads stand along whichever index of w is
// contiguous, so loads coalesce.
layout(constant_id = 18) const uint JOINED = 1u;  // the quads of sums that a team adds up at once; 0 without teams

$sides

const uint SUMS = ROWS * QUADS;

sum4_t sums[SUMS];
shared sum4_t offered[JOINED == 0u ? 1u : JOINED * THREADS];

#ifdef FLUSHES
// The device takes subnormal numbers for zero. A thread that meets a tiny operand sums again, with care.
bool has_tiny = false;

sum_t noted(sum_t value) {
    has_tiny = has_tiny || OF_REAL(is_tiny)(value);
    return value;
}

sum4_t noted(sum4_t values) { return sum4_t(noted(values.x), noted(values.y), noted(values.z), noted(values.w)); }

sum4_t added(sum4_t a, sum4_t b) {
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) a[lane] = OF_REAL(add)(a[lane], b[lane]);
    return a;
}
#else
#define noted(values) (values)
#define added(a, b) ((a) + (b))
#endif

// What lies past the end may be a NaN, so both factors are put to zero there.
void multiply(uint count) {
    [[unroll]] for (uint index = 0u; index < TERMS * QUADS; index++) {
        uint term = terms_of(index / QUADS / 2u)[index / QUADS % 2u], quad = index % QUADS;
#ifdef IN_HALVES
        uvec4 pairs = halves_at(terms_of(index / QUADS / 2u), quad);
        sum4_t weights;
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) weights[lane] = unpackFloat2x16(pairs[lane])[index / QUADS % 2u];
#else
        sum4_t weights = weights_at(term, quad);
#endif
        weights = noted(mix(sum4_t(0), weights, bvec4(term < count)));
        [[unroll]] for (uint row = 0u; row < ROWS; row++)
            sums[row * QUADS + quad] += noted(mix(sum_t(0), X_value(row, term), term < count)) * weights;
    }
}

#ifdef FLUSHES
void sum_with_care(Cell cell, uint k, uint end) {
    sum_t careful[4u * SUMS], x[ROWS * TERMS], w[TERMS * COLUMNS];
    [[unroll]] for (uint index = 0u; index < 4u * SUMS; index++) careful[index] = sum_t(0);
    [[dont_unroll]] for (; k < end; k += TERMS << TEAM_BITS) {
        uint count = min(end - k, TERMS);
        read_step(cell, k, count);
        arrive();
        [[unroll]] for (uint at = 0u; at < ROWS * TERMS; at++) x[at] = X_value(at / TERMS, at % TERMS);
        [[unroll]] for (uint at = 0u; at < TERMS * QUADS; at++) {
            sum4_t weights = weights_at(at / QUADS, at % QUADS);
            [[unroll]] for (uint lane = 0u; lane < 4u; lane++) w[4u * at + lane] = weights[lane];
        }
        [[dont_unroll]] for (uint at = 0u; at < count * 4u * SUMS; at++) {
            uint term = at / (4u * SUMS), sum = at % (4u * SUMS);
            sum_t product = OF_REAL(multiply)(x[sum / COLUMNS * TERMS + term], w[term * COLUMNS + sum % COLUMNS]);
            careful[sum] = OF_REAL(add)(careful[sum], product);
        }
    }
    [[unroll]] for (uint index = 0u; index < 4u * SUMS; index++) sums[index / 4u][index % 4u] = careful[index];
}
#endif

void sum_up(Cell cell, uint member) {
    uint first = cell.stack / STACK * CHUNK, end = min(K, first + CHUNK), whole = end - end % TERMS;
    uint k = first + member * TERMS;
    find_starts(cell, 1u);
    MULTIPLY_STEPS(k, whole, (TERMS << TEAM_BITS), 0u)
    if (HAS_TAIL && k < end) {
        read_step(cell, k, end - k);
        arrive();
        multiply(end - k);
    }
#ifdef FLUSHES
    if (has_tiny) sum_with_care(cell, first + member * TERMS, end);
#endif
}

// Adds the teams' offers, eight at a time, until each cell has one.
void join(uint cells) {
    [[dont_unroll]] for (uint width = THREADS; width > cells; ) {
        uint bits = findMSB(max(width / 8u, cells)), next = 1u << bits;
        [[dont_unroll]] for (uint item = gl_LocalInvocationID.x; item < JOINED * next; item += THREADS) {
            uint at = (item >> bits) * THREADS + (item & next - 1u);
            sum4_t total = offered[at];
            [[unroll]] for (uint other = 1u; other < 8u; other++)
                total = added(total, mix(sum4_t(0), offered[at + (other * next & width - 1u)], bvec4(other * next < width)));
            offered[at] = total;
        }
        barrier();
        width = next;
    }
}

void main() {
    uint thread = gl_LocalInvocationID.x, cells = THREADS >> TEAM_BITS, cell_bits = findMSB(cells);
    uint own_cell = ACROSS ? thread & cells - 1u : thread >> TEAM_BITS, first_cell = group_number() * cells;
    uint member = ACROSS ? thread >> cell_bits : thread - (own_cell << TEAM_BITS);
    // Not an early return, which would have the other parameters wait for these.
    uint count = is_spare_group() ? 0u : CELLS;
    Cell cell = cell_at(first_cell + own_cell, ROWS, COLUMNS);
    [[unroll]] for (uint index = 0u; index < SUMS; index++) sums[index] = sum4_t(0);
    if (first_cell + own_cell < count) {
        sum_up(cell, member);
        [[unroll]] for (uint index = 0u; JOINED == 0u && index < SUMS; index++) {
            uint row = cell.row + index / QUADS, column = cell.column + index % QUADS * 4u;
            FINISH(cell.stack, row, column, sums[index])
        }
    }
    [[dont_unroll]] for (uint first = 0u; JOINED > 0u && first < SUMS; first += JOINED) {
        if (first > 0u) barrier();
        [[unroll]] for (uint index = 0u; index < SUMS; index++) {
            if (index < JOINED) offered[index * THREADS + member * cells + own_cell] = sums[index];
            // The later ones move up: an index that is not a constant would take them all out of their registers.
            else sums[index - JOINED] = sums[index];
        }
        barrier();
        join(cells);
        [[dont_unroll]] for (uint item = thread; item < JOINED * cells; item += THREADS) {
            uint index = item >> cell_bits, which = item & cells - 1u;
            Cell finished = cell_at(first_cell + which, ROWS, COLUMNS);
            uint row = finished.row + (first + index) / QUADS, column = finished.column + (first + index) % QUADS * 4u;
            if (first_cell + which < count) FINISH(finished.stack, row, column, offered[index * THREADS + which])
        }
    }
}

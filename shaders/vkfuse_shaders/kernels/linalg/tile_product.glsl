// A workgroup's tile of a matrix, held in registers, from which products are subtracted.
layout(constant_id = 7) const uint TILE_M = 32u;
layout(constant_id = 8) const uint TILE_N = 32u;
layout(constant_id = 9) const uint TILE_K = 16u;
layout(constant_id = 10) const uint PER_M = 2u;
layout(constant_id = 11) const uint PER_N = 2u;

const uint DOWN = TILE_M / PER_M, ALONG = TILE_N / PER_N;
// A cell of shared memory holds a complex number, or two real ones that lie half a tile apart.
const uint PACK = IS_COMPLEX == 1 ? 1u : 2u;
const uint PITCH_A = TILE_M / PACK + 1u, PITCH_B = TILE_N / PACK + 1u;
const uint FETCHED_A = TILE_M * TILE_K / (DOWN * ALONG), FETCHED_B = TILE_N * TILE_K / (DOWN * ALONG);

shared real2 slices[TILE_K * (PITCH_A + PITCH_B)];

uint x = thread % DOWN, y = thread / DOWN;
Scalar tile[PER_M * PER_N];

#define held(i, j) tile[(i) * PER_N + (j)]
#define row_of(i) (x + (i) * DOWN)
#define column_of(j) (y + (j) * ALONG)
#define FOR_ROWS(i) [[unroll]] for (uint i = 0u; i < PER_M; i++)
#define FOR_COLUMNS(j) [[unroll]] for (uint j = 0u; j < PER_N; j++)

#define FOR_FETCHED(n, count) [[unroll]] for (uint n = 0u; n < count; n++)

#define exchange(a, b) { Scalar first_held = a; a = b; b = first_held; }

void load_tile(View view) { FOR_COLUMNS(j) FOR_ROWS(i) held(i, j) = load_near(place(view, row_of(i), column_of(j))); }

// A thread's share in bringing slices of an operand to shared memory. Each of the first three has its step beside it.
struct Feed { uvec2 at; uvec2 cell; uvec2 term; uint slice_step; uint half_of_cell; bool is_conjugated; };

// For an operand whose rows are lines of terms. Neighbouring threads follow whichever of the two is contiguous.
Feed feed(View view, uint side, uint first_cell, bool is_conjugated) {
    bool by_terms = abs(int(view.across)) == 1;
    uint spot = by_terms ? thread / TILE_K : thread % side, term = by_terms ? thread % TILE_K : thread / side;
    uint lines = by_terms ? DOWN * ALONG / TILE_K / PACK : 0u, terms = by_terms ? 0u : DOWN * ALONG / side;
    uint pitch = side / PACK + 1u, line = spot / PACK + spot % PACK * (side / PACK);
    return Feed(uvec2(place(view, line, term), lines * view.down + terms * view.across),
                uvec2(first_cell + term * pitch + spot / PACK, lines + terms * pitch),
                uvec2(term, terms), TILE_K * view.across, spot % PACK, is_conjugated);
}

Feed feed_a(View a, bool is_conjugated) { return feed(a, TILE_M, 0u, is_conjugated); }
Feed feed_b(View b, bool is_conjugated) { return feed(transposed(b), TILE_N, TILE_K * PITCH_A, is_conjugated); }

#define nth(pair, n) (pair.x + n * pair.y)
#if IS_COMPLEX
#define stage(feed, n, value) slices[nth(feed.cell, n)] = either(feed.is_conjugated, conjugate(value), value)
#else
#define stage(feed, n, value) slices[nth(feed.cell, n)][feed.half_of_cell] = value
#endif

#if IS_COMPLEX
#define unpacked(cells, index, count) cells[index]
#else
#define unpacked(cells, index, count) cells[(index) % (count / 2u)][(index) / (count / 2u)]
#endif

// tile -= a @ b. The next slice is on its way while one is multiplied.
void subtract_product(Feed a, Feed b, uint terms) {
    if (terms == 0u) return;
    Scalar next_a[FETCHED_A], next_b[FETCHED_B];
    FOR_FETCHED(n, FETCHED_A) next_a[n] = load_near(nth(a.at, n));
    FOR_FETCHED(n, FETCHED_B) next_b[n] = load_near(nth(b.at, n));
    [[dont_unroll]] for (int left = int(terms); left > 0; left -= int(TILE_K)) {
        if (left < TILE_K) {
            FOR_FETCHED(n, FETCHED_A) if (nth(a.term, n) >= left) next_a[n] = ZERO;
            FOR_FETCHED(n, FETCHED_B) if (nth(b.term, n) >= left) next_b[n] = ZERO;
        }
        FOR_FETCHED(n, FETCHED_A) stage(a, n, next_a[n]);
        FOR_FETCHED(n, FETCHED_B) stage(b, n, negated(next_b[n]));
        barrier();
        a.at.x += a.slice_step;
        b.at.x += b.slice_step;
        if (left > TILE_K) {
            FOR_FETCHED(n, FETCHED_A) next_a[n] = load_near(nth(a.at, n));
            FOR_FETCHED(n, FETCHED_B) next_b[n] = load_near(nth(b.at, n));
        }
        const uint RUN = 8u;
        [[dont_unroll]] for (uint run = 0u; run < TILE_K; run += RUN) [[UNROLLING]] for (uint step = 0u; step < RUN; step++) {
            uint k = run + step;
            real2 of_a[PER_M / PACK], of_b[PER_N / PACK];
            [[unroll]] for (uint i = 0u; i < PER_M / PACK; i++) of_a[i] = slices[k * PITCH_A + row_of(i)];
            [[unroll]] for (uint j = 0u; j < PER_N / PACK; j++) of_b[j] = slices[TILE_K * PITCH_A + k * PITCH_B + column_of(j)];
            FOR_ROWS(i) FOR_COLUMNS(j) held(i, j) = plus_product(held(i, j), unpacked(of_a, i, PER_M), unpacked(of_b, j, PER_N));
        }
        barrier();
    }
}

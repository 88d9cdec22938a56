// Fetches slices of both operands, and deposits them in shared memory.
//
// With COVARIANCE, a and b are both the transposed data, and only the tiles on and above the diagonal are computed.
// They are centred while loading: in float32, E[xy] - E[x]E[y] is noise once the mean dwarfs the spread.
//
// With CONVOLUTION, the operand WINDOWS is the matrix of windows.glsl. A vector there is four channels of one pixel.
const uint QUADS_A = TILE_M * TILE_K / 4u / THREADS, QUADS_B = TILE_N * TILE_K / 4u / THREADS;
const uint QUADS = QUADS_A + QUADS_B;
// How far neighbouring threads run along k, where that is the contiguous axis.
#ifndef RUN_K
#define RUN_K TILE_K
#endif

// The kernel's own part. `at` is the (outer, k) of the first lane.
void store(uint which, uint operand, uvec2 at, real4 values, Quad bits);

uint operand_of(uint quad) { return quad < QUADS_A ? A : B; }

// Neighbouring threads always run along the contiguous axis. A vector load does too; single loads go across it.
bool lanes_along_k(uint operand) { return k_is_contiguous(operand) == (mode(operand) == VECTOR); }

// The (outer, k) of the first lane of one of this thread's quads, within a slice.
uvec2 corner(uint quad) {
    uint operand = operand_of(quad), index = gl_LocalInvocationID.x + THREADS * (operand == A ? quad : quad - QUADS_A);
    uvec2 size = lanes_along_k(operand) ? uvec2(1u, 4u) : uvec2(4u, 1u);
    uvec2 count = uvec2(operand == A ? TILE_M : TILE_N, TILE_K) / size;
    if (!k_is_contiguous(operand)) return size * uvec2(index % count.x, index / count.x);
    uint run = RUN_K / size.y, line = index / run;
    return size * (run == count.y ? uvec2(line, index % run) : uvec2(line % count.x, index % run + line / count.x * run));
}

uvec4 outer_starts[QUADS];
Quad fetched[QUADS];
#ifdef COVARIANCE
real4 centres[QUADS], centre_errors[QUADS];
real shrink;
#endif
#ifdef WEIGHTED
real4 weights[QUADS];
#endif
#ifdef CONVOLUTION
uvec4 own_windows[QUADS];
bvec4 are_hit[QUADS];
#endif

// Rows past the edge repeat the last one. Their sums are never stored.
void aim(uint stack, uvec2 origin) {
#ifdef COVARIANCE
    shrink = VALUES(READ_SHRINK(uvec4(0u), SPLAT)).x;
#endif
    [[unroll]] for (uint quad = 0u; quad < QUADS; quad++) {
        uint operand = operand_of(quad), count = operand == A ? M : N, first = origin[operand] + corner(quad).x;
        uvec4 outer = lanes_along_k(operand) ? uvec4(min(first, count - 1u)) : lanes_from(first, 1u, count);
        outer_starts[quad] = start_of(operand, stack) + outer * steps_of(operand).x;
#ifdef CONVOLUTION
        // Where threads run across the windows and there are enough of them, all of a thread's quads lie in one.
        uint leader = operand == A ? 0u : QUADS_A;
        bool is_shared = quad != leader && !k_is_contiguous(operand) && THREADS % (operand == A ? TILE_M : TILE_N) == 0u;
        if (operand == WINDOWS) own_windows[quad] = is_shared ? own_windows[leader] : window_part(start_of(operand, stack), outer.x);
#endif
#ifdef COVARIANCE
        centres[quad] = VALUES(READ_CENTRE(outer, lanes_along_k(operand) ? SPLAT : VECTOR));
        centre_errors[quad] = shrink * VALUES(READ_CENTRE_ERROR(outer, lanes_along_k(operand) ? SPLAT : VECTOR));
#endif
    }
}

// Only a slice that reaches past the end of k has to keep its addresses inside, and to put zeros there.
void fetch(uint k, uint listed_from, bool is_ragged) {
    [[unroll]] for (uint quad = 0u; quad < QUADS; quad++) {
        uint operand = operand_of(quad), first = k + corner(quad).y;
        uvec4 ks = lanes_along_k(operand) ? first + LANES : uvec4(first);
        if (is_ragged) ks = lanes_along_k(operand) ? lanes_from(first, 1u, K) : min(ks, K - 1u);
        uvec4 at = outer_starts[quad] + ks * steps_of(operand).y;
#ifdef CONVOLUTION
        [[unroll]] for (uint lane = 0u; operand == WINDOWS && lane < 4u; lane++) {
            uvec4 term = term_parts[first - listed_from + (mode(operand) == VECTOR ? 0u : lane)];
            are_hit[quad][lane] = hits(own_windows[quad], term);
            at[lane] = are_hit[quad][lane] ? own_windows[quad].x + term.x : access_start(operand);
        }
#endif
        fetched[quad] = operand == A ? READ_A(at, mode(A)) : READ_B(at, mode(B));
#ifdef WEIGHTED
        weights[quad] = VALUES(READ_WEIGHTS(ks, lanes_along_k(operand) ? VECTOR : SPLAT));
#endif
    }
}

void deposit(uint k, uint which, bool is_ragged) {
    [[unroll]] for (uint quad = 0u; quad < QUADS; quad++) {
        uint operand = operand_of(quad);
        uvec2 at = corner(quad);
        Quad bits = fetched[quad];
        bvec4 is_term = bvec4(true);
        if (is_ragged) is_term = lessThan(k + at.y + (lanes_along_k(operand) ? LANES : uvec4(0u)), uvec4(K));
#ifdef CONVOLUTION
        if (operand == WINDOWS) is_term = are_hit[quad];
#endif
        precise real4 values;
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) values[lane] = as_real(lane_of(bits, lane));
#ifdef COVARIANCE
        values = fma(values - centres[quad], real4(shrink), -centre_errors[quad]);
#endif
#ifdef WEIGHTED
        if (OMITS) values = mix(values, real4(0.0), equal(weights[quad], real4(0.0)));
        if (operand == A) values *= weights[quad];
#endif
        bits.low = mix(uvec4(0u), bits.low, is_term);
        store(which, operand, at, mix(real4(0.0), values, is_term), bits);
    }
}

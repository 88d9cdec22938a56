// out[s, i, j] = epilogue(sum over k of a[s, i, k] * b[s, j, k]).
//
// A workgroup owns one tile of the output and one chunk of k. Slices of both operands pass through shared memory, the
// next one on its way while this one is multiplied, and each thread keeps its part of the tile in registers.
//
// With COVARIANCE, a and b are both the transposed data, and only the tiles on and above the diagonal are computed.
// They are centred while loading: in float32, E[xy] - E[x]E[y] is noise once the mean dwarfs the spread.
//
// With CONVOLUTION, b is the matrix of windows.glsl.
layout(constant_id = 7) const uint TILE_M = 64u;
layout(constant_id = 8) const uint TILE_N = 64u;
layout(constant_id = 9) const uint TILE_K = 8u;
layout(constant_id = 10) const uint THREAD_M = 4u;
layout(constant_id = 11) const uint THREAD_N = 4u;
layout(constant_id = 12) const uint K_IS_CONTIGUOUS = 0u;  // bit 0 for a, bit 1 for b
layout(constant_id = 13) const uint SLICES_PER_FOLD = 32u;

#define CHUNK own(4u)
#define STACK own(5u)  // of one chunk
#define TILES_N own(6u)

$product

const uint QUADS_A = TILE_M * TILE_K / 4u / THREADS, QUADS_B = TILE_N * TILE_K / 4u / THREADS;
const uint QUADS = QUADS_A + QUADS_B;
// One spare quad a row spreads the transposing stores over the banks.
const uint PITCH_A = TILE_M / 4u + 1u, PITCH_B = TILE_N / 4u + 1u;
const uint SLICE = TILE_K * (PITCH_A + PITCH_B);
const uint SUMS = THREAD_M * THREAD_N / 4u;

shared real4 slices[2u * SLICE];

uint operand_of(uint quad) { return quad < QUADS_A ? A : B; }

// Neighbouring threads always run along the contiguous axis. A vector load does too; single loads go across it.
bool threads_along_k(uint operand) { return ((K_IS_CONTIGUOUS >> operand) & 1u) != 0u; }
bool lanes_along_k(uint operand) { return threads_along_k(operand) == (mode(operand) == VECTOR); }

// The (outer, k) of the first lane of one of this thread's quads, within a slice.
uvec2 corner(uint quad) {
    uint operand = operand_of(quad), index = gl_LocalInvocationID.x + THREADS * (operand == A ? quad : quad - QUADS_A);
    uvec2 size = lanes_along_k(operand) ? uvec2(1u, 4u) : uvec2(4u, 1u);
    uvec2 count = uvec2(operand == A ? TILE_M : TILE_N, TILE_K) / size;
    return size * (threads_along_k(operand) ? uvec2(index / count.y, index % count.y) : uvec2(index % count.x, index / count.x));
}

uvec4 outer_starts[QUADS];
Quad fetched[QUADS];
#ifdef COVARIANCE
real4 centres[QUADS], centre_errors[QUADS];
#endif
#ifdef WEIGHTED
real4 weights[QUADS];
#endif
#ifdef CONVOLUTION
// A tile is no wider than its workgroup, so all of a thread's quads of b lie in one column.
uvec4 own_column;
bvec4 are_hit[QUADS];
#endif

// Rows past the edge repeat the last one. Their sums are never stored.
void aim(uint stack, uvec2 origin) {
    [[unroll]] for (uint quad = 0u; quad < QUADS; quad++) {
        uint operand = operand_of(quad), count = operand == A ? M : N, first = origin[operand] + corner(quad).x;
        uvec4 outer = lanes_along_k(operand) ? uvec4(min(first, count - 1u)) : lanes_from(first, 1u, count);
        outer_starts[quad] = start_of(operand, stack) + outer * steps_of(operand).x;
#ifdef CONVOLUTION
        if (quad == QUADS_A) own_column = column_part(start_of(B, stack), outer.x);
#endif
#ifdef COVARIANCE
        centres[quad] = VALUES(READ_CENTRE(outer, lanes_along_k(operand) ? SPLAT : VECTOR));
        centre_errors[quad] = VALUES(READ_CENTRE_ERROR(outer, lanes_along_k(operand) ? SPLAT : VECTOR));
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
        [[unroll]] for (uint lane = 0u; operand == B && lane < 4u; lane++) {
            uvec4 term = term_parts[first - listed_from + lane];
            are_hit[quad][lane] = hits(own_column, term);
            at[lane] = are_hit[quad][lane] ? own_column.x + term.x : access_start(B);
        }
#endif
        fetched[quad] = operand == A ? READ_A(at, mode(A)) : READ_B(at, mode(B));
#ifdef WEIGHTED
        weights[quad] = VALUES(READ_WEIGHTS(ks, lanes_along_k(operand) ? VECTOR : SPLAT));
#endif
    }
}

void deposit(uint k, uint slice, bool is_ragged) {
    [[unroll]] for (uint quad = 0u; quad < QUADS; quad++) {
        uint operand = operand_of(quad);
        uvec2 at = corner(quad);
        precise real4 values;
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) values[lane] = as_real(lane_of(fetched[quad], lane));
#ifdef COVARIANCE
        values = (values - centres[quad]) - centre_errors[quad];
#endif
#ifdef CONVOLUTION
        if (operand == B) values = mix(real4(0.0), values, are_hit[quad]);
#endif
#ifdef WEIGHTED
        if (OMITS) values = mix(values, real4(0.0), equal(weights[quad], real4(0.0)));
        if (operand == A) values *= weights[quad];
#endif
        uvec4 ks = k + at.y + (lanes_along_k(operand) ? LANES : uvec4(0u));
        if (is_ragged) values = mix(real4(0.0), values, lessThan(ks, uvec4(K)));
        uint pitch = operand == A ? PITCH_A : PITCH_B;
        uint cell = slice + (operand == A ? 0u : TILE_K * PITCH_A) + at.y * pitch + at.x / 4u;
        if (lanes_along_k(operand)) {
            [[unroll]] for (uint lane = 0u; lane < 4u; lane++) slices[cell + lane * pitch][at.x % 4u] = values[lane];
        } else {
            slices[cell] = values;
        }
    }
}

uvec2 tile_origin(uint tile) {
#ifdef COVARIANCE
    // A long row of the triangle and a short one together fill one row of a rectangle.
    uint row = tile / (TILES_N + 1u), column = tile % (TILES_N + 1u);
    return TILE_N * (column < TILES_N - row ? uvec2(row, row + column) : uvec2(TILES_N - 1u - row, column - 1u));
#else
    return uvec2(TILE_M * (tile / TILES_N), TILE_N * (tile % TILES_N));
#endif
}

void main() {
    if (is_spare_group()) return;
    uvec2 origin = tile_origin(group_number() % TILES);
    // Chunks of k are the outermost axis of the stack.
    uint stack = group_number() / TILES, k = stack / STACK * CHUNK, k_end = min(K, k + CHUNK);

    // Thirty-two neighbouring threads form a block of 4 by 8, which reads few distinct words of shared memory.
    const uint DOWN = TILE_M / THREAD_M, ALONG = TILE_N / THREAD_N;
    uint thread = gl_LocalInvocationID.x, block = thread / 32u;
    uint x = thread % 8u + 8u * (block % (ALONG / 8u)), y = thread / 8u % 4u + 4u * (block / (ALONG / 8u));

    real4 sums[SUMS], totals[SUMS];
    [[unroll]] for (uint index = 0u; index < SUMS; index++) sums[index] = totals[index] = real4(0.0);
    aim(stack, origin);
#ifdef CONVOLUTION
    list_terms(k, K);
#endif
    fetch(k, k, true);
    deposit(k, 0u, true);
    barrier();
    uint slice = 0u;
    [[dont_unroll]] while (k < k_end) {
        uint fold_end = min(k_end, k + SLICES_PER_FOLD * TILE_K), ahead = k + TILE_K;
#ifdef CONVOLUTION
        list_terms(ahead, K);
#endif
        [[dont_unroll]] for (; k < fold_end; k += TILE_K) {
            bool is_ragged = k + 2u * TILE_K > K;
            if (is_ragged) fetch(k + TILE_K, ahead, true); else fetch(k + TILE_K, ahead, false);
            [[unroll]] for (uint step = 0u; step < TILE_K; step++) {
                real4 a[THREAD_M / 4u], b[THREAD_N / 4u];
                [[unroll]] for (uint i = 0u; i < THREAD_M / 4u; i++) a[i] = slices[slice + step * PITCH_A + y + i * DOWN];
                [[unroll]] for (uint j = 0u; j < THREAD_N / 4u; j++)
                    b[j] = slices[slice + TILE_K * PITCH_A + step * PITCH_B + x + j * ALONG];
                [[unroll]] for (uint i = 0u; i < THREAD_M; i++)
                    [[unroll]] for (uint j = 0u; j < THREAD_N / 4u; j++)
                        sums[i * THREAD_N / 4u + j] = fma(real4(a[i / 4u][i % 4u]), b[j], sums[i * THREAD_N / 4u + j]);
            }
            slice = SLICE - slice;
            if (is_ragged) deposit(k + TILE_K, slice, true); else deposit(k + TILE_K, slice, false);
            barrier();
        }
        // Summing in two levels: one float32 sum of thousands of like terms drifts by more than 1e-5.
        [[unroll]] for (uint index = 0u; index < SUMS; index++) {
            precise real4 total = totals[index] + sums[index];
            totals[index] = total;
            sums[index] = real4(0.0);
        }
    }

    [[unroll]] for (uint index = 0u; index < SUMS; index++) {
        uint i = index / (THREAD_N / 4u), j = index % (THREAD_N / 4u);
        uint row = origin.x + 4u * (y + i / 4u * DOWN) + i % 4u, column = origin.y + 4u * (x + j * ALONG);
        if (row < M && column < N) finish(Place(stack, row, min(column + LANES, N - 1u)), totals[index], N - column);
    }
}

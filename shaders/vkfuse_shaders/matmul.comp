// out[s, i, j] = epilogue(sum over k of a[s, i, k] * b[s, j, k]). Each thread keeps its part of a tile in registers.
//
// With SCALED, only the tiles that packed.comp has left are computed.
layout(constant_id = 13) const uint THREAD_M = 4u;
layout(constant_id = 14) const uint THREAD_N = 4u;

$product

// One spare quad a row spreads the transposing stores over the banks.
const uint PITCH_A = TILE_M / 4u + 1u, PITCH_B = TILE_N / 4u + 1u;
const uint SLICE = TILE_K * (PITCH_A + PITCH_B);
const uint SUMS = THREAD_M * THREAD_N / 4u;
const uint DOWN = TILE_M / THREAD_M, ALONG = TILE_N / THREAD_N;

shared real4 slices[BUFFERS * SLICE];

real4 sums[SUMS], totals[SUMS];
// The thread's place among those of the tile.
uint x, y;

#ifdef FLUSHES
// A bit for each operand: whether it holds numbers whose products may underflow, and whether this walk lifts it.
shared uint have_tiny;
uint are_lifted;
#endif

void store(uint which, uint operand, uvec2 at, real4 values, Quad bits) {
#ifdef FLUSHES
    bool has_tiny = false;
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
        has_tiny = any(bvec2(has_tiny, OF_REAL(is_tiny)(values[lane])));
        values[lane] = mix(values[lane], OF_REAL(lifted)(values[lane], OF_REAL(PLACES)), (are_lifted >> operand & 1u) != 0u);
    }
    if (has_tiny) atomicOr(have_tiny, 1u << operand);
#endif
    uint pitch = operand == A ? PITCH_A : PITCH_B;
    uint cell = which * SLICE + (operand == A ? 0u : TILE_K * PITCH_A) + at.y * pitch + at.x / 4u;
    if (lanes_along_k(operand)) {
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) slices[cell + lane * pitch][at.x % 4u] = values[lane];
    } else {
        slices[cell] = values;
    }
}

void multiply(uint which) {
    [[unroll]] for (uint step = 0u; step < TILE_K; step++) {
        real4 a[THREAD_M / 4u], b[THREAD_N / 4u];
        [[unroll]] for (uint i = 0u; i < THREAD_M / 4u; i++) a[i] = slices[which * SLICE + step * PITCH_A + y + i * DOWN];
        [[unroll]] for (uint j = 0u; j < THREAD_N / 4u; j++)
            b[j] = slices[which * SLICE + TILE_K * PITCH_A + step * PITCH_B + x + j * ALONG];
        [[unroll]] for (uint i = 0u; i < THREAD_M; i++)
            [[unroll]] for (uint j = 0u; j < THREAD_N / 4u; j++)
                sums[i * THREAD_N / 4u + j] += a[i / 4u][i % 4u] * b[j];
    }
}

// Summing in two levels: one float32 sum of thousands of like terms drifts by more than 1e-5.
void fold() {
    [[unroll]] for (uint index = 0u; index < SUMS; index++) {
        add_precisely(totals[index], sums[index]);
        sums[index] = real4(0.0);
    }
}

void clear() { [[unroll]] for (uint index = 0u; index < SUMS; index++) sums[index] = totals[index] = real4(0.0); }

#ifdef FLUSHES
// Walks again with each operand lifted that needs it, and then both. The last total that has not overflowed stands.
void walk_with_tiny(Job job) {
    if (gl_LocalInvocationID.x == 0u) have_tiny = 0u;
    barrier();
    real4 kept[SUMS];
    [[dont_unroll]] for (are_lifted = 0u; are_lifted < 4u; are_lifted++) {
        if (are_lifted != 0u && (are_lifted & ~have_tiny) != 0u) continue;
        clear();
        walk(job, false);
        [[dont_unroll]] for (uint index = 0u; index < SUMS; index++) {
            real4 total = totals[index], before = kept[index];
            [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
                real lowered = OF_REAL(lowered)(total[lane], 0.0, OF_REAL(PLACES) * bitCount(are_lifted));
                bool is_better = any(bvec2(OF_REAL(isfinite)(total[lane]), OF_REAL(isnan)(before[lane])));
                if (are_lifted != 0u) total[lane] = is_better ? lowered : before[lane];
            }
            kept[index] = total;
        }
    }
    [[unroll]] for (uint index = 0u; index < SUMS; index++) totals[index] = kept[index];
}
#endif

void main() {
    if (is_spare_group()) return;
    Job job = own_job();
#ifdef SCALED
    if (is_scaled(job)) return;
#endif
    // Thirty-two neighbouring threads form a block of 4 by 8, which reads few distinct words of shared memory.
    uint thread = gl_LocalInvocationID.x, block = thread / 32u;
    x = thread % 8u + 8u * (block % (ALONG / 8u));
    y = thread / 8u % 4u + 4u * (block / (ALONG / 8u));

#ifdef FLUSHES
    walk_with_tiny(job);
    [[dont_unroll]]  // the stand-ins for flushing arithmetic are too long to repeat
#else
    clear();
    walk(job, SUMS <= 4u);
    [[unroll]]
#endif
    for (uint index = 0u; index < SUMS; index++) {
        uint i = index / (THREAD_N / 4u), j = index % (THREAD_N / 4u);
        uint row = job.origin.x + 4u * (y + i / 4u * DOWN) + i % 4u, column = job.origin.y + 4u * (x + j * ALONG);
        if (row < M && column < N) finish(Place(job.stack, row, min(column + LANES, N - 1u)), totals[index], N - column);
    }
}

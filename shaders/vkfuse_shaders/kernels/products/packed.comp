// tensor.comp's product from packed operands, which each thread loads straight into its registers: no shared memory,
// no barrier. With HALVES, tiles with a row or a column that has no scale are left to matmul.comp.
layout(constant_id = 12) const uint SLICES_PER_FOLD = 8u;

$product

// A slice's steps are held in a ring, and all but one are on their way.
const uint RING = TILE_K / MATRIX_K;
uvec4 words_a[RING * DOWN], words_b[RING * ALONG];
uint next_a, next_b;

#define ASSEMBLE(matrix, words) [[unroll]] for (int word = 0; word < 4; word++) { \
    f16vec2 pair = unpackFloat2x16(words[word]); \
    matrix[2 * word] = pair.x; \
    matrix[2 * word + 1] = pair.y; \
}

void fetch(uint slot, uint stride) {
    [[unroll]] for (uint j = 0u; j < ALONG; j++) words_b[slot * ALONG + j] = PACKED[next_b + j * LANE_COUNT];
    [[unroll]] for (uint i = 0u; i < DOWN; i++) words_a[slot * DOWN + i] = PACKED[next_a + i * LANE_COUNT];
    next_a += stride;
    next_b += stride;
}

void start(Job job, uint skipped_b, uint stride) {
    uvec2 origin = job.origin + part_origin();
    next_a = packed_at(job.stack, A, origin.x);
    next_b = packed_at(job.stack, B, origin.y) + skipped_b;
    [[unroll]] for (uint slot = 0u; slot + 1u < RING; slot++) fetch(slot, stride);
}

void multiply(uint slices, uint stride) {
    [[dont_unroll]] for (uint slice = 0u; slice < slices; slice++) {
        [[unroll]] for (uint slot = 0u; slot < RING; slot++) {
            fetch((slot + RING - 1u) % RING, stride);
            [[unroll]] for (uint index = 0u; index < DOWN * ALONG; index++) {
                Left a;
                Right b;
                ASSEMBLE(a, words_a[slot * DOWN + index / ALONG])
                ASSEMBLE(b, words_b[slot * ALONG + index % ALONG])
                sums[index] = coopMatMulAdd(a, b, sums[index]);
            }
        }
    }
}

void main() {
    if (is_spare_group()) return;
    Job job = own_job();
    uint slices = (job.k_end - job.k - 1u) / TILE_K + 1u;
#ifdef HALVES
    if (!is_scaled(job)) return;
#endif
    clear_sums();
    start(job, 0u, PIECE_SIZE);
    multiply(PIECES * slices, PIECE_SIZE);
#ifdef HALVES
    // Those were the mixed terms. Tensor cores truncate their sums, so the large terms join the total a few at a time.
    Sums totals[DOWN * ALONG];
    [[unroll]] for (uint index = 0u; index < DOWN * ALONG; index++) totals[index] = sums[index] * (1.0 / 2048.0);
    start(job, place_of_piece(B, 0u), PIECES * PIECE_SIZE);
    [[dont_unroll]] for (uint done = 0u; done < slices; done += SLICES_PER_FOLD) {
        clear_sums();
        multiply(min(SLICES_PER_FOLD, slices - done), PIECES * PIECE_SIZE);
        [[unroll]] for (uint index = 0u; index < DOWN * ALONG; index++) totals[index] = totals[index] + sums[index];
    }
    [[unroll]] for (uint index = 0u; index < DOWN * ALONG; index++) sums[index] = totals[index];
#endif
    finish_part(job);
}

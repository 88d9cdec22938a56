// A subgroup's sums, and their way to the epilogue.
const uint DOWN = PART_M / MATRIX_M, ALONG = PART_N / MATRIX_N;

Sums sums[DOWN * ALONG];

uvec2 part_origin() { return uvec2(gl_SubgroupID / (TILE_N / PART_N) * PART_M, gl_SubgroupID % (TILE_N / PART_N) * PART_N); }

void clear_sums() { [[unroll]] for (uint index = 0u; index < DOWN * ALONG; index++) sums[index] = Sums(0.0); }

vec4 inverse_of(vec4 powers_of_two) { return uintBitsToFloat((254u << 23) - floatBitsToUint(powers_of_two)); }

// Which thread holds which element of a matrix is not known, so each reaches the epilogue through shared memory.
void finish_matrix(Job job, uint wanted) {
    const uint PITCH = MATRIX_N / 2u + 2u;
    uint first = gl_SubgroupID * MATRIX_M * PITCH;
    [[unroll]] for (uint index = 0u; index < DOWN * ALONG; index++)
        if (index == wanted) coopMatStore(sums[index], cells, first, PITCH, gl_CooperativeMatrixLayoutRowMajor);
    subgroupBarrier();
    uvec2 origin = job.origin + part_origin() + uvec2(wanted / ALONG * MATRIX_M, wanted % ALONG * MATRIX_N);
    [[dont_unroll]] for (uint at = 4u * gl_SubgroupInvocationID; at < MATRIX_M * MATRIX_N; at += 4u * gl_SubgroupSize) {
        uint row = origin.x + at / MATRIX_N, column = origin.y + at % MATRIX_N;
        if (row >= M || column >= N) continue;
        uint held = first + at / MATRIX_N * PITCH + at % MATRIX_N / 2u;
        Place place = Place(job.stack, row, min(column + LANES, N - 1u));
        vec4 values = uintBitsToFloat(uvec4(cells[held], cells[held + 1u]));
#ifdef HALVES
        values *= inverse_of(scales_at(A, job.stack, uvec4(row), SPLAT) * scales_at(B, job.stack, place.columns, GATHER));
#endif
        finish(place, values, N - column);
    }
    subgroupBarrier();
}

void finish_part(Job job) { [[dont_unroll]] for (uint index = 0u; index < DOWN * ALONG; index++) finish_matrix(job, index); }

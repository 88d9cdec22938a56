// Square cooperative matrices from the words that threads hold. SHARERS neighbouring threads have four terms each of two
// lines, half a matrix apart. The terms' order does not matter, since it is the same in both operands.
//
// With HOLDS_LINES the device's matrices lie in just that way, so the words are the matrix. Otherwise they pass through
// `exchanged`, which has two cells for each thread.
const uint SHARERS = SIDE / 4u, LINES = SIDE / 2u, MEMBERS = SHARERS * LINES;

shared uvec2 exchanged[HOLDS_LINES ? 1u : 2u * THREADS];

#define ASSEMBLE(matrix, upper, lower, order) \
    if (HOLDS_LINES) { \
        [[unroll]] for (int word = 0; word < 4; word++) { \
            f16vec2 pair = unpackFloat2x16(uvec4(upper, lower)[word]); \
            matrix[2 * word] = pair.x; \
            matrix[2 * word + 1] = pair.y; \
        } \
    } else { \
        uint first = 2u * MEMBERS * gl_SubgroupID; \
        exchanged[first + gl_SubgroupInvocationID] = upper; \
        exchanged[first + gl_SubgroupInvocationID + MEMBERS] = lower; \
        subgroupMemoryBarrierShared(); \
        coopMatLoad(matrix, exchanged, first, SHARERS, order); \
        subgroupMemoryBarrierShared(); \
    }

// Of sums, with HOLDS_LINES.
#define CLEAR_RIGHT_HALF(sums) sums[2] = sums[3] = sums[6] = sums[7] = 0.0

Left left_of(uvec2 upper, uvec2 lower) {
    Left matrix;
    ASSEMBLE(matrix, upper, lower, gl_CooperativeMatrixLayoutRowMajor)
    return matrix;
}

Right right_of(uvec2 upper, uvec2 lower) {
    Right matrix;
    ASSEMBLE(matrix, upper, lower, gl_CooperativeMatrixLayoutColumnMajor)
    return matrix;
}

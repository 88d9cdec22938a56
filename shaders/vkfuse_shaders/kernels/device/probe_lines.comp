// Whether one subgroup's product comes out right with HOLDS_LINES. Vulkan does not say how a matrix lies in registers.
layout(constant_id = 2) const uint SIDE = 16u;
const bool HOLDS_LINES = true;
layout(binding = 1) coherent buffer Result { uint result[]; };

#define Left coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>

$assembling

shared float product[SIDE * SIDE];
// Matrices must start on sixteen bytes, and a lone word in shared memory could push them off those.
shared uvec4 places[MEMBERS];

// The right operand's lines follow the left one's.
float element(uint line, uint term) { return float((line * SIDE + term + 1u) * 2654435761u >> 26); }

uvec2 own_terms(uint first_line) {
    uint line = first_line + gl_SubgroupInvocationID / SHARERS, term = gl_SubgroupInvocationID % SHARERS * 4u;
    f16vec4 terms = f16vec4(element(line, term), element(line, term + 1u), element(line, term + 2u), element(line, term + 3u));
    return uvec2(packFloat2x16(terms.xy), packFloat2x16(terms.zw));
}

void main() {
    if (is_spare_group()) return;
    Left left = left_of(own_terms(0u), own_terms(LINES));
    Sums sums = coopMatMulAdd(left, right_of(own_terms(SIDE), own_terms(SIDE + LINES)), Sums(0.0));
    coopMatStore(sums, product, 0u, SIDE, gl_CooperativeMatrixLayoutRowMajor);
    float first = float(8u * gl_SubgroupInvocationID);
    uvec4 words;
    [[unroll]] for (uint n = 0u; n < 4u; n++) words[n] = packHalf2x16(first + vec2(2u * n, 2u * n + 1u));
    places[gl_SubgroupInvocationID] = words;
    barrier();
    // Attention also relies on the order of a thread's columns, in a left operand and in sums.
    coopMatLoad(left, places, 0u, SIDE / 8u, gl_CooperativeMatrixLayoutRowMajor);
    bool is_misplaced = false;
    [[unroll]] for (uint n = 0u; n < 8u; n++) {
        uint line = gl_SubgroupInvocationID / SHARERS + n / 4u * LINES;
        uint at = line * SIDE + gl_SubgroupInvocationID % SHARERS * 2u + n % 2u + n / 2u % 2u * LINES;
        if (float(left[n]) != float(at) || sums[n] != product[at]) is_misplaced = true;
    }
    uint wrong = subgroupBallotBitCount(subgroupBallot(is_misplaced));
    if (gl_LocalInvocationID.x > 0u) return;
    [[dont_unroll]] for (uint at = 0u; at < SIDE * SIDE; at++) {
        float sum = 0.0;
        for (uint term = 0u; term < SIDE; term++) sum += element(at / SIDE, term) * element(SIDE + at % SIDE, term);
        wrong += uint(sum != product[at]);
    }
    result[array_start(0u) >> 2] = uint(wrong == 0u);
}

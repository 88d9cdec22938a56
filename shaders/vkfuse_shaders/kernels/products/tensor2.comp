// matmul.comp's product of float16 with VK_NV_cooperative_matrix2: the workgroup multiplies whole slices, and the
// driver moves them. Every line of the operands and of the one output starts on a 16-byte boundary.
layout(constant_id = 11) const uint UNROLL = 4u;

$product

layout(binding = BINDING_A + 1) readonly restrict buffer HalvesA { float16_t halves_a[]; };
layout(binding = BINDING_B + 1) readonly restrict buffer HalvesB { float16_t halves_b[]; };
layout(binding = BINDING_OUT + 1) writeonly restrict buffer Stored { stored_t stored[]; };

#define Left coopmat<float16_t, gl_ScopeWorkgroup, TILE_M, TILE_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeWorkgroup, TILE_K, TILE_N, gl_MatrixUseB>
#define Sums(type) coopmat<type, gl_ScopeWorkgroup, TILE_M, TILE_N, gl_MatrixUseAccumulator>
#define CLAMPED gl_CooperativeMatrixClampModeConstantNV

// The masks change nothing, but tell the compiler that it may load sixteen bytes at a time.
uint aligned(uint count) { return count & ~7u; }

// An operand as it lies in memory, and its slice at k.
#define LAYOUT(blank, operand, count) setTensorLayoutStrideNV( \
    setTensorLayoutDimensionNV(blank, k_is_contiguous(operand) ? count : K, k_is_contiguous(operand) ? K : count), \
    aligned(steps_of(operand)[k_is_contiguous(operand) ? 0 : 1]), 1u)
#define ACROSS(whole, outer, width, k) sliceTensorLayoutNV(whole, outer, width, aligned(k), TILE_K)
#define ALONG(whole, outer, width, k) sliceTensorLayoutNV(whole, k, TILE_K, aligned(outer), width)

#define MULTIPLY(layout_a, layout_b, k) { \
    Left a; \
    Right b; \
    if (k_is_contiguous(A)) coopMatLoadTensorNV(a, halves_a, start_a, ACROSS(layout_a, job.origin.x, TILE_M, k)); \
    else coopMatLoadTensorNV(a, halves_a, start_a, ALONG(layout_a, job.origin.x, TILE_M, k), swapped); \
    if (k_is_contiguous(B)) coopMatLoadTensorNV(b, halves_b, start_b, ACROSS(layout_b, job.origin.y, TILE_N, k), swapped); \
    else coopMatLoadTensorNV(b, halves_b, start_b, ALONG(layout_b, job.origin.y, TILE_N, k)); \
    sums = coopMatMulAdd(a, b, sums); \
}

float finished(const in uint32_t row, const in uint32_t column, const in float sum, const in uint stack, const in uint top,
               const in uint left) {
    Place place = Place(stack, min(top + row, M - 1u), uvec4(min(left + column, N - 1u)));
    Quad product[1] = Quad[1](QUAD(vec4(sum)));
    return AS_STORED(epilogue_evaluate(epilogue_fetch(place), product).quads[0].low.x);
}

void main() {
    if (is_spare_group()) return;
    Job job = job_of(group_number());
    uint start_a = aligned(array_start(BINDING_A) / 2u + start_of(A, job.stack));
    uint start_b = aligned(array_start(BINDING_B) / 2u + start_of(B, job.stack));
    tensorViewNV<2, false, 1, 0> swapped = createTensorViewNV(2, false, 1, 0);
    Sums(float) sums = Sums(float)(0.0);

    uint k = job.k;
    // Away from the edges nothing needs a test.
    if (job.origin.x + TILE_M <= M && job.origin.y + TILE_N <= N) {
        tensorLayoutNV<2> inner_a = LAYOUT(createTensorLayoutNV(2), A, M), inner_b = LAYOUT(createTensorLayoutNV(2), B, N);
        [[dont_unroll]] for (; k + UNROLL * TILE_K <= job.k_end; k += UNROLL * TILE_K)
            [[unroll]] for (uint step = 0u; step < UNROLL; step++) MULTIPLY(inner_a, inner_b, k + step * TILE_K)
    }
    tensorLayoutNV<2, CLAMPED> edged_a = LAYOUT(createTensorLayoutNV(2, CLAMPED), A, M);
    tensorLayoutNV<2, CLAMPED> edged_b = LAYOUT(createTensorLayoutNV(2, CLAMPED), B, N);
    [[dont_unroll]] for (; k < job.k_end; k += TILE_K) MULTIPLY(edged_a, edged_b, k)

    coopMatPerElementNV(sums, sums, finished, job.stack, job.origin.x, job.origin.y);
    tensorLayoutNV<2, CLAMPED> whole = setTensorLayoutDimensionNV(createTensorLayoutNV(2, CLAMPED), M, aligned(N));
    uint start = aligned(array_start(BINDING_OUT) / STORED_NBYTES + job.stack * M * N);
    coopMatStoreTensorNV(Sums(stored_t)(sums), stored, start, sliceTensorLayoutNV(whole, job.origin.x, TILE_M, aligned(job.origin.y), TILE_N));
}

// matmul.comp's product on tensor cores, which multiply float16 and add in float32. Each subgroup keeps its part of a
// tile as cooperative matrices.
//
// With HALVES the operands are float32. Scaled, each is high + low / 2048 in float16, to 22 bits, and a product is
//     high * high + (high * low + low * high) / 2048.
// Tiles with a row or a column that has no scale are left to matmul.comp.
layout(constant_id = 13) const uint PART_M = 16u;
layout(constant_id = 14) const uint PART_N = 16u;
layout(constant_id = 15) const uint MATRIX_M = 16u;
layout(constant_id = 16) const uint MATRIX_N = 16u;
layout(constant_id = 17) const uint MATRIX_K = 16u;
layout(constant_id = 18) const uint CELLS = 1u;

$product

#define Left coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>

const uint DOWN = PART_M / MATRIX_M, ALONG = PART_N / MATRIX_N, STEPS = TILE_K / MATRIX_K;
#ifdef HALVES
const uint PIECES = 2u;
Sums corrections[DOWN * ALONG];
#else
const uint PIECES = 1u;
#endif
Sums sums[DOWN * ALONG];
// Of the subgroup's part, within the tile.
uvec2 part_origin;

// A cell holds a quad. Slices lie as they were fetched, with two spare cells a line to spread them over the banks.
shared uvec2 cells[CELLS];

uint width(uint operand) { return operand == A ? TILE_M : TILE_N; }
uint pitch(uint operand) { return (lanes_along_k(operand) ? TILE_K : width(operand)) / 4u + 2u; }
uint cell_count(uint operand) { return (lanes_along_k(operand) ? width(operand) : TILE_K) * pitch(operand); }

uint cell(uint which, uint piece, uint operand, uvec2 at) {
    uvec2 place = lanes_along_k(operand) ? at : at.yx;
    uint first = (which * PIECES + piece) * (cell_count(A) + cell_count(B)) + operand * cell_count(A);
    return first + place.x * pitch(operand) + place.y / 4u;
}

uvec2 encoded(vec4 values) { return uvec2(packFloat2x16(f16vec2(values.xy)), packFloat2x16(f16vec2(values.zw))); }

void store(uint which, uint operand, uvec2 at, vec4 values, Quad bits) {
#ifdef HALVES
    // Compilers drop a conversion there and back, so in between the bits meet the zero of round_f16.
    uvec2 high = encoded(values) ^ (parameters_at >> 31);
    precise vec4 low = (values - vec4(unpackFloat2x16(high.x), unpackFloat2x16(high.y))) * 2048.0;
    cells[cell(which, 0u, operand, at)] = high;
    cells[cell(which, 1u, operand, at)] = encoded(low);
#else
    cells[cell(which, 0u, operand, at)] = bits.low.xz | (bits.low.yw << 16);
#endif
}

Left left(uint which, uint piece, uint i, uint step) {
    Left matrix;
    uint first = cell(which, piece, A, uvec2(part_origin.x + i * MATRIX_M, step * MATRIX_K));
    if (lanes_along_k(A)) coopMatLoad(matrix, cells, first, pitch(A), gl_CooperativeMatrixLayoutRowMajor);
    else coopMatLoad(matrix, cells, first, pitch(A), gl_CooperativeMatrixLayoutColumnMajor);
    return matrix;
}

Right right(uint which, uint piece, uint j, uint step) {
    Right matrix;
    uint first = cell(which, piece, B, uvec2(part_origin.y + j * MATRIX_N, step * MATRIX_K));
    if (lanes_along_k(B)) coopMatLoad(matrix, cells, first, pitch(B), gl_CooperativeMatrixLayoutColumnMajor);
    else coopMatLoad(matrix, cells, first, pitch(B), gl_CooperativeMatrixLayoutRowMajor);
    return matrix;
}

#ifdef HALVES
// Tensor cores truncate their sums. So each slice's is formed apart, and joins the total by an ordinary addition.
void multiply(uint which) {
    Right high_b[ALONG * STEPS], low_b[ALONG * STEPS];
    [[unroll]] for (uint index = 0u; index < ALONG * STEPS; index++) {
        high_b[index] = right(which, 0u, index / STEPS, index % STEPS);
        low_b[index] = right(which, 1u, index / STEPS, index % STEPS);
    }
    [[unroll]] for (uint i = 0u; i < DOWN; i++) {
        Sums fresh[ALONG];
        [[unroll]] for (uint j = 0u; j < ALONG; j++) fresh[j] = Sums(0.0);
        [[unroll]] for (uint step = 0u; step < STEPS; step++) {
            Left high_a = left(which, 0u, i, step), low_a = left(which, 1u, i, step);
            [[unroll]] for (uint j = 0u; j < ALONG; j++) {
                uint index = i * ALONG + j;
                corrections[index] = coopMatMulAdd(high_a, low_b[j * STEPS + step], corrections[index]);
                fresh[j] = coopMatMulAdd(high_a, high_b[j * STEPS + step], fresh[j]);
                corrections[index] = coopMatMulAdd(low_a, high_b[j * STEPS + step], corrections[index]);
            }
        }
        [[unroll]] for (uint j = 0u; j < ALONG; j++) sums[i * ALONG + j] = sums[i * ALONG + j] + fresh[j];
    }
}

vec4 inverse_of(vec4 powers_of_two) { return uintBitsToFloat((254u << 23) - floatBitsToUint(powers_of_two)); }
#else
void multiply(uint which) {
    [[unroll]] for (uint step = 0u; step < STEPS; step++) {
        Right b[ALONG];
        [[unroll]] for (uint j = 0u; j < ALONG; j++) b[j] = right(which, 0u, j, step);
        [[unroll]] for (uint i = 0u; i < DOWN; i++) {
            Left a = left(which, 0u, i, step);
            [[unroll]] for (uint j = 0u; j < ALONG; j++) sums[i * ALONG + j] = coopMatMulAdd(a, b[j], sums[i * ALONG + j]);
        }
    }
}
#endif

void fold() {}

// Which thread holds which element of a matrix is not known, so each reaches the epilogue through shared memory.
void finish_matrix(Job job, uint wanted) {
    const uint PITCH = MATRIX_N / 2u + 2u;
    uint first = gl_SubgroupID * MATRIX_M * PITCH;
    [[unroll]] for (uint index = 0u; index < DOWN * ALONG; index++)
        if (index == wanted) coopMatStore(sums[index], cells, first, PITCH, gl_CooperativeMatrixLayoutRowMajor);
    subgroupBarrier();
    uvec2 origin = job.origin + part_origin + uvec2(wanted / ALONG * MATRIX_M, wanted % ALONG * MATRIX_N);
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

void main() {
    if (is_spare_group()) return;
    Job job = own_job();
#ifdef HALVES
    if (!is_scaled(job)) return;
    [[unroll]] for (uint index = 0u; index < DOWN * ALONG; index++) corrections[index] = Sums(0.0);
#endif
    part_origin = uvec2(gl_SubgroupID / (TILE_N / PART_N) * PART_M, gl_SubgroupID % (TILE_N / PART_N) * PART_N);
    [[unroll]] for (uint index = 0u; index < DOWN * ALONG; index++) sums[index] = Sums(0.0);
    walk(job);
#ifdef HALVES
    [[unroll]] for (uint index = 0u; index < DOWN * ALONG; index++) sums[index] = sums[index] + corrections[index] * (1.0 / 2048.0);
#endif
    [[dont_unroll]] for (uint index = 0u; index < DOWN * ALONG; index++) finish_matrix(job, index);
}

// Tensor cores multiply float16 and add in float32. Each subgroup keeps its part of a tile as cooperative matrices.
layout(constant_id = 13) const uint PART_M = 16u;
layout(constant_id = 14) const uint PART_N = 16u;
layout(constant_id = 15) const uint MATRIX_M = 16u;
layout(constant_id = 16) const uint MATRIX_N = 16u;
layout(constant_id = 17) const uint MATRIX_K = 16u;
layout(constant_id = 18) const uint CELLS = 1u;

#define Left coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>

const uint LANE_COUNT = THREADS / (TILE_M / PART_M * (TILE_N / PART_N));
// A strip of sums is two matrices side by side, with spare cells in each row to spread it over the banks.
const uint STRIP = 2u * MATRIX_N, STRIP_PITCH = STRIP / 2u + (IS_TRANSPOSED ? 2u : 4u), OWN_CELLS = MATRIX_M * STRIP_PITCH;

// A cell holds four float16, or two sums.
shared uvec2 cells[CELLS];

// Tensor cores multiply float16 and add in float32. Each subgroup keeps its part of a tile as cooperative matrices.
//
// With HALVES the operands are float32. Scaled, each is high + low / 2048 in float16, to 22 bits, and a product is
//     high * high + (high * low + low * high) / 2048.
layout(constant_id = 13) const uint PART_M = 16u;
layout(constant_id = 14) const uint PART_N = 16u;
layout(constant_id = 15) const uint MATRIX_M = 16u;
layout(constant_id = 16) const uint MATRIX_N = 16u;
layout(constant_id = 17) const uint MATRIX_K = 16u;
layout(constant_id = 18) const uint CELLS = 1u;

#define Left coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>

#ifdef HALVES
const uint PIECES = 2u;
#else
const uint PIECES = 1u;
#endif

// A cell holds four float16, or two sums.
shared uvec2 cells[CELLS];

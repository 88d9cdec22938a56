// Slices as float16 in shared memory, and the cooperative matrices in them.
// They lie as they were fetched, with two spare cells a line to spread them over the banks.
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
    // Compilers drop a conversion there and back, unless the bits are hidden in between.
    uvec2 high = encoded(values) ^ HIDDEN_ZERO;
    precise vec4 low = (values - vec4(unpackFloat2x16(high.x), unpackFloat2x16(high.y))) * 2048.0;
    cells[cell(which, 0u, operand, at)] = high;
    cells[cell(which, 1u, operand, at)] = encoded(low);
#else
    cells[cell(which, 0u, operand, at)] = bits.low.xz | (bits.low.yw << 16);
#endif
}

Left left(uint which, uint piece, uint row, uint step) {
    Left matrix;
    uint first = cell(which, piece, A, uvec2(row, step * MATRIX_K));
    if (lanes_along_k(A)) coopMatLoad(matrix, cells, first, pitch(A), gl_CooperativeMatrixLayoutRowMajor);
    else coopMatLoad(matrix, cells, first, pitch(A), gl_CooperativeMatrixLayoutColumnMajor);
    return matrix;
}

Right right(uint which, uint piece, uint column, uint step) {
    Right matrix;
    uint first = cell(which, piece, B, uvec2(column, step * MATRIX_K));
    if (lanes_along_k(B)) coopMatLoad(matrix, cells, first, pitch(B), gl_CooperativeMatrixLayoutColumnMajor);
    else coopMatLoad(matrix, cells, first, pitch(B), gl_CooperativeMatrixLayoutRowMajor);
    return matrix;
}

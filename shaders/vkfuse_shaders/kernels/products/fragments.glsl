// Slices as float16 in shared memory, and the cooperative matrices in them.
// They lie as they were fetched, with two spare cells a line to spread them over the banks.
uint width(uint operand) { return operand == A ? TILE_M : TILE_N; }
uint pitch(uint operand) { return (lanes_along_k(operand) ? TILE_K : width(operand)) / 4u + 2u; }
uint cell_count(uint operand) { return (lanes_along_k(operand) ? width(operand) : TILE_K) * pitch(operand); }

uint cell(uint which, uint operand, uvec2 at) {
    uvec2 place = lanes_along_k(operand) ? at : at.yx;
    uint first = which * (cell_count(A) + cell_count(B)) + operand * cell_count(A);
    return first + place.x * pitch(operand) + place.y / 4u;
}

void store(uint which, uint operand, uvec2 at, vec4 values, Quad bits) {
    cells[cell(which, operand, at)] = bits.low.xz | (bits.low.yw << 16);
}

Left left(uint which, uint row, uint step) {
    Left matrix;
    uint first = cell(which, A, uvec2(row, step * MATRIX_K));
    if (lanes_along_k(A)) coopMatLoad(matrix, cells, first, pitch(A), gl_CooperativeMatrixLayoutRowMajor);
    else coopMatLoad(matrix, cells, first, pitch(A), gl_CooperativeMatrixLayoutColumnMajor);
    return matrix;
}

Right right(uint which, uint column, uint step) {
    Right matrix;
    uint first = cell(which, B, uvec2(column, step * MATRIX_K));
    if (lanes_along_k(B)) coopMatLoad(matrix, cells, first, pitch(B), gl_CooperativeMatrixLayoutColumnMajor);
    else coopMatLoad(matrix, cells, first, pitch(B), gl_CooperativeMatrixLayoutRowMajor);
    return matrix;
}

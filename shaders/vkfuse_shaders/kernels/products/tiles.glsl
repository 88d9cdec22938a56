// A workgroup of a product owns one tile of the output and one chunk of k.
layout(constant_id = 7) const uint TILE_M = 64u;
layout(constant_id = 8) const uint TILE_N = 64u;
layout(constant_id = 9) const uint TILE_K = 8u;
layout(constant_id = 10) const uint K_IS_CONTIGUOUS = 0u;  // bit 0 for a, bit 1 for b

#define CHUNK own(4u)
#define STACK own(5u)  // of one chunk
#define TILES_N own(6u)
#define FIRST own(7u)  // of the stack's matrices that this dispatch computes

// Tiles are numbered down bands of this many rows, so that those running together share more of their operands.
const uint BAND = 8u;

bool k_is_contiguous(uint operand) { return ((K_IS_CONTIGUOUS >> operand) & 1u) != 0u; }

struct Job { uint stack; uvec2 origin; uint k; uint k_end; };

// Of those on and above the diagonal. A long row of the triangle and a short one together fill one row of a rectangle.
uvec2 upper_origin(uint tile) {
    uint row = tile / (TILES_N + 1u), column = tile % (TILES_N + 1u);
    return TILE_N * (column < TILES_N - row ? uvec2(row, row + column) : uvec2(TILES_N - 1u - row, column - 1u));
}

uvec2 tile_origin(uint tile) {
#ifdef COVARIANCE
    return upper_origin(tile);
#else
#ifdef IS_UPPER
    if (IS_UPPER) return upper_origin(tile);
#endif
    uint top = tile / TILES_N / BAND * BAND, rows = min(BAND, (M - 1u) / TILE_M + 1u - top), within = tile - top * TILES_N;
    return uvec2(TILE_M * (top + within % rows), TILE_N * (within / rows));
#endif
}

// Chunks of k are the outermost axis of the stack.
Job job_of(uint tile) {
    uint stack = FIRST + tile / TILES, k = stack / STACK * CHUNK;
    return Job(stack, tile_origin(tile % TILES), k, min(K, k + CHUNK));
}

// Packs one slice of one panel for packed.comp. The other operand's side of the tile is zero.
$product

const uint OPERAND = TILE_M == 0u ? B : A, STEPS = TILE_K / MATRIX_K, SUBGROUPS = THREADS / LANE_COUNT;

#define TAKE_APART(matrix) [[unroll]] for (int word = 0; word < 4; word++) \
    words[word] = packFloat2x16(f16vec2(matrix[2 * word], matrix[2 * word + 1]))

uvec4 own_words(uint piece, uint outer, uint step) {
    uvec4 words;
    if (OPERAND == A) {
        Left matrix = left(0u, piece, outer, step);
        TAKE_APART(matrix);
    } else {
        Right matrix = right(0u, piece, outer, step);
        TAKE_APART(matrix);
    }
    return words;
}

void main() {
    if (is_spare_group()) return;
    // Neighbouring workgroups read neighbouring memory.
    uint stack = FIRST + group_number() / TILES, block = group_number() % TILES, panels = panel_count(OPERAND);
    uint slices = TILES / panels, outer = PANEL * (k_is_contiguous(OPERAND) ? block / slices : block % panels);
    uint slice = k_is_contiguous(OPERAND) ? block % slices : block / panels, k = stack / STACK * CHUNK + slice * TILE_K;

    aim(stack, uvec2(outer));
    if (k + TILE_K > K) {
        fetch(k, k, true);
        deposit(k, 0u, true);
    } else {
        fetch(k, k, false);
        deposit(k, 0u, false);
    }
    barrier();
    [[unroll]] for (uint turn = 0u; turn < STEPS * PER_PANEL / SUBGROUPS; turn++) {
        uint index = turn * SUBGROUPS + gl_SubgroupID, within = index % PER_PANEL * MATRIX_M;
        uint step = slice * STEPS + index / PER_PANEL, at = packed_at(stack, OPERAND, outer + within) + step * PIECES * PIECE_SIZE;
        if (step * MATRIX_K >= CHUNK) break;
        [[unroll]] for (uint piece = 0u; piece < PIECES; piece++)
            PACKED[at + place_of_piece(OPERAND, piece)] = own_words(piece, within, index / PER_PANEL);
    }
}

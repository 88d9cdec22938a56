// Packed operands: each cooperative matrix as the eight float16 of each of its threads, whichever those are.
//
// For each matrix of the stack and chunk of k, a's panels come first and then b's. A panel is 64 rows of a or columns
// of b, one step of k after another. A step holds its pieces, a's as high and low and b's as low and high.
const uint PANEL = 64u, PER_PANEL = PANEL / MATRIX_M, LANE_COUNT = MATRIX_M * MATRIX_K / 8u;
const uint PIECE_SIZE = PER_PANEL * LANE_COUNT;

uint panel_count(uint operand) { return ((operand == A ? M : N) - 1u) / PANEL + 1u; }

// This thread's part of the first step's matrix that starts at `outer`. Past the edge, the last panel is repeated.
uint packed_at(uint stack, uint operand, uint outer) {
    uint panel = (stack - FIRST) * (panel_count(A) + panel_count(B)) + operand * panel_count(A)
        + min(outer / PANEL, panel_count(operand) - 1u);
    return array_start(PACKED_BINDING) / 16u + panel * (CHUNK / MATRIX_K) * PIECES * PIECE_SIZE
        + outer % PANEL / MATRIX_M * LANE_COUNT + gl_SubgroupInvocationID;
}

uint place_of_piece(uint operand, uint piece) { return (operand == A ? piece : PIECES - 1u - piece) * PIECE_SIZE; }

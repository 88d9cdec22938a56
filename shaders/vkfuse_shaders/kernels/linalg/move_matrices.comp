// target[s, i, j] = sum over terms of source[s, i, j], with what lies below, on and above the diagonal kept or replaced.
//
// Neighbouring threads cover a patch, so that both sides move whole sectors even if one is the other's transpose.
const uint SOURCE = 0u, TARGET = 1u, RUN = 4u;
const uint KEEP = 0u, ZEROS = 1u, ONES = 2u, REAL_PARTS = 3u;

uint address(uint access, uint member, uint row, uint column) {
    return access_start(access) + offset_in(0u, access, member) + offset_in(1u, access, row) + offset_in(2u, access, column);
}

void main() {
    uint index = group_number() * THREADS + thread;
    if (is_spare_group() || index >= count) return;
    if (index == 0u && clears_fault != 0u) write_fault(0u);
    uint line = index >> lane_bits, row = line % rows, strip = line / rows, member = strip / strips;
    uint first = (strip % strips * RUN << lane_bits) + (index - (line << lane_bits));
    Scalar values[RUN];
    [[unroll]] for (uint each = 0u; each < RUN; each++) {
        uint column = first + (each << lane_bits), fill = fills >> (row > column ? 0u : row == column ? 2u : 4u) & 3u;
        uint at = address(SOURCE, member, row, column);
        Scalar value = fill == ONES ? ONE : ZERO;
        if (column < columns && (fill == KEEP || fill == REAL_PARTS)) {
            value = read_source(at);
            for (uint term = 1u; term < terms; term++) value += read_source(at + term * term_step);
        }
        values[each] = fill == REAL_PARTS ? scalar(real_part(value)) : value;
    }
    [[unroll]] for (uint each = 0u; each < RUN; each++) {
        uint column = first + (each << lane_bits);
        if (column < columns) write_target(address(TARGET, member, row, column), values[each]);
    }
}

// target = source, after elements i and pivots[i] were swapped for each i in turn. Each thread follows its place back
// through the swaps.
void main() {
    uint index = group_number() * THREADS + thread;
    if (is_spare_group() || index >= count) return;
    base = index / rows * stack_step;
    const uint AT_ONCE = 8u;
    uint row = index % rows;
    for (int end = int(swaps); end > 0; end -= int(AT_ONCE)) {
        Scalar others[AT_ONCE];
        [[unroll]] for (int n = 0; n < int(AT_ONCE); n++) others[n] = load(pivots, uint(max(end - 1 - n, 0)), 0u);
        [[unroll]] for (int n = 0; n < int(AT_ONCE); n++) if (n < end) {
            uint step = uint(end - 1 - n), other = real_part(others[n]) > 0.0 ? as_index(min(others[n], as_scalar(rows - 1u))) : 0u;
            row = row == step ? other : row == other ? step : row;
        }
    }
    store(target, index % rows, 0u, load(source, min(row, rows - 1u), 0u));
}

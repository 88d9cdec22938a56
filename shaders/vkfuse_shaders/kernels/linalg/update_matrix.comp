// c -= a @ b, in place. With `chunk`, c = a @ b for each run of that many terms, `chunk_step` apart.
void main() {
    if (is_spare_group()) return;
    uint group = group_number(), top = group % tiles_down * TILE_M, left = group / tiles_down % tiles_across * TILE_N;
    if (is_lower != 0u && top + TILE_M <= left) return;
    uint matrix = group / (tiles_down * tiles_across), part = matrix % chunks, first = part * chunk;
    base = matrix / chunks * stack_step;
    View target = from(c, top, left);
    target.at += part * chunk_step;
    uint height = rows - top, width = columns - left;
    FOR_ROWS(i) FOR_COLUMNS(j) held(i, j) = ZERO;
    if (chunk == 0u) load_tile(target);
    subtract_product(feed_a(from(a, top, first), conjugates_a != 0u), feed_b(from(b, first, left), conjugates_b != 0u),
                     chunk == 0u ? terms : min(chunk, terms - first));
    if (chunk != 0u) FOR_ROWS(i) FOR_COLUMNS(j) held(i, j) = -held(i, j);
    FOR_COLUMNS(j) FOR_ROWS(i) if (row_of(i) < height && column_of(j) < width) store(target, row_of(i), column_of(j), held(i, j));
}

// out[i] = body(inputs[i]). A thread takes four neighbouring elements at a time, ROUNDS times.
//
// With PATCH_ROWS, the elements are a stack of matrices and a workgroup takes a patch of one. An operand that lies
// transposed is then read in whole cache lines too.
layout(constant_id = 7) const uint IN_FLIGHT = 1u;  // the rounds that load together, and share what they have in common
layout(constant_id = 8) const uint PATCH_ROWS = 0u;

#define COUNT own(0u)
#define ROUNDS own(1u)
#define ROWS own(2u)
#define COLUMNS own(3u)

uvec4 addresses(uint access, uvec4 place) { return access_start(access) + offsets_in(0u, access, place); }

$body

void main() {
    if (is_spare_group()) return;
    uint thread = gl_LocalInvocationID.x, advance = 4u * THREADS, limit = COUNT;
    uint first = group_number() * ROUNDS * advance + 4u * thread;
    if (PATCH_ROWS != 0u) {
        advance = 4u * THREADS / max(PATCH_ROWS, 1u);
        uint along = (COLUMNS - 1u) / (ROUNDS * advance) + 1u, down = (ROWS - 1u) / max(PATCH_ROWS, 1u) + 1u;
        uint band = group_number() / along, row = band % down * PATCH_ROWS + thread / 4u % max(PATCH_ROWS, 1u);
        if (row >= ROWS) return;
        limit = (band / down * ROWS + row + 1u) * COLUMNS;
        first = limit - COLUMNS + group_number() % along * ROUNDS * advance;
        first += 4u * (thread % 4u) + 16u * (thread / 4u / max(PATCH_ROWS, 1u));
    }
    uint end = min(limit, first + ROUNDS * advance);
    if (first >= end) return;

    Quad no_results[1];
    [[dont_unroll]] for (; first < end; first += IN_FLIGHT * advance) {
        body_loads loads[IN_FLIGHT];
        [[unroll]] for (uint ahead = 0u; ahead < IN_FLIGHT; ahead++)
            loads[ahead] = body_fetch(min(first + ahead * advance + LANES, limit - 1u));
        [[unroll]] for (uint ahead = 0u; ahead < IN_FLIGHT; ahead++) {
            uint at = first + ahead * advance;
            body_values values = body_evaluate(loads[ahead], no_results);
            if (ahead == 0u || at < end) body_store(min(at + LANES, limit - 1u), values, limit - at);
        }
    }
}

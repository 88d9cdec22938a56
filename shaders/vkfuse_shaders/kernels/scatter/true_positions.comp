// out[n] = the position of the mask's true element number n. A workgroup takes ROUNDS tiles in a row, and a thread 32
// elements of a tile, which it holds as the bits of one word. A first dispatch counts those of each workgroup.
layout(constant_id = 7) const bool ONLY_COUNTS = false;

#define SIZE own(0u)
#define PLACES own(1u)
#define ROUNDS own(2u)
#define GROUPS own(3u)
#define START own(4u)  // of the mask in its array, in units of eight elements

const uint TILE = 32u * THREADS;
shared uint words[THREADS], ends[THREADS];

// Each byte is 0 or 1, so a product moves the four of a word side by side.
uint bits_from(uint first) {
    if (first >= SIZE) return 0u;
    Quad bytes = read4_$mask(START + first / 8u + LANES, VECTOR);
    uvec4 eights = ((bytes.low & 0x01010101u) * 0x01020408u | (bytes.high & 0x01010101u) * 0x10204080u) >> 24 << 8u * LANES;
    return (eights.x | eights.y | eights.z | eights.w) & ~0u >> (32u - min(SIZE - first, 32u));
}

// Leaves in `ends` the sum of each thread's count and those before it.
void add_up(uint count) {
    uint thread = gl_LocalInvocationID.x;
    [[unroll]] for (uint distance = 1u; distance < THREADS; distance *= 2u) {
        barrier();
        ends[thread] = count;
        barrier();
        if (thread >= distance) count += ends[thread - distance];
    }
    barrier();
    ends[thread] = count;
    barrier();
}

// The place in the tile of its true element number n. Each output searches for its own, so that stores coalesce.
uint place_of(uint n) {
    uint owner = 0u, before = 0u, bit = 0u;
    [[unroll]] for (uint step = THREADS / 2u; step > 0u; step /= 2u) {
        uint end = ends[owner + step - 1u];
        before = end <= n ? end : before;
        owner += end <= n ? step : 0u;
    }
    uint word = words[owner];
    [[unroll]] for (uint step = 16u; step > 0u; step /= 2u)
        bit += bitCount(word & ~(~0u << (bit + step))) <= int(n - before) ? step : 0u;
    return 32u * owner + bit;
}

void main() {
    if (is_spare_group()) return;
    uint thread = gl_LocalInvocationID.x, group = group_number(), count = 0u;
    uint first_tile = group * ROUNDS, last_tile = min(first_tile + ROUNDS - 1u, (SIZE - 1u) / TILE);
    if (ONLY_COUNTS) {
        for (uint tile = first_tile; tile <= last_tile; tile++) count += bitCount(bits_from(tile * TILE + 32u * thread));
        add_up(count);
        if (thread == 0u) write_$totals(group, uvec2(ends[THREADS - 1u], 0u));
        return;
    }
    for (uint earlier = thread; earlier < group; earlier += THREADS) count += read_$totals(earlier).x;
    add_up(count);
    uint done = ends[THREADS - 1u];
    for (uint tile = first_tile; tile <= last_tile; tile++) {
        uint word = bits_from(tile * TILE + 32u * thread);
        barrier();
        words[thread] = word;
        add_up(bitCount(word));
        count = ends[THREADS - 1u];
        for (uint n = thread; n < count && done + n < PLACES; n += THREADS)
            write_$out(done + n, uvec2(tile * TILE + place_of(n), 0u));
        done += count;
    }
    for (uint n = done + thread; group == GROUPS - 1u && n < PLACES; n += THREADS) write_$out(n, uvec2(0u));
}

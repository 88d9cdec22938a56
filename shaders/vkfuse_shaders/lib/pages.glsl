// An array that is larger than one binding: pages of $size elements, each bound on its own. An aligned group of four
// never spans two pages.
$bits read_$name(uint address) {
    $bits bits = $bits(0u);
#define ON_PAGE(n) bits = read_##n(address % ${size}u)
    switch (address / ${size}u) { $cases }
#undef ON_PAGE
    return bits;
}

#define first_in_$name 0u
#define ON_PAGE(n) found = OF_PAGE(n)[array_start(n) / nbytes + at % count]
#define ON_ITS_PAGE const uint count = ${size}u / nbytes * ${width}u; switch (at / count) { $cases } return found;
#define OF_PAGE(n) words_##n
uint word_in_$name(uint at) { const uint nbytes = 4u; uint found = 0u; ON_ITS_PAGE }
#undef OF_PAGE
#define OF_PAGE(n) pairs_##n
uvec2 pair_in_$name(uint at) { const uint nbytes = 8u; uvec2 found = uvec2(0u); ON_ITS_PAGE }
#undef OF_PAGE
#define OF_PAGE(n) quads_##n
uvec4 quad_in_$name(uint at) { const uint nbytes = 16u; uvec4 found = uvec4(0u); ON_ITS_PAGE }
#undef OF_PAGE
#undef ON_ITS_PAGE
#undef ON_PAGE

$quad read4_$name(uvec4 addresses, uint how) {
    $quad quad = ZERO_$quad;
    if (how == GATHER) {
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) set_lane(quad, lane, read_$name(addresses[lane]));
        return quad;
    }
#define ON_PAGE(n) quad = read4_##n(addresses % ${size}u, how)
    switch (addresses.x / ${size}u) { $cases }
#undef ON_PAGE
    return quad;
}

#if $is_written
void write_$name(uint address, $bits bits) {
#define ON_PAGE(n) write_##n(address % ${size}u, bits)
    switch (address / ${size}u) { $cases }
#undef ON_PAGE
}

uint update_$name(uint address, uint word, uint how, uint value) {
    uint old = 0u;
#define ON_PAGE(n) old = update_##n(address % ${size}u, word, how, value)
    switch (address / ${size}u) { $cases }
#undef ON_PAGE
    return old;
}

void write4_$name(uvec4 addresses, uint how, $quad quad, uint count) {
    if (how == GATHER) {
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++)
            if (lane < count) write_$name(addresses[lane], lane_of(quad, lane));
        return;
    }
#define ON_PAGE(n) write4_##n(addresses % ${size}u, how, quad, count)
    switch (addresses.x / ${size}u) { $cases }
#undef ON_PAGE
}
#endif

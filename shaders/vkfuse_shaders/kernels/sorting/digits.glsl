// What the kernels of a radix sort share. A pass orders each row's elements by one byte of their keys, the least first,
// and keeps the order of those that tie. Elements travel as they are, so zeros keep their signs and NaNs their bits.
layout(constant_id = 7) const uint ORDER = 0u;
layout(constant_id = 8) const uint SHARE = 16u;  // of a tile, for each thread
const uint WIDTH = ${width}u;
const uint DIGITS = 256u;  // and as many threads
const uint TILE = SHARE * DIGITS;

#define LENGTH own(0u)
#define TILES own(1u)  // of a row
#define SPAN_BITS own(2u)  // log2 of the tiles that one workgroup counts
#define SPANS own(3u)  // of a row
#define SHIFT own(4u)

uint digit_of(uvec2 bits) {
    uvec2 key = order_key(bits, WIDTH, ORDER);
    return (WIDTH == 8u && SHIFT < 32u ? key.x : key.y) >> SHIFT % 32u & DIGITS - 1u;
}

// Rows walk space 0 and their elements space 1. Past the end, the last is repeated.
#define element(row, index) read_$earlier(access_start(0u) + offset_in(0u, 0u, row) + offset_in(1u, 0u, min(index, LENGTH - 1u)))

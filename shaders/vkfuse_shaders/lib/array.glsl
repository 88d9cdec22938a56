// Reading and writing the array at one binding, whose elements are $width bytes wide. Narrow elements are packed into
// 32-bit words. Every array starts and ends on a 256-byte boundary, so an aligned load never leaves it.
#if $is_written
#define USE_$n coherent  // a plain kp records no barrier that would make a dispatch's writes available to the next
#else
#define USE_$n readonly restrict
#endif
layout(binding = $n + 1) USE_$n buffer Words_$n { uint words_$n[]; };
layout(binding = $n + 1) USE_$n buffer Pairs_$n { uvec2 pairs_$n[]; };
layout(binding = $n + 1) USE_$n buffer Quads_$n { uvec4 quads_$n[]; };
#if $width == 2 && defined(HAS_FLOAT16)
#define HAS_SHORTS_$n
layout(binding = $n + 1) USE_$n buffer Shorts_$n { uint16_t shorts_$n[]; };
#endif

// Whole words, pairs and quads, counted from where the binding starts. The array's first element is not the first there.
#define first_in_$n (array_start(${n}u) / ${width}u)
#define word_in_$n(at) words_$n[at]
#define pair_in_$n(at) pairs_$n[at]
#define quad_in_$n(at) quads_$n[at]

$bits read_$n(uint address) {
    uint at = array_start(${n}u) / ${width}u + address;
#if $width == 16
    return quads_$n[at];
#elif $width == 8
    return pairs_$n[at];
#elif $width == 4
    return uvec2(words_$n[at], 0u);
#elif defined(HAS_SHORTS_$n)
    return uvec2(uint(shorts_$n[at]), 0u);
#else
    return uvec2(bitfieldExtract(words_$n[at * ${width}u / 4u], int(at * ${width}u % 4u) * 8, 8 * $width), 0u);
#endif
}

#if $width == 16
Wide read4_$n(uvec4 addresses, uint how) {
    if (how != GATHER) addresses = addresses.x + (how == SPLAT ? uvec4(0u) : LANES);
    return Wide(read_$n(addresses.x), read_$n(addresses.y), read_$n(addresses.z), read_$n(addresses.w));
}
#else
Quad read4_$n(uvec4 addresses, uint how) {
    if (how == GATHER || how == SPLAT) {
        uvec2 x = read_$n(addresses.x);
        if (how == SPLAT) return Quad(x.xxxx, x.yyyy);
        uvec2 y = read_$n(addresses.y), z = read_$n(addresses.z), w = read_$n(addresses.w);
        return Quad(uvec4(x.x, y.x, z.x, w.x), uvec4(x.y, y.y, z.y, w.y));
    }
    uint at = array_start(${n}u) / (4u * ${width}u) + addresses.x / 4u;
#if $width == 8
    uvec4 first = quads_$n[2u * at], second = quads_$n[2u * at + 1u];
    return Quad(uvec4(first.xz, second.xz), uvec4(first.yw, second.yw));
#elif $width == 4
    return Quad(quads_$n[at], uvec4(0u));
#elif defined(HAS_SHORTS_$n)
    // As float16, the halves of a word need no step to part them.
    uvec2 words = pairs_$n[at];
    f16vec4 halves = f16vec4(unpackFloat2x16(words.x), unpackFloat2x16(words.y));
    return Quad(uvec4(lone_half(halves.x), lone_half(halves.y), lone_half(halves.z), lone_half(halves.w)), uvec4(0u));
#elif $width == 2
    return Quad((pairs_$n[at].xxyy >> uvec4(0u, 16u, 0u, 16u)) & 0xffffu, uvec4(0u));
#else
    return Quad((uvec4(words_$n[at]) >> (8u * LANES)) & 0xffu, uvec4(0u));
#endif
}
#endif

#if $is_written
void write_$n(uint address, $bits bits) {
    uint at = array_start(${n}u) / ${width}u + address;
#if $width == 16
    quads_$n[at] = bits;
#elif $width == 8
    pairs_$n[at] = bits;
#elif $width == 4
    words_$n[at] = bits.x;
#elif defined(HAS_SHORTS_$n)
    shorts_$n[at] = uint16_t(bits.x);
#else
    // Other threads own the rest of the word.
    uint word = at * ${width}u / 4u, shift = at * ${width}u % 4u * 8u, mask = ((1u << (8 * $width)) - 1u) << shift;
    atomicAnd(words_$n[word], ~mask);
    atomicOr(words_$n[word], (bits.x << shift) & mask);
#endif
}

// One of the ATOMIC_ operations on a word of an element, which must not be narrow. Returns what the word was.
uint update_$n(uint address, uint word, uint how, uint value) {
    uint at = array_start(${n}u) / 4u + address * (${width}u / 4u) + word;
    if (how == ATOMIC_ADD) return atomicAdd(words_$n[at], value);
    if (how == ATOMIC_MAX) return atomicMax(words_$n[at], value);
    if (how == ATOMIC_OR) return atomicOr(words_$n[at], value);
    if (how == ATOMIC_IF_ZERO) return atomicCompSwap(words_$n[at], 0u, value);
    return atomicExchange(words_$n[at], value);
}

// Only the first `count` lanes are wanted. A vector store writes all four: the rest must be padding.
void write4_$n(uvec4 addresses, uint how, $quad quad, uint count) {
    if (how == GATHER) {
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++)
            if (lane < count) write_$n(addresses[lane], lane_of(quad, lane));
        return;
    }
    uint at = array_start(${n}u) / (4u * ${width}u) + addresses.x / 4u;
#if $width == 16
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) quads_$n[4u * at + lane] = lane_of(quad, lane);
#elif $width == 8
    quads_$n[2u * at] = uvec4(quad.low.x, quad.high.x, quad.low.y, quad.high.y);
    quads_$n[2u * at + 1u] = uvec4(quad.low.z, quad.high.z, quad.low.w, quad.high.w);
#elif $width == 4
    quads_$n[at] = quad.low;
#elif defined(HAS_SHORTS_$n)
    pairs_$n[at] = uvec2(joined_halves(quad.low.x, quad.low.y), joined_halves(quad.low.z, quad.low.w));
#elif $width == 2
    pairs_$n[at] = (quad.low.xz & 0xffffu) | (quad.low.yw << 16);
#else
    uvec4 placed = (quad.low & 0xffu) << (8u * LANES);
    words_$n[at] = placed.x | placed.y | placed.z | placed.w;
#endif
}
#endif

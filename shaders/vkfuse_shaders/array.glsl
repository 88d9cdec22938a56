// Reading and writing the array at one binding, whose elements are $width bytes wide. Narrow elements are packed into
// 32-bit words. Every array starts and ends on a 256-byte boundary, so an aligned load never leaves it.
// `coherent`, because kp records no memory barrier from one dispatch to the next.
layout(binding = $n + 1) coherent buffer Words_$n { uint words_$n[]; };
layout(binding = $n + 1) coherent buffer Pairs_$n { uvec2 pairs_$n[]; };
layout(binding = $n + 1) coherent buffer Quads_$n { uvec4 quads_$n[]; };

uvec2 read_$n(uint address) {
    uint byte = array_start(${n}u) + address * ${width}u;
#if $width == 8
    return pairs_$n[byte >> 3];
#elif $width == 4
    return uvec2(words_$n[byte >> 2], 0u);
#else
    return uvec2(bitfieldExtract(words_$n[byte >> 2], int(byte & 3u) * 8, 8 * $width), 0u);
#endif
}

Quad read4_$n(uvec4 addresses, uint how) {
    if (how == GATHER || how == SPLAT) {
        uvec2 x = read_$n(addresses.x);
        if (how == SPLAT) return Quad(x.xxxx, x.yyyy);
        uvec2 y = read_$n(addresses.y), z = read_$n(addresses.z), w = read_$n(addresses.w);
        return Quad(uvec4(x.x, y.x, z.x, w.x), uvec4(x.y, y.y, z.y, w.y));
    }
    uint byte = array_start(${n}u) + addresses.x * ${width}u;
#if $width == 8
    uvec4 first = quads_$n[byte >> 4], second = quads_$n[(byte >> 4) + 1u];
    return Quad(uvec4(first.xz, second.xz), uvec4(first.yw, second.yw));
#elif $width == 4
    return Quad(quads_$n[byte >> 4], uvec4(0u));
#elif $width == 2
    return Quad((pairs_$n[byte >> 3].xxyy >> uvec4(0u, 16u, 0u, 16u)) & 0xffffu, uvec4(0u));
#else
    return Quad((uvec4(words_$n[byte >> 2]) >> (8u * LANES)) & 0xffu, uvec4(0u));
#endif
}

void write_$n(uint address, uvec2 bits) {
    uint byte = array_start(${n}u) + address * ${width}u;
#if $width == 8
    pairs_$n[byte >> 3] = bits;
#elif $width == 4
    words_$n[byte >> 2] = bits.x;
#else
    // Other threads own the rest of the word.
    uint shift = (byte & 3u) * 8u, mask = ((1u << (8 * $width)) - 1u) << shift;
    atomicAnd(words_$n[byte >> 2], ~mask);
    atomicOr(words_$n[byte >> 2], (bits.x << shift) & mask);
#endif
}

// Only the first `count` lanes are wanted. A vector store writes all four: the rest must be padding.
void write4_$n(uvec4 addresses, uint how, Quad quad, uint count) {
    if (how == GATHER) {
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++)
            if (lane < count) write_$n(addresses[lane], lane_of(quad, lane));
        return;
    }
    uint byte = array_start(${n}u) + addresses.x * ${width}u;
#if $width == 8
    quads_$n[byte >> 4] = uvec4(quad.low.x, quad.high.x, quad.low.y, quad.high.y);
    quads_$n[(byte >> 4) + 1u] = uvec4(quad.low.z, quad.high.z, quad.low.w, quad.high.w);
#elif $width == 4
    quads_$n[byte >> 4] = quad.low;
#elif $width == 2
    pairs_$n[byte >> 3] = (quad.low.xz & 0xffffu) | (quad.low.yw << 16);
#else
    uvec4 placed = (quad.low & 0xffu) << (8u * LANES);
    words_$n[byte >> 2] = placed.x | placed.y | placed.z | placed.w;
#endif
}

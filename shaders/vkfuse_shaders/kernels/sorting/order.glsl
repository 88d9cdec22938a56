// An element's bits as an unsigned key that ascends in the order wanted. The two zeros share a key, and so do all NaNs.
// Elements narrower than 8 bytes differ only in the key's high word.
const uint ORDER_SIGNED = 1u, ORDER_FLOATING = 2u, ORDER_DESCENDS = 4u, ORDER_NAN_FIRST = 8u;

uvec2 order_key(uvec2 bits, uint width, uint order) {
    const uvec2 middle = uvec2(0u, F32_SIGN);
    uvec2 key = width == 8u ? bits : uvec2(0u, bits.x << (32u - 8u * min(width, 4u)));
    if ((order & ORDER_SIGNED) != 0u) key ^= middle;
    if ((order & ORDER_FLOATING) != 0u) {
        uvec2 size = key & ~middle;
        uvec2 infinity = uvec2(0u, width == 2u ? 0x7c000000u : width == 4u ? F32_INF : 0x7ff00000u);
        if (less_u64(infinity, size)) return uvec2((order & ORDER_NAN_FIRST) != 0u ? 0u : ~0u);
        key = signbit_i64(key) ? subtract_u64(middle, size) : size | middle;
    }
    return (order & ORDER_DESCENDS) != 0u ? ~key : key;
}

// Of two keys, each with an index in z, the lesser. Of equal keys, that with the lesser index.
uvec3 first_entry(uvec3 a, uvec3 b) { return (a.xy == b.xy ? a.z < b.z : less_u64(a.xy, b.xy)) ? a : b; }

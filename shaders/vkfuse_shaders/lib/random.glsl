// Random numbers that depend only on a key, a draw's number and an element's position.

// Philox4x32-10 (Salmon and others, 2011): ten rounds of multiplying two words and mixing the halves into the others.
uvec4 philox_block(uvec4 words, uvec2 key) {
    [[unroll]] for (uint round = 0u; round < 10u; round++) {
        uvec2 high, low;
        umulExtended(words.zx, uvec2(0xcd9e8d57u, 0xd2511f53u), high, low);
        high ^= words.yw ^ key;
        words = uvec4(high.x, low.x, high.y, low.y);
        key += uvec2(0x9e3779b9u, 0xbb67ae85u);
    }
    return words;
}

uint philox_word(uvec2 position, uvec2 key, uvec2 draw) {
    uvec4 words = philox_block(uvec4(shift_right_u64(position, 2u), draw), key);
    uvec2 pair = (position.x & 2u) == 0u ? words.xy : words.zw;
    return (position.x & 1u) == 0u ? pair.x : pair.y;
}

// The words at a thread's four positions. Side by side, they are one block.
Quad philox_quad(uvec4 positions, uint how, uvec2 key, uvec2 draw) {
    if (how == VECTOR || how == FLAT) return Quad(philox_block(uvec4(positions.x >> 2, 0u, draw), key), uvec4(0u));
    if (how == SPLAT) return Quad(uvec4(philox_word(uvec2(positions.x, 0u), key, draw)), uvec4(0u));
    uvec4 words = uvec4(0u);
    [[dont_unroll]] for (uint lane = 0u; lane < 4u; lane++) {
        words = uvec4(words.yzw, philox_word(uvec2(positions.x, 0u), key, draw));
        positions = positions.yzwx;
    }
    return Quad(words, uvec4(0u));
}

// sqrt(2) erfinv(x) for x = 1 - chance, as x times a polynomial in -log2(1 - x^2), or in its root in the tails: the
// form is Giles's (2010). Both are minimax fits within 2^-21. GLSL's own log2 will do: only its absolute error counts.
float normal_f32(uint word) {
    precise float chance = float(2u * word + 1u) * (1.0 / 4294967296.0);
    float depth = -log2(chance * (2.0 - chance)), t = depth - 4.0;
    float size = horner_f32(t, 3.642766e-08, -3.9353858e-07, -2.0120192e-06, 6.788075e-05);
    size = horner_f32(t, size, -0.00048133679, -0.003469135, 0.23928364, 2.2179198);
    [[dont_flatten]] if (depth > 8.0) {
        t = sqrt(depth) - 4.0;
        size = horner_f32(t, -7.576725e-05, 0.00036929303, -0.000794864, 0.0012937934);
        size = horner_f32(t, size, -0.0024529644, 0.004464388, 1.1845318, 4.475362);
    }
    return flip_sign_f32(size * (1.0 - chance), word);
}

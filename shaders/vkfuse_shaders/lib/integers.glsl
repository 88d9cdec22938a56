// Integer arithmetic with NumPy's answers where GLSL has none: division by zero, signed division, long shifts.
// A 64-bit integer is a uvec2 in two's complement, low word first. Narrower integers are computed in 32 bits and
// wrapped by the caller. Shift counts and exponents are read as unsigned, so a negative one is merely large.
// With HAS_INT64, products and quotients are the device's own; the rest costs no more on word pairs.

// -1, 0 or 1.
int sign_i32(int a) { return clamp(a, -1, 1); }

// |a|, which for the most negative value fits only unsigned.
uint magnitude_i32(int a) { return a < 0 ? 0u - uint(a) : uint(a); }

// a * 2^n and floor(a / 2^n). The hardware would take n modulo 32.
uint shift_left_u32(uint a, uint n) { return n < 32u ? a << (n & 31u) : 0u; }
uint shift_right_u32(uint a, uint n) { return n < 32u ? a >> (n & 31u) : 0u; }
int shift_right_i32(int a, uint n) { return a >> min(n, 31u); }

// (a / b, a % b), and zeros for b = 0.
uvec2 divmod_u32(uint a, uint b) {
    uint quotient = a / max(b, 1u);
    return b == 0u ? uvec2(0u) : uvec2(quotient, a - quotient * b);
}

// floor(a / b), and a remainder with the sign of b, from the magnitudes: GLSL leaves signed % undefined.
ivec2 divmod_i32(int a, int b) {
    uvec2 parts = divmod_u32(magnitude_i32(a), magnitude_i32(b));
    bool opposed = (a ^ b) < 0;
    if (opposed && parts.y != 0u) parts = uvec2(parts.x + 1u, magnitude_i32(b) - parts.y);
    return ivec2(int(opposed ? 0u - parts.x : parts.x), int(b < 0 ? 0u - parts.y : parts.y));
}

// a^n modulo 2^32 by squaring, one round for each bit of n.
uint pow_u32(uint a, uint n) {
    uint product = 1u;
    for (; n != 0u; n >>= 1) {
        if ((n & 1u) != 0u) product *= a;
        a *= a;
    }
    return product;
}

// The same value in 64 bits.
uvec2 widen_i32(int a) { return uvec2(uint(a), uint(a >> 31)); }

// a + b, a - b, -a and a * b modulo 2^64, which serve signed values too.
uvec2 add_u64(uvec2 a, uvec2 b) {
    uint carry;
    uint low = uaddCarry(a.x, b.x, carry);
    return uvec2(low, a.y + b.y + carry);
}

uvec2 subtract_u64(uvec2 a, uvec2 b) { return uvec2(a.x - b.x, a.y - b.y - uint(a.x < b.x)); }

uvec2 negative_u64(uvec2 a) { return subtract_u64(uvec2(0u), a); }

uvec2 multiply_u64(uvec2 a, uvec2 b) {
#ifdef HAS_INT64
    return unpackUint2x32(packUint2x32(a) * packUint2x32(b));
#else
    uint high, low;
    umulExtended(a.x, b.x, high, low);
    return uvec2(low, high + a.x * b.y + a.y * b.x);
#endif
}

// a < 0, and a < b for each pairing of signedness.
bool signbit_i64(uvec2 a) { return int(a.y) < 0; }
bool less_u64(uvec2 a, uvec2 b) { return a.y == b.y ? a.x < b.x : a.y < b.y; }
bool less_i64(uvec2 a, uvec2 b) { return a.y == b.y ? a.x < b.x : int(a.y) < int(b.y); }
bool less_i64_u64(uvec2 a, uvec2 b) { return signbit_i64(a) || less_u64(a, b); }
bool less_u64_i64(uvec2 a, uvec2 b) { return !signbit_i64(b) && less_u64(a, b); }

// |a|, and -1, 0 or 1.
uvec2 magnitude_i64(uvec2 a) { return signbit_i64(a) ? negative_u64(a) : a; }
uvec2 sign_i64(uvec2 a) { return widen_i32(signbit_i64(a) ? -1 : int(a != uvec2(0u))); }

// A 64-bit shift count, saturated at 64.
uint shift_count_u64(uvec2 n) { return n.y == 0u ? min(n.x, 64u) : 64u; }

// a * 2^n and floor(a / 2^n). A count that wraps below zero is large, so its term drops out.
uvec2 shift_left_u64(uvec2 a, uint n) {
    uint crossing = shift_right_u32(a.x, 32u - n) | shift_left_u32(a.x, n - 32u);
    return uvec2(shift_left_u32(a.x, n), shift_left_u32(a.y, n) | crossing);
}

uvec2 shift_right_u64(uvec2 a, uint n) {
    uint crossing = shift_left_u32(a.y, 32u - n) | shift_right_u32(a.y, n - 32u);
    return uvec2(shift_right_u32(a.x, n) | crossing, shift_right_u32(a.y, n));
}

uvec2 shift_right_i64(uvec2 a, uint n) {
    uvec2 fill = uvec2(uint(int(a.y) >> 31));
    return shift_right_u64(a ^ fill, n) ^ fill;
}

// The number of zeros above the highest set bit; 64 for zero.
uint leading_zeros_u64(uvec2 a) { return uint(a.y != 0u ? 31 - findMSB(a.y) : 63 - findMSB(a.x)); }

// a as a float, to within 2 ULP.
float estimate_u64(uvec2 a) { return float(a.y) * 4294967296.0 + float(a.x); }

// floor(x) for 0 <= x < 2^64. Both words are exact, as each holds some of the 24 bits of x.
uvec2 truncate_u64(float x) {
    precise float high = floor(x * (1.0 / 4294967296.0));
    precise float low = x - high * 4294967296.0;
    return uvec2(uint(low), uint(high));
}

#ifdef HAS_INT64
// a / b, with a % b in `rest`; zeros for b = 0.
uvec2 divmod_u64(uvec2 a, uvec2 b, out uvec2 rest) {
    uint64_t top = b == uvec2(0u) ? 0ul : packUint2x32(a), bottom = max(packUint2x32(b), 1ul);
    uint64_t quotient = top / bottom;
    rest = unpackUint2x32(top - quotient * bottom);
    return unpackUint2x32(quotient);
}
#else
// a / b, with a % b in `rest`; zeros for b = 0. Each round takes away a float estimate of the quotient that is
// 2^-19 too small, more than all its roundings together, and so gains 18 bits. Four rounds leave at most one b.
uvec2 divmod_u64(uvec2 a, uvec2 b, out uvec2 rest) {
    if ((a.y | b.y) == 0u || b == uvec2(0u)) {
        uvec2 parts = divmod_u32(a.x, b.x);
        rest = uvec2(parts.y, 0u);
        return uvec2(parts.x, 0u);
    }
    float inverse_b = (1.0 - 1.0 / 524288.0) / estimate_u64(b);
    uvec2 quotient = uvec2(0u);
    [[unroll]] for (int pass = 0; pass < 4; pass++) {
        uvec2 part = truncate_u64(estimate_u64(a) * inverse_b);
        quotient = add_u64(quotient, part);
        a = subtract_u64(a, multiply_u64(part, b));
    }
    bool fits = !less_u64(a, b);
    rest = fits ? subtract_u64(a, b) : a;
    return add_u64(quotient, uvec2(uint(fits), 0u));
}
#endif

// floor(a / b), with a remainder that has the sign of b in `rest`.
uvec2 divmod_i64(uvec2 a, uvec2 b, out uvec2 rest) {
    uvec2 quotient = divmod_u64(magnitude_i64(a), magnitude_i64(b), rest);
    bool opposed = signbit_i64(a ^ b);
    if (opposed && rest != uvec2(0u)) {
        quotient = add_u64(quotient, uvec2(1u, 0u));
        rest = subtract_u64(magnitude_i64(b), rest);
    }
    if (signbit_i64(b)) rest = negative_u64(rest);
    return opposed ? negative_u64(quotient) : quotient;
}

// a // b and a % b.
uvec2 floor_divide_u64(uvec2 a, uvec2 b) { uvec2 rest; return divmod_u64(a, b, rest); }
uvec2 floor_divide_i64(uvec2 a, uvec2 b) { uvec2 rest; return divmod_i64(a, b, rest); }
uvec2 remainder_u64(uvec2 a, uvec2 b) { uvec2 rest; divmod_u64(a, b, rest); return rest; }
uvec2 remainder_i64(uvec2 a, uvec2 b) { uvec2 rest; divmod_i64(a, b, rest); return rest; }

// a^n modulo 2^64 by squaring, one round for each bit of n.
uvec2 pow_u64(uvec2 a, uvec2 n) {
    uvec2 product = uvec2(1u, 0u);
    for (; n != uvec2(0u); n = shift_right_u64(n, 1u)) {
        if ((n.x & 1u) != 0u) product = multiply_u64(product, a);
        a = multiply_u64(a, a);
    }
    return product;
}

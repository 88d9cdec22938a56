// A bfloat16 is the high half of a float32's bits, and is held as that float32. All of this works on the bits, so
// subnormal numbers survive a device that flushes them.

float decode_bf16(uint bits) { return uintBitsToFloat(bits << 16); }

// The encoding of a value that bfloat16 holds exactly.
uint encode_bf16(float x) { return floatBitsToUint(x) >> 16; }

// The nearest bfloat16, ties to even. A NaN is made quiet, since all of its payload may lie in the low half.
float round_bf16(float x) {
    uint bits = floatBitsToUint(x);
    return uintBitsToFloat((isnan_f32(x) ? bits | F32_NAN : bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u);
}

// The next bfloat16 after a, towards b.
float nextafter_bf16(float a, float b) {
    if (!ordered_f32(a, b) || rank_f32(a) == rank_f32(b)) return isnan_f32(a) ? a : b;
    if (magnitude_f32(a) == 0u) return copysign_f32(decode_bf16(1u), b);
    return decode_bf16(encode_bf16(a) + ((rank_f32(a) < rank_f32(b)) != signbit_f32(a) ? 1u : 0xffffu));
}

// Each of these cuts a number to what float32 holds exactly. The last bit that is kept stands in for any below, so
// that rounding the result to bfloat16 rounds once.
float sticky_f32_from_u64(uvec2 a) {
    uint zeros = leading_zeros_u64(a);
    uvec2 top = shift_left_u64(a, zeros);
    precise float value = float(top.y >> 8 | uint((top.y << 24 | top.x) != 0u)) * uintBitsToFloat((167u - zeros) << 23);
    return value;
}

float sticky_f32_from_i64(uvec2 a) { return flip_sign_f32(sticky_f32_from_u64(magnitude_i64(a)), a.y); }

// Of a float64's bits. It keeps only 13, which float32 holds even among bfloat16's subnormal numbers.
uvec2 sticky_f64_bits(uvec2 a) { return uvec2(0u, (a.y & ~0xffu) | uint(((a.y & 0xffu) | a.x) != 0u) << 8); }

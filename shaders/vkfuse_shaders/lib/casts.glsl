// A float's bits, and the conversions that GLSL lacks or leaves undefined. A float16 is held as the float32 of the
// same value. Sums and conversions are taken to round to nearest-even, which is asked for wherever a device offers it.

const uint F32_SIGN = 0x80000000u;
const uint F32_INF = 0x7f800000u;
const uint F32_NAN = 0x7fc00000u;

// The bits of |x|, which are ordered as |x| is, with NaN above infinity.
uint magnitude_f32(float x) { return floatBitsToUint(x) & ~F32_SIGN; }

// Tests on the bits, since a compiler that assumes finite values may fold the built-in ones away.
bool isnan_f32(float x) { return magnitude_f32(x) > F32_INF; }
bool isinf_f32(float x) { return magnitude_f32(x) == F32_INF; }
bool isfinite_f32(float x) { return magnitude_f32(x) < F32_INF; }
bool signbit_f32(float x) { return floatBitsToInt(x) < 0; }

// -x if the top bit of `flip` is set, else x. Unlike 0 - x, this keeps the sign of zero right.
float flip_sign_f32(float x, uint flip) { return uintBitsToFloat(floatBitsToUint(x) ^ (flip & F32_SIGN)); }

// |x|, and |x| with the sign of `source`.
float abs_f32(float x) { return uintBitsToFloat(magnitude_f32(x)); }

float copysign_f32(float x, float source) {
    return uintBitsToFloat(magnitude_f32(x) | (floatBitsToUint(source) & F32_SIGN));
}

// x, as a number of which the compiler knows nothing. Even with float controls it drops a conversion there and back.
#define hidden_f32(x, zero) uintBitsToFloat(floatBitsToUint(x) + zero)

#ifdef HAS_FLOAT16
// The encoding of the nearest float16, and the value of an encoding. A conversion may lose the sign of a NaN.
uint encode_f16(float x) {
    return (packFloat2x16(f16vec2(float16_t(x), 0.0hf)) & 0x7fffu) | ((floatBitsToUint(x) >> 16) & 0x8000u);
}

float decode_f16(uint bits) { return copysign_f32(float(unpackFloat2x16(bits).x), uintBitsToFloat(bits << 16)); }

// The nearest float16, ties to even.
float round_f16(float x) { return decode_f16(encode_f16(x) ^ HIDDEN_ZERO); }
#else
// The nearest float16, ties to even: adding 2^13 times x's power of two leaves 11 bits of x. packHalf2x16 may
// truncate instead, and may flush subnormal halves.
float round_f16(float x) {
    float shifter = uintBitsToFloat(clamp(floatBitsToUint(x) & F32_INF, 113u << 23, 142u << 23) + (13u << 23));
    precise float rounded = (abs(x) + shifter) - shifter;
    bool overflows = magnitude_f32(x) >= floatBitsToUint(65520.0) && !isnan_f32(x);
    return copysign_f32(overflows ? uintBitsToFloat(F32_INF) : rounded, x);
}

// The encoding of a value that float16 holds exactly. A subnormal half counts in 2^-24, the last place of 0.5.
uint encode_f16(float x) {
    uint magnitude = magnitude_f32(x);
    precise float counted = abs(x) + 0.5;
    uint finite = magnitude < (113u << 23) ? floatBitsToUint(counted) & 0x3ffu : (magnitude >> 13) - (112u << 10);
    return (isnan_f32(x) ? 0x7e00u : min(finite, 0x7c00u)) | ((floatBitsToUint(x) >> 16) & 0x8000u);
}

// The value of a float16's encoding.
float decode_f16(uint bits) {
    uint magnitude = bits & 0x7fffu;
    precise float subnormal = uintBitsToFloat(floatBitsToUint(0.5) | magnitude) - 0.5;
    float normal = uintBitsToFloat((magnitude << 13) + (magnitude < 0x7c00u ? 112u << 23 : 224u << 23));
    return flip_sign_f32(magnitude < 0x400u ? subnormal : normal, bits << 16);
}
#endif

// The nearest float: the top 32 bits are converted, the last of them standing in for any below, to round only once.
float f32_from_u64(uvec2 a) {
    uint zeros = leading_zeros_u64(a);
    uvec2 top = shift_left_u64(a, zeros);
    precise float value = float(top.y | uint(top.x != 0u)) * uintBitsToFloat((159u - zeros) << 23);
    return value;
}

float f32_from_i64(uvec2 a) { return flip_sign_f32(f32_from_u64(magnitude_i64(a)), a.y); }

// trunc(x). NaN and values out of range give the most negative integer, as NumPy does on x86-64.
int i32_from_f32(float x) { return int(magnitude_f32(x) < (158u << 23) ? x : -2147483648.0); }

uvec2 i64_from_f32(float x) {
    uvec2 magnitude = truncate_u64(uintBitsToFloat(min(magnitude_f32(x), 190u << 23)));
    return signbit_f32(x) ? negative_u64(magnitude) : magnitude;
}

// trunc(x), again as on x86-64: the signed conversion below 2^63, and zero from 2^64 up.
uvec2 u64_from_f32(float x) {
    uint bits = floatBitsToUint(x);
    if (bits < (190u << 23) || bits > F32_INF) return i64_from_f32(x);
    return uvec2(0u, bits < (191u << 23) ? (bits << 8) | F32_SIGN : 0u);
}

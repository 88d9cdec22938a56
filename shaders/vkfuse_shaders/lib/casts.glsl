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

// The same for an x that is positive.
#define signed_as_f32(x, source) uintBitsToFloat(floatBitsToUint(x) | (floatBitsToUint(source) & F32_SIGN))

// x, as a number of which the compiler knows nothing. Even with float controls it drops a conversion there and back.
#define hidden_f32(x, zero) uintBitsToFloat(floatBitsToUint(x) + zero)

#ifdef HAS_FLOAT16
// These only move bits: a half into a word of its own, and the low halves of two words into one.
#define lone_half(h) packFloat2x16(f16vec2(h, 0.0hf))
#define joined_halves(a, b) packFloat2x16(f16vec2(unpackFloat2x16(a).x, unpackFloat2x16(b).x))

// The encoding of the nearest float16, ties to even, and the value of an encoding. These may lose the sign of a NaN.
#define plainly_encode_f16(x) lone_half(float16_t(x))
#define plainly_decode_f16(bits) float(unpackFloat2x16(bits).x)
#define HIDDEN_ONE unpackFloat2x16(0x3c00u + HIDDEN_ZERO).x
float plainly_round_f16(float x) { precise float16_t kept = float16_t(x) * HIDDEN_ONE; return float(kept); }

// Rounded sums and products of two that hold float16. In a chain of them, the conversions cancel.
float add_f16(float a, float b) { precise float16_t sum = float16_t(a) + float16_t(b); return float(sum); }
float subtract_f16(float a, float b) { precise float16_t rest = float16_t(a) - float16_t(b); return float(rest); }
float multiply_f16(float a, float b) { precise float16_t product = float16_t(a) * float16_t(b); return float(product); }

// These keep the sign.
uint encode_f16(float x) { return (plainly_encode_f16(x) & 0x7fffu) | ((floatBitsToUint(x) >> 16) & 0x8000u); }
float decode_f16(uint bits) { return copysign_f32(plainly_decode_f16(bits), uintBitsToFloat(bits << 16)); }
float round_f16(float x) { return copysign_f32(plainly_round_f16(x), x); }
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

#define plainly_encode_f16(x) encode_f16(round_f16(x))
#define plainly_decode_f16 decode_f16
#define plainly_round_f16 round_f16
#define add_f16(a, b) round_f16(add_f32(a, b))
#define subtract_f16(a, b) round_f16(subtract_f32(a, b))
#define multiply_f16(a, b) round_f16(multiply_f32(a, b))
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

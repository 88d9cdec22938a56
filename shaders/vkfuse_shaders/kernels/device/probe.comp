// What the device's arithmetic does, for an a and a subnormal b that the compiler cannot see.
layout(binding = 1) coherent buffer Result { uint result[]; };

void main() {
    if (is_spare_group()) return;
    uint first = array_start(0u) >> 2;
    float a = uintBitsToFloat(parameter(3u)), b = uintBitsToFloat(parameter(4u));
    // What rounding the product lost, or 0 on a device or compiler that splits fma in two.
    precise float product = a * a;
    precise float lost = fma(a, a, -product);
    result[first] = floatBitsToUint(lost);
    // Zero if subnormals are flushed.
    precise float sum = a * b + b;
    result[first + 1u] = b < sum ? floatBitsToUint(sum) : 0u;
    result[first + 2u] = result[first + 3u] = 1u;
#ifdef HAS_FLOAT16
    precise float16_t narrow = float16_t(float(unpackFloat2x16(parameter(4u)).x) * a) * float16_t(a);
    result[first + 3u] = packFloat2x16(f16vec2(narrow, 0.0hf));
#endif
#ifdef HAS_FLOAT64
    double wide = packDouble2x32(uvec2(parameter(4u), 0u));
    precise double wide_sum = double(a) * wide + wide;
    result[first + 2u] = unpackDouble2x32(wide_sum).x;
#endif
}

// result = fma(a, a, -(a * a)): what rounding the product lost, or 0 on a device or compiler that splits fma in two.
layout(binding = 1) coherent buffer Result { float result[]; };

void main() {
    float a = uintBitsToFloat(parameter(3u));
    precise float product = a * a;
    precise float lost = fma(a, a, -product);
    result[array_start(0u) >> 2] = lost;
}

// result = fma(a, b, c). With the right operands it shows whether this device rounds the product before it adds.
layout(binding = 1) coherent buffer Result { float result[]; };

void main() {
    precise float value = fma(uintBitsToFloat(parameter(3u)), uintBitsToFloat(parameter(4u)), uintBitsToFloat(parameter(5u)));
    result[array_start(0u) >> 2] = value;
}

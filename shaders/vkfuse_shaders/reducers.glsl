// The running states of floating-point reductions, four words each so that all travel alike.

// (sum, what rounding has lost of it). Knuth's two-sum makes the error independent of the length.
uvec4 total_push(uvec4 state, float x) {
    vec2 old = uintBitsToFloat(state.xy);
    precise float sum = old.x + x;
    precise float taken = sum - old.x;
    precise float lost = old.y + ((old.x - (sum - taken)) + (x - taken));
    return uvec4(floatBitsToUint(sum), floatBitsToUint(lost), 0u, 0u);
}

uvec4 total_merge(uvec4 a, uvec4 b) {
    precise float lost = uintBitsToFloat(a.y) + uintBitsToFloat(b.y);
    return total_push(uvec4(a.x, floatBitsToUint(lost), 0u, 0u), uintBitsToFloat(b.x));
}

// Once the sum is infinite, the lost part is NaN and means nothing.
float total_of(uvec4 state) {
    vec2 parts = uintBitsToFloat(state.xy);
    precise float sum = parts.x + parts.y;
    return isfinite_f32(parts.y) ? sum : parts.x;
}

// (count, mean, what rounding has lost of the mean, sum of squared deviations): Welford's update and Chan's merge.
// With the mean in one float, a spread of 1 about a mean of 1e6 would be wrong in the third digit.
uvec4 moments_moved(vec4 old, float count, float step, float squares) {
    precise float low = old.z + step;
    precise float mean = old.y + low;
    precise float taken = mean - old.y;
    precise float lost = low - taken;
    return floatBitsToUint(vec4(count, mean, lost, squares));
}

uvec4 moments_push(uvec4 state, float x) {
    vec4 old = uintBitsToFloat(state);
    float count = old.x + 1.0;
    precise float deviation = (x - old.y) - old.z;
    precise float step = deviation / count;
    precise float left = deviation - step;
    return moments_moved(old, count, step, fma(deviation, left, old.w));
}

uvec4 moments_push_number(uvec4 state, float x) { return isnan_f32(x) ? state : moments_push(state, x); }

uvec4 moments_merge(uvec4 first, uvec4 second) {
    vec4 a = uintBitsToFloat(first), b = uintBitsToFloat(second);
    float count = a.x + b.x;
    precise float deviation = (b.y - a.y) + (b.z - a.z);
    precise float step = deviation * (b.x / max(count, 1.0));
    precise float squares = (a.w + b.w) + (deviation * a.x) * step;
    return first.x == 0u ? second : second.x == 0u ? first : moments_moved(a, count, step, squares);
}

float variance_of(uvec4 state, float ddof) {
    return divide_f32(uintBitsToFloat(state.w), max(uintBitsToFloat(state.x) - ddof, 0.0));
}

float variance_of_numbers(uvec4 state, float ddof) {
    bool enough = uintBitsToFloat(state.x) > max(ddof, 0.0);
    return uintBitsToFloat(enough ? floatBitsToUint(variance_of(state, ddof)) : 0x7fc00000u);
}

float least_number(float a, float b) { return isnan_f32(a) ? b : isnan_f32(b) ? a : min(a, b); }
float greatest_number(float a, float b) { return isnan_f32(a) ? b : isnan_f32(b) ? a : max(a, b); }

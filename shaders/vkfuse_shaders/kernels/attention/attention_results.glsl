// From a row's running sums to its result.
const uint HIDDEN = 1u, UNDEFINED = 2u, ZEROED = ${zeroed}u;
#define NOTHING uintBitsToFloat(0xff800000u)

// It passes over NaN, which reaches the total by itself.
float largest_of(float so_far, float other) { return other > so_far ? other : so_far; }

// What is taken off the scores.
float shift_of(float largest) { return largest > NOTHING ? largest : 0.0; }

float power_of(float score, float shift) {
    precise float exponent = score - shift;
    return exp_f32(exponent);
}

// A power of two that keeps the weights' sum below 1, so that sums overflow only if they are due to.
float shrink_of(float total) { return uintBitsToFloat((253u << 23) - (floatBitsToUint(largest_of(1.0, total)) & (255u << 23))); }
float inverse_of(float power_of_two) { return uintBitsToFloat((254u << 23) - floatBitsToUint(power_of_two)); }

// If rows of NaN are to be zeros, the sums keep only what a value that is not finite does to them.
float defined(float weight) { return ZEROED != UNDEFINED || weight > 0.0 ? weight : 0.0; }

float factor_of(float total, float shrink) { return total > 0.0 ? divide_f32(1.0, total * shrink) : 0.0; }

// A row without a total keeps just that.
vec4 means_of(vec4 sums, float factor) {
    precise vec4 means = sums * factor + 0.0;
    return means;
}

vec4 completed(vec4 means, float total) {
    bool is_kept = total > 0.0 || ZEROED == UNDEFINED || (ZEROED == HIDDEN && total == 0.0);
    return is_kept ? means : vec4(nan_f32());
}

#define store(at, how, values, count) $write(at, how, Quad(stored_bits(values), uvec4(0u)), count)
uvec4 stored_bits(vec4 values) { return uvec4($narrowed); }

// target[0 : nbytes] = source[0 : nbytes], sixteen bytes a thread. Both start on a multiple of sixteen.
layout(binding = 1) coherent buffer Source { uvec4 source[]; };
layout(binding = 2) coherent buffer Target { uvec4 target[]; };

void main() {
    uint nbytes = parameter(4u), index = group_number() * THREADS + gl_LocalInvocationID.x;
    if (is_spare_group() || index >= (nbytes + 15u) / 16u) return;
    uvec4 bits = source[(array_start(0u) >> 4) + index];
    uint at = (array_start(1u) >> 4) + index;
    if (nbytes - 16u * index < 16u) {
        // What lies past the end of the source is someone else's old data, and must not travel.
        ivec4 kept_bits = clamp(8 * int(nbytes & 15u) - ivec4(0, 32, 64, 96), 0, 32);
        uvec4 old = target[at];
        [[unroll]] for (int word = 0; word < 4; word++)
            bits[word] = bitfieldInsert(old[word], bits[word], 0, kept_bits[word]);
    }
    target[at] = bits;
}

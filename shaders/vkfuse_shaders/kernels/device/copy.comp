// target[0 : nbytes] = source[0 : nbytes], in whole units of sixteen bytes: both sides are aligned and padded.
layout(binding = 1) coherent buffer Source { uvec4 source[]; };
layout(binding = 2) coherent buffer Target { uvec4 target[]; };

void main() {
    uint count = (parameter(4u) + 15u) / 16u, threads = gl_NumWorkGroups.x * THREADS;
    for (uint index = gl_GlobalInvocationID.x; index < count; index += threads)
        target[(array_start(1u) >> 4) + index] = source[(array_start(0u) >> 4) + index];
}

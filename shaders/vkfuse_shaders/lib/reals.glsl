// Four floating-point numbers from their bits and back.
#if $is_double
dvec4 values_$f(Quad quad) {
    return dvec4(packDouble2x32(lane_of(quad, 0u)), packDouble2x32(lane_of(quad, 1u)),
                 packDouble2x32(lane_of(quad, 2u)), packDouble2x32(lane_of(quad, 3u)));
}

Quad quad_$f(dvec4 values) {
    Quad quad;
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) set_lane(quad, lane, unpackDouble2x32(values[lane]));
    return quad;
}

double nan_$f() { return packDouble2x32(uvec2(0u, 0x7ff80000u)); }
#else
vec4 values_$f(Quad quad) { return uintBitsToFloat(quad.low); }
Quad quad_$f(vec4 values) { return Quad(floatBitsToUint(values), uvec4(0u)); }
float nan_$f() { return uintBitsToFloat(0x7fc00000u); }
#endif

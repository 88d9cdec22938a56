// Four floating-point numbers from their bits and back.
#if $is_double
// They make no calls: reductions reach them seven calls deep, where NVIDIA's compiler gives up on registers.
dvec4 values_$f(Quad quad) {
    return dvec4(packDouble2x32(uvec2(quad.low.x, quad.high.x)), packDouble2x32(uvec2(quad.low.y, quad.high.y)),
                 packDouble2x32(uvec2(quad.low.z, quad.high.z)), packDouble2x32(uvec2(quad.low.w, quad.high.w)));
}

Quad quad_$f(dvec4 values) {
    uvec2 x = unpackDouble2x32(values.x), y = unpackDouble2x32(values.y);
    uvec2 z = unpackDouble2x32(values.z), w = unpackDouble2x32(values.w);
    return Quad(uvec4(x.x, y.x, z.x, w.x), uvec4(x.y, y.y, z.y, w.y));
}

double nan_$f() { return packDouble2x32(uvec2(0u, 0x7ff80000u)); }
#else
vec4 values_$f(Quad quad) { return uintBitsToFloat(quad.low); }
Quad quad_$f(vec4 values) { return Quad(floatBitsToUint(values), uvec4(0u)); }
float nan_$f() { return uintBitsToFloat(0x7fc00000u); }
#endif

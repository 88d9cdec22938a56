// An array that is never stored: reading it evaluates the elementwise group that would have written it.
// For four elements, their index along each of the group's axes, and whether they are an aligned run.
struct ${name}_place { uvec4 along[$rank]; bool is_run; };

${name}_place ${name}_locate(uvec4 at, uint how) {
    ${name}_place place;
    place.is_run = how == VECTOR || how == FLAT;
    at = min(place.is_run ? (at.x & ~3u) + LANES : how == SPLAT ? at.xxxx : at, uvec4($last));
    uvec4 high, low;
#define SPLIT_OFF(axis, length, divider) \
    umulExtended(at, uvec4(divider.x), high, low); \
    high = (high + ((at - high) >> 1)) >> divider.y; \
    place.along[axis] = at - high * length; \
    at = high;
$splits
#undef SPLIT_OFF
    place.along[0] = at;
    return place;
}

$body

Quad ${name}_no_results[1];
// A macro, since NVIDIA's compiler does less for calls that nest deeply.
#define read4_$name(at, how) ${name}_evaluate(${name}_fetch(${name}_locate(at, how)), ${name}_no_results).$result

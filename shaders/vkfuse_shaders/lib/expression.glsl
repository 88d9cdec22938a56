// One expression of a group, in two steps so that a kernel can have several loads in flight before it computes.
// The kernel defines $place, a thread's four positions, and `addresses`, which turns it into those of an access.
struct ${name}_loads { Quad quads[$loads];$wide_loads };
struct ${name}_values { Quad quads[$outputs];$wide_outputs };

// Made before main: a driver may leave in a loop what is the same in each round.
$inverses

${name}_loads ${name}_fetch($place place) {
    ${name}_loads loads;
$fetch
    return loads;
}

void ${name}_lane(inout ${name}_values values, ${name}_loads loads, Quad results[$results], uint lane) {
$steps
}

// In haste the lanes run without a branch, so the compiler can interleave them. One rare operand has all done again.
${name}_values ${name}_evaluate(${name}_loads loads, Quad results[$results]) {
    ${name}_values values;
    is_in_haste = $hurries != 0;
    needs_care = has_rare_divisor = false;
    [[$unrolling]] for (uint lane = 0u; lane < ${lanes}u; lane++) ${name}_lane(values, loads, results, lane);
    is_in_haste = false;
#if $hurries
    [[dont_flatten]] if (needs_care || has_rare_divisor) {
        [[dont_unroll]] for (uint lane = 0u; lane < ${lanes}u; lane++) ${name}_lane(values, loads, results, lane);
    }
#endif
    return values;
}

void ${name}_store($place place, ${name}_values values, uint count) {
$store
}

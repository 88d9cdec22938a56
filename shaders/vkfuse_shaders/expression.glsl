// One expression of a group, in two steps so that a kernel can have several loads in flight before it computes.
// The kernel defines $place, a thread's four positions, and `addresses`, which turns it into those of an access.
struct ${name}_loads { Quad quads[$loads]; };
struct ${name}_values { Quad quads[$outputs]; };

${name}_loads ${name}_fetch($place place) {
    ${name}_loads loads;
$fetch
    return loads;
}

${name}_values ${name}_evaluate(${name}_loads loads, Quad results[$results]) {
    ${name}_values values;
    [[unroll]] for (uint lane = 0u; lane < ${lanes}u; lane++) {
$steps
    }
    return values;
}

void ${name}_store($place place, ${name}_values values, uint count) {
$store
}

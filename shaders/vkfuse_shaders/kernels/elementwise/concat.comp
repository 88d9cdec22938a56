// out[i] = the part's element, for the part that covers i. A thread takes four neighbouring elements.
// Access 0 counts along the axis. Each part's access is its own, moved back by where it starts.
layout(constant_id = 7) const bool IN_QUADS = false;  // every part starts with a thread's first element

#define COUNT own(0u)

uvec4 addresses(uint access, uvec4 place) { return access_start(access) + offsets_in(0u, access, place); }

// `span` is where the part starts along the axis, and its length.
#define TAKE(name, access, span)                                                                            \
    if (IN_QUADS) {                                                                                         \
        if (along.x - span.x < span.y) quad = read4_##name(addresses(access, place), mode(access));         \
    } else {                                                                                                \
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++)                                                  \
            if (along[lane] - span.x < span.y) set_lane(quad, lane, read_##name(addresses(access, place)[lane])); \
    }

void main() {
    uint first = 4u * (group_number() * THREADS + gl_LocalInvocationID.x);
    if (is_spare_group() || first >= COUNT) return;
    uvec4 place = min(first + LANES, COUNT - 1u), along = addresses(0u, place);
    $quad quad = ZERO_$quad;
$parts
    write4_$output(place, FLAT, quad, 4u);
}

// A convolution's images as a matrix that is never stored: a row for each (channel, tap), and a column for each (image,
// output position). An element's address and place in the image are its row's plus its column's.
// Pairs are (down, along). Places before the image wrap around, so one comparison finds both edges.
#define IMAGE $image
#define TAPS $taps
#define SIZE $size
#define STRIDES $strides
#define DILATIONS $dilations
#define SPACINGS $spacings
#define PADDING_STEPS $padding_steps  // padding = PADDING_STEPS * SPACINGS - PADDING_REST
#define PADDING_REST $padding_rest
#define PIXEL_STEPS $pixel_steps
#define OUTER_STEPS $outer_steps  // from one image to the next, and from one channel
const uint TERMS_AHEAD = ${terms_ahead}u;

// Parts are (address, place, phase). Between spaced elements a tap misses, and then the phases differ.
uvec4 part(uint address, uvec2 place, uvec2 phase) {
    return uvec4(address + place.x * PIXEL_STEPS.x + place.y * PIXEL_STEPS.y, place, phase.x * SPACINGS.y + phase.y);
}

uvec4 column_part(uint start, uint column) {
    uint line = column / SIZE.y, image = line / SIZE.x;
    uvec2 at = uvec2(line - image * SIZE.x, column - line * SIZE.y) * STRIDES + PADDING_REST;
    uvec2 place = (at + SPACINGS - 1u) / SPACINGS;
    return part(start + image * OUTER_STEPS.x, place - PADDING_STEPS, place * SPACINGS - at);
}

// The divisions for a row are done once, for the whole workgroup.
shared uvec4 term_parts[TERMS_AHEAD];

void list_terms(uint first, uint count) {
    [[dont_unroll]] for (uint index = gl_LocalInvocationID.x; index < TERMS_AHEAD; index += THREADS) {
        uint term = first + index, line = term / TAPS.y, channel = line / TAPS.x;
        uvec2 at = uvec2(line - channel * TAPS.x, term - line * TAPS.y) * DILATIONS, place = at / SPACINGS;
        term_parts[index] = term < count ? part(channel * OUTER_STEPS.y, place, at - place * SPACINGS) : uvec4(~0u);
    }
    barrier();
}

bool hits(uvec4 column, uvec4 term) { return all(lessThan(column.yz + term.yz, IMAGE)) && column.w == term.w; }

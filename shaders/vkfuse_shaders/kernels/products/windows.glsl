// A convolution's images as a matrix that is never stored: a window for each (image, output position), with a term for
// each (channel, tap), or each (tap, channel). An element's address and place in the image are its window's plus its term's.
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
#define INNER_CHANNELS $inner_channels  // all of them if they run faster than the taps, and otherwise one
const uint TERMS_AHEAD = ${terms_ahead}u;

// Parts are (address, place, phase). Between spaced elements a tap misses, and then the phases differ.
uvec4 part(uint address, uvec2 place, uvec2 phase) {
    return uvec4(address + place.x * PIXEL_STEPS.x + place.y * PIXEL_STEPS.y, place, phase.x * SPACINGS.y + phase.y);
}

uvec4 window_part(uint start, uint window) {
    uint line = window / SIZE.y, image = line / SIZE.x;
    uvec2 at = uvec2(line - image * SIZE.x, window - line * SIZE.y) * STRIDES + PADDING_REST;
    uvec2 place = (at + SPACINGS - 1u) / SPACINGS;
    return part(start + image * OUTER_STEPS.x, place - PADDING_STEPS, place * SPACINGS - at);
}

// The divisions for a term are done once, for the whole workgroup.
shared uvec4 term_parts[TERMS_AHEAD];

void list_terms(uint first, uint count) {
    [[dont_unroll]] for (uint index = gl_LocalInvocationID.x; index < TERMS_AHEAD; index += THREADS) {
        uint term = first + index, tap = term / INNER_CHANNELS, line = tap / TAPS.y, outer = line / TAPS.x;
        uvec2 at = uvec2(line - outer * TAPS.x, tap - line * TAPS.y) * DILATIONS, place = at / SPACINGS;
        uint channel = outer + term - tap * INNER_CHANNELS;
        term_parts[index] = term < count ? part(channel * OUTER_STEPS.y, place, at - place * SPACINGS) : uvec4(~0u);
    }
    barrier();
}

bool hits(uvec4 window, uvec4 term) { return all(lessThan(window.yz + term.yz, IMAGE)) && window.w == term.w; }

// out[plane, y, x] = epilogue(sum over taps of filter[plane, tap] * image[plane, (y, x) * stride + tap * dilation - padding])
//
// A thread takes a patch of ROWS by COLUMNS outputs. It reads each pixel under the patch once, a line at a time, and
// adds it to every sum that has a tap there. All those loops unroll, so sums, weights and the line are registers.
// Planes walk space 0, and the positions within one space 1.
layout(constant_id = 7) const uint ROWS = 1u;
layout(constant_id = 8) const uint COLUMNS = 4u;
layout(constant_id = 9) const uint TAPS_DOWN = 1u;
layout(constant_id = 10) const uint STRIDE_DOWN = 1u;
layout(constant_id = 11) const uint DILATION_DOWN = 1u;
layout(constant_id = 12) const uint TAPS_ALONG = 1u;
layout(constant_id = 13) const uint STRIDE_ALONG = 1u;
layout(constant_id = 14) const uint DILATION_ALONG = 1u;
layout(constant_id = 15) const bool IN_QUADS = false;  // lines are read in aligned fours
layout(constant_id = 16) const uint LEAD = 0u;         // the pixels that are then read before the first one needed
layout(constant_id = 17) const bool SIDE_BY_SIDE = true;
#define STEP_ALONG (SIDE_BY_SIDE ? 1u : PIXEL_STEPS.y)

const uint LINES = (ROWS - 1u) * STRIDE_DOWN + (TAPS_DOWN - 1u) * DILATION_DOWN + 1u;
const uint LINE_QUADS = (LEAD + (COLUMNS - 1u) * STRIDE_ALONG + (TAPS_ALONG - 1u) * DILATION_ALONG) / 4u + 1u;

// Pairs are (down, along). Places before the image wrap around, so one comparison finds both edges.
#define PLANES own(0u)
#define IMAGE $image
#define SIZE $size
#define PATCHES $patches
#define PADDING $padding
#define PIXEL_STEPS $pixel_steps
#define TAP_STEP own(1u)

// The first two accesses, which have strides in space 0 only.
const uint FILTERS = 0u, IMAGES = 1u;
#define start_of(access, plane) (access_start(access) + offset_in(0u, access, plane))

struct Place { uint plane; uvec4 positions; };

uvec4 addresses(uint access, Place place) {
    return start_of(access, place.plane) + offsets_in(1u, access, place.positions);
}

$epilogue

$real as_real(uvec2 bits) { return $as_real; }

$real4 pixels_at(uint line_start, bool is_inside, uint column) {
    $real4 pixels = $real4(0.0);
    if (IN_QUADS) {
        Quad quad = Quad(uvec4(0u), uvec4(0u));
        if (is_inside && column < IMAGE.y) quad = read4_$images(uvec4(line_start + column), VECTOR);
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) pixels[lane] = as_real(lane_of(quad, lane));
        return pixels;
    }
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
        uvec2 bits = uvec2(0u);
        if (is_inside && column + lane < IMAGE.y) bits = read_$images(line_start + (column + lane) * STEP_ALONG);
        pixels[lane] = as_real(bits);
    }
    return pixels;
}

void main() {
    uint thread = group_number() * THREADS + gl_LocalInvocationID.x, band = thread / PATCHES.y, plane = band / PATCHES.x;
    if (is_spare_group() || plane >= PLANES) return;
    uvec2 corner = uvec2(band - plane * PATCHES.x, thread - band * PATCHES.y) * uvec2(ROWS, COLUMNS);
    uvec2 origin = corner * uvec2(STRIDE_DOWN, STRIDE_ALONG) - PADDING - uvec2(0u, LEAD);
    uint filter_start = start_of(FILTERS, plane), image_start = start_of(IMAGES, plane);

    $real weights[TAPS_DOWN * TAPS_ALONG], sums[ROWS * COLUMNS];
    [[unroll]] for (uint tap = 0u; tap < TAPS_DOWN * TAPS_ALONG; tap++)
        weights[tap] = as_real(read_$filters(filter_start + tap * TAP_STEP));
    [[unroll]] for (uint n = 0u; n < ROWS * COLUMNS; n++) sums[n] = 0.0;
    [[unroll]] for (uint line = 0u; line < LINES; line++) {
        uint y = origin.x + line;
        $real4 pixels[LINE_QUADS];
        [[unroll]] for (uint quad = 0u; quad < LINE_QUADS; quad++)
            pixels[quad] = pixels_at(image_start + y * PIXEL_STEPS.x, y < IMAGE.x, origin.y + 4u * quad);
        [[unroll]] for (uint row = 0u; row < ROWS; row++) {
            uint below = line - row * STRIDE_DOWN, down = below / DILATION_DOWN;
            if (below % DILATION_DOWN == 0u && down < TAPS_DOWN) {
                [[unroll]] for (uint along = 0u; along < TAPS_ALONG; along++) {
                    [[unroll]] for (uint column = 0u; column < COLUMNS; column++) {
                        uint at = LEAD + column * STRIDE_ALONG + along * DILATION_ALONG, n = row * COLUMNS + column;
                        sums[n] = add_$f(multiply_$f(weights[down * TAPS_ALONG + along], pixels[at / 4u][at % 4u]), sums[n]);
                    }
                }
            }
        }
    }
    // A narrow patch divides the width, so the lanes that lie inside always come first.
    [[unroll]] for (uint n = 0u; n < ROWS * COLUMNS; n += 4u) {
        uvec4 down = corner.x + (n + LANES) / COLUMNS, along = corner.y + (n + LANES) % COLUMNS;
        if (down.x < SIZE.x && along.x < SIZE.y) {
            Place place = Place(plane, min(down, SIZE.x - 1u) * SIZE.y + min(along, SIZE.y - 1u));
            Quad found[1] = Quad[1](quad_$f($real4(sums[n], sums[n + 1u], sums[n + 2u], sums[n + 3u])));
            uint count = COLUMNS < 4u ? (SIZE.x - down.x) * COLUMNS : SIZE.y - along.x;
            epilogue_store(place, epilogue_evaluate(epilogue_fetch(place), found), count);
        }
    }
}

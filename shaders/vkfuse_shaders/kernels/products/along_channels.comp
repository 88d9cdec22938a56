// out[image, y, x, filter] = epilogue(sum over channels and taps of weight * pixel), where groups have few filters.
//
// A thread takes four neighbouring filters, of one group or of several, at a patch of ROWS by COLUMNS outputs. Taps come
// in blocks whose loops unroll, and each pixel under a block is read once. Pixels walk space 0, and filters space 1.
layout(constant_id = 7) const uint ROWS = 1u;
layout(constant_id = 8) const uint BLOCK_DOWN = 1u;
layout(constant_id = 9) const uint STRIDE_DOWN = 1u;
layout(constant_id = 10) const uint DILATION_DOWN = 1u;
layout(constant_id = 11) const uint COLUMNS = 1u;
layout(constant_id = 12) const uint BLOCK_ALONG = 1u;
layout(constant_id = 13) const uint STRIDE_ALONG = 1u;
layout(constant_id = 14) const uint DILATION_ALONG = 1u;
layout(constant_id = 15) const bool IS_SPACED = false;
layout(constant_id = 16) const bool HAS_ONE_BLOCK = false;

const uint LINES = (ROWS - 1u) * STRIDE_DOWN + (BLOCK_DOWN - 1u) * DILATION_DOWN + 1u;
const uint SPAN = (COLUMNS - 1u) * STRIDE_ALONG + (BLOCK_ALONG - 1u) * DILATION_ALONG + 1u;
const uint BLOCKS_PER_FOLD = ${fold}u / (BLOCK_DOWN * BLOCK_ALONG);

#define IMAGE_COUNT own(0u)
#define FILTER_COUNT own(1u)
#define BLOCKS (HAS_ONE_BLOCK ? 1u : own(2u))
#define IMAGE_STEP own(3u)
#define CHANNEL_STEP own(4u)
// Pairs are (down, along). Places before the image wrap around, so one comparison finds both edges.
#define EXTENT $extent
#define SIZE $size
#define PATCHES $patches
#define TAPS $taps
#define STRIDES $strides
#define DILATIONS $dilations
#define SPACINGS $spacings
#define PADDING $padding
#define PIXEL_STEPS $pixel_steps

// The first two accesses, which have strides in space 1 only.
const uint FILTERS = 0u, IMAGES = 1u;

struct Place { uint pixel; uvec4 filters; };

uvec4 addresses(uint access, Place place) {
    return access_start(access) + offset_in(0u, access, place.pixel) + offsets_in(1u, access, place.filters);
}

$epilogue

$real4 as_reals(Quad quad) {
    $real4 values;
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
        uvec2 bits = lane_of(quad, lane);
        values[lane] = $as_real;
    }
    return values;
}

$real4 pixels_at(uvec4 start, uvec2 spaced) {
    uvec2 place = IS_SPACED ? spaced / SPACINGS : spaced;
    bool is_pixel = all(lessThan(spaced, EXTENT)) && (!IS_SPACED || place * SPACINGS == spaced);
    uint offset = is_pixel ? place.x * PIXEL_STEPS.x + place.y * PIXEL_STEPS.y : 0u;
    return mix($real4(0.0), as_reals(read4_$images(start + offset, mode(IMAGES))), bvec4(is_pixel));
}

$real4 sums[ROWS * COLUMNS];

void add_block(uvec4 first_weights, uvec4 start, uvec2 origin) {
    $real4 weights[BLOCK_DOWN * BLOCK_ALONG];
    [[unroll]] for (uint tap = 0u; tap < BLOCK_DOWN * BLOCK_ALONG; tap++)
        weights[tap] = as_reals(read4_$filters(first_weights + tap * FILTER_COUNT, mode(FILTERS)));
    [[unroll]] for (uint line = 0u; line < LINES; line++) {
        $real4 pixels[SPAN];
        [[unroll]] for (uint at = 0u; at < SPAN; at++) pixels[at] = pixels_at(start, origin + uvec2(line, at));
        [[unroll]] for (uint row = 0u; row < ROWS; row++) {
            uint below = line - row * STRIDE_DOWN, down = below / DILATION_DOWN;
            if (below % DILATION_DOWN == 0u && down < BLOCK_DOWN) {
                [[unroll]] for (uint index = 0u; index < BLOCK_ALONG * COLUMNS; index++) {
                    uint along = index / COLUMNS, column = index % COLUMNS, n = row * COLUMNS + column;
                    $real4 weight = weights[down * BLOCK_ALONG + along];
                    $real4 pixel = pixels[column * STRIDE_ALONG + along * DILATION_ALONG];
                    [[unroll]] for (uint lane = 0u; lane < 4u; lane++)
                        sums[n][lane] = add_$f(multiply_$f(weight[lane], pixel[lane]), sums[n][lane]);
                }
            }
        }
    }
}

void main() {
    uint thread = group_number() * THREADS + gl_LocalInvocationID.x, quads = (FILTER_COUNT + 3u) / 4u;
    uint own_patch = thread / quads, band = own_patch / PATCHES.y, image = band / PATCHES.x;
    if (is_spare_group() || image >= IMAGE_COUNT) return;
    uint first_filter = 4u * (thread - own_patch * quads);
    uvec4 filters = lanes_from(first_filter, 1u, FILTER_COUNT);
    uvec2 corner = uvec2(band - image * PATCHES.x, own_patch - band * PATCHES.y) * uvec2(ROWS, COLUMNS);
    uvec4 weights = addresses(FILTERS, Place(0u, filters));
    uvec4 start = addresses(IMAGES, Place(0u, filters)) + image * IMAGE_STEP;

    $real4 totals[ROWS * COLUMNS];
    [[unroll]] for (uint n = 0u; n < ROWS * COLUMNS; n++) totals[n] = $real4(0.0);
    uvec2 tap = uvec2(0u);
    [[dont_unroll]] for (uint first = 0u; first < BLOCKS; first += BLOCKS_PER_FOLD) {
        [[unroll]] for (uint n = 0u; n < ROWS * COLUMNS; n++) sums[n] = $real4(0.0);
        [[dont_unroll]] for (uint block = first; block < min(BLOCKS, first + BLOCKS_PER_FOLD); block++) {
            add_block(weights, start, corner * STRIDES + tap * DILATIONS - PADDING);
            weights += BLOCK_DOWN * BLOCK_ALONG * FILTER_COUNT;
            tap.y += BLOCK_ALONG;
            if (tap.y == TAPS.y) tap = uvec2(tap.x + BLOCK_DOWN, 0u);
            if (tap.x == TAPS.x) tap.x = 0u, start += CHANNEL_STEP;
        }
        [[unroll]] for (uint n = 0u; n < 4u * ROWS * COLUMNS; n++)
            totals[n / 4u][n % 4u] = add_$f(totals[n / 4u][n % 4u], sums[n / 4u][n % 4u]);
    }
    [[unroll]] for (uint n = 0u; n < ROWS * COLUMNS; n++) {
        uvec2 at = corner + uvec2(n / COLUMNS, n % COLUMNS);
        if (all(lessThan(at, SIZE))) {
            Place place = Place((image * SIZE.x + at.x) * SIZE.y + at.y, filters);
            Quad found[1] = Quad[1](quad_$f(HAS_ONE_BLOCK ? sums[n] : totals[n]));
            epilogue_store(place, epilogue_evaluate(epilogue_fetch(place), found), FILTER_COUNT - first_filter);
        }
    }
}

// Stores one operand of a product as the float16 that packed.comp's threads load.
//
// A line is a row of a or a column of b. Its terms are cut into blocks, and SHARERS threads take 16 bytes of a block each:
// eight terms, or with HALVES four terms, first their high halves and then their low ones. In a packed matrix, all the
// lines' first blocks come first. Each chunk of k is a matrix of its own, and zeros fill its last block.
// IN_MATRICES, two lines half a matrix apart share their blocks, so that each thread's 16 bytes are its part of one matrix.
//
// A convolution's filters have a block for each tap of each block of channels. With IMAGES, the lines are the pixels of
// padded images, and the terms their channels.
layout(constant_id = 7) const uint SHARERS = 4u;
layout(constant_id = 8) const uint LINES = 8u;  // of a workgroup
layout(constant_id = 9) const uint AT_ONCE = 1u;   // blocks that a thread loads at once

#define COUNT own(0u)
#define PITCH own(1u)  // the lines that there is room for
#define K own(2u)
#define CHUNK own(3u)
#define BLOCKS own(4u)
#define STACK own(5u)
#define FIRST own(6u)
#define TAPS own(7u)
#define STEPS $steps  // from one line to the next, and from one term
$defines

#ifdef HALVES
const uint QUADS = 1u;
#else
const uint QUADS = 2u;
#endif
const uint BLOCK = 4u * QUADS * SHARERS, ABREAST = THREADS / (SHARERS * LINES);

uint start, first_term, end, part;
Quad held[AT_ONCE * QUADS];
#ifdef COVARIANCE
float centre, centre_error, shrink;
#endif

uvec4 terms_of(uint block, uint quad) {
    uint within = 4u * (QUADS * part + quad);
#ifdef FILTERS
    return first_term + (block / TAPS * BLOCK + within + LANES) * TAPS + block % TAPS;
#else
    return first_term + block * BLOCK + within + LANES;
#endif
}

void fetch(uint first_block) {
    [[unroll]] for (uint index = 0u; index < AT_ONCE * QUADS; index++) {
        uvec4 terms = terms_of(first_block + index / QUADS * ABREAST, index % QUADS);
        held[index] = READ(start + mix(uvec4(0u), terms, lessThan(terms, uvec4(end))) * STEPS.y, mode(0u));
    }
    [[unroll]] for (uint index = 0u; index < AT_ONCE * QUADS; index++) {
        uvec4 terms = terms_of(first_block + index / QUADS * ABREAST, index % QUADS), bits = held[index].low;
#ifdef SCALED
        precise vec4 values;
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) values[lane] = $as_float;
#ifdef COVARIANCE
        values = fma(values - centre, vec4(shrink), vec4(-centre_error));
#endif
        bits = floatBitsToUint(values);
#endif
        held[index].low = mix(uvec4(0u), bits, lessThan(terms, uvec4(end)));
    }
}

uvec2 encoded(vec4 values) { return uvec2(packFloat2x16(f16vec2(values.xy)), packFloat2x16(f16vec2(values.zw))); }

uvec4 words_of(uint index, float scale) {
#ifdef HALVES
    precise vec4 values = uintBitsToFloat(held[index].low) * scale;
    // Compilers drop a conversion there and back, unless the bits are hidden in between.
    uvec2 high = encoded(values) ^ HIDDEN_ZERO;
    precise vec4 low = (values - vec4(unpackFloat2x16(high.x), unpackFloat2x16(high.y))) * 2048.0;
    return uvec4(high, encoded(low));
#else
    uvec4 first = held[2u * index].low, second = held[2u * index + 1u].low;
#ifdef SCALED
    return uvec4(encoded(uintBitsToFloat(first) * scale), encoded(uintBitsToFloat(second) * scale));
#else
    return uvec4(first.xz, second.xz) | uvec4(first.yw, second.yw) << 16;
#endif
#endif
}

#ifdef FINDS_SCALES
// The bits of each line's largest size, and those of its least that is not zero, less one.
shared uint largests[LINES], leasts[LINES];

// It puts the largest between 2^14 and 2^15. Within 2^40 of 1, two scales and a sum multiply without overflow or underflow.
// Any element may meet a far larger one in the other operand, so each must keep its bits: down to 2^-15, the halves hold 21.
float scale_for(uint largest, uint least) {
    uint exponent = largest >> 23;
    bool fits = exponent >= 127u - 40u && exponent < 127u + 40u;
#ifndef COVARIANCE  // where what the smallest elements lose is below 2^-50 of a correlation each
    fits = fits && ((least + 1u) >> 23) + 29u >= exponent;
#endif
    return largest == 0u ? 1.0 : fits ? uintBitsToFloat((254u + 14u - exponent) << 23) : 0.0;
}
#endif

void main() {
    if (is_spare_group()) return;
    uint thread = gl_LocalInvocationID.x, groups = (PITCH - 1u) / LINES + 1u, matrix = group_number() / groups;
    uint own_line = thread / SHARERS % LINES, line = (group_number() - matrix * groups) * LINES + own_line;
#ifdef IN_MATRICES
    const uint SIDE = 4u * SHARERS;
    line = line / SIDE * SIDE + line % SIDE / 2u + line % 2u * SIDE / 2u;
#endif
    uint chunk = (FIRST + matrix) / STACK, stack = FIRST + matrix - chunk * STACK, outer = min(line, COUNT - 1u);
    part = thread % SHARERS;
    first_term = chunk * CHUNK;
    end = min(K, first_term + CHUNK);
    start = access_start(0u) + offset_in(0u, 0u, stack);
#ifdef IMAGES
    // Pairs are (down, along). Places before the image wrap around, so one comparison finds both edges.
    uint row = outer / PADDED.y;
    uvec2 spaced = uvec2(row % PADDED.x, outer - row * PADDED.y) * SAMPLES - PADDING, place = spaced / SPACINGS;
    bool is_pixel = all(lessThan(spaced, EXTENT)) && place * SPACINGS == spaced;
    outer = row / PADDED.x;
    if (is_pixel) start += place.x * PIXEL_STEPS.x + place.y * PIXEL_STEPS.y; else end = 0u;
#endif
    start += outer * STEPS.x;
#ifdef COVARIANCE
    shrink = uintBitsToFloat(READ_SHRINK(0u).x);
    centre = uintBitsToFloat(READ_CENTRE(outer).x);
    centre_error = shrink * uintBitsToFloat(READ_CENTRE_ERROR(outer).x);
#endif

    // The last blocks are loaded first, so that the first are still held when the scale is known.
    uint own_block = thread / (SHARERS * LINES), rounds = (BLOCKS - 1u) / (AT_ONCE * ABREAST) + 1u;
    float scale = 1.0;
#ifdef FINDS_SCALES
    if (thread < LINES) largests[thread] = 0u, leasts[thread] = ~0u;
    uint largest = 0u, least = ~0u;
    [[dont_unroll]] for (uint round = rounds; round-- > 0u;) {
        fetch(round * AT_ONCE * ABREAST + own_block);
        [[unroll]] for (uint index = 0u; index < 4u * AT_ONCE * QUADS; index++) {
            uint size = held[index / 4u].low[index % 4u] & 0x7fffffffu;
            largest = max(largest, size);
            least = min(least, size - 1u);
        }
    }
    barrier();
    atomicMax(largests[own_line], largest);
    atomicMin(leasts[own_line], least);
    barrier();
    scale = scale_for(largests[own_line], leasts[own_line]);
#else
    fetch(own_block);
#ifdef SCALED
    scale = uintBitsToFloat(READ_IMAGE_SCALE(outer * STACK + stack).x);
#endif
#endif
    bool has_room = line < PITCH;
#ifdef SCALED
    if (has_room && own_block == 0u && part == 0u) WRITE_SCALE(matrix * PITCH + line, uvec2(floatBitsToUint(scale), 0u));
#endif

    uint at = array_start(PACKED_BINDING) / 16u + (matrix * BLOCKS * PITCH + line) * SHARERS + part;
    [[dont_unroll]] for (uint round = 0u; round < rounds; round++) {
        uint first = round * AT_ONCE * ABREAST + own_block;
        if (round > 0u) fetch(first);
        [[unroll]] for (uint index = 0u; index < AT_ONCE; index++) {
            uint block = first + index * ABREAST;
            uvec4 words = words_of(index, scale);
#ifdef IN_MATRICES
            uvec2 others = subgroupShuffleXor(own_line % 2u == 0u ? words.zw : words.xy, SHARERS);
            words = (own_line % 2u == 0u ? uvec4(words.xy, others) : uvec4(others, words.zw)).xzyw;
#endif
            if (has_room && block < BLOCKS) PACKED[at + block * PITCH * SHARERS] = words;
        }
    }
}

// Runs of ${name}_LENGTH elements of an operand, held in registers as they lie in memory. Each is $width bytes wide.
const uint ${name}_WORDS = ${name}_LENGTH * ${width}u / 4u;
const uint ${name}_COUNT = ${name}_RUNS * ${name}_WORDS;
uint ${name}_coming[${name}_COUNT], ${name}_words[${name}_COUNT];

// Only the first `count` elements are there to be read. The others get any bits.
void ${name}_read(uint run, uint address, uint step, uint count) {
    uint into = run * ${name}_WORDS, at = first_in_$n + address, last = count - 1u;
    if (${name}_WAY == ALIGNED && ${name}_WORDS >= 4u) {
        [[unroll]] for (uint piece = 0u; piece < ${name}_WORDS / 4u; piece++) {
            uvec4 words = quad_in_$n(at / (16u / ${width}u) + min(piece, last / (16u / ${width}u)));
            [[unroll]] for (uint word = 0u; word < 4u; word++) ${name}_coming[into + 4u * piece + word] = words[word];
        }
    } else if (${name}_WAY == ALIGNED) {
        uvec2 words = ${name}_WORDS == 2u ? pair_in_$n(at / ${name}_LENGTH) : uvec2(word_in_$n(at / ${name}_LENGTH));
        [[unroll]] for (uint word = 0u; word < ${name}_WORDS; word++) ${name}_coming[into + word] = words[word % 2u];
    } else if (${name}_WAY == ADJACENT && ${name}_LENGTH >= ($width == 8 ? 4u : 8u) && ${name}_WORDS >= 4u) {
        // Whole quads around the run, which then move down by two words, by one, and by bytes.
        uint first = at / (16u / ${width}u), end = (at + last) / (16u / ${width}u), skipped = at * ${width}u % 16u;
        uint around[${name}_WORDS + 4u];
        [[unroll]] for (uint piece = 0u; piece <= ${name}_WORDS / 4u; piece++) {
            uvec4 words = quad_in_$n(min(first + piece, end));
            [[unroll]] for (uint word = 0u; word < 4u; word++) around[4u * piece + word] = words[word];
        }
        [[unroll]] for (uint word = 0u; word < ${name}_WORDS + 2u; word++)
            around[word] = mix(around[word], around[word + 2u], skipped >= 8u);
        [[unroll]] for (uint word = 0u; $width < 8 && word < ${name}_WORDS + 1u; word++)
            around[word] = mix(around[word], around[word + 1u], skipped % 8u >= 4u);
        [[unroll]] for (uint word = 0u; word < ${name}_WORDS; word++)
            ${name}_coming[into + word] = $width < 4 ? bytes_from(around[word], around[word + 1u], skipped % 4u) : around[word];
#if $width < 4
    } else if (${name}_WAY == ADJACENT) {
        uint first = at / (4u / ${width}u), end = (at + last) / (4u / ${width}u);
        uint low = word_in_$n(first);
        [[unroll]] for (uint word = 0u; word < ${name}_WORDS; word++) {
            uint high = word_in_$n(min(first + word + 1u, end));
            ${name}_coming[into + word] = bytes_from(low, high, at * ${width}u % 4u);
            low = high;
        }
#endif
    } else {
        [[unroll]] for (uint index = 0u; index < ${name}_LENGTH; index++) {
            uvec2 bits = read_$n(address + min(index, last) * (${name}_WAY == ADJACENT ? 1u : step));
            uint word = into + index * ${width}u / 4u, shift = index * ${width}u % 4u * 8u;
            ${name}_coming[word] = shift == 0u ? bits.x : ${name}_coming[word] | bits.x << shift;
#if $width == 8
            ${name}_coming[word + 1u] = bits.y;
#endif
        }
    }
}

void ${name}_arrive() {
    [[unroll]] for (uint word = 0u; word < ${name}_COUNT; word++) ${name}_words[word] = ${name}_coming[word];
}

uint ${name}_word(uint run, uint index) { return ${name}_words[run * ${name}_WORDS + index * ${width}u / 4u]; }

uvec2 ${name}_bits(uint run, uint index) {
#if $width == 8
    return uvec2(${name}_word(run, index), ${name}_words[run * ${name}_WORDS + 2u * index + 1u]);
#else
    return uvec2(bitfieldExtract(${name}_word(run, index), int(index * ${width}u % 4u) * 8, 8 * $width), 0u);
#endif
}

sum_t ${name}_value(uint run, uint index) {
    uvec2 bits = ${name}_bits(run, index);
    return $value;
}

#ifdef HAS_FLOAT16
// The bits of two elements in the halves of a word. Above a byte stand any bits.
uint ${name}_two(uvec2 runs, uvec2 indices) {
    uvec2 words = uvec2(${name}_word(runs.x, indices.x), ${name}_word(runs.y, indices.y)), at = indices * ${width}u % 4u;
    bool is_one_word = runs.x == runs.y && indices.y * ${width}u == indices.x * ${width}u + 2u && at.x < 2u;
    uint odd = at.x & at.y & 1u;
    uvec2 halves = words >> (at - odd) * 8u;
    return (is_one_word ? words.x : halves.x & 0xffffu | halves.y << 16) >> odd * 8u;
}

// The same as float16.
uint ${name}_halves(uvec2 runs, uvec2 indices) {
    uint two = ${name}_two(runs, indices);
    return $width == 1 ? packFloat2x16(halves_from_bytes(two & 0xff00ffu, 0u, $bias)) : two;
}
#endif

// Four columns of the weights in a step: `weights_at` for a term or, IN_HALVES, `halves_at` for a pair of terms.
#ifdef DECODES
// They are an expression of w's elements. Its other values are computed apart, as seldom as they change: those of
// `blocks` for each step or only once, and those of `phases` once, with a lane for each field of an element.
struct Terms { uvec4 indices; };

uvec4 addresses(uint access, Terms terms) { return access_start(access) + offsets_in(1u, access, terms.indices); }

$blocks
$phases
$weights

blocks_loads coming_blocks[QUADS];
blocks_values of_blocks[QUADS];
phases_values of_phases;
// An element's field in each phase is (element & mask) >> shift.
uvec4 shifts, masks;

Quad of_phase(uint value, uint phase) {
    uvec2 bits = lane_of(of_phases.quads[value], phase);
    return Quad(bits.xxxx, bits.yyyy);
}

void find_phases() {
    Quad no_results[1];
    of_phases = phases_evaluate(phases_fetch(Terms(LANES % PHASES)), no_results);
    shifts = min($shifts & 0xffu, 8u);
    masks = $masks << shifts & 0xffu;
}

void read_blocks(Cell cell, uint k) {
    [[unroll]] for (uint quad = 0u; quad < QUADS; quad++)
        coming_blocks[quad] = blocks_fetch(Place(cell.stack, k, lanes_from(cell.column + 4u * quad, 1u, N)));
}

void find_blocks() {
    Quad no_results[1];
    [[unroll]] for (uint quad = 0u; quad < QUADS; quad++) of_blocks[quad] = blocks_evaluate(coming_blocks[quad], no_results);
}
#endif

#ifdef IN_HALVES
uvec4 halves_at(uvec2 terms, uint quad) {
    uvec4 pairs;
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
#ifdef DECODES
#define TWICE(values) unpackFloat2x16(values.low[lane]).xx
        uint phase = terms.x % PHASES, two = W_two(IN_W(terms, 4u * quad + lane));
        f16vec2 field = halves_from_bytes(two & masks[phase] * 0x10001u, shifts[phase], BIAS);
        precise f16vec2 weights = $in_halves;
        pairs[lane] = packFloat2x16(weights);
#else
        pairs[lane] = W_halves(IN_W(terms, 4u * quad + lane));
#endif
    }
    return pairs;
}
#else
sum4_t weights_at(uint term, uint quad) {
    uint index = term / PHASES, phase = term % PHASES;
    Quad field;
    sum4_t plain;
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
        uint run = ACROSS ? index : 4u * quad + lane, at = ACROSS ? 4u * quad + lane : index;
#if defined(FIELDS_AS_FLOATS)
        uint shift = BIAS == 0u ? at % 2u * 8u : 0u, bits = W_word(run, at) >> at % 4u * 8u - shift & masks[phase] << shift;
        set_lane(field, lane, uvec2(floatBitsToUint(float_from_byte(bits, shift + shifts[phase], BIAS)), 0u));
#elif defined(FIELDS)
        set_lane(field, lane, (W_bits(run, at) & masks[phase]) >> shifts[phase]);
#elif defined(DECODES)
        set_lane(field, lane, W_bits(run, at));
#else
        plain[lane] = W_value(run, at);
#endif
    }
#ifdef DECODES
    Quad results[] = Quad[]($results);
    weights_loads no_loads;
    return VALUES(weights_evaluate(no_loads, results).quads[0]);
#else
    return plain;
#endif
}
#endif

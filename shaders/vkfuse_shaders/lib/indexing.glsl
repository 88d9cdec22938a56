// A kernel's indices fall into up to three spaces, each a collapsed shape that is walked by one flat index. An access
// is an offset and a stride for every axis:  address = offset + sum over spaces of strides . unravel(index).
// Addresses count elements, and negative strides wrap around in unsigned arithmetic.
layout(constant_id = 2) const uint RANK_0 = 1u;
layout(constant_id = 3) const uint RANK_1 = 0u;
layout(constant_id = 4) const uint RANK_2 = 0u;
layout(constant_id = 5) const uint MODES_LOW = 0u;
layout(constant_id = 6) const uint MODES_HIGH = 0u;

const uint AXES = RANK_0 + RANK_1 + RANK_2;
const uint NUMBERS_AT = 2u + ${bindings}u;
const uint NUMBER_WORDS = ${number_words}u;
const uint OWN_AT = NUMBERS_AT + NUMBER_WORDS * ${numbers}u;
const uint AXES_AT = OWN_AT + ${own_words}u;
const uint ACCESSES_AT = AXES_AT + 3u * AXES;

#if $holds
// A driver may fetch a parameter anew in each round of a loop and in each branch. So a kernel with registers to spare
// reads all as it starts, and the compiler drops those that it does not use.
const uint PARAMETERS = ACCESSES_AT + ${held_accesses}u * (AXES + 1u);
uint held_parameters[PARAMETERS];

// With a hidden zero they are read again, so those that only follow a long loop take no registers during it.
bool hold_parameters(uint zero) {
    [[unroll]] for (uint index = 2u; index < PARAMETERS; index++) held_parameters[index] = parameter(index + zero);
    return true;
}

bool are_parameters_held = hold_parameters(0u);  // before main
uint held_parameter(uint index) { return held_parameters[index]; }
#undef parameter
#define parameter held_parameter
#endif

// How an access reaches a thread's four elements.
const uint GATHER = 0u;  // one by one
const uint VECTOR = 1u;  // side by side, in one aligned load
const uint SPLAT = 2u;   // all four are the same element
const uint FLAT = 3u;    // as VECTOR, and the flat index is the address

const uint ATOMIC_ADD = 0u, ATOMIC_MAX = 1u, ATOMIC_OR = 2u, ATOMIC_EXCHANGE = 3u, ATOMIC_IF_ZERO = 4u;

// The bits of four elements. Only 64-bit types use `high`.
struct Quad { uvec4 low; uvec4 high; };
const uvec4 LANES = uvec4(0u, 1u, 2u, 3u);

// By selection: an index that is not a constant would move the whole quad from registers to memory.
uvec2 lane_of(Quad quad, uint lane) {
    uvec4 pairs = mix(uvec4(quad.low.xy, quad.high.xy), uvec4(quad.low.zw, quad.high.zw), bvec4(lane >= 2u));
    return mix(pairs.xz, pairs.yw, bvec2(lane % 2u == 1u));
}

void set_lane(inout Quad quad, uint lane, uvec2 bits) {
    bvec4 is_meant = equal(LANES, uvec4(lane));
    quad = Quad(mix(quad.low, bits.xxxx, is_meant), mix(quad.high, bits.yyyy, is_meant));
}

// The bits of four elements of 16 bytes.
struct Wide { uvec4 x; uvec4 y; uvec4 z; uvec4 w; };

uvec4 lane_of(Wide wide, uint lane) {
    bvec4 is_odd = bvec4(lane % 2u == 1u);
    return mix(mix(wide.x, wide.y, is_odd), mix(wide.z, wide.w, is_odd), bvec4(lane >= 2u));
}

void set_lane(inout Wide wide, uint lane, uvec4 bits) {
    wide = Wide(mix(wide.x, bits, bvec4(lane == 0u)), mix(wide.y, bits, bvec4(lane == 1u)),
                mix(wide.z, bits, bvec4(lane == 2u)), mix(wide.w, bits, bvec4(lane == 3u)));
}

const Quad ZERO_Quad = Quad(uvec4(0u), uvec4(0u));
const Wide ZERO_Wide = Wide(uvec4(0u), uvec4(0u), uvec4(0u), uvec4(0u));

Quad hidden_quad(Quad quad) { return Quad(quad.low + HIDDEN_ZERO, quad.high + HIDDEN_ZERO); }

#define number_at(word) uvec2(parameter(NUMBERS_AT + (word)), parameter(NUMBERS_AT + (word) + 1u))
uvec2 number(uint index) { return number_at(NUMBER_WORDS * index); }
#define wide_number(index) uvec4(number(index), number_at(NUMBER_WORDS * index + 2u))
uint own(uint index) { return parameter(OWN_AT + index); }
uint mode(uint access) { return ((access < 16u ? MODES_LOW : MODES_HIGH) >> (2u * (access % 16u))) & 3u; }
uint access_start(uint access) { return parameter(ACCESSES_AT + access * (AXES + 1u)); }
uint stride(uint access, uint axis) { return parameter(ACCESSES_AT + access * (AXES + 1u) + 1u + axis); }

// index / length, by a multiplication that the host prepared: GPUs have no integer divider.
uint divide_by_axis(uint index, uint axis) {
    uint high, low;
    umulExtended(index, parameter(AXES_AT + 3u * axis + 1u), high, low);
    return (high + ((index - high) >> 1)) >> parameter(AXES_AT + 3u * axis + 2u);
}

uint offset_in(uint space, uint access, uint index) {
    uint first = space == 0u ? 0u : space == 1u ? RANK_0 : RANK_0 + RANK_1;
    uint rank = space == 0u ? RANK_0 : space == 1u ? RANK_1 : RANK_2;
    uint offset = 0u;
    [[unroll]] for (uint inner = 1u; inner < rank; inner++) {
        uint axis = first + rank - inner;
        uint outer = divide_by_axis(index, axis);
        offset += (index - outer * parameter(AXES_AT + 3u * axis)) * stride(access, axis);
        index = outer;
    }
    return offset + index * stride(access, first);
}

uvec4 offsets_in(uint space, uint access, uvec4 indices) {
    if (mode(access) == FLAT) return indices;
    uint first = offset_in(space, access, indices.x);
    if (mode(access) != GATHER) return uvec4(first);
    return uvec4(first, offset_in(space, access, indices.y), offset_in(space, access, indices.z),
                 offset_in(space, access, indices.w));
}

// The nearest address below `size` to an int32 or an int64.
uint clamped(int address, uint size) { return min(uint(max(address, 0)), size - 1u); }

uint clamped(uvec2 address, uint size) {
    return signbit_i64(address) ? 0u : address.y != 0u ? size - 1u : min(address.x, size - 1u);
}

// Four indices `gap` apart, held below `count` so that they can be read. Side by side, they stay aligned.
uvec4 lanes_from(uint first, uint gap, uint count) {
    uvec4 indices = min(first + gap * LANES, count - 1u);
    if (gap == 1u) indices.x = min(first, (count - 1u) & ~3u);
    return indices;
}

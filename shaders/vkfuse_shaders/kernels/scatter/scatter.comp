// out[address[i]] = value[i], or += value[i], for the address and the value that the body gives at each update i.
// Updates meet only through integer atomics whose order does not matter, so the result has the same bits every time
// and no thread waits for another. A dispatch is one of these phases.
const uint WRITE = 0u;           // addresses do not repeat
const uint CLAIM = 1u;           // some update of each address becomes its owner
const uint OUTBID = 2u;          // the last one does
const uint WRITE_OWNED = 3u;
const uint ADD_INTEGER = 4u;
// Floats are summed in a cell for each address: the largest exponent among its terms, then a fixed-point total of
// LIMBS words that is scaled by it. That keeps 39 bits or more below the last place of the largest term.
const uint CLEAR = 5u;
const uint MEASURE = 6u;
const uint ADD_FIXED = 7u;
const uint SETTLE = 8u;
const uint EMPTY_TABLE = 9u;
layout(constant_id = 7) const uint PHASE = WRITE;
// With fewer updates than elements, an address's cell is its owner's. Otherwise CLEAR and SETTLE walk the elements.
layout(constant_id = 8) const bool BY_OWNER = false;
// `owners` has a word for each element, or else it is a hash table whose entries are an address plus one and its owner.
layout(constant_id = 9) const bool IS_HASHED = false;
// Where many updates meet in few places, a workgroup sums its own in this many cells of shared memory first. The lowest
// addresses have those, and the others go straight to memory.
layout(constant_id = 10) const uint NEAR = 0u;
const uint ENTRIES_AN_UPDATE = ${entries_an_update}u;
const uint WIDTH = ${width}u;
const uint LIMBS = WIDTH == 8u ? 4u : 3u;

#define COUNT own(0u)
#define SIZE own(1u)
#define ROUNDS own(2u)  // of four updates for each thread
#define COPY_BITS own(3u)  // log2 of the near cells for each address, so that neighbouring threads seldom meet in one

// All cells' first words, then their second ones.
const uint NEAR_WORDS = PHASE == ADD_FIXED ? 1u + LIMBS : 1u;
shared uint near_cells[NEAR == 0u ? 1u : NEAR_WORDS * NEAR];

bool is_near(uint address) { return NEAR > 0u && address < NEAR >> COPY_BITS; }
uint near_cell(uint address) { return address << COPY_BITS | gl_LocalInvocationID.x & (1u << COPY_BITS) - 1u; }

uvec4 addresses(uint access, uvec4 place) { return access_start(access) + offsets_in(0u, access, place); }

$body

// The word of `owners` for an address. The phases that choose a first owner also enter the address in the table.
uint owner_at(uint address) {
    if (!IS_HASHED) return address;
    uint entries = ENTRIES_AN_UPDATE * COUNT, key = address + 1u, hash = (key ^ key >> 16) * 0x9e3779b1u, entry, low;
    umulExtended((hash ^ hash >> 15) * 0x9e3779b1u, entries, entry, low);
    for (;; entry = entry + 1u == entries ? 0u : entry + 1u) {
        bool enters = PHASE == CLAIM || PHASE == CLEAR;
        uint found = enters ? update_$owners(2u * entry, 0u, ATOMIC_IF_ZERO, key) : read_$owners(2u * entry).x;
        if (found == key || found == 0u) return 2u * entry + 1u;
    }
}

#if $sums_floats
const uint EXPONENT_END = WIDTH == 8u ? 0x7ffu : 0xffu;  // that of infinity and NaN
// A cell with that exponent holds these flags in place of a total.
const uint PLUS_INFINITY = 1u, MINUS_INFINITY = 2u;

// The exponent's field, with subnormals at 1, and the significand with its leading bit at 2^62.
uint taken_apart(uvec2 bits, out uvec2 significand) {
    uint field = (WIDTH == 8u ? bits.y >> 20 : bits.x >> 23) & EXPONENT_END;
    significand = WIDTH == 8u ? shift_left_u64(bits, 10u) : uvec2(0u, bits.x << 7);
    significand.y = (significand.y & 0x3fffffffu) | (field != 0u ? 0x40000000u : 0u);
    return max(field, 1u);
}

// `parts` are the last LIMBS of four words.
void add_limbs(uint cell, bool near, uvec4 parts, bool negative) {
    uint carry = 0u;
    [[unroll]] for (uint limb = 0u; limb < LIMBS; limb++) {
        uint amount = uaddCarry(parts[limb + 4u - LIMBS], carry, carry), added = negative ? 0u - amount : amount, old;
        if (amount == 0u) continue;
        if (near) old = atomicAdd(near_cells[(1u + limb) * NEAR + cell], added);
        else old = update_$cells(cell + 1u + limb, 0u, ATOMIC_ADD, added);
        carry = uint(negative ? old < amount : old + amount < old);
    }
}

void add_fixed(uint cell, bool near, uvec2 bits) {
    uvec2 significand;
    uint exponent = taken_apart(bits, significand), largest;
    if (near) largest = near_cells[cell]; else largest = read_$cells(cell).x;
    uint drop = largest - exponent;
    bool negative = (WIDTH == 8u ? bits.y : bits.x) >= F32_SIGN;
    if (largest == EXPONENT_END) {
        uint flags = negative ? MINUS_INFINITY : PLUS_INFINITY;
        if (significand != uvec2(0u, 0x40000000u)) flags = PLUS_INFINITY | MINUS_INFINITY;
        if (drop == 0u && near) atomicOr(near_cells[NEAR + cell], flags);
        if (drop == 0u && !near) update_$cells(cell + 1u, 0u, ATOMIC_OR, flags);
        return;
    }
    uint below = drop < 32u ? shift_left_u32(significand.x, 32u - drop) : shift_right_u64(significand, drop - 32u).x;
    add_limbs(cell, near, uvec4(below, shift_right_u64(significand, drop), 0u), negative);
}

void raise_exponent(uint cell, uint exponent) {
    if (read_$cells(cell).x < exponent) update_$cells(cell, 0u, ATOMIC_MAX, exponent);
}

void settle(uint cell, uint address) {
    uint largest = read_$cells(cell).x;
    if (largest == 0u) return;
    uint limbs[LIMBS];
    [[unroll]] for (uint limb = 0u; limb < LIMBS; limb++) limbs[limb] = read_$cells(cell + 1u + limb).x;
    uint flip = uint(int(limbs[LIMBS - 1u]) >> 31), carry = flip & 1u;
    // The largest term's leading bit is bit 30 of the last limb but one.
    precise $real total = 0.0, unit = WIDTH == 8u ? 1.0 / 1073741824.0 / F32_TWO_64 : 4.0 / F32_TWO_64;
    [[unroll]] for (uint limb = 0u; limb < LIMBS; limb++) {
        total += $real(uaddCarry(limbs[limb] ^ flip, carry, carry)) * unit;
        unit *= 4294967296.0;
    }
    uvec2 power = WIDTH == 8u ? uvec2(0u, largest << 20) : uvec2(largest << 23, 0u);
    total = multiply_$f(flip_sign_$f(total, flip), $power);
    if (largest == EXPONENT_END)
        total = limbs[0] == (PLUS_INFINITY | MINUS_INFINITY) ? nan_$f() : flip_sign_$f($power, limbs[0] << 30);
    uvec2 before = read_$out(address);
    total = add_$f(total, $before);
    write_$out(address, $total);
}

void sum(uint update, uint address, uvec2 bits) {
    uint owner = owner_at(address);
    uint number = !BY_OWNER ? address : PHASE == CLEAR ? update : read_$owners(owner).x, cell = (1u + LIMBS) * number;
    if (PHASE == CLEAR) {
        [[unroll]] for (uint word = 0u; word <= LIMBS; word++) write_$cells(cell + word, uvec2(0u));
        if (BY_OWNER) update_$owners(owner, 0u, ATOMIC_EXCHANGE, update);
    }
    if (PHASE == MEASURE) {
        uvec2 significand;
        uint exponent = taken_apart(bits, significand);
        if (!is_near(address)) raise_exponent(cell, exponent);
        else if (near_cells[near_cell(address)] < exponent) atomicMax(near_cells[near_cell(address)], exponent);
    }
    if (PHASE == ADD_FIXED) {
        if (is_near(address)) add_fixed(near_cell(address), true, bits); else add_fixed(cell, false, bits);
    }
    if (PHASE == SETTLE && (!BY_OWNER || number == update)) settle(cell, address);
}

uint first_word(uint address) { return PHASE == ADD_FIXED ? read_$cells((1u + LIMBS) * address).x : 0u; }

void hand_over(uint near, uint address) {
    uint cell = (1u + LIMBS) * address, exponent = near_cells[near];
    if (PHASE == MEASURE) raise_exponent(cell, exponent);
    if (PHASE != ADD_FIXED) return;
    uvec4 parts = uvec4(0u);
    [[unroll]] for (uint limb = 0u; limb < LIMBS; limb++) parts[limb + 4u - LIMBS] = near_cells[(1u + limb) * NEAR + near];
    if (exponent == EXPONENT_END) update_$cells(cell + 1u, 0u, ATOMIC_OR, parts[4u - LIMBS]);
    else add_limbs(cell, false, parts, false);
}
#elif !$has_owners
// A near cell holds only a low word.
void add_integer(uint address, bool near, uvec2 bits) {
    uint old;
    if (near) old = atomicAdd(near_cells[near_cell(address)], bits.x);
    else old = update_$out(address, 0u, ATOMIC_ADD, bits.x);
    uint high = bits.y + uint(old + bits.x < old);
    if (WIDTH == 8u && high != 0u) update_$out(address, 1u, ATOMIC_ADD, high);
}

uint first_word(uint address) { return 0u; }

void hand_over(uint near, uint address) { if (near_cells[near] != 0u) add_integer(address, false, uvec2(near_cells[near], 0u)); }
#endif

void scatter(uint update, uint address, uvec2 bits) {
#if $sums_floats
    sum(update, address, bits);
#elif $has_owners
    uint owner = owner_at(address);
    if (PHASE == CLAIM) update_$owners(owner, 0u, ATOMIC_EXCHANGE, update);
    if (PHASE == OUTBID && read_$owners(owner).x < update) update_$owners(owner, 0u, ATOMIC_MAX, update);
    if (PHASE == WRITE_OWNED && read_$owners(owner).x == update) write_$out(address, bits);
#else
    if (PHASE == WRITE) write_$out(address, bits);
    if (PHASE == ADD_INTEGER) add_integer(address, is_near(address), bits);
#endif
}

void take_four(uint first) {
    bool walks_elements = !BY_OWNER && (PHASE == CLEAR || PHASE == SETTLE);
    uint end = walks_elements ? SIZE : COUNT;
    if (first >= end) return;
    if (PHASE == EMPTY_TABLE) {
        for (uint entry = ENTRIES_AN_UPDATE * first; entry < ENTRIES_AN_UPDATE * min(first + 4u, end); entry++)
            write_$owners(2u * entry, uvec2(0u));
        return;
    }
    Quad no_results[1], places = Quad(first + LANES, uvec4(0u)), values = places;
    if (!walks_elements) {
        body_values found = body_evaluate(body_fetch(min(first + LANES, COUNT - 1u)), no_results);
        places = found.quads[0];
        values = found.quads[1];
        // A negative int32 lies outside even an array of more than 2^31 elements.
        if (!$has_long_addresses) places.high = places.low >> 31;
    }
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++)
        if (first + lane < end && places.high[lane] == 0u && places.low[lane] < SIZE)
            scatter(first + lane, places.low[lane], lane_of(values, lane));
}

void main() {
    if (is_spare_group()) return;
    uint thread = gl_LocalInvocationID.x;
    if (NEAR == 0u) take_four(4u * (group_number() * THREADS + thread));
#if !$has_owners
    if (NEAR == 0u) return;
    uint used = min(SIZE, NEAR >> COPY_BITS) << COPY_BITS;
    [[dont_unroll]] for (uint cell = thread; cell < used; cell += THREADS) {
        near_cells[cell] = first_word(cell >> COPY_BITS);
        [[unroll]] for (uint word = 1u; word < NEAR_WORDS; word++) near_cells[word * NEAR + cell] = 0u;
    }
    barrier();
    [[dont_unroll]] for (uint n = 0u; n < ROUNDS; n++) take_four(4u * ((group_number() * ROUNDS + n) * THREADS + thread));
    barrier();
    [[dont_unroll]] for (uint cell = thread; cell < used; cell += THREADS) hand_over(cell, cell >> COPY_BITS);
#endif
}

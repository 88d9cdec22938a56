// Moves each element of a tile to its place after this pass, which count_digits.comp and a scan have prepared.
//
// A team of 32 threads ranks a stretch of the tile, 32 neighbours at a time. The tile is then put in order in shared
// memory, a word of each element at a time, so that neighbouring threads write neighbouring elements.
const uint TEAM = 32u, TEAMS = DIGITS / TEAM;
const uint SIDE = 16u;  // the digits are summed as a square

#define KEEP own(5u)

// First each team's count of each digit and, from MEMBERS on, a bit for each member that has it now. Then the tile.
const uint MEMBERS = TEAMS * DIGITS;
shared uint cells[TILE];
// For each digit: its count, and then the way from its elements' places in the tile to those in the row.
shared uint of_digits[DIGITS];
shared uint of_sides[SIDE];

// How many of the team's earlier elements have the digit that `cell` counts.
uint rank_of(uint cell, uint member) {
    atomicOr(cells[MEMBERS + cell], 1u << member);
    barrier();
    uint peers = cells[MEMBERS + cell], rank = cells[cell] + bitCount(peers & (1u << member) - 1u);
    barrier();
    if (peers >> member == 1u) {
        cells[cell] = rank + 1u;
        cells[MEMBERS + cell] = 0u;
    }
    barrier();
    return rank;
}

// Turns the teams' counts of this thread's digit into their first places in the tile, and gives the first of those.
uint place_teams(uint digit) {
    uint counts[TEAMS], total = 0u, first = 0u;
    [[unroll]] for (uint team = 0u; team < TEAMS; team++) total += counts[team] = cells[team * DIGITS + digit];
    of_digits[digit] = total;
    barrier();
    [[unroll]] for (uint n = 0u; n < SIDE; n++) first += mix(0u, of_digits[digit / SIDE * SIDE + n], n < digit % SIDE);
    if (digit % SIDE == SIDE - 1u) of_sides[digit / SIDE] = first + total;
    barrier();
    [[unroll]] for (uint n = 0u; n < SIDE; n++) first += mix(0u, of_sides[n], n < digit / SIDE);
    uint place = first;
    [[unroll]] for (uint team = 0u; team < TEAMS; team++) {
        cells[team * DIGITS + digit] = place;
        place += counts[team];
    }
    return first;
}

#define PUT_IN_ORDER(word) \
    barrier(); \
    [[unroll]] for (uint n = 0u; n < SHARE; n++) cells[places[n]] = word; \
    barrier(); \
    [[unroll]] for (uint n = 0u; n < SHARE; n++) word = cells[n * THREADS + thread];

void main() {
    if (is_spare_group()) return;
    uint thread = gl_LocalInvocationID.x, member = thread % TEAM, own_cells = thread / TEAM * DIGITS;
    uint row = group_number() / TILES, tile = group_number() - row * TILES;
    uint start = tile * TILE + thread / TEAM * TEAM * SHARE + member;
    uvec2 bits[SHARE];
    uint places[SHARE], indices[SHARE];
    [[unroll]] for (uint n = 0u; n < SHARE; n++) bits[n] = element(row, start + n * TEAM);
    uint in_row = read_$ends((row * DIGITS + thread) * SPANS + (tile >> SPAN_BITS)).x;
    in_row -= read_$rests(group_number() * DIGITS + thread).x;
    [[unroll]] for (uint n = 0u; n < 2u * TEAMS; n++) cells[n * THREADS + thread] = 0u;
    barrier();

    // What lies past the end has the last digit, and so comes last in the tile too.
    [[unroll]] for (uint n = 0u; n < SHARE; n++) {
        uint cell = own_cells + mix(DIGITS - 1u, digit_of(bits[n]), start + n * TEAM < LENGTH);
        places[n] = cell << 16 | rank_of(cell, member);
    }
    uint in_tile = place_teams(thread);
    of_digits[thread] = in_row - in_tile;
    barrier();
    [[unroll]] for (uint n = 0u; n < SHARE; n++) places[n] = cells[places[n] >> 16] + (places[n] & 0xffffu);

    PUT_IN_ORDER(bits[n].x)
#if $width == 8
    PUT_IN_ORDER(bits[n].y)
#endif
#if $writes_indices
    [[unroll]] for (uint n = 0u; n < SHARE; n++) {
        uint index = min(start + n * TEAM, LENGTH - 1u);
        indices[n] = $reads_indices != 0 ? read_$earlier_indices(row * LENGTH + index).x : index;
    }
    PUT_IN_ORDER(indices[n])
#endif
    [[unroll]] for (uint n = 0u; n < SHARE; n++) places[n] = of_digits[digit_of(bits[n])] + n * THREADS + thread;
    [[unroll]] for (uint n = 0u; n < SHARE; n++) {
        if (n * THREADS + thread >= LENGTH - tile * TILE || places[n] >= KEEP) continue;
#if $writes_elements
        write_$later(row * KEEP + places[n], bits[n]);
#endif
#if $writes_indices
        write_$later_indices(row * KEEP + places[n], uvec2(indices[n], 0u));
#endif
    }
}

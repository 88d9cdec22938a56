// out[k, r] = body(inputs[k, r], reductions over r of earlier steps), where k walks space 0 and r space 1.
//
// A team of threads takes one row, in one pass for each level of reductions and one to store. A short row stays in
// registers, and a longer one is read again while it is still in the cache. Every pass evaluates the whole body, and
// the compiler drops the steps that it does not use.
layout(constant_id = 7) const bool ACROSS = false;  // neighbouring threads take neighbouring rows
layout(constant_id = 8) const bool SPACED = false;  // a thread's lanes are a team apart, not side by side
layout(constant_id = 9) const uint HELD = 0u;       // the quads that a thread holds, or 0
// With many rows, registers count for more than latency, so what only the last pass needs is loaded there.
layout(constant_id = 10) const bool LOADS_LATE = false;

#define ROWS own(0u)
#define TERMS_IN_ALL own(1u)
#define TEAM_BITS own(2u)

struct Place { uint row; uvec4 term; bool starts_row; };

uvec4 addresses(uint access, Place place) {
    return access_start(access) + offset_in(0u, access, place.row) + offsets_in(1u, access, place.term);
}

$body
$states

uint level_of(uint which) { return ((which < 8u ? ${levels}u : ${further_levels}u) >> (4u * (which % 8u))) & 15u; }

uint row, first_term, gap, advance;
Quad results[RESULTS];
body_loads held[HELD + 1u];

Place place_of(uint term) { return Place(row, lanes_from(term, gap, TERMS_IN_ALL), term == 0u); }

// Side by side, a quad lies inside or outside as a whole.
void take_in(inout States states, uint level, uint term, body_loads loads) {
    body_values values = body_evaluate(loads, results);
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
        States pushed = states;
        push(pushed, values, lane, term + lane * gap);
        bool is_inside = !SPACED || lane == 0u || term + lane * gap < TERMS_IN_ALL;
        EACH_STATE(if (level_of(which) == level && is_inside) states.of[which] = pushed.of[which];)
    }
}

void reduce(uint level, Team team, inout States states) {
    // Only the last quad can be missing, so the count of the terms before it is a constant.
    [[unroll]] for (uint quad = 0u; quad < HELD; quad++) {
        uint term = first_term + quad * advance;
        if (quad + 1u < HELD || term < TERMS_IN_ALL) take_in(states, level, term, held[quad]);
    }
    [[dont_unroll]] for (uint term = first_term; HELD == 0u && term < TERMS_IN_ALL; term += advance)
        take_in(states, level, term, body_fetch(place_of(term)));
    EACH_STATE(
        if (level_of(which) == level) states.of[which] = spread(join(which, sealed(which, states.of[which]), team), team);
    )
    conclude(states, results);
}

void store(uint term, body_loads loads) {
    uvec4 is_inside = uvec4(lessThan(term + gap * LANES, uvec4(TERMS_IN_ALL)));
    uint count = SPACED ? is_inside.x + is_inside.y + is_inside.z + is_inside.w : 4u;
    body_store(place_of(term), body_evaluate(loads, results), count);
}

void main() {
    if (is_spare_group()) return;
    Team team = team_of(TEAM_BITS, ACROSS);
    row = group_number() * (THREADS >> TEAM_BITS) + team.number;
    bool has_row = row < ROWS;
    row = min(row, ROWS - 1u);
    first_term = (SPACED ? 1u : 4u) * team.member;
    gap = SPACED ? team.size : 1u;
    advance = 4u * team.size;
    [[unroll]] for (uint quad = 0u; quad < HELD; quad++) held[quad] = body_fetch(place_of(first_term + quad * advance));

    States states = empty();
    conclude(states, results);
$passes
    if (!has_row) return;
    [[unroll]] for (uint quad = 0u; quad < HELD; quad++) {
        uint term = first_term + quad * advance;
        if (LOADS_LATE) held[quad] = body_fetch(place_of(term));
        if (quad + 1u < HELD || term < TERMS_IN_ALL) store(term, held[quad]);
    }
    [[dont_unroll]] for (uint term = first_term; HELD == 0u && term < TERMS_IN_ALL; term += advance)
        store(term, body_fetch(place_of(term)));
}

// out[k] = epilogue(reduce over r of body(inputs[k, r])), where k walks space 0 and r space 1.
//
// A workgroup takes a few outputs and one chunk of r. Its threads stand along whichever index is contiguous in memory,
// so loads coalesce on any axis, and a tree joins those that share an output. With more than one
// chunk, a stage leaves its states in scratch memory, and the next stage reduces those. The order is fixed, so the
// result has the same bits every time.
layout(constant_id = 7) const bool ACROSS = false;  // a thread's four lanes are four outputs, not four terms
layout(constant_id = 8) const bool SPACED = false;  // its lanes are a row of threads apart, not side by side
layout(constant_id = 9) const bool FIRST = true;
layout(constant_id = 10) const bool LAST = true;
layout(constant_id = 11) const uint IN_FLIGHT = 1u;
layout(constant_id = 12) const bool POOLED = false;  // its four terms go into one set of states, which spares registers

#define KEPT own(0u)
#define TERMS own(1u)
#define CHUNK own(2u)
#define CHUNKS own(3u)
#define TILES own(4u)
#define TEAM_BITS own(5u)  // log2 of the threads that share an output
#define TERMS_IN_ALL own(6u)

layout(binding = $earlier + 1) coherent buffer Earlier { uvec4 earlier[]; };
layout(binding = $later + 1) coherent buffer Later { uvec4 later[]; };

struct Place { uvec4 kept; uvec4 term; };

uvec4 addresses(uint access, Place place) {
    if (ACROSS) return access_start(access) + offset_in(1u, access, place.term.x) + offsets_in(0u, access, place.kept);
    return access_start(access) + offset_in(0u, access, place.kept.x) + offsets_in(1u, access, place.term);
}

uvec4 addresses(uint access, uint kept) { return uvec4(access_start(access) + offset_in(0u, access, kept)); }

$body
$epilogue
$states

void merge_all(inout States into, States other) {
    EACH_STATE(into.of[which] = merge(which, into.of[which], other.of[which]);)
}

uint state_index(uint binding, uint which, uint kept, uint chunk, uint chunks) {
    uint index = which * KEPT * chunks + (ACROSS ? chunk * KEPT + kept : kept * chunks + chunk);
    return (array_start(binding) >> 4) + (WIDE ? 2u : 1u) * index;
}

void finish(uint kept, uint chunk, States states) {
    if (LAST) {
        Quad results[RESULTS];
        conclude(states, results);
        epilogue_store(kept, epilogue_evaluate(epilogue_fetch(kept), results), 1u);
    } else {
        EACH_STATE(
            uint index = state_index(${later}u, which, kept, chunk, CHUNKS);
            later[index] = states.of[which].low;
            if (WIDE) later[index + 1u] = states.of[which].high;
        )
    }
}

#define JOIN_AND_FINISH(lane) \
    EACH_STATE(states[lane].of[which] = join(which, states[lane].of[which], mine);) \
    if (member == 0u && kept + lane * gap < KEPT) finish(kept + lane * gap, chunk, states[lane]);

void main() {
    if (is_spare_group()) return;
    Team mine = team_of(TEAM_BITS, ACROSS);
    uint team = mine.size, teams = THREADS >> TEAM_BITS, member = mine.member, output_slot = mine.number;
    uint chunk = group_number() / TILES, tile = group_number() - chunk * TILES;
    uint gap = SPACED ? (ACROSS ? teams : team) : 1u, width = SPACED ? 1u : 4u;
    uint kept = ACROSS ? 4u * tile * teams + width * output_slot : tile * teams + output_slot;
    uint term = chunk * CHUNK + (ACROSS ? member : width * member), advance = ACROSS ? team : 4u * team;
    uint end = kept < KEPT ? min(TERMS, chunk * CHUNK + CHUNK) : 0u;
    uvec4 kept_lanes = ACROSS ? lanes_from(kept, gap, KEPT) : uvec4(kept);

    States states[4] = States[4](empty(), empty(), empty(), empty());
    Quad no_results[1];
    [[dont_unroll]] for (; FIRST && term < end; term += IN_FLIGHT * advance) {
        body_loads loads[IN_FLIGHT];
        [[unroll]] for (uint ahead = 0u; ahead < IN_FLIGHT; ahead++) {
            uint first = term + ahead * advance;
            loads[ahead] = body_fetch(Place(kept_lanes, ACROSS ? uvec4(min(first, end - 1u)) : lanes_from(first, gap, end)));
        }
        [[unroll]] for (uint ahead = 0u; ahead < IN_FLIGHT; ahead++) {
            body_values values = body_evaluate(loads[ahead], no_results);
            [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
                uint number = term + ahead * advance + (ACROSS ? 0u : lane * gap);
                if (POOLED && number < end) push(states[0], values, lane, number);
                if (!POOLED && number < end) push(states[lane], values, lane, number);
            }
        }
    }
    [[unroll]] for (uint lane = 0u; FIRST && lane < 4u; lane++) {
        EACH_STATE(states[lane].of[which] = sealed(which, states[lane].of[which]);)
    }
    [[dont_unroll]] for (; !FIRST && POOLED && term < end; term += gap) {
        States other;
        EACH_STATE(
            uint index = state_index(${earlier}u, which, kept, term, TERMS);
            other.of[which] = Quad(earlier[index], WIDE ? earlier[index + 1u] : uvec4(0u));
        )
        merge_all(states[0], other);
    }
    [[dont_unroll]] for (; !FIRST && !POOLED && term < end; term += advance) {
        uvec4 terms = ACROSS ? uvec4(term) : term + gap * LANES;
        States others[4];
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
            EACH_STATE(
                uint index = state_index(${earlier}u, which, kept_lanes[lane], min(terms[lane], end - 1u), TERMS);
                others[lane].of[which] = Quad(earlier[index], WIDE ? earlier[index + 1u] : uvec4(0u));
            )
        }
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++)
            if (terms[lane] < end) merge_all(states[lane], others[lane]);
    }
    if (!ACROSS && !POOLED) {
        merge_all(states[0], states[1]);
        merge_all(states[2], states[3]);
        merge_all(states[0], states[2]);
    }

    JOIN_AND_FINISH(0u)
    if (ACROSS) {
        JOIN_AND_FINISH(1u)
        JOIN_AND_FINISH(2u)
        JOIN_AND_FINISH(3u)
    }
}

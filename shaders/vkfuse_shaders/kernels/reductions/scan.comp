// out[k, r] = reduce over r' <= r of body(inputs[k, r']), where the line k walks space 0 and r space 1.
//
// A team of threads shares one chunk of a line, each thread a run of neighbouring terms. With more than one chunk, a
// first stage leaves each chunk's total in scratch memory. Those are scanned in place by the same means, and each chunk
// then starts from the total before it. No workgroup waits for another, and the order is fixed.
layout(constant_id = 7) const bool FIRST = true;    // the terms are the body's, not totals of a finer level
layout(constant_id = 8) const bool TOTALS = false;  // only each chunk's total is wanted
layout(constant_id = 9) const uint QUADS = 1u;
layout(constant_id = 10) const bool STAGED = false;  // the workgroup is one team, and its results pass through `exchange`
const uint RUN = 4u * QUADS;
const bool WIDE = $wide;  // whether a state's high words are in use

#define LINES own(0u)
#define TERMS own(1u)
#define CHUNKS own(2u)
#define TEAM_BITS own(3u)
#define ACROSS (own(4u) != 0u)  // neighbouring threads take neighbouring lines

layout(binding = $finer + 1) coherent buffer Finer { uvec4 finer[]; };
layout(binding = $coarser + 1) coherent buffer Coarser { uvec4 coarser[]; };

struct Place { uint line; uvec4 term; };

uvec4 addresses(uint access, Place place) {
    return access_start(access) + offset_in(0u, access, place.line) + offsets_in(1u, access, place.term);
}

$body

Quad pushed(Quad state, $bits bits) { $push return state; }
Quad merged(Quad a, Quad b) { $merge return a; }
$bits result_of(Quad state) { return $result; }

uint state_index(uint binding, uint line, uint n, uint count) {
    return (array_start(binding) >> 4) + (WIDE ? 2u : 1u) * (ACROSS ? n * LINES + line : line * count + n);
}

#define READ(states, at) Quad(states[at], WIDE ? states[(at) + 1u] : uvec4(0u))
#define WRITE(states, at, state) { states[at] = state.low; if (WIDE) states[(at) + 1u] = state.high; }

shared uvec4 exchange[(WIDE || STAGED ? 2u : 1u) * THREADS];

// Scrambled, so that places a power of two apart lie in different banks.
#define SCRAMBLED(place) ((place) ^ ((place) >> 3 ^ (place) >> 6) & 7u)
#define CELL(place) (WIDE ? 2u : 1u) * SCRAMBLED(place)

void add_earlier(uint place, uint distance) {
    Quad state = merged(READ(exchange, CELL(place - distance)), READ(exchange, CELL(place)));
    WRITE(exchange, CELL(place), state)
}

// Each team's states become running ones, or for TOTALS only its last (Brent and Kung). The first threads do the work of
// each round, so that whole subgroups rest.
void join_teams(uint thread, uint team) {
    barrier();
    [[dont_unroll]] for (uint distance = 1u; distance < team; distance *= 2u) {
        uint end = (thread + 1u) * 2u * distance;
        if (end <= THREADS) add_earlier(end - 1u, distance);
        barrier();
    }
    [[dont_unroll]] for (uint distance = team / 4u; !TOTALS && distance > 0u; distance /= 2u) {
        uint end = (thread + 1u) * 2u * distance;
        if (end < THREADS && (end & team - 1u) != 0u) add_earlier(end - 1u + distance, distance);
        barrier();
    }
}

#if $can_stage
// A run is 64 bytes. Stored as it is, each store would touch many cache lines and fill none. So half the threads at a
// time hand theirs over, and neighbouring threads store neighbouring quads.
void store_staged(uint thread, uint line, uint start, body_values results[QUADS]) {
    const uint PARTS = 4u / QUADS;  // of a quad
    [[unroll]] for (uint turn = 0u; turn < 2u; turn++) {
        barrier();
        [[unroll]] for (uint n = 0u; n < QUADS; n++) {
            uint cell = (thread % (THREADS / 2u) * QUADS + n) * PARTS;
            if (thread / (THREADS / 2u) != turn) continue;
            exchange[SCRAMBLED(cell)] = results[n].quads[0].low;
            if (PARTS == 2u) exchange[SCRAMBLED(cell + 1u)] = results[n].quads[0].high;
        }
        barrier();
        [[unroll]] for (uint n = 0u; n < QUADS / 2u; n++) {
            uint quad = n * THREADS + thread, at = start + 4u * (turn * QUADS / 2u * THREADS + quad);
            body_values taken;
            taken.quads[0] = Quad(exchange[SCRAMBLED(quad * PARTS)], exchange[SCRAMBLED(quad * PARTS + PARTS - 1u)]);
            if (at < TERMS) body_store(Place(line, lanes_from(at, 1u, TERMS)), taken, TERMS - at);
        }
    }
}
#endif

void main() {
    if (is_spare_group()) return;
    uint thread = gl_LocalInvocationID.x, team = 1u << TEAM_BITS, teams = THREADS >> TEAM_BITS;
    uint member = ACROSS ? thread / teams : thread & (team - 1u);
    uint tile = group_number() / CHUNKS, chunk = group_number() - tile * CHUNKS;
    uint line = tile * teams + (ACROSS ? thread & (teams - 1u) : thread >> TEAM_BITS);
    uint first = (chunk * team + member) * RUN, end = line < LINES ? min(TERMS, first + RUN) : 0u;

    Quad state = $empty, before = state, no_results[1];
    if (!TOTALS && chunk > 0u && first < end) before = READ(coarser, state_index(${coarser}u, line, chunk - 1u, CHUNKS));
    // Past the end a run repeats earlier terms. They reach only later members and the last chunk's total, which nothing uses.
    body_values terms[QUADS];
    if (FIRST && first < end) {
        body_loads loads[QUADS];
        [[unroll]] for (uint n = 0u; n < QUADS; n++)
            loads[n] = body_fetch(Place(line, lanes_from(first + 4u * n, 1u, end)));
        [[unroll]] for (uint n = 0u; n < QUADS; n++) terms[n] = body_evaluate(loads[n], no_results);
        [[unroll]] for (uint n = 0u; n < RUN; n++) state = pushed(state, lane_of(terms[n / 4u].$held, n % 4u));
    }
    Quad totals[RUN];
    if (!FIRST && first < end) {
        [[unroll]] for (uint n = 0u; n < RUN; n++)
            totals[n] = READ(finer, state_index(${finer}u, line, min(first + n, end - 1u), TERMS));
        [[unroll]] for (uint n = 0u; n < RUN; n++) state = merged(state, totals[n]);
    }

    uint place = (line & teams - 1u) * team + member;
    WRITE(exchange, CELL(place), state)
    join_teams(thread, team);
    if (TOTALS) {
        state = READ(exchange, CELL(place));
        if (member == team - 1u && line < LINES) WRITE(coarser, state_index(${coarser}u, line, chunk, CHUNKS), state)
        return;
    }

    if (!STAGED && first >= end) return;
    state = $empty;
    if (member > 0u) state = READ(exchange, CELL(place - 1u));
    if (chunk > 0u) state = merged(before, state);
    [[unroll]] for (uint n = 0u; FIRST && n < QUADS; n++) {
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
            state = pushed(state, lane_of(terms[n].$held, lane));
            set_lane(terms[n].$held, lane, result_of(state));
        }
        uint at = first + 4u * n;
        if (!STAGED && at < end) body_store(Place(line, lanes_from(at, 1u, end)), terms[n], end - at);
    }
#if $can_stage
    if (STAGED) store_staged(thread, line, chunk * THREADS * RUN, terms);
#endif
    [[unroll]] for (uint n = 0u; !FIRST && n < RUN; n++) {
        state = merged(state, totals[n]);
        if (first + n < end) WRITE(finer, state_index(${finer}u, line, first + n, TERMS), state)
    }
}

// The running states of a kernel's reductions of `body`, and how the threads that share an output join theirs.
const uint STATES = ${states}u, RESULTS = ${results}u;
const bool WIDE = $wide;  // whether a state's high words are in use

struct States { Quad of[STATES]; };

// Written out, as a loop that a driver leaves rolled moves the states to memory, which is ten times as slow.
#define AS_STATE(number, statements) { const uint which = number; statements }
#define EACH_STATE(statements) $each

States empty() {
    States states;
$empty
    return states;
}

void push(inout States states, body_values values, uint lane, uint term) {
$push
}

Quad sealed(uint which, Quad state) {
$seal
    return state;
}

Quad merge(uint which, Quad a, Quad b) {
$merge
    return a;
}

// Each result, in all four lanes.
void conclude(States states, out Quad results[RESULTS]) {
$conclude
}

// A thread's place in a team of `size`, whose members stand `apart` threads from each other.
struct Team { uint thread; uint number; uint member; uint size; uint apart; uint subgroup_size; };

Team team_of(uint bits, bool is_interleaved) {
    uint thread = gl_LocalInvocationID.x, subgroup_size = 1u, size = 1u << bits, teams = THREADS >> bits;
#ifdef HAS_SUBGROUPS
    // Threads are numbered by subgroup. Where subgroups are not full, as Vulkan 1.1 allows, shared memory does it all.
    if (gl_NumSubgroups * gl_SubgroupSize == THREADS) {
        subgroup_size = gl_SubgroupSize;
        thread = gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID;
    }
#endif
    if (is_interleaved) return Team(thread, thread & (teams - 1u), thread / teams, size, teams, subgroup_size);
    return Team(thread, thread >> bits, thread & (size - 1u), size, 1u, subgroup_size);
}

shared uvec4 exchange[(WIDE ? 2u : 1u) * THREADS];

void offer(uint thread, Quad state) {
    exchange[thread] = state.low;
    if (WIDE) exchange[THREADS + thread] = state.high;
}

Quad offered(uint thread) { return Quad(exchange[thread], WIDE ? exchange[THREADS + thread] : uvec4(0u)); }

bool is_within_subgroup(Team team) { return team.subgroup_size > 1u && team.size * team.apart <= team.subgroup_size; }

// Member 0 gets the result.
Quad join(uint which, Quad state, Team team) {
    uint half_team = team.size >> 1;
    // Each member writes its own cell once, as it drops out, so one barrier a round is enough.
    [[dont_unroll]] for (; half_team > 0u && half_team * team.apart >= team.subgroup_size; half_team >>= 1) {
        if (team.member >= half_team && team.member < 2u * half_team) offer(team.thread, state);
        barrier();
        if (team.member < half_team) state = merge(which, state, offered(team.thread + half_team * team.apart));
    }
#ifdef HAS_SUBGROUPS
    [[dont_unroll]] for (; half_team > 0u; half_team >>= 1) {
        uvec4 high = WIDE ? subgroupShuffleXor(state.high, half_team * team.apart) : uvec4(0u);
        state = merge(which, state, Quad(subgroupShuffleXor(state.low, half_team * team.apart), high));
    }
#endif
    if (!is_within_subgroup(team)) barrier();
    return state;
}

// After a join, every member gets member 0's state. The next join leaves that cell alone and ends with a barrier.
Quad spread(Quad state, Team team) {
#ifdef HAS_SUBGROUPS
    if (is_within_subgroup(team)) {
        uint first = gl_SubgroupInvocationID - team.member * team.apart;
        return Quad(subgroupShuffle(state.low, first), WIDE ? subgroupShuffle(state.high, first) : uvec4(0u));
    }
#endif
    if (team.member == 0u) offer(team.thread, state);
    barrier();
    return offered(team.thread - team.member * team.apart);
}

// A team of threads for each small matrix. The workgroup holds `held` elements of each, from `origin` on, in shared
// memory. With no CELLS a team is a whole workgroup, and works on the matrix where it lies.
//
// All teams meet at the same barriers. Those past the end of the stack repeat its last member.
layout(constant_id = 7) const uint CELLS = 0u;
const uint CELL_COUNT = CELLS + 1u;

shared Scalar cells[CELL_COUNT];

uint team_size = 1u << team_bits, teams = THREADS >> team_bits, lane = thread & (team_size - 1u);
uint lanes_down = 1u << down_bits, lanes_across = team_size >> down_bits;
uint x = lane & (lanes_down - 1u), y = lane >> down_bits;
uint member = group_number() * teams + (thread >> team_bits);
// An odd distance spreads the teams over the banks.
uint spacing = held | 1u, first_cell = (thread >> team_bits) * spacing - origin;

#define FOR_LANES(i, from, to) for (uint i = (from) + lane; i < (to); i += team_size)
#define FOR_DOWN(i, from, to) for (uint i = (from) + x; i < (to); i += lanes_down)
#define FOR_ACROSS(j, from, to) for (uint j = (from) + y; j < (to); j += lanes_across)

Scalar get(View view, uint row, uint column) {
    if (CELLS == 0u) return load(view, row, column);
    return cells[first_cell + place(view, row, column)];
}

void set(View view, uint row, uint column, Scalar value) {
    if (CELLS == 0u) store(view, row, column, value);
    else cells[first_cell + place(view, row, column)] = value;
}

void meet() {
    if (CELLS == 0u) groupMemoryBarrier();
    barrier();
}

void take_matrices() {
    base = min(member, count - 1u) * stack_step;
    if (CELLS == 0u) return;
    const uint AT_ONCE = 4u;
    for (uint first = thread; first < teams * held; first += AT_ONCE * THREADS) {
        Scalar values[AT_ONCE];
        uint places[AT_ONCE];
        [[unroll]] for (uint n = 0u; n < AT_ONCE; n++) {
            uint index = min(first + n * THREADS, teams * held - 1u), team = index / held, within = index - team * held;
            values[n] = read_work(min(group_number() * teams + team, count - 1u) * stack_step + origin + within);
            places[n] = team * spacing + within;
        }
        [[unroll]] for (uint n = 0u; n < AT_ONCE; n++) cells[places[n]] = values[n];
    }
    barrier();
}

void return_matrices() {
    if (CELLS == 0u) return;
    barrier();
    for (uint index = thread; index < min(teams, count - group_number() * teams) * held; index += THREADS) {
        uint team = index / held, within = index - team * held;
        write_work((group_number() * teams + team) * stack_step + origin + within, cells[team * spacing + within]);
    }
}

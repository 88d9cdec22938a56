// Finding a workgroup's pivot: the largest candidate, and of equal ones the first. A NaN beats all numbers.
const uint NO_ROW = ~0u;

struct Candidate { uvec2 size; uint row; };
const Candidate NO_CANDIDATE = Candidate(uvec2(0u), NO_ROW);

// For each search, the two words of the best size and the complement of its row.
shared uint searches[BLOCK][3];

// A barrier has to follow.
void clear_searches() { if (thread < BLOCK) searches[thread] = uint[3](0u, 0u, 0u); }

uvec2 size_words(Scalar value) { return words_of(IS_COMPLEX == 1 ? size_of(value) : real_part(value)) & uvec2(~0u, ~F32_SIGN); }

void consider(inout Candidate best, Scalar value, uint row) {
    uvec2 size = size_words(value);
    bool wins = mix(mix(row < best.row, size.x > best.size.x, size.x != best.size.x), size.y > best.size.y, size.y != best.size.y);
    best = Candidate(mix(best.size, size, bvec2(wins)), mix(best.row, row, wins));
}

uint winning_row(uint search, Candidate own) {
    atomicMax(searches[search][0], own.size.y);
    barrier();
    bool leads = searches[search][0] == own.size.y;
    if (leads) atomicMax(searches[search][1], own.size.x);
    barrier();
    if (leads && searches[search][1] == own.size.x) atomicMax(searches[search][2], ~own.row);
    barrier();
    return ~searches[search][2];
}

// Below a pivot of zero there are only zeros, which stay.
Divisor pivot_divisor(Scalar pivot) {
    if (is_zero(pivot) && thread == 0u) fail();
    return divisor(either(is_zero(pivot), ONE, pivot));
}

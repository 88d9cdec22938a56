// later[row, hand] = the entry that comes first among the row's elements hand, hand + HANDS, hand + 2 * HANDS, ...
// A thread takes one hand, so neighbours read neighbouring elements, and the time does not depend on the values.
layout(constant_id = 7) const uint ORDER = 0u;
layout(constant_id = 8) const bool ACROSS = false;  // neighbouring threads take neighbouring rows
const uint IN_FLIGHT = ${in_flight}u;

#define ROWS own(0u)
#define LENGTH own(1u)
#define HANDS own(2u)
#define HAND_SIZE own(3u)  // a multiple of IN_FLIGHT

void main() {
    uint thread = group_number() * THREADS + gl_LocalInvocationID.x;
    if (is_spare_group() || thread >= ROWS * HANDS) return;
    uint row = ACROSS ? thread % ROWS : thread / HANDS, hand = ACROSS ? thread / ROWS : thread % HANDS;
    // A short hand repeats its last element, and only a lesser key takes the lead, so ties stay with the first.
    uint last = hand + (LENGTH - 1u - hand) / HANDS * HANDS;
    Entry leader = Entry(WIDTH == 8u ? ~0u : 0u, ~0u, hand);
    [[dont_unroll]] for (uint taken = 0u; taken < HAND_SIZE; taken += IN_FLIGHT) {
        uint indices[IN_FLIGHT];
        uvec2 bits[IN_FLIGHT];
        [[unroll]] for (uint n = 0u; n < IN_FLIGHT; n++) {
            indices[n] = min(hand + (taken + n) * HANDS, last);
            bits[n] = element(row, indices[n]);
        }
        [[unroll]] for (uint n = 0u; n < IN_FLIGHT; n++) {
            uvec2 key = order_key(bits[n], WIDTH, ORDER);
            bool leads = WIDTH == 8u ? less_u64(key, leader.xy) : key.y < leader.y;
            leader = mix(leader, Entry(key, indices[n]), bvec3(leads));
        }
    }
    write_later(row * HANDS + hand, leader);
}

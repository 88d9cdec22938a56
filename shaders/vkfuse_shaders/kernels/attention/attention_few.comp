// Attention of one query, whose time goes in reading the keys and values. TEAM threads share four keys of a block,
// and each reads RUN quads of those at a time. A team keeps sums of its own, and the teams are joined once, at the end.
layout(constant_id = 8) const uint TEAM = 8u;
layout(constant_id = 9) const uint RUN = 2u;

$attention

const uint TEAMS = THREADS / TEAM, BLOCK = 4u * TEAMS;

shared vec4 parts[THREADS * RUN];
shared float largests[TEAMS], totals[TEAMS];

void main() {
    if (is_spare_group()) return;
    take_job(group_number(), 1u, 4u * TEAM * RUN);
    uint team = OWN_THREAD / TEAM, member = OWN_THREAD % TEAM;
    uvec2 seen = seen_by(first_row), needed = keys_needed(seen, BLOCK);
    float largest = NOTHING, total = 0.0;
    vec4 outs[RUN];
    [[unroll]] for (uint n = 0u; n < RUN; n++) outs[n] = vec4(0.0);

    [[dont_unroll]] for (uint first_key = needed.x; first_key < needed.y; first_key += BLOCK) {
        uvec4 keys = first_key + 4u * team + LANES, ahead[4u * RUN];
        [[unroll]] for (uint index = 0u; index < 4u * RUN; index++)
            ahead[index] = FETCH(VALUE, keys[index % 4u], first_column + 4u * (index / 4u * TEAM + member), uvec2(KEYS, COLUMNS));
        vec4 scores = vec4(0.0);
        [[dont_unroll]] for (uint first = 0u; first < WIDTH; first += 4u * TEAM * RUN) {
            [[unroll]] for (uint n = 0u; n < RUN; n++) {
                uint column = first + 4u * (n * TEAM + member);
                vec4 q = QUAD_AT(QUERY, first_row, column, uvec2(QUERIES, WIDTH)), k[4];
                [[unroll]] for (uint j = 0u; j < 4u; j++) k[j] = QUAD_AT(KEY, keys[j], column, uvec2(KEYS, WIDTH));
                [[unroll]] for (uint e = 0u; e < 4u; e++) scores += q[e] * vec4(k[0][e], k[1][e], k[2][e], k[3][e]);
            }
        }
#ifdef HAS_SUBGROUPS
        SHUFFLE(scores, plus, TEAM);
#else
        parts[member * TEAMS + team] = scores;
        barrier();
        scores = parts[team];
        [[unroll]] for (uint other = 1u; other < TEAM; other++) scores += parts[other * TEAMS + team];
        barrier();
#endif
        vec4 weights = admitted(masked(scores, first_row, min(keys, KEYS - 1u)), keys, seen);
        float earlier = largest, grown = inverse_of(shrink_of(total));
        [[unroll]] for (uint j = 0u; j < 4u; j++) largest = largest_of(largest, weights[j]);
        [[unroll]] for (uint j = 0u; j < 4u; j++) weights[j] = power_of(weights[j], shift_of(largest));
        float kept = power_of(earlier, shift_of(largest));
        total = total * kept + ((weights.x + weights.y) + (weights.z + weights.w));
        kept = defined(kept) * (shrink_of(total) * grown);
        [[unroll]] for (uint j = 0u; j < 4u; j++) weights[j] = defined(weights[j]) * shrink_of(total);
        [[unroll]] for (uint n = 0u; n < RUN; n++) {
            vec4 v[4];
            [[unroll]] for (uint j = 0u; j < 4u; j++) v[j] = keys[j] < KEYS ? values_of(VALUE, ahead[4u * n + j]) : vec4(0.0);
            outs[n] = outs[n] * kept + (weights.x * v[0] + weights.y * v[1] + weights.z * v[2] + weights.w * v[3]);
        }
    }

    if (member == 0u) largests[team] = largest;
    barrier();
    float of_all = NOTHING, together = 0.0;
    [[unroll]] for (uint other = 0u; other < TEAMS; other++) of_all = largest_of(of_all, largests[other]);
    float kept = power_of(largest, shift_of(of_all));
    if (member == 0u) totals[team] = total * kept;
    barrier();
    [[unroll]] for (uint other = 0u; other < TEAMS; other++) together += totals[other];
    kept = defined(kept) * (shrink_of(together) * inverse_of(shrink_of(total)));
    [[unroll]] for (uint n = 0u; n < RUN; n++) parts[(team * RUN + n) * TEAM + member] = outs[n] * kept;
    barrier();
    if (gl_LocalInvocationID.x >= TEAM * RUN) return;
    vec4 sums = vec4(0.0);
    [[unroll]] for (uint other = 0u; other < TEAMS; other++) sums += parts[other * RUN * TEAM + gl_LocalInvocationID.x];
    finish(row_at(first_row, of_all, together, shrink_of(together)), first_column + 4u * gl_LocalInvocationID.x, sums);
}

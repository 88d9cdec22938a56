// Attention in plain float32, for ROWS queries and PANELS of 64 columns.
// Thread (y, x) has DOWN rows from DOWN * y on. Of a block it has the keys x + 16 * LANES, and of a panel the quad x.
layout(constant_id = 8) const uint DEPTH = 16u;  // the quads of a row of queries or keys that are loaded at once
layout(constant_id = 9) const uint PANELS = 1u;
layout(constant_id = 10) const uint DOWN = 4u;

$attention

// An odd pitch spreads the rows over the banks.
const uint BLOCK = 64u, SIDE = 16u, PITCH = SIDE + 1u, ROWS = THREADS / SIDE * DOWN;

// Queries and then weights; keys and then values.
shared vec4 near[ROWS * PITCH], far[BLOCK * PITCH];

uint x, y;
vec4 scores[DOWN], outs[DOWN * PANELS], ahead[BLOCK * SIDE / THREADS];

void multiply_keys(uint first_key) {
    [[unroll]] for (uint i = 0u; i < DOWN; i++) scores[i] = vec4(0.0);
    [[dont_unroll]] for (uint first = 0u; first < WIDTH; first += 4u * DEPTH) {
        const uint LINES = THREADS / DEPTH, TURNS = (ROWS - 1u) / LINES + 1u;
        uint line = gl_LocalInvocationID.x / DEPTH, quad = gl_LocalInvocationID.x % DEPTH;
        vec4 queries[TURNS], keys[BLOCK / LINES];
        [[unroll]] for (uint n = 0u; n < TURNS; n++)
            queries[n] = QUAD_AT(QUERY, first_row + line + n * LINES, first + 4u * quad, uvec2(QUERIES, WIDTH));
        [[unroll]] for (uint n = 0u; n < BLOCK / LINES; n++)
            keys[n] = QUAD_AT(KEY, first_key + line + n * LINES, first + 4u * quad, uvec2(KEYS, WIDTH));
        barrier();
        [[unroll]] for (uint n = 0u; n < TURNS; n++)
            if (ROWS >= LINES || line < ROWS) near[(line + n * LINES) * PITCH + quad] = queries[n];
        [[unroll]] for (uint n = 0u; n < BLOCK / LINES; n++) far[(line + n * LINES) * PITCH + quad] = keys[n];
        barrier();
        [[dont_unroll]] for (uint pair = 0u; pair < DEPTH; pair += 2u) {
            [[unroll]] for (uint step = 0u; step < 2u; step++) {
                vec4 k[4];
                [[unroll]] for (uint j = 0u; j < 4u; j++) k[j] = far[(x + SIDE * j) * PITCH + pair + step];
                [[unroll]] for (uint i = 0u; i < DOWN; i++) {
                    vec4 q = near[(DOWN * y + i) * PITCH + pair + step];
                    [[unroll]] for (uint e = 0u; e < 4u; e++) scores[i] += q[e] * vec4(k[0][e], k[1][e], k[2][e], k[3][e]);
                }
            }
        }
    }
}

void fetch_values(uint first_key, uint panel) {
    [[unroll]] for (uint n = 0u; n < ahead.length(); n++)
        ahead[n] = QUAD_AT(VALUE, first_key + y + n * (THREADS / SIDE), first_column + 4u * (SIDE * panel + x), uvec2(KEYS, COLUMNS));
}

void add_values(uint panel, float kept[DOWN]) {
    vec4 sums[DOWN];
    [[unroll]] for (uint i = 0u; i < DOWN; i++) sums[i] = vec4(0.0);
    [[dont_unroll]] for (uint pair = 0u; pair < SIDE; pair += 2u) {
        [[unroll]] for (uint step = 0u; step < 2u; step++) {
            vec4 v[4];
            [[unroll]] for (uint j = 0u; j < 4u; j++) v[j] = far[(pair + step + SIDE * j) * PITCH + x];
            [[unroll]] for (uint i = 0u; i < DOWN; i++) {
                vec4 w = near[(DOWN * y + i) * PITCH + pair + step];
                [[unroll]] for (uint j = 0u; j < 4u; j++) sums[i] += w[j] * v[j];
            }
        }
    }
    [[unroll]] for (uint i = 0u; i < DOWN; i++) outs[DOWN * panel + i] = outs[DOWN * panel + i] * kept[i] + sums[i];
}

// Each of the thread's rows gets what `how` makes of its threads' values.
#ifdef HAS_SUBGROUPS
#define JOIN(values, how) [[unroll]] for (uint i = 0u; i < DOWN; i++) SHUFFLE(values[i], how, SIDE)
#else
shared float parts[THREADS * DOWN], news[ROWS];
#define JOIN(values, how) { \
    [[unroll]] for (uint i = 0u; i < DOWN; i++) parts[(DOWN * y + i) * SIDE + x] = values[i]; \
    barrier(); \
    if (x < DOWN) { \
        float joined = parts[(DOWN * y + x) * SIDE + x]; \
        [[unroll]] for (uint other = 1u; other < SIDE; other++) joined = how(joined, parts[(DOWN * y + x) * SIDE + (x + other) % SIDE]); \
        news[DOWN * y + x] = joined; \
    } \
    barrier(); \
    [[unroll]] for (uint i = 0u; i < DOWN; i++) values[i] = news[DOWN * y + i]; \
}
#endif

void attend(uint job) {
    take_job(job, ROWS, 4u * SIDE * PANELS);
    [[unroll]] for (uint index = 0u; index < outs.length(); index++) outs[index] = vec4(0.0);
    uvec2 seen[DOWN], by_any = chunk.yx;
    float largest[DOWN], total[DOWN];
    [[unroll]] for (uint i = 0u; i < DOWN; i++) {
        seen[i] = seen_by(first_row + DOWN * y + i);
        by_any = uvec2(min(by_any.x, seen[i].x), max(by_any.y, seen[i].y));
        largest[i] = NOTHING;
        total[i] = 0.0;
    }
    uvec2 needed = keys_needed(by_any, BLOCK);

    [[dont_unroll]] for (uint first_key = needed.x; first_key < needed.y; first_key += BLOCK) {
        fetch_values(first_key, 0u);
        multiply_keys(first_key);
        uvec4 keys = first_key + x + SIDE * LANES;
        float earlier[DOWN], kept[DOWN], added[DOWN];
        [[unroll]] for (uint i = 0u; i < DOWN; i++) {
            scores[i] = masked(scores[i], min(first_row + DOWN * y + i, QUERIES - 1u), min(keys, KEYS - 1u));
            scores[i] = admitted(scores[i], keys, seen[i]);
            earlier[i] = largest[i];
            [[unroll]] for (uint j = 0u; j < 4u; j++) largest[i] = largest_of(largest[i], scores[i][j]);
        }
        JOIN(largest, largest_of);
        [[unroll]] for (uint i = 0u; i < DOWN; i++) {
            kept[i] = power_of(earlier[i], shift_of(largest[i]));
            [[unroll]] for (uint j = 0u; j < 4u; j++) scores[i][j] = power_of(scores[i][j], shift_of(largest[i]));
            added[i] = (scores[i].x + scores[i].y) + (scores[i].z + scores[i].w);
        }
        JOIN(added, plus);
#ifdef HAS_SUBGROUPS
        barrier();
#endif
        [[unroll]] for (uint i = 0u; i < DOWN; i++) {
            float grown = inverse_of(shrink_of(total[i]));
            total[i] = total[i] * kept[i] + added[i];
            kept[i] = defined(kept[i]) * (shrink_of(total[i]) * grown);
            [[unroll]] for (uint j = 0u; j < 4u; j++) scores[i][j] = defined(scores[i][j]);
            near[(DOWN * y + i) * PITCH + x] = scores[i] * shrink_of(total[i]);
        }
        [[unroll]] for (uint panel = 0u; panel < PANELS; panel++) {
            if (panel > 0u) {
                fetch_values(first_key, panel);
                barrier();
            }
            [[unroll]] for (uint n = 0u; n < ahead.length(); n++) far[(y + n * (THREADS / SIDE)) * PITCH + x] = ahead[n];
            barrier();
            add_values(panel, kept);
        }
    }
    [[unroll]] for (uint i = 0u; i < DOWN; i++) {
        Row row = row_at(first_row + DOWN * y + i, largest[i], total[i], shrink_of(total[i]));
        [[unroll]] for (uint panel = 0u; panel < PANELS; panel++) finish(row, first_column + 4u * (SIDE * panel + x), outs[DOWN * panel + i]);
    }
}

#if $is_repair
shared uint wanted;
#endif

void main() {
    if (is_spare_group()) return;
    x = OWN_THREAD % SIDE;
    y = OWN_THREAD / SIDE;
#if $is_repair
    // Only the jobs in which attention_tensor.comp has marked a row. Most have none, so a workgroup looks at several.
    const uint TURNS = 8u;
    uint jobs = JOBS, gap = WORKGROUPS, own_wanted = 0u;
    if (gl_LocalInvocationID.x == 0u) wanted = 0u;
    [[unroll]] for (uint turn = 0u; turn < TURNS; turn++) {
        uint job = group_number() + turn * gap;
        take_job(min(job, jobs - 1u), ROWS, 4u * SIDE * PANELS);
        uint mark = read_$marks(matrix * QUERIES + min(first_row + gl_LocalInvocationID.x % ROWS, QUERIES - 1u)).x;
        own_wanted |= job < jobs ? mark << turn : 0u;
    }
    barrier();
    if (own_wanted != 0u) atomicOr(wanted, own_wanted);
    barrier();
    [[dont_unroll]] for (uint turn = 0u; wanted >> turn != 0u; turn++) {
        barrier();
        if ((wanted >> turn & 1u) == 1u) attend(group_number() + turn * gap);
    }
#else
    attend(group_number());
#endif
}

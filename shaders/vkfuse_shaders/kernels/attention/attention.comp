// out[s, i, c] = sum over j of softmax(scores[s, i])[j] * value[s, j, c], where scores[s, i, j] is made from
// sum over e of query[s, i, e] * key[s, j, e].
//
// A workgroup takes ROWS queries through the keys, a BLOCK at a time, so the scores are never stored. It keeps each
// row's largest score and its total so far, and scales what it has summed when the largest grows.
// Thread (y, x) has four rows from 4y on. Of a block it has the keys x + 16 * LANES, and of 64 columns the quad x.
layout(constant_id = 7) const uint DEPTH = 16u;  // the quads of a row of queries or keys that are loaded at once
layout(constant_id = 8) const uint PANELS = 1u;  // of 64 columns
layout(constant_id = 9) const uint ZEROED = 0u;

#define QUERIES own(0u)
#define KEYS own(1u)
#define WIDTH own(2u)
#define COLUMNS own(3u)
#define GROUPS own(4u)  // for one matrix

const uint HIDDEN = 1u, UNDEFINED = 2u;
// The accesses. Those of the masks follow.
const uint QUERY = 0u, KEY = 1u, VALUE = 2u, OUT = 3u;
// An odd pitch spreads the rows over the banks.
const uint ROWS = ${rows}u, BLOCK = 64u, SIDE = 16u, PITCH = SIDE + 1u;
#define NOTHING vec4(uintBitsToFloat(0xff800000u))

// Queries and then weights; keys and then values; what each thread knows of its four rows.
shared vec4 near[ROWS * PITCH], far[BLOCK * PITCH], largests[THREADS], totals[THREADS];

uint x, y, first_row, starts[$accesses];
vec4 scores[4], outs[4u * PANELS], ahead[BLOCK * SIDE / THREADS];

uvec4 addresses(uint access, uint row, uvec4 columns) {
    return starts[access] + offset_in(1u, access, row) + offsets_in(2u, access, columns);
}

// A quad of a matrix of `size`, with zeros outside it.
vec4 quad_at(uint access, uint row, uint column, uvec2 size) {
    uvec4 at = addresses(access, min(row, size.x - 1u), lanes_from(column, 1u, size.y));
    precise vec4 values;
$reads
    return mix(vec4(0.0), values, lessThan(column + LANES, uvec4(row < size.x ? size.y : 0u)));
}

void multiply_keys(uint first_key) {
    [[unroll]] for (uint i = 0u; i < 4u; i++) scores[i] = vec4(0.0);
    [[dont_unroll]] for (uint first = 0u; first < WIDTH; first += 4u * DEPTH) {
        const uint LINES = THREADS / DEPTH;
        uint line = gl_LocalInvocationID.x / DEPTH, quad = gl_LocalInvocationID.x % DEPTH;
        vec4 queries[ROWS / LINES], keys[BLOCK / LINES];
        [[unroll]] for (uint n = 0u; n < ROWS / LINES; n++)
            queries[n] = quad_at(QUERY, first_row + line + n * LINES, first + 4u * quad, uvec2(QUERIES, WIDTH));
        [[unroll]] for (uint n = 0u; n < BLOCK / LINES; n++)
            keys[n] = quad_at(KEY, first_key + line + n * LINES, first + 4u * quad, uvec2(KEYS, WIDTH));
        barrier();
        [[unroll]] for (uint n = 0u; n < ROWS / LINES; n++) near[(line + n * LINES) * PITCH + quad] = queries[n];
        [[unroll]] for (uint n = 0u; n < BLOCK / LINES; n++) far[(line + n * LINES) * PITCH + quad] = keys[n];
        barrier();
        [[dont_unroll]] for (uint pair = 0u; pair < DEPTH; pair += 2u) {
            [[unroll]] for (uint step = 0u; step < 2u; step++) {
                vec4 q[4], k[4];
                [[unroll]] for (uint i = 0u; i < 4u; i++) q[i] = near[(4u * y + i) * PITCH + pair + step];
                [[unroll]] for (uint j = 0u; j < 4u; j++) k[j] = far[(x + SIDE * j) * PITCH + pair + step];
                [[unroll]] for (uint e = 0u; e < 4u; e++)
                    [[unroll]] for (uint i = 0u; i < 4u; i++) scores[i] += q[i][e] * vec4(k[0][e], k[1][e], k[2][e], k[3][e]);
            }
        }
    }
}

void fetch_values(uint first_key, uint panel) {
    [[unroll]] for (uint n = 0u; n < ahead.length(); n++)
        ahead[n] = quad_at(VALUE, first_key + y + n * (THREADS / SIDE), 4u * (SIDE * panel + x), uvec2(KEYS, COLUMNS));
}

// Each step is rounded by itself, or the largest score less itself might not be zero.
vec4 masked(vec4 products, uint row, uvec4 keys) {
    precise vec4 values = products;
    uvec4 columns = min(keys, KEYS - 1u);
$masks
    return mix(NOTHING, values, lessThan(keys, uvec4(KEYS)));
}

// It passes over NaN, which reaches the total by itself.
vec4 larger(vec4 so_far, vec4 other) { return mix(so_far, other, greaterThan(other, so_far)); }

vec4 powers_of(vec4 values, vec4 shifts) {
    precise vec4 powers = values - shifts;
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) powers[lane] = exp_f32(powers[lane]);
    return powers;
}

// If rows of NaN are to be zeros, the sums keep only what a value that is not finite does to them.
vec4 defined(vec4 values) { return ZEROED == UNDEFINED ? mix(vec4(0.0), values, greaterThan(values, vec4(0.0))) : values; }

void add_values(uint panel, vec4 kept) {
    vec4 sums[4] = vec4[4](vec4(0.0), vec4(0.0), vec4(0.0), vec4(0.0));
    [[dont_unroll]] for (uint pair = 0u; pair < SIDE; pair += 2u) {
        [[unroll]] for (uint step = 0u; step < 2u; step++) {
            vec4 w[4], v[4];
            [[unroll]] for (uint i = 0u; i < 4u; i++) w[i] = near[(4u * y + i) * PITCH + pair + step];
            [[unroll]] for (uint j = 0u; j < 4u; j++) v[j] = far[(pair + step + SIDE * j) * PITCH + x];
            [[unroll]] for (uint j = 0u; j < 4u; j++)
                [[unroll]] for (uint i = 0u; i < 4u; i++) sums[i] += w[i][j] * v[j];
        }
    }
    [[unroll]] for (uint i = 0u; i < 4u; i++) outs[4u * panel + i] = outs[4u * panel + i] * kept[i] + sums[i];
}

void store(uint row, uint column, vec4 sums, float total, float shrink) {
    bool is_zeroed = ZEROED == HIDDEN ? total == 0.0 : ZEROED == UNDEFINED && (total == 0.0 || isnan_f32(total));
    precise vec4 values;
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
        float times_zero = isfinite_f32(sums[lane]) ? 0.0 : nan_f32();
        values[lane] = is_zeroed ? times_zero : divide_f32(sums[lane], total * shrink);
    }
    if (row < QUERIES && column < COLUMNS)
        $write(addresses(OUT, row, min(column + LANES, COLUMNS - 1u)), mode(OUT), quad_f32(values), COLUMNS - column);
}

void main() {
    if (is_spare_group()) return;
    x = gl_LocalInvocationID.x % SIDE;
    y = gl_LocalInvocationID.x / SIDE;
    first_row = group_number() % GROUPS * ROWS;
    [[unroll]] for (uint access = 0u; access < starts.length(); access++)
        starts[access] = access_start(access) + offset_in(0u, access, group_number() / GROUPS);
    [[unroll]] for (uint index = 0u; index < outs.length(); index++) outs[index] = vec4(0.0);

    // `outs` are scaled by `shrink`, a power of two that keeps the weights' sum below 1, so they overflow only if due.
    vec4 largest = NOTHING, total = vec4(0.0), shrink = vec4(0.5);
    [[dont_unroll]] for (uint first_key = 0u; first_key < KEYS; first_key += BLOCK) {
        fetch_values(first_key, 0u);
        multiply_keys(first_key);
        [[unroll]] for (uint i = 0u; i < 4u; i++)
            scores[i] = masked(scores[i], min(first_row + 4u * y + i, QUERIES - 1u), first_key + x + SIDE * LANES);
        vec4 own_largest = NOTHING, own_total = vec4(0.0), earlier = largest;
        [[unroll]] for (uint j = 0u; j < 4u; j++)
            own_largest = larger(own_largest, vec4(scores[0][j], scores[1][j], scores[2][j], scores[3][j]));
        largests[gl_LocalInvocationID.x] = own_largest;
        barrier();

        [[unroll]] for (uint other = 0u; other < SIDE; other++) largest = larger(largest, largests[SIDE * y + other]);
        vec4 shifts = mix(vec4(0.0), largest, greaterThan(largest, NOTHING)), kept = powers_of(earlier, shifts);
        [[unroll]] for (uint i = 0u; i < 4u; i++) {
            scores[i] = powers_of(scores[i], vec4(shifts[i]));
            own_total[i] = (scores[i].x + scores[i].y) + (scores[i].z + scores[i].w);
        }
        totals[gl_LocalInvocationID.x] = own_total;
        barrier();

        vec4 of_block = vec4(0.0), grown = uintBitsToFloat((254u << 23) - floatBitsToUint(shrink));
        [[unroll]] for (uint other = 0u; other < SIDE; other++) of_block += totals[SIDE * y + other];
        total = total * kept + of_block;
        shrink = uintBitsToFloat((253u << 23) - (floatBitsToUint(larger(vec4(1.0), total)) & (255u << 23)));
        [[unroll]] for (uint i = 0u; i < 4u; i++) near[(4u * y + i) * PITCH + x] = defined(scores[i]) * shrink[i];
        [[unroll]] for (uint panel = 0u; panel < PANELS; panel++) {
            if (panel > 0u) {
                fetch_values(first_key, panel);
                barrier();
            }
            [[unroll]] for (uint n = 0u; n < ahead.length(); n++) far[(y + n * (THREADS / SIDE)) * PITCH + x] = ahead[n];
            barrier();
            add_values(panel, defined(kept) * (shrink * grown));
        }
    }
    [[unroll]] for (uint index = 0u; index < outs.length(); index++)
        store(first_row + 4u * y + index % 4u, 4u * (SIDE * (index / 4u) + x), outs[index], total[index % 4u], shrink[index % 4u]);
}

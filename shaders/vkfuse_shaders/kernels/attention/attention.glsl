// out[s, i, c] = sum over j of softmax(scores[s, i])[j] * value[s, j, c], where scores[s, i, j] is made from
// sum over e of query[s, i, e] * key[s, j, e].
//
// What the kernels share. A workgroup takes some queries through one chunk of the keys, a block at a time, so the scores
// are never stored. It keeps each row's largest score and its total so far, and scales what it has summed when the
// largest grows. The spaces are the matrices with their chunks, the queries, and the columns of each operand.
layout(constant_id = 7) const uint ROWLESS = 0u;  // a bit for each access that is the same for all queries

#define QUERIES own(0u)
#define WIDTH own(1u)
#define COLUMNS own(2u)
#define KEYS own(3u)
#define CHUNK own(4u)
#define CHUNKS own(5u)
#define JOBS $jobs.x
#define WORKGROUPS $jobs.y

// With bounds, a query sees only the keys before its end, and with two also none before its start.
#define BOUNDS $bounds
// The accesses. After each bound comes that of the outermost key on its side whose value is not finite, by column.
const uint QUERY = 0u, KEY = 1u, VALUE = 2u, OUT = 3u, MASKS = 4u, ENDS = MASKS + ${mask_count}u, STARTS = ENDS + 2u;

$results

uint matrix, first_row, first_column, origins[$accesses], row_steps[$accesses], column_steps[$accesses];
// The chunk's first key and its end.
uvec2 chunk;
float query_scale, key_scale, scale, divisor, fill;
vec2 inverse;

// 1 / x, which one number might not hold.
vec2 in_two_factors(float x) {
    float lift = abs(x) < exp2(-100.0) ? exp2(32.0) : abs(x) > exp2(100.0) ? exp2(-32.0) : 1.0;
    return vec2(lift, divide_f32(1.0, x * lift));
}

// For a workgroup of so many queries and columns. Where blocks are skipped the last queries see the most keys, so those
// of several matrices go first, and only short jobs are left at the end.
void take_job(uint job, uint rows, uint columns) {
    uint down = (QUERIES - 1u) / rows + 1u, across = (COLUMNS - 1u) / columns + 1u;
#if $skips
    const uint BAND = 32u;
    uint left = JOBS - 1u - job, first = left / (BAND * down) * BAND, place = left - first * down;
    uint together = min(BAND, JOBS / down - first), rest = first + place % together;
    first_row = place / together * rows;
#else
    uint rest = job / down;
    first_row = job % down * rows;
#endif
    first_column = rest % across * columns;
    matrix = rest / across;
    chunk.x = matrix % CHUNKS * CHUNK;
    chunk.y = min(chunk.x + CHUNK, KEYS);
    [[unroll]] for (uint access = 0u; access < origins.length(); access++) {
        origins[access] = access_start(access) + offset_in(0u, access, matrix);
        row_steps[access] = access == KEY ? own(6u) : access == VALUE ? own(7u) : stride(access, RANK_0);
        column_steps[access] = stride(access, AXES - 1u);
    }
$numbers
}

uvec4 addresses(uint access, uint row, uvec4 columns) {
    uint at = origins[access];
    if (access == KEY || access == VALUE) at += row * row_steps[access];
    else if ((ROWLESS >> access & 1u) == 0u) at += RANK_1 == 1u ? row * row_steps[access] : offset_in(1u, access, row);
    return at + (mode(access) == VECTOR ? columns.xxxx : columns * column_steps[access]);
}

// The dtype of the steps that make the scores may be narrow.
vec4 rounded(vec4 x) { return vec4($round(x.x), $round(x.y), $round(x.z), $round(x.w)); }

// The bits of four neighbours in a row of queries, keys or values. Past the edges they are those of others.
#define FETCH(access, row, column, size) \
    bits_at(access, addresses(access, min(row, size.x - 1u), lanes_from(column, 1u, size.y)))
uvec4 bits_at(uint access, uvec4 at) {
$reads
}

vec4 values_of(uint access, uvec4 bits) {
    precise vec4 values;
$widening
    return values;
}

vec4 within(vec4 values, uint row, uint column, uvec2 size) {
    return mix(vec4(0.0), values, lessThan(column + LANES, uvec4(row < size.x ? size.y : 0u)));
}

// A quad of a matrix of `size`, with zeros outside it.
#define QUAD_AT(access, row, column, size) within(values_of(access, FETCH(access, row, column, size)), row, column, size)

// Each step is rounded by itself, or the largest score less itself might not be zero.
vec4 masked(vec4 products, uint row, uvec4 columns) {
    precise vec4 values = rounded(products);
$masks
    return values;
}

ivec2 bounds_of(uint row) {
    ivec2 seen = ivec2(0, 0x7fffffff);
#if BOUNDS > 0
    seen.y = int(bits_at(ENDS, addresses(ENDS, min(row, QUERIES - 1u), uvec4(0u))).x);
#endif
#if BOUNDS > 1
    seen.x = int(bits_at(STARTS, addresses(STARTS, min(row, QUERIES - 1u), uvec4(0u))).x);
#endif
    return seen;
}

// The first key of the chunk that a query sees, and the end of those. For none, two that widen no other's.
uvec2 seen_by(uint row) {
    ivec2 seen = bounds_of(row);
    uvec2 own_keys = uvec2(max(uint(max(seen.x, 0)), chunk.x), BOUNDS > 0 ? min(uint(max(seen.y, 0)), chunk.y) : chunk.y);
    return row < QUERIES && own_keys.x < own_keys.y ? own_keys : chunk.yx;
}

vec4 admitted(vec4 scores, uvec4 keys, uvec2 seen) {
    if (BOUNDS > 1) scores = mix(vec4(NOTHING), scores, greaterThanEqual(keys, seen.xxxx));
    return mix(vec4(NOTHING), scores, lessThan(keys, seen.yyyy));
}

// Joins `value` among `count` neighbours in a subgroup. NVIDIA's compiler unrolls only loops that count by adding.
#define SHUFFLE(value, how, count) [[unroll]] for (uint bit = 0u; bit < 6u; bit++) \
    if (1u << bit < count) value = how(value, subgroupShuffleXor(value, 1u << bit))
#define plus(a, b) ((a) + (b))
#ifdef HAS_SUBGROUPS
#define OWN_THREAD (gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID)
#else
#define OWN_THREAD gl_LocalInvocationID.x
#endif

#if $skips
shared uint needed_first, needed_end;
#endif

// The keys of the blocks that any thread of the workgroup sees some of.
uvec2 keys_needed(uvec2 seen, uint block) {
#if $skips
    if (gl_LocalInvocationID.x == 0u) { needed_first = chunk.y; needed_end = chunk.x; }
    barrier();
    if (BOUNDS > 1) atomicMin(needed_first, seen.x);
    atomicMax(needed_end, seen.y);
    barrier();
    return uvec2(BOUNDS > 1 ? needed_first - (needed_first - chunk.x) % block : chunk.x, needed_end);
#else
    return chunk;
#endif
}

// On tensor cores, weights are lifted clear of float16's subnormal numbers. These powers are the device's own, which
// are good to about as much as the rounding of their arguments.
const float WEIGHT_LIFT = 32768.0, LOG2_E = 1.44269504;
vec4 lifted_powers(vec4 scores, float shift) {
    precise vec4 exponents = scores - shift;
    // An instruction holds only one constant.
    float fifteen = uintBitsToFloat(floatBitsToUint(15.0) ^ HIDDEN_ZERO);
    return $pieces == 2 ? exp2(exponents * LOG2_E) * WEIGHT_LIFT : exp2(fma(exponents, vec4(LOG2_E), vec4(fifteen)));
}

float fall_of(float earlier, float shift) {
    precise float exponent = earlier - shift;
    return exp2(exponent * LOG2_E);
}

// What the quads of a row's result share.
struct Row { uint number; float largest; float total; float factor; ivec2 bounds; };

// For sums whose weights were `shrink` times those that make `total`.
Row row_at(uint number, float largest, float total, float shrink) {
    return Row(number, largest, total, factor_of(total, shrink), bounds_of(number));
}

void finish(Row row, uint column, vec4 sums) {
    vec4 means = means_of(sums, row.factor);
    uvec4 columns = lanes_from(column, 1u, COLUMNS);
#if $skips
    // A hidden value that is not finite makes NaN of its column, as in the product with its weight of zero.
    ivec4 last = ivec4(bits_at(ENDS + 1u, addresses(ENDS + 1u, 0u, columns)));
    means = mix(means, vec4(nan_f32()), greaterThanEqual(last, ivec4(max(row.bounds.y, 0))));
#if BOUNDS > 1
    ivec4 first = ivec4(bits_at(STARTS + 1u, addresses(STARTS + 1u, 0u, columns)));
    means = mix(means, vec4(nan_f32()), lessThan(first, row.bounds.xxxx));
#endif
#endif
    if (row.number >= QUERIES || column >= COLUMNS) return;
#if $is_split
    // The quad after a row's means says how much they count.
    store(addresses(OUT, row.number, columns), mode(OUT), means, COLUMNS - column);
    vec4 counts = vec4(row.largest, row.total, 0.0, 0.0);
    if (column == 0u) store(addresses(OUT, row.number, uvec4((COLUMNS + 3u) & ~3u)), VECTOR, counts, 4u);
#else
    store(addresses(OUT, row.number, columns), mode(OUT), completed(means, row.total), COLUMNS - column);
#endif
}

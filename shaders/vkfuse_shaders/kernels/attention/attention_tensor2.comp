// Attention of float16 with VK_NV_cooperative_matrix2: the workgroup multiplies whole blocks, and the driver moves
// them. Every row of the queries, keys and values starts on a 16-byte boundary.
layout(constant_id = 8) const uint BLOCK = 64u;
layout(constant_id = 9) const uint DEPTH = 64u;  // the width of queries and keys, in whole matrices
layout(constant_id = 10) const uint SPAN = 64u;  // that of values
layout(constant_id = 11) const uint ROWS = 64u;

$attention

layout(binding = $query + 1) readonly restrict buffer HalvesQ { float16_t halves_q[]; };
layout(binding = $key + 1) readonly restrict buffer HalvesK { float16_t halves_k[]; };
layout(binding = $value + 1) readonly restrict buffer HalvesV { float16_t halves_v[]; };

#define Left(depth) coopmat<float16_t, gl_ScopeWorkgroup, ROWS, depth, gl_MatrixUseA>
#define Right(depth, width) coopmat<float16_t, gl_ScopeWorkgroup, depth, width, gl_MatrixUseB>
#define Sums(width) coopmat<float, gl_ScopeWorkgroup, ROWS, width, gl_MatrixUseAccumulator>
#define CLAMPED gl_CooperativeMatrixClampModeConstantNV

// The masks change nothing, but tell the compiler that it may load sixteen bytes at a time.
uint aligned(uint count) { return count & ~7u; }
#define LAYOUT(blank, access, rows, columns) \
    setTensorLayoutStrideNV(setTensorLayoutDimensionNV(blank, rows, columns), aligned(row_steps[access]), 1u)
// Lines of an operand from `first` on. Away from the edges nothing needs a test.
#define LINES(blank, access, size, first, rows, columns) sliceTensorLayoutNV(LAYOUT(blank, access, size.x, size.y), first, rows, 0u, columns)
#define LOAD(matrix, halves, start, access, size, first, rows, columns, view) \
    if (first + rows <= size.x && columns == size.y) \
        coopMatLoadTensorNV(matrix, halves, start, LINES(createTensorLayoutNV(2), access, size, first, rows, columns) view); \
    else coopMatLoadTensorNV(matrix, halves, start, LINES(createTensorLayoutNV(2, CLAMPED), access, size, first, rows, columns) view)
#define AS_IT_LIES
#define SWAPPED , swapped
#define START(binding, access) aligned(array_start(binding) / 2u + origins[access])

shared vec4 results[ROWS * SPAN / 4u];
shared vec2 counts[ROWS];
shared uvec2 seen_by_row[ROWS];
shared uint common_first, common_end;

#define ELEMENT const in uint32_t row, const in uint32_t column
float masked_one(ELEMENT, const in float product, const in uint first_key) {
    return masked(vec4(product), min(first_row + row, QUERIES - 1u), uvec4(min(first_key + column, KEYS - 1u))).x;
}
float admitted_one(ELEMENT, const in float score, const in uint first_key) {
    return admitted(vec4(score), uvec4(first_key + column), seen_by_row[row]).x;
}
float larger_one(ELEMENT, const in float a, const in float b) { return max(a, b); }
float weight_of(ELEMENT, const in float score, const in float largest) { return lifted_powers(vec4(score), shift_of(largest)).x; }
float kept_of(ELEMENT, const in float earlier, const in float largest) { return fall_of(earlier, shift_of(largest)); }
float defined_one(ELEMENT, const in float weight) { return weight < 65504.0 ? weight : 0.0; }
float noted(ELEMENT, const in float largest, const in float total) {
    if (column == 0u) counts[row] = vec2(largest, total);
    return largest;
}

float larger(const in float a, const in float b) { return max(a, b); }
float together(const in float a, const in float b) { return a + b; }
float either(const in float a, const in float b) { return a; }

void main() {
    if (is_spare_group()) return;
    take_job(group_number(), ROWS, SPAN);
    uint own_row = first_row + gl_LocalInvocationID.x % ROWS;
    uvec2 seen = seen_by(own_row), needed = keys_needed(seen, BLOCK);
    if (gl_LocalInvocationID.x < ROWS) seen_by_row[gl_LocalInvocationID.x] = seen;
    // The keys that all the rows see.
    if (gl_LocalInvocationID.x == 0u) { common_first = chunk.x; common_end = chunk.y; }
    barrier();
    if (BOUNDS > 0 && own_row < QUERIES) { atomicMax(common_first, seen.x); atomicMin(common_end, seen.y); }
    barrier();
    uvec2 by_all = uvec2(common_first, common_end);

    Left(DEPTH) queries;
    LOAD(queries, halves_q, START($query, QUERY), QUERY, uvec2(QUERIES, WIDTH), first_row, ROWS, DEPTH, AS_IT_LIES);
    tensorViewNV<2, false, 1, 0> swapped = createTensorViewNV(2, false, 1, 0);
    Sums(SPAN) outs = Sums(SPAN)(0.0);
    Sums(BLOCK) largest = Sums(BLOCK)(NOTHING), total = Sums(BLOCK)(0.0);

    [[dont_unroll]] for (uint first_key = needed.x; first_key < needed.y; first_key += BLOCK) {
        Right(DEPTH, BLOCK) keys;
        LOAD(keys, halves_k, START($key, KEY), KEY, uvec2(KEYS, WIDTH), first_key, BLOCK, DEPTH, SWAPPED);
        Sums(BLOCK) scores = coopMatMulAdd(queries, keys, Sums(BLOCK)(0.0)), earlier = largest, kept, added;
        coopMatPerElementNV(scores, scores, masked_one, first_key);
        if (first_key < by_all.x || first_key + BLOCK > by_all.y) coopMatPerElementNV(scores, scores, admitted_one, first_key);

        coopMatReduceNV(largest, scores, gl_CooperativeMatrixReduceRowNV, larger);
        coopMatPerElementNV(largest, largest, larger_one, earlier);
        coopMatPerElementNV(scores, scores, weight_of, largest);
        coopMatPerElementNV(kept, earlier, kept_of, largest);
        coopMatReduceNV(added, scores, gl_CooperativeMatrixReduceRowNV, together);
        total = total * kept + added;
        if (ZEROED == UNDEFINED) {
            coopMatPerElementNV(scores, scores, defined_one);
            coopMatPerElementNV(kept, kept, defined_one);
        }

        Right(BLOCK, SPAN) values;
        LOAD(values, halves_v, START($value, VALUE), VALUE, uvec2(KEYS, COLUMNS), first_key, BLOCK, SPAN, AS_IT_LIES);
        Sums(SPAN) spread;
        coopMatReduceNV(spread, kept, gl_CooperativeMatrixReduceRowNV, either);
        outs = coopMatMulAdd(Left(BLOCK)(scores), values, outs * spread);
    }

    coopMatPerElementNV(largest, largest, noted, total);
    coopMatStore(outs, results, 0u, SPAN / 4u, gl_CooperativeMatrixLayoutRowMajor);
    barrier();
    [[dont_unroll]] for (uint at = 4u * gl_LocalInvocationID.x; at < ROWS * SPAN; at += 4u * THREADS) {
        vec2 count = counts[at / SPAN];
        finish(row_at(first_row + at / SPAN, count.x, count.y * (1.0 / WEIGHT_LIFT), WEIGHT_LIFT), at % SPAN, results[at / 4u]);
    }
}

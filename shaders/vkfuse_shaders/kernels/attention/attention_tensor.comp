// Attention on tensor cores. Each subgroup has one matrix's rows of queries, and a block of keys and values lies in shared
// memory as float16. Between the products a thread holds quads of neighbouring keys, for a few rows.
//
// With two PIECES each number is high + low / 2048 in float16, to 22 bits, and a product is
//     high * high + (high * low + low * high) / 2048.
// Numbers that were not float16 may leave its range. So the kernel bounds what that has cost each row, and marks the
// row for attention.comp unless it is within the tolerance.
layout(constant_id = 8) const uint BLOCK = 64u;
layout(constant_id = 9) const uint DEPTH = 64u;  // the width of queries and keys, in whole matrices
layout(constant_id = 10) const uint SPAN = 64u;  // that of values
layout(constant_id = 11) const uint MATRIX_M = 16u;
layout(constant_id = 12) const uint SIDE = 16u;  // of a matrix of keys or values
layout(constant_id = 13) const uint SUBGROUP = 32u;
// Whether the threads hold a matrix as probe_lines.comp expects. If not, it goes through shared memory.
layout(constant_id = 14) const bool IS_DIRECT = false;

#define PIECES ${pieces}u
#define IS_GUARDED $is_guarded
// Whether the keys and values are narrow, and can be read sixteen bytes at a time.
#define IS_IN_CELLS $is_in_cells

$attention

#define Left coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, SIDE, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_M, SIDE, gl_MatrixUseAccumulator>

// TEAM threads share a row of a matrix, and each has QUADS of its rows.
const uint TEAM = SIDE / 4u, QUADS = MATRIX_M * TEAM / SUBGROUP;
const uint STEPS = DEPTH / SIDE, ALONG = BLOCK / SIDE, ACROSS = SPAN / SIDE;
const float VALUE_LIFT = IS_GUARDED == 1 ? 64.0 : 1.0;

// A cell holds eight float16, or four sums. A spare one a line spreads the lines over the banks.
const uint KEY_PITCH = DEPTH / 8u + 1u, VALUE_PITCH = SPAN / 8u + 1u, PIECE_CELLS = BLOCK * (KEY_PITCH + VALUE_PITCH);
// Each subgroup has a passage, through which its matrices become quads and back. With IS_DIRECT only the queries use it.
const uint PASSAGE_PITCH = SIDE / 4u + 1u, PASSAGE_CELLS = THREADS / SUBGROUP * MATRIX_M * PASSAGE_PITCH;
const uint PASSAGES_AT = IS_DIRECT ? 0u : PIECES * PIECE_CELLS, PASSAGES_END = PASSAGES_AT + PASSAGE_CELLS;
shared uvec4 cells[PASSAGES_END > PIECES * PIECE_CELLS ? PASSAGES_END : PIECES * PIECE_CELLS];

// In each turn a thread moves eight keys' or values' elements, which are one or two quads of words.
const uint KEY_TURNS = (BLOCK * DEPTH / 8u - 1u) / THREADS + 1u, TURNS = KEY_TURNS + (BLOCK * SPAN / 8u - 1u) / THREADS + 1u;
uvec4 ahead[2u * TURNS];
// The largest sizes that this thread has met: among queries and keys, and among values.
vec2 tops = vec2(0.0);

uint member() { return gl_SubgroupInvocationID % TEAM; }
uint line_of(uint quad) { return gl_SubgroupInvocationID / TEAM + quad * (SUBGROUP / TEAM); }
uint row_of(uint quad) { return first_row + gl_SubgroupID * MATRIX_M + line_of(quad); }
uint passage() { return PASSAGES_AT + gl_SubgroupID * MATRIX_M * PASSAGE_PITCH; }

// NVIDIA's threads have the columns 2t, 2t + 1, 2t + 8 and 2t + 9. A swap between two makes neighbours of those.
uint own_column() { return IS_DIRECT ? member() % 2u * 8u + member() / 2u * 4u : 4u * member(); }
vec4 swapped(vec4 quad) {
    if (!IS_DIRECT) return quad;
    bool is_odd = member() % 2u == 1u;
    vec2 other = subgroupShuffleXor(is_odd ? quad.xy : quad.zw, 1u);
    return is_odd ? vec4(other, quad.zw) : vec4(quad.xy, other);
}

// Keys need no swap, as they are laid down in the order that undoes it.
uint key_in(uint line) { return IS_DIRECT ? (line & ~14u) | (line << 1 & 12u) | (line >> 2 & 2u) : line; }

void take_apart(Sums sums, out vec4 quads[QUADS]) {
    if (IS_DIRECT) {
        [[unroll]] for (uint n = 0u; n < 4u * QUADS; n++) quads[n / 4u][n % 4u] = sums[n];
        return;
    }
    coopMatStore(sums, cells, passage(), PASSAGE_PITCH, gl_CooperativeMatrixLayoutRowMajor);
    subgroupBarrier();
    [[unroll]] for (uint n = 0u; n < QUADS; n++) quads[n] = uintBitsToFloat(cells[passage() + line_of(n) * PASSAGE_PITCH + member()]);
    subgroupBarrier();
}

Left put_together(uvec2 quads[QUADS], bool is_direct) {
    Left left;
    if (is_direct) {
        [[unroll]] for (uint word = 0u; word < 2u * QUADS; word++) {
            f16vec2 pair = unpackFloat2x16(quads[word / 2u][word % 2u]);
            left[2u * word] = pair.x;
            left[2u * word + 1u] = pair.y;
        }
        return left;
    }
    [[unroll]] for (uint n = 0u; n < QUADS; n++) {
        uvec2 next = subgroupShuffleXor(quads[n], 1u);
        if (member() % 2u == 0u) cells[passage() + line_of(n) * PASSAGE_PITCH + member() / 2u] = uvec4(quads[n], next);
    }
    subgroupBarrier();
    coopMatLoad(left, cells, passage(), PASSAGE_PITCH, gl_CooperativeMatrixLayoutRowMajor);
    subgroupBarrier();
    return left;
}

uvec2 encoded(vec4 values) { return uvec2(packFloat2x16(f16vec2(values.xy)), packFloat2x16(f16vec2(values.zw))); }

uvec2 piece_of(vec4 values, uint piece) {
    if (piece == 0u) return encoded(values);
    uvec2 high = encoded(values) ^ HIDDEN_ZERO;
    precise vec4 low = (values - vec4(unpackFloat2x16(high.x), unpackFloat2x16(high.y))) * 2048.0;
    return encoded(low);
}

#define most_of(quad) max(max(quad.x, quad.y), max(quad.z, quad.w))

// Which cell of a block's keys or values a thread moves in each turn: its access, key, first column and line.
uvec4 moved_in(uint turn) {
    uint across = (turn < KEY_TURNS ? DEPTH : SPAN) / 8u, first = (turn < KEY_TURNS ? turn : turn - KEY_TURNS) * THREADS;
    // Whole matrices are added last, so that the turns share the rest.
    uint whole = first % (SIDE * across) == 0u ? first / across : 0u, index = gl_LocalInvocationID.x + (first - whole * across);
    return uvec4(turn < KEY_TURNS ? KEY : VALUE, key_in(index / across) + whole, index % across * 8u, index / across + whole);
}

void fetch(uint first_key) {
    [[unroll]] for (uint turn = 0u; turn < TURNS; turn++) {
        uvec4 at = moved_in(turn);
        uvec2 size = uvec2(KEYS, at.x == KEY ? WIDTH : COLUMNS);
#if IS_IN_CELLS
        uint cell = origins[at.x] / 8u + min(first_key + at.y, KEYS - 1u) * uint(int(row_steps[at.x]) >> 3) + min(at.z, size.y - 1u) / 8u;
        if (at.x == KEY) ahead[2u * turn] = quads_$key[array_start(${key}u) / 16u + cell];
        else ahead[2u * turn] = quads_$value[array_start(${value}u) / 16u + cell];
#else
        [[unroll]] for (uint n = 0u; n < 2u; n++) ahead[2u * turn + n] = FETCH(at.x, first_key + at.y, at.z + 4u * n, size);
#endif
    }
}

void deposit(uint first_key, bool is_ragged) {
    [[unroll]] for (uint turn = 0u; turn < TURNS; turn++) {
        uvec4 at = moved_in(turn);
        bool is_key = at.x == KEY;
        if (BLOCK * (is_key ? DEPTH : SPAN) / 8u % THREADS != 0u && at.w >= BLOCK) continue;
        uint cell = (is_key ? at.w * KEY_PITCH : BLOCK * KEY_PITCH + at.w * VALUE_PITCH) + at.z / 8u;
        uvec2 size = uvec2(KEYS, is_key ? WIDTH : COLUMNS);
        if (IS_IN_CELLS == 1 && IS_GUARDED == 0 && !(is_key && $scales_keys == 1)) {
            cells[cell] = !is_ragged || (first_key + at.y < KEYS && at.z < size.y) ? ahead[2u * turn] : uvec4(0u);
            continue;
        }
        vec4 quads[2];
        [[unroll]] for (uint n = 0u; n < 2u; n++) {
            uvec4 words = n == 0u ? ahead[2u * turn].xxyy : ahead[2u * turn].zzww;
            quads[n] = values_of(at.x, IS_IN_CELLS == 1 ? words >> uvec4(0u, 16u, 0u, 16u) & 0xffffu : ahead[2u * turn + n]);
            if (is_ragged) quads[n] = within(quads[n], first_key + at.y, at.z + 4u * n, size);
            // Spare columns are ones, or their sums would pass for ones that are too small to trust.
            if (is_ragged && !is_key && IS_GUARDED == 1) quads[n] = mix(vec4(1.0), quads[n], lessThan(at.z + 4u * n + LANES, size.yyyy));
            if (!is_key) quads[n] *= VALUE_LIFT;
            if (IS_GUARDED == 1) tops[is_key ? 0 : 1] = max(tops[is_key ? 0 : 1], most_of(abs(quads[n])));
        }
        [[unroll]] for (uint piece = 0u; piece < PIECES; piece++)
            cells[cell + piece * PIECE_CELLS] = uvec4(piece_of(quads[0], piece), piece_of(quads[1], piece));
    }
}

// Adds to `sums` the products of `count` of `lefts` and matrices in shared memory. Tensor cores truncate their sums,
// so with two pieces those must start at zero, and the small terms go first.
#define MULTIPLY(sums, lefts, count, first, gap, pitch, order) { \
    Right rights[count]; \
    [[unroll]] for (uint n = 0u; n < count; n++) coopMatLoad(rights[n], cells, first + n * gap, pitch, order); \
    if (PIECES == 2u) { \
        [[unroll]] for (uint n = 0u; n < count; n++) { \
            Right low; \
            coopMatLoad(low, cells, PIECE_CELLS + first + n * gap, pitch, order); \
            sums = coopMatMulAdd(lefts[n * PIECES + PIECES - 1u], rights[n], sums); \
            sums = coopMatMulAdd(lefts[n * PIECES], low, sums); \
        } \
        sums = sums * (1.0 / 2048.0); \
    } \
    [[unroll]] for (uint n = 0u; n < count; n++) sums = coopMatMulAdd(lefts[n * PIECES], rights[n], sums); \
}

// Makes the pieces of matrix `index` of `lefts` from this thread's quads, `quad` for each n.
#define ASSEMBLE(lefts, index, quad, is_direct) [[unroll]] for (uint piece = 0u; piece < PIECES; piece++) { \
    uvec2 words[QUADS]; \
    [[unroll]] for (uint n = 0u; n < QUADS; n++) words[n] = piece_of(quad, piece); \
    lefts[(index) * PIECES + piece] = put_together(words, is_direct); \
}

#if IS_GUARDED
shared uint top_bits[2];

// A number of the scaled operands is out by at most LOST, besides its rounding. A score and a sum may lose ALLOWED by that.
const float LOST = PIECES == 2u ? exp2(-36.0) : exp2(-25.0);
const vec2 ALLOWED = PIECES == 2u ? exp2(vec2(-21.0, -18.0)) : exp2(vec2(-12.0, -10.0));

// `proof` is a size that the terms of each of the thread's sums in this row are known to reach together.
bool is_trusted(float total, float proof, bool are_sums_finite) {
    vec2 top = uintBitsToFloat(uvec2(top_bits[0], top_bits[1]));
    bool scores_hold = LOST * 2.0 * top.x * float(WIDTH) * abs(scale / divisor) <= ALLOWED.x;
    bool sums_hold = total == 0.0 || LOST * (total + top.y * float(chunk.y - chunk.x)) <= ALLOWED.y * proof;
    return max(top.x, top.y) <= 65504.0 && scores_hold && sums_hold && are_sums_finite && isfinite_f32(total);
}
#endif

void main() {
    if (is_spare_group()) return;
    take_job(group_number(), THREADS / SUBGROUP * MATRIX_M, SPAN);
#if IS_GUARDED
    if (gl_LocalInvocationID.x < 2u) top_bits[gl_LocalInvocationID.x] = 0u;
#endif
    // The first and the end of the keys that any of the thread's rows sees, and that all of the subgroup's do.
    uvec2 seen[QUADS], by_any = chunk.yx, by_all = chunk, needed = chunk;
    [[unroll]] for (uint r = 0u; r < QUADS; r++) {
        seen[r] = BOUNDS > 0 ? seen_by(row_of(r)) : chunk;
        by_any = uvec2(min(by_any.x, seen[r].x), max(by_any.y, seen[r].y));
        if (row_of(r) < QUERIES) by_all = uvec2(max(by_all.x, seen[r].x), min(by_all.y, seen[r].y));
    }
#if BOUNDS > 0
    SHUFFLE(by_all.x, max, SUBGROUP);
    SHUFFLE(by_all.y, min, SUBGROUP);
    // The compiler leaves out its care for threads that part ways, if it knows that they do not.
    by_all = subgroupBroadcastFirst(by_all);
    needed = subgroupBroadcastFirst(keys_needed(by_any, BLOCK));
#endif
    fetch(needed.x);

    Left queries[STEPS * PIECES];
    vec4 loaded[STEPS * QUADS];
    [[unroll]] for (uint index = 0u; index < STEPS * QUADS; index++) {
        loaded[index] = QUAD_AT(QUERY, row_of(index % QUADS), index / QUADS * SIDE + 4u * member(), uvec2(QUERIES, WIDTH));
        if (IS_GUARDED == 1) tops.x = max(tops.x, most_of(abs(loaded[index])));
    }
    [[unroll]] for (uint index = 0u; index < STEPS; index++) ASSEMBLE(queries, index, loaded[index * QUADS + n], false)

    vec4 outs[QUADS * ACROSS];
    float largest[QUADS], total[QUADS], proof[QUADS];
    [[unroll]] for (uint index = 0u; index < outs.length(); index++) outs[index] = vec4(0.0);
    [[unroll]] for (uint r = 0u; r < QUADS; r++) { largest[r] = NOTHING; total[r] = proof[r] = 0.0; }

    [[dont_unroll]] for (uint first_key = needed.x; first_key < needed.y; first_key += BLOCK) {
        barrier();
        if (WIDTH < DEPTH || COLUMNS < SPAN || first_key + BLOCK > KEYS) deposit(first_key, true);
        else deposit(first_key, false);
        fetch(first_key + BLOCK);
        barrier();

        vec4 scores[QUADS * ALONG], quads[QUADS];
        uint own_key = first_key + 4u * member();
        [[unroll]] for (uint j = 0u; j < ALONG; j++) {
            Sums sums = Sums(0.0);
            MULTIPLY(sums, queries, STEPS, j * SIDE * KEY_PITCH, SIDE / 8u, KEY_PITCH, gl_CooperativeMatrixLayoutColumnMajor)
            take_apart(sums, quads);
            [[unroll]] for (uint r = 0u; r < QUADS; r++)
                scores[r * ALONG + j] = masked(quads[r], min(row_of(r), QUERIES - 1u), lanes_from(own_key + j * SIDE, 1u, KEYS));
        }
        if (first_key < by_all.x || first_key + BLOCK > by_all.y)
            [[unroll]] for (uint index = 0u; index < QUADS * ALONG; index++)
                scores[index] = admitted(scores[index], own_key + index % ALONG * SIDE + LANES, seen[index / ALONG]);

        float kept[QUADS], weakest[QUADS];
        [[unroll]] for (uint r = 0u; r < QUADS; r++) {
            float earlier = largest[r];
            vec4 own_largest = scores[r * ALONG], own_total = vec4(0.0);
            [[unroll]] for (uint j = 1u; j < ALONG; j++) own_largest = max(own_largest, scores[r * ALONG + j]);
            largest[r] = max(earlier, most_of(own_largest));
            SHUFFLE(largest[r], max, TEAM);
            float shift = shift_of(largest[r]);
            kept[r] = fall_of(earlier, shift);
            [[unroll]] for (uint j = 0u; j < ALONG; j++) {
                vec4 weights = lifted_powers(scores[r * ALONG + j], shift);
                own_total = j == 0u ? weights : own_total + weights;
                // As `defined`, where `max` may have passed a NaN on.
                if (ZEROED == UNDEFINED && IS_GUARDED == 0) weights = mix(vec4(0.0), weights, lessThan(weights, vec4(65504.0)));
                scores[r * ALONG + j] = weights;
            }
            total[r] = total[r] * kept[r] + ((own_total.x + own_total.y) + (own_total.z + own_total.w));
            if (ZEROED == UNDEFINED && IS_GUARDED == 0) kept[r] = kept[r] < 2.0 ? kept[r] : 0.0;
        }

        Left weights[ALONG * PIECES];
        [[unroll]] for (uint j = 0u; j < ALONG; j++) ASSEMBLE(weights, j, scores[n * ALONG + j], IS_DIRECT)
        [[unroll]] for (uint c = 0u; c < ACROSS; c++) {
            const bool IS_ONGOING = PIECES == 1u ? IS_DIRECT : false;
            Sums sums = Sums(0.0);
            if (IS_ONGOING) [[unroll]] for (uint n = 0u; n < 4u * QUADS; n++) sums[n] = outs[n / 4u * ACROSS + c][n % 4u] * kept[n / 4u];
            MULTIPLY(sums, weights, ALONG, BLOCK * KEY_PITCH + c * SIDE / 8u, SIDE * VALUE_PITCH, VALUE_PITCH, gl_CooperativeMatrixLayoutRowMajor)
            take_apart(sums, quads);
            [[unroll]] for (uint r = 0u; r < QUADS; r++) {
                outs[r * ACROSS + c] = IS_ONGOING ? quads[r] : fma(outs[r * ACROSS + c], vec4(kept[r]), quads[r]);
                vec4 sizes = abs(outs[r * ACROSS + c]);
                float least = min(min(sizes.x, sizes.y), min(sizes.z, sizes.w));
                weakest[r] = c == 0u ? least : min(weakest[r], least);
            }
        }
        [[unroll]] for (uint r = 0u; r < QUADS; r++) proof[r] = max(proof[r] * kept[r], weakest[r]);
    }

#if IS_GUARDED
    SHUFFLE(tops, max, SUBGROUP);
    barrier();
    if (gl_SubgroupInvocationID < 2u) atomicMax(top_bits[gl_SubgroupInvocationID], floatBitsToUint(gl_SubgroupInvocationID == 0u ? tops.x : tops.y));
    barrier();
#endif
    [[unroll]] for (uint r = 0u; r < QUADS; r++) {
        SHUFFLE(total[r], plus, TEAM);
        vec4 sizes = vec4(0.0);
        [[unroll]] for (uint c = 0u; c < ACROSS; c++) {
            sizes += abs(outs[r * ACROSS + c]);
            outs[r * ACROSS + c] = swapped(outs[r * ACROSS + c]);
        }
#if IS_GUARDED
        uint is_marked = uint(!is_trusted(total[r], proof[r], isfinite_f32(sizes.x + sizes.y + sizes.z + sizes.w)));
        SHUFFLE(is_marked, max, TEAM);
        if (member() == 0u && row_of(r) < QUERIES) write_$marks(matrix * QUERIES + row_of(r), uvec2(is_marked, 0u));
#endif
    }
    [[unroll]] for (uint r = 0u; r < QUADS; r++) {
        Row row = row_at(row_of(r), largest[r], total[r] * (1.0 / WEIGHT_LIFT), WEIGHT_LIFT * VALUE_LIFT);
        [[unroll]] for (uint c = 0u; c < ACROSS; c++) finish(row, c * SIDE + own_column(), outs[r * ACROSS + c]);
    }
}

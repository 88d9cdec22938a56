// A product whose subgroups each sum a cell of the output on tensor cores. Their threads read both operands straight from
// memory, and make float16 of them in registers.
//
// Each of a subgroup's LINES has ROWS rows, LINES apart, and COLUMNS neighbouring columns. Two of either make a matrix.
layout(constant_id = 18) const uint SIDE = 16u;
layout(constant_id = 19) const bool HOLDS_LINES = false;
layout(constant_id = 20) const uint TEAM = 1u;

#define Left coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>

$assembling
$sides

const uint DOWN = (ROWS + 1u) / 2u, ALONG = COLUMNS / 2u, SUBGROUPS = THREADS / MEMBERS;
const uint WIDTH = LINES * COLUMNS, STEP = SHARERS * TERMS;
// With half a matrix of rows, the product is made transposed. NVIDIA computes its left and right halves apart, and
// leaves out one that is never used.
#ifdef DECODES
const bool TRANSPOSES = ROWS == 1u;
#else
const bool TRANSPOSES = false;  // plain weights would have to change their registers
#endif
// Spare words spread the rows over the banks.
const uint ROW_WORDS = WIDTH + 4u;

Sums sums[DOWN * ALONG];
// NVIDIA aligns an array only for its own elements, and matrices need more than a float does.
shared vec4 offered[SUBGROUPS * SIDE * ROW_WORDS / 4u];
#define OFFERED(at) offered[(at) / 4u][(at) % 4u]

// What lies past the end may be a NaN, so both factors are put to zero there.
uint kept(uvec2 terms, uint count) { return mix(0u, 0xffffu, terms.x < count) | mix(0u, 0xffff0000u, terms.y < count); }

void multiply(uint count) {
    [[unroll]] for (uint pair = 0u; pair < TERMS / 2u; pair += 2u) {
        uvec2 rows[2u * DOWN], columns[COLUMNS];
        [[unroll]] for (uint word = 0u; word < 2u; word++) {
            uvec2 terms = terms_of(pair + word);
            [[unroll]] for (uint row = 0u; row < 2u * DOWN; row++)
                rows[row][word] = row < ROWS ? X_halves(uvec2(min(row, ROWS - 1u)), terms) & kept(terms, count) : 0u;
            [[unroll]] for (uint quad = 0u; quad < QUADS; quad++) {
#ifdef IN_HALVES
                uvec4 pairs = halves_at(terms, quad);
#else
                vec4 first = weights_at(terms.x, quad), second = weights_at(terms.y, quad);
                uvec4 pairs;
                [[unroll]] for (uint lane = 0u; lane < 4u; lane++) pairs[lane] = packFloat2x16(f16vec2(first[lane], second[lane]));
#endif
                [[unroll]] for (uint lane = 0u; lane < 4u; lane++) columns[4u * quad + lane][word] = pairs[lane] & kept(terms, count);
            }
        }
        [[unroll]] for (uint j = 0u; TRANSPOSES && j < ALONG; j++)
            sums[j] = coopMatMulAdd(left_of(columns[2u * j], columns[2u * j + 1u]), right_of(rows[0], rows[1]), sums[j]);
        if (TRANSPOSES) continue;
        Left left[DOWN];
        [[unroll]] for (uint i = 0u; i < DOWN; i++) left[i] = left_of(rows[2u * i], rows[2u * i + 1u]);
        [[unroll]] for (uint j = 0u; j < ALONG; j++) {
            Right right = right_of(columns[2u * j], columns[2u * j + 1u]);
            [[unroll]] for (uint i = 0u; i < DOWN; i++) sums[i * ALONG + j] = coopMatMulAdd(left[i], right, sums[i * ALONG + j]);
        }
    }
}

void sum_up(Cell cell, uint member) {
    uint line = gl_SubgroupInvocationID / SHARERS, own_term = gl_SubgroupInvocationID % SHARERS * TERMS;
    uint first = cell.stack / STACK * CHUNK, end = min(K, first + CHUNK), whole = end - end % STEP;
    uint k = first + member * STEP;
    cell.row += line;
    cell.column = min(cell.column + line * COLUMNS, (N - 1u) / COLUMNS * COLUMNS);
    find_starts(cell, LINES);
    MULTIPLY_STEPS(k, whole, STEP * TEAM, own_term)
    if (HAS_TAIL && k < end) {
        uint own = k + own_term < end ? k + own_term : k;
        read_step(cell, own, min(end - own, TERMS));
        arrive();
        multiply(end - min(k + own_term, end));
    }
}

void main() {
    uint own_cell = group_number() * (SUBGROUPS / TEAM) + gl_SubgroupID / TEAM, member = gl_SubgroupID % TEAM;
    // Not an early return, which would have the other parameters wait for these.
    bool has_cell = own_cell < (is_spare_group() ? 0u : CELLS);
    Cell cell = cell_at(own_cell, ROWS * LINES, WIDTH);
    [[unroll]] for (uint index = 0u; index < DOWN * ALONG; index++) sums[index] = Sums(0.0);
    if (has_cell) sum_up(cell, member);
    // Which thread holds which sum is not known, so they reach the epilogue through shared memory.
    [[dont_unroll]] for (uint i = 0u; i < DOWN; i++) {
        if (i > 0u) barrier();
        [[unroll]] for (uint j = 0u; j < DOWN * ALONG; j++) {
            uint at = gl_SubgroupID * SIDE * ROW_WORDS + j * SIDE;
            if (TRANSPOSES) {
                if (HOLDS_LINES) CLEAR_RIGHT_HALF(sums[j]);
                coopMatStore(sums[j], offered, at / 4u, ROW_WORDS / 4u, gl_CooperativeMatrixLayoutColumnMajor);
            } else if (j < ALONG) coopMatStore(sums[j], offered, at / 4u, ROW_WORDS / 4u, gl_CooperativeMatrixLayoutRowMajor);
            // The later ones move up: an index that is not a constant would take them all out of their registers.
            else sums[j - ALONG] = sums[j];
        }
        barrier();
        uint top = cell.row + i * SIDE, count = has_cell ? min(M - min(top, M), min(ROWS * LINES - i * SIDE, SIDE)) : 0u;
        uint item = member * MEMBERS + gl_SubgroupInvocationID;
        [[dont_unroll]] for (; item < count * (WIDTH / 4u); item += TEAM * MEMBERS) {
            uint line = item / (WIDTH / 4u), quad = item % (WIDTH / 4u);
            uint at = ((gl_SubgroupID - member) * SIDE + line) * ROW_WORDS + quad / QUADS + quad % QUADS * 4u * LINES;
            total4_t total = total4_t(0);
            [[unroll]] for (uint other = 0u; other < TEAM; other++, at += SIDE * ROW_WORDS)
                total += total4_t(OFFERED(at), OFFERED(at + LINES), OFFERED(at + 2u * LINES), OFFERED(at + 3u * LINES));
            uint row = top + line, column = cell.column + 4u * quad;
            FINISH(cell.stack, row, column, total)
        }
    }
}

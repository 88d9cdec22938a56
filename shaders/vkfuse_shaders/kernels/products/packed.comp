// A product on tensor cores, of operands that each thread loads straight into its registers, with no barrier.
// The WEIGHTS operand is packed in whole matrices. The other is packed in lines, or is float16 AS_STORED.
//
// With HALVES they are float32. Scaled, each element is high + low / 2048 in float16, to 22 bits, and a product is
//     high * high + (high * low + low * high) / 2048.
//
// Nothing is fetched ahead. That leaves registers for more subgroups, which hide each other's waits and epilogues.
layout(constant_id = 11) const uint WEIGHTS = 1u;
layout(constant_id = 12) const bool AS_STORED = false;
layout(constant_id = 19) const bool HOLDS_LINES = false;
// Tensor cores want their left matrix in four neighbouring registers, which only packing can arrange. So that is the weights'.
const bool IS_TRANSPOSED = WEIGHTS == 1u;
#define SIDE MATRIX_K

$product

#ifdef HALVES
const uint BLOCK = SIDE;
#else
const uint BLOCK = 2u * SIDE;
#endif
const uint OTHER = 1u - WEIGHTS, AT_ONCE = TILE_K / BLOCK;
const uint LEFTS = IS_TRANSPOSED ? ALONG : DOWN, RIGHTS = IS_TRANSPOSED ? DOWN : ALONG;
#define SUMS(left, right) sums[IS_TRANSPOSED ? right * ALONG + left : left * ALONG + right]

// Where the thread's part of the current block lies in each operand, and the way to the next block.
uvec2 at, block_steps;
// From there to each of its lines of the other operand.
uint line_offsets[2u * RIGHTS];

uvec4 quad_of(uint operand, uint offset) { return operand == A ? PACKED_A[at[A] + offset] : PACKED_B[at[B] + offset]; }

void aim(Job job, uvec2 origin, uint operand, uint blocks) {
    uint own_line = origin[operand] + gl_SubgroupInvocationID / SHARERS;
    bool is_as_stored = AS_STORED && operand == OTHER, is_scattered = is_as_stored;
#ifdef IMAGES
    is_scattered = operand == OTHER;
#endif
    block_steps[operand] = SHARERS * (is_as_stored ? 1u : LINE_COUNTS[operand]);
    at[operand] = (operand == A ? array_start(BINDING_A) : array_start(BINDING_B)) / 16u + gl_SubgroupInvocationID % SHARERS;
    at[operand] += is_as_stored ? (start_of(operand, job.stack) + job.k) / 8u : matrix_of(operand, job.stack) * blocks * block_steps[operand];
    // Sums past the edge are never stored, and there is room after the last packed line.
    if (!is_scattered) at[operand] += own_line * SHARERS;
    [[unroll]] for (uint index = 0u; operand == OTHER && index < 2u * RIGHTS; index++) {
        uint line = line_of(OTHER, min(own_line + index * SIDE / 2u, (OTHER == A ? M : N) - 1u));
        line_offsets[index] = is_scattered ? line * (AS_STORED ? steps_of(OTHER).x / 8u : SHARERS) : index * LANE_COUNT;
    }
}

#ifdef IMAGES
uvec2 tap = uvec2(0u), tap_counts, tap_steps;

void advance() {
    at[WEIGHTS] += block_steps[WEIGHTS];
    at[OTHER] += tap_steps.y;
    if (++tap.y == tap_counts.y) {
        at[OTHER] += tap_steps.x - tap.y * tap_steps.y;
        tap = uvec2(tap.x + 1u, 0u);
    }
    if (tap.x == tap_counts.x) {
        at[OTHER] += block_steps[OTHER] - tap.x * tap_steps.x;
        tap.x = 0u;
    }
}
#else
void advance() { at += block_steps; }
#endif

// A block is two matrices deep: its first and second terms, or their high and low halves.
void multiply(const uint blocks) {
    Left lefts[AT_ONCE * LEFTS * 2u];
    Right rights[AT_ONCE * RIGHTS * 2u];
    [[unroll]] for (uint block = 0u; block < blocks; block++) {
        [[unroll]] for (uint index = 0u; index < 2u * RIGHTS; index += 2u) {
            uvec4 upper = quad_of(OTHER, line_offsets[index]), lower = quad_of(OTHER, line_offsets[index + 1u]);
            rights[block * 2u * RIGHTS + index] = right_of(upper.xy, lower.xy);
            rights[block * 2u * RIGHTS + index + 1u] = right_of(upper.zw, lower.zw);
        }
        [[unroll]] for (uint index = 0u; index < 2u * LEFTS; index++) {
            uvec4 words = quad_of(WEIGHTS, index * LANE_COUNT);
            lefts[block * 2u * LEFTS + index] = left_of(words.xz, words.yw);
        }
        advance();
    }
#define PLUS(sums, left, right) coopMatMulAdd(lefts[2u * (block * LEFTS + i) + left], rights[2u * (block * RIGHTS + j) + right], sums)
#define EACH_BLOCK [[unroll]] for (uint block = 0u; block < blocks; block++)
    [[SUMS_UNROLLING]] for (uint index = 0u; index < LEFTS * RIGHTS; index++) {
        uint i = index / RIGHTS, j = index % RIGHTS;
#ifdef HALVES
        // Tensor cores truncate their sums, so these few terms join the total by themselves.
        Sums few = Sums(0.0);
        EACH_BLOCK few = PLUS(PLUS(few, 0u, 1u), 1u, 0u);
        few = few * (1.0 / 2048.0);
        EACH_BLOCK few = PLUS(few, 0u, 0u);
        SUMS(i, j) += few;
#else
        EACH_BLOCK SUMS(i, j) = PLUS(PLUS(SUMS(i, j), 0u, 0u), 1u, 1u);
#endif
    }
}

#ifdef SCALED
// With no more terms than this, asking first would take longer than it can save.
const uint SHORT = 256u;

bool lacks_all_scales(Job job, uvec2 origin) {
    uvec2 found = uvec2(0u);
    [[unroll]] for (uint first = 0u; first < max(PART_M, PART_N); first += LANE_COUNT) {
        uvec2 outer = origin + (first + gl_SubgroupInvocationID) % uvec2(PART_M, PART_N);
        found |= floatBitsToUint(vec2(scale_of(A, job.stack, outer.x), scale_of(B, job.stack, outer.y)));
    }
    return subgroupAll(found.x == 0u) || subgroupAll(found.y == 0u);
}
#endif

void main() {
    if (is_spare_group()) return;
    Job job = job_of(group_number());
    uvec2 origin = job.origin + part_origin();
    // lavapipe, which does not hold lines, ends a workgroup when one subgroup leaves before the others' barriers.
    if (HOLDS_LINES && (origin.x >= M || origin.y >= N)) return;
#ifdef SCALED
    if (HOLDS_LINES && K > SHORT && lacks_all_scales(job, origin)) return;
#endif
    uint taps = 1u;
#ifdef IMAGES
    tap_counts = TAP_COUNTS, tap_steps = TAP_STEPS * SHARERS, taps = tap_counts.x * tap_counts.y;
#endif
    uint channel_blocks = (min(K, CHUNK) - 1u) / (BLOCK * taps) + 1u;
    aim(job, origin, WEIGHTS, channel_blocks * taps);
    aim(job, origin, OTHER, channel_blocks);
    clear_sums();
    uint blocks = ((job.k_end - job.k - 1u) / (BLOCK * taps) + 1u) * taps;
    [[dont_unroll]] for (; blocks >= AT_ONCE; blocks -= AT_ONCE) multiply(AT_ONCE);
    [[dont_unroll]] for (; AT_ONCE > 1u && blocks > 0u; blocks--) multiply(1u);
    // Worked out again, these take no registers during the loop. A few more would cost a processor one workgroup in four.
    hold_parameters(HIDDEN_ZERO);
    finish_part(job_of(group_number() + HIDDEN_ZERO));
}

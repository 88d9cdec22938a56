// out[s, i, j] = epilogue(sum over k of a[s, i, k] * b[s, j, k]). Each thread keeps its part of a tile in registers.
//
// A small, deep tile has several teams of threads, which share out the terms of each slice and add up at the end. So a
// product with few outputs fills the device in one dispatch.
//
// With SCALED, only the quads that packed.comp has left are computed.
layout(constant_id = 13) const uint THREAD_M = 4u;
layout(constant_id = 14) const uint THREAD_N = 4u;
// The sums are symmetric, so only the upper tiles are computed, and each gives its mirror image too.
layout(constant_id = 15) const bool MIRRORS = false;
#define IS_UPPER MIRRORS

// Threads that ran further along k would store to the same banks.
#define RUN_K min(TILE_K, 16u)
$product

// One spare quad a row spreads the transposing stores over the banks.
const uint PITCH_A = TILE_M / 4u + 1u, PITCH_B = TILE_N / 4u + 1u;
const uint SLICE = TILE_K * (PITCH_A + PITCH_B);
const uint SUMS = THREAD_M * THREAD_N / 4u;
const uint DOWN = TILE_M / THREAD_M, ALONG = TILE_N / THREAD_N;
const uint MEMBERS = DOWN * ALONG, TEAMS = THREADS / MEMBERS;

#ifdef DOUBLES
// One load takes 16 bytes, so the halves of the quads lie apart, and start in different banks.
const uint SECOND_HALVES = BUFFERS * SLICE + 2u;
shared dvec2 slices[SECOND_HALVES + BUFFERS * SLICE];
#define quad_in(cell) dvec4(slices[cell], slices[SECOND_HALVES + (cell)])
#define lane_in(cell, lane) slices[(lane) / 2u * SECOND_HALVES + (cell)][(lane) % 2u]
#define put_quad(cell, quad) { slices[cell] = (quad).xy; slices[SECOND_HALVES + (cell)] = (quad).zw; }

// float64 has digits to spare for a whole chunk in one sum, and no registers for a second.
real4 sums[SUMS];
#define totals sums
#else
shared real4 slices[BUFFERS * SLICE];
#define quad_in(cell) slices[cell]
#define lane_in(cell, lane) slices[cell][lane]
#define put_quad(cell, quad) { slices[cell] = quad; }

real4 sums[SUMS], totals[SUMS];
#endif
// The thread's place among those of the tile.
uint team, x, y;

#ifdef FLUSHES
// A bit for each operand: whether it holds tiny numbers, whose products may underflow.
shared uint have_tiny;
// A walk takes the operands WHOLE, or parts of them: the tiny numbers, lifted, where this has a bit, and else the rest.
const int WHOLE = -1;
int parts;

real part_of(uint operand, real value) {
    bool is_tiny = OF_REAL(is_tiny)(value), takes_tiny = (parts >> operand & 1) != 0;
    if (is_tiny) atomicOr(have_tiny, 1u << operand);
    real part = mix(value, OF_REAL(lifted)(value, OF_REAL(PLACES)), is_tiny);
    return mix(is_tiny == takes_tiny ? part : real(0.0), OF_REAL(off_zero)(value), parts == WHOLE);
}
#endif

void store(uint which, uint operand, uvec2 at, real4 values, Quad bits) {
#ifdef FLUSHES
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) values[lane] = part_of(operand, values[lane]);
#endif
    uint pitch = operand == A ? PITCH_A : PITCH_B;
    uint cell = which * SLICE + (operand == A ? 0u : TILE_K * PITCH_A) + at.y * pitch + at.x / 4u;
    if (lanes_along_k(operand)) {
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) lane_in(cell + lane * pitch, at.x % 4u) = values[lane];
    } else {
        put_quad(cell, values)
    }
}

void multiply(uint which) {
    [[unroll]] for (uint own_step = 0u; own_step < TILE_K / TEAMS; own_step++) {
        uint step = team * (TILE_K / TEAMS) + own_step;
        real4 a[THREAD_M / 4u], b[THREAD_N / 4u];
        [[unroll]] for (uint i = 0u; i < THREAD_M / 4u; i++) a[i] = quad_in(which * SLICE + step * PITCH_A + y + i * DOWN);
        [[unroll]] for (uint j = 0u; j < THREAD_N / 4u; j++)
            b[j] = quad_in(which * SLICE + TILE_K * PITCH_A + step * PITCH_B + x + j * ALONG);
#ifdef DOUBLES
        // To and fro, so that each step keeps a factor of the one before. NVIDIA's driver fuses float64 only if told to.
        [[unroll]] for (uint at = 0u; at < THREAD_M * THREAD_N; at++) {
            uint i = at / THREAD_N, j = i % 2u == 0u ? at % THREAD_N : THREAD_N - 1u - at % THREAD_N;
            real left = a[i / 4u][i % 4u], right = b[j / 4u][j % 4u], sum = sums[(i * THREAD_N + j) / 4u][j % 4u];
            sums[(i * THREAD_N + j) / 4u][j % 4u] = FUSED_FMA ? fma(left, right, sum) : left * right + sum;
        }
#else
        [[unroll]] for (uint i = 0u; i < THREAD_M; i++)
            [[unroll]] for (uint j = 0u; j < THREAD_N / 4u; j++)
                sums[i * THREAD_N / 4u + j] += a[i / 4u][i % 4u] * b[j];
#endif
    }
}

// Summing in two levels: one float32 sum of thousands of like terms drifts by more than 1e-5.
void fold() {
#ifndef DOUBLES
    [[unroll]] for (uint index = 0u; index < SUMS; index++) {
        add_precisely(totals[index], sums[index]);
        sums[index] = real4(0.0);
    }
#endif
}

void clear() { [[unroll]] for (uint index = 0u; index < SUMS; index++) sums[index] = totals[index] = real4(0.0); }

#ifdef FLUSHES
// If the walk meets tiny numbers, the products of the parts are added up. The whole's stands where that is not finite.
void walk_with_tiny(Job job) {
    if (gl_LocalInvocationID.x == 0u) have_tiny = 0u;
    barrier();
    real4 of_whole[SUMS], of_parts[SUMS];
    // NVIDIA's compiler loses infinities and NaN unless these are set before the loop.
    [[unroll]] for (uint index = 0u; index < SUMS; index++) of_whole[index] = of_parts[index] = real4(0.0);
    [[dont_unroll]] for (parts = WHOLE; parts < 4; parts++) {
        if (parts != WHOLE && (have_tiny == 0u || (uint(parts) & ~have_tiny) != 0u)) continue;
        clear();
        walk(job, false);
        [[dont_unroll]] for (uint index = 0u; index < SUMS; index++) {
            if (parts == WHOLE) of_whole[index] = totals[index];
            real4 total = totals[index];
            [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
                real lowered = OF_REAL(lowered)(total[lane], 0.0, OF_REAL(PLACES) * bitCount(max(parts, 1)));
                if (parts > 0) total[lane] = OF_REAL(add)(of_parts[index][lane], lowered);
            }
            of_parts[index] = total;
        }
    }
    [[dont_unroll]] for (uint index = 0u; index < SUMS; index++) {
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++)
            totals[index][lane] = OF_REAL(isfinite)(of_parts[index][lane]) ? of_parts[index][lane] : of_whole[index][lane];
    }
}
#endif

uint cell_of(uint of_team, uint index) { return (of_team * SUMS + index) * MEMBERS + gl_LocalInvocationID.x % MEMBERS; }

real4 of_all_teams(uint index) {
    real4 total = quad_in(cell_of(0u, index));
    [[unroll]] for (uint other = 1u; other < TEAMS; other++) {
        real4 part = quad_in(cell_of(other, index));
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) total[lane] = OF_REAL(add)(total[lane], part[lane]);
    }
    return total;
}

void compute(Job job) {
    // Thirty-two neighbouring threads form a block of 4 by 8, which reads few distinct words of shared memory.
    uint thread = gl_LocalInvocationID.x % MEMBERS, block = thread / 32u;
    team = TEAMS == 1u ? 0u : gl_LocalInvocationID.x / MEMBERS;
#ifdef DOUBLES
    // Where threads pair off in both operands, a load of shared memory takes half the time.
    uvec2 within = uvec2(thread / 2u % 8u, thread % 2u + thread / 16u % 2u * 2u);
#else
    uvec2 within = uvec2(thread % 8u, thread / 8u % 4u);
#endif
    x = within.x + 8u * (block % (ALONG / 8u));
    y = within.y + 4u * (block / (ALONG / 8u));

#ifdef FLUSHES
    walk_with_tiny(job);
#else
    clear();
    walk(job, SUMS <= 4u);
#endif
    if (TEAMS > 1u) {
        [[unroll]] for (uint index = 0u; index < SUMS; index++) put_quad(cell_of(team, index), totals[index])
        barrier();
    }
#ifdef FLUSHES
    [[dont_unroll]]  // the stand-ins for flushing arithmetic are too long to repeat
#else
    [[unroll]]
#endif
    for (uint first = 0u; first < SUMS; first += TEAMS) {
        uint index = first + team, i = index / (THREAD_N / 4u), j = index % (THREAD_N / 4u);
        uint row = job.origin.x + 4u * (y + i / 4u * DOWN) + i % 4u, column = job.origin.y + 4u * (x + j * ALONG);
        Place place = Place(job.stack, row, min(column + LANES, N - 1u));
#ifdef SCALED
        if (!has_zero(scale_of(A, job.stack, row) * scales_of_columns(job.stack, column))) continue;
#endif
        if (index < SUMS && row < M && column < N) finish(place, TEAMS == 1u ? totals[first] : of_all_teams(index), N - column);
    }
#ifdef DOUBLES
    if (!MIRRORS || job.origin.x == job.origin.y) return;
    // The thread's blocks of 4 by 4, transposed. Their columns are rows of an upper tile, so none is past the end.
    [[unroll]] for (uint index = 0u; index < SUMS; index++) {
        uint i = index / THREAD_N, j = index % THREAD_N;
        uint row = job.origin.y + 4u * (x + j / 4u * ALONG) + j % 4u, column = job.origin.x + 4u * (y + i * DOWN);
        real4 turned;
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) turned[lane] = totals[((4u * i + lane) * THREAD_N + j) / 4u][j % 4u];
        if (row < M) finish(Place(job.stack, row, column + LANES), turned, 4u);
    }
#endif
}

#ifdef SCALED
// Most tiles need nothing, so a workgroup looks at up to 32 of them, far apart, and has a bit for each.
#define TILE_COUNT SPREAD.x
#define GROUP_COUNT SPREAD.y
shared uint lack_scales;

void main() {
    if (is_spare_group()) return;
    const uint LOOKERS = THREADS / 32u;
    uint thread = gl_LocalInvocationID.x, tile = group_number() + thread / LOOKERS * GROUP_COUNT;
    if (thread == 0u) lack_scales = 0u;
    barrier();
    if (tile < TILE_COUNT) {
        Job job = job_of(tile);
        uint least = ~0u;
        [[unroll]] for (uint first = 0u; first < TILE_M; first += LOOKERS) {
            uvec2 outer = job.origin + first + thread % LOOKERS;
            least = min(least, min(floatBitsToUint(scale_of(A, job.stack, outer.x)), floatBitsToUint(scale_of(B, job.stack, outer.y))));
        }
        if (least == 0u) atomicOr(lack_scales, 1u << thread / LOOKERS);
    }
    barrier();
    [[dont_unroll]] for (uint left = lack_scales; left != 0u; left &= left - 1u) {
        compute(job_of(group_number() + findLSB(left) * GROUP_COUNT));
        barrier();
    }
}
#else
void main() { if (!is_spare_group()) compute(job_of(group_number())); }
#endif

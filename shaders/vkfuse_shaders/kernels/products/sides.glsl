// What direct.comp and direct_tensor.comp share: out[s, i, j] = epilogue(sum over k of x[s, i, k] * w[s, j, k]), with no
// tiles in shared memory. The stack walks space 0, the row space 1 and the column space 2.
//
// In each step a thread reads TERMS terms of ROWS rows of x and of COLUMNS columns of w, which keep their own dtypes
// until they are in registers. The members of a team take turns along k, and add up at the end in a fixed order.
layout(constant_id = 7) const uint X_WAY = 0u;
layout(constant_id = 8) const uint W_WAY = 0u;
layout(constant_id = 9) const bool ACROSS = false;  // whether w's runs lie along j, and not along k
layout(constant_id = 10) const uint ROWS = 1u;
layout(constant_id = 11) const uint COLUMNS = 4u;
layout(constant_id = 12) const uint TERMS = 4u;
layout(constant_id = 13) const uint PHASES = 1u;  // the terms that are packed into one element of w
layout(constant_id = 14) const uint GAP = 1u;  // between the two terms of a pair
layout(constant_id = 15) const bool HAS_BLOCKS = false;  // whether the weights' scales change along k
layout(constant_id = 16) const bool HAS_TAIL = false;  // whether k ends in part of a step
layout(constant_id = 17) const bool AHEAD = false;  // whether the next step is read while this one is computed

#define M own(0u)
#define N own(1u)
#define K own(2u)
#define PITCH own(3u)  // Space 1 is walked by row * PITCH + term.
#define TEAM_BITS own(4u)
#define CELLS own(5u)
#define CHUNK own(6u)
#define STACK own(7u)  // of one chunk of k. Chunks are the outermost axis of the stack.
$defines

// How the elements of a run lie.
const uint ALIGNED = 0u, ADJACENT = 1u, STRIDED = 2u;
// The first two accesses. Their strides along k are X_STEP and W_STEP.
const uint X = 0u, W = 1u;
const uint QUADS = COLUMNS / 4u, X_LENGTH = TERMS, X_RUNS = ROWS;
const uint W_LENGTH = ACROSS ? COLUMNS : TERMS / PHASES, W_RUNS = ACROSS ? TERMS / PHASES : COLUMNS;

// A whole number that stands `shift` bits above the last place of a power of two is added to it. Conversions of
// integers are several times slower. `bias` makes a signed byte unsigned.
float float_from_byte(uint bits, uint shift, uint bias) {
    uint zero = (150u - shift << 23) + bias;
    precise float value = uintBitsToFloat(bits ^ zero) - uintBitsToFloat(zero);
    return value;
}

#ifdef HAS_FLOAT16
f16vec2 halves_from_bytes(uint bits, uint shift, uint bias) {
    uint zeros = ((25u - shift << 10) + bias) * 0x10001u;
    precise f16vec2 values = unpackFloat2x16(bits ^ zeros) - unpackFloat2x16(zeros);
    return values;
}
#endif

// The word that starts `skipped` bytes into two.
#ifdef HAS_INT64
uint bytes_from(uint low, uint high, uint skipped) { return uint(pack64(uvec2(low, high)) >> 8u * skipped); }
#else
uint bytes_from(uint low, uint high, uint skipped) { return low >> 8u * skipped | high << 1 << 31u - 8u * skipped; }
#endif

struct Place { uint stack; uint index; uvec4 columns; };

uvec4 addresses(uint access, Place place) {
    uint start = access_start(access) + offset_in(0u, access, place.stack) + offset_in(1u, access, place.index);
    return start + offsets_in(2u, access, place.columns);
}

$epilogue

// For four columns. A function here would nest calls so deep that NVIDIA's compiler stops unrolling.
#define FINISH(stack, row, column, totals) \
    if (row < M && column < N) { \
        Place place = Place(stack, row * PITCH, min(column + LANES, N - 1u)); \
        Quad product[1] = Quad[1](QUAD(totals)); \
        epilogue_store(place, epilogue_evaluate(epilogue_fetch(place), product), N - column); \
    }

// The part of the output that a team sums, by its first element.
struct Cell { uint stack; uint row; uint column; };

Cell cell_at(uint index, uint height, uint width) {
    uint across = (N - 1u) / width + 1u, down = (M - 1u) / height + 1u, line = index / across;
    return Cell(line / down, line % down * height, index % across * width);
}

// A step's terms go in pairs that are cheap to take out of w's words together.
uvec2 terms_of(uint pair) { return pair / GAP * 2u * GAP + pair % GAP + uvec2(0u, GAP); }
#define IN_W(terms, column) ACROSS ? (terms) / PHASES : uvec2(column), ACROSS ? uvec2(column) : (terms) / PHASES

$runs
$weights

uint x_starts[ROWS], w_starts[ACROSS ? 1u : COLUMNS];

// The thread's rows are `apart` from each other. Those past the end repeat the last.
void find_starts(Cell cell, uint apart) {
    uint x = access_start(X) + offset_in(0u, X, cell.stack), w = access_start(W) + offset_in(0u, W, cell.stack);
    [[unroll]] for (uint row = 0u; row < ROWS; row++)
        x_starts[row] = x + offset_in(1u, X, min(cell.row + row * apart, M - 1u) * PITCH);
    [[unroll]] for (uint column = 0u; column < (ACROSS ? 1u : COLUMNS); column++)
        w_starts[column] = w + offset_in(2u, W, min(cell.column + column, N - 1u));
#ifdef DECODES
    find_phases();
    if (!HAS_BLOCKS) read_blocks(cell, 0u);
    if (!HAS_BLOCKS) find_blocks();
#endif
}

// `count` terms from `k` on.
void read_step(Cell cell, uint k, uint count) {
    uint first = k / PHASES, length = count / PHASES;
    [[unroll]] for (uint run = 0u; run < W_RUNS; run++) {
        uint along = ACROSS ? (first + min(run, length - 1u)) * W_STEP : W_WAY == STRIDED ? first * W_STEP : first;
        uint step = ACROSS ? stride(W, AXES - 1u) : W_STEP;
        W_read(run, w_starts[ACROSS ? 0u : run] + along, step, ACROSS ? min(N - cell.column, COLUMNS) : length);
    }
    [[unroll]] for (uint row = 0u; row < ROWS; row++)
        X_read(row, x_starts[row] + (X_WAY == STRIDED ? k * X_STEP : k), X_STEP, count);
#ifdef DECODES
    if (HAS_BLOCKS) read_blocks(cell, k);
#endif
}

// What has been read becomes the step to compute, so that the next can be read meanwhile.
void arrive() {
    X_arrive();
    W_arrive();
#ifdef DECODES
    if (HAS_BLOCKS) find_blocks();
#endif
}

// The whole steps from `k` on, of which this thread's terms are `own_term` further.
#define MULTIPLY_STEPS(k, whole, advance, own_term) \
    if (AHEAD && k < whole) read_step(cell, k + own_term, TERMS); \
    [[dont_unroll]] for (; k < whole; k += advance) { \
        if (!AHEAD) read_step(cell, k + own_term, TERMS); \
        arrive(); \
        if (AHEAD) read_step(cell, (k + advance < whole ? k + advance : k) + own_term, TERMS); \
        multiply(TERMS); \
    }

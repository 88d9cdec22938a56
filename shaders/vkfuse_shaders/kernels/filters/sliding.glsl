// Sliding a window over an image. The last axis along which the window is longer than one is the *line*, and the axes
// after it are the *depth*. A thread takes RUN neighbours along the line, at WIDTH neighbouring depths. It goes through
// the window a line at a time and STEP taps at a time, and each element that it loads serves up to RUN outputs.
// The kernel has defined `Value`, and `as_value` of an element's bits.
layout(constant_id = 7) const uint RUN = 4u;
layout(constant_id = 8) const uint WIDTH = 1u;
layout(constant_id = 9) const uint STEP = 4u;
layout(constant_id = 10) const bool IS_FAR = false;  // some window is longer than its axis
layout(constant_id = 11) const uint HELD = 8u;       // positions along the line that the thread holds
layout(constant_id = 12) const bool BRANCHES = true; // elements inside the image are loaded without folding
const uint OUTPUTS = RUN * WIDTH, SPAN = RUN + STEP - 1u, ALONG = $axis_count - 1u;

#define DEPTH own(0u)
#define STRIP own(1u)    // the threads that stand side by side along the depth
#define STRIPS own(2u)
#define RUNS own(3u)     // in a line
#define ROWS own(4u)
#define LINES own(5u)    // in a window
#define IS_CONSTANT (own(6u) != 0u)
#define IMAGE access_start(0u)
#define TABLE access_start(1u)  // the weights or the footprint

// An axis along which the window is longer than one. The last four are those of `Folding` in borders.py.
struct Axis { uint count, step, taps, before, slope, low, high, period; };
#define axis_of(a, b, c, d) Axis(a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y)
Axis axes[$axis_count] = Axis[]($axes);
#define TAPS axes[ALONG].taps

// Of the first output: its address, its position along each axis, and its address without those.
uint corner, positions[$axis_count], base;
// Of the current line: its tap along each other axis, its address, and whether it lies in a constant border.
uint line_taps[$axis_count], line_start;
bool is_line_outside;
Value outside, held[HELD * WIDTH];

// Whether the thread has any outputs.
bool find_outputs() {
    uint thread = group_number() * THREADS + gl_LocalInvocationID.x;
    uint run = thread / STRIP, strip = run / RUNS, row = strip / STRIPS;
    uint depth = ((strip - row * STRIPS) * STRIP + thread - run * STRIP) * WIDTH;
    positions[ALONG] = (run - strip * RUNS) * RUN;
    base = row * axes[ALONG].count * DEPTH + depth;
    corner = base + positions[ALONG] * DEPTH;
    [[unroll]] for (uint axis = 0u; axis < ALONG; axis++) {
        positions[axis] = corner / axes[axis].step % axes[axis].count;
        base -= positions[axis] * axes[axis].step;
        line_taps[axis] = 0u;
    }
    return !is_spare_group() && row < ROWS && depth < DEPTH;
}

// Positions before the start wrap round. Those that no window reaches may give any element.
uint folded(Axis axis, uint position) {
    if (IS_FAR && axis.slope != 0u)
        position = int(position) < 0 ? axis.period - 1u - ~position % axis.period : position % axis.period;
    uint beyond = position * axis.slope + (int(position) < 0 ? axis.low : axis.high);
    return position < axis.count ? position : min(beyond, axis.count - 1u);
}

// After the window's last line comes its first again.
void next_line() {
    line_start = IMAGE + base;
    is_line_outside = false;
    bool carries = true;
    [[unroll]] for (uint n = 1u; n <= ALONG; n++) {
        uint axis = ALONG - n, position = positions[axis] + line_taps[axis] - axes[axis].before;
        line_start += folded(axes[axis], position) * axes[axis].step;
        is_line_outside = is_line_outside || (IS_CONSTANT && position >= axes[axis].count);
        line_taps[axis] += uint(carries);
        carries = line_taps[axis] == axes[axis].taps;
        if (carries) line_taps[axis] = 0u;
    }
}

#define hold(slot, position, is_outside) { \
    Quad quad = read4_$image(uvec4(line_start + (position) * DEPTH), WIDTH == 4u ? VECTOR : SPLAT); \
    [[unroll]] for (uint lane = 0u; lane < WIDTH; lane++) { \
        Value value = as_value(uvec2(quad.low[lane], quad.high[lane])); \
        held[(slot) * WIDTH + lane] = (is_outside) ? outside : value; \
    } \
}

// Holds `count` elements of the line, from the one under the first output's `tap` on.
void load(uint slot, uint count, uint tap) {
    uint first = positions[ALONG] + tap - axes[ALONG].before, end = axes[ALONG].count;
    if (BRANCHES && first < end && first + count <= end && !is_line_outside) {
        [[unroll]] for (uint n = 0u; n < count; n++) hold(slot + n, first + n, false)
    } else {
        [[unroll]] for (uint n = 0u; n < count; n++)
            hold(slot + n, folded(axes[ALONG], first + n), is_line_outside || (IS_CONSTANT && first + n >= end))
    }
}

// Output `n` has `held[n + t * WIDTH]` under tap `tap + t` after this. It follows the step before, or at the
// start of a line `load(STEP, RUN - 1u, 0u)`.
#define step_to(tap) { \
    [[unroll]] for (uint n = 0u; n < (RUN - 1u) * WIDTH; n++) held[n] = held[n + STEP * WIDTH]; \
    load(RUN - 1u, STEP, tap + RUN - 1u); \
}

uvec2 results[OUTPUTS];

void store_results() {
    uint count = axes[ALONG].count - positions[ALONG];
    if (WIDTH == 4u || (RUN % 4u == 0u && DEPTH == 1u && axes[ALONG].count % 4u == 0u)) {
        [[unroll]] for (uint n = 0u; n + 3u < OUTPUTS; n += 4u) {
            Quad quad;
            [[unroll]] for (uint lane = 0u; lane < 4u; lane++) set_lane(quad, lane, results[min(n + lane, OUTPUTS - 1u)]);
            if (n / WIDTH < count) write4_$result(uvec4(corner + n / WIDTH * DEPTH), VECTOR, quad, 4u);
        }
    } else {
        [[unroll]] for (uint n = 0u; n < RUN; n++) if (n < count) write_$result(corner + n * DEPTH, results[n]);
    }
}

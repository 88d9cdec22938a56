// One pass of out[o, k, i] = epilogue(sum over t of body(o, t, i) * exp(-2 pi i t k / n)), where o, t and i walk
// spaces 0, 1 and 2. An inverse transform is the same between two conjugations.
//
// A pass transforms lines of LENGTH points, COLUMNS apart along the axis. It continues from passes whose lengths
// multiply to BEFORE, and stores its results in Stockham's order, so the last pass leaves them sorted.
//
// A workgroup brings LINES lines into shared memory, and takes them through a stage for each radix, in place. That
// leaves them with their digits reversed, which the store undoes. No step mixes two lines.
//
// A length with a large prime factor is a convolution with a chirp (Bluestein). If the pass CONVOLVES, its lines are
// padded to SIZE points, go forth through the stages, are multiplied by a filter and come back through the same stages.
#define CONVOLVES $convolves
// A kernel is either fixed to the constants from FIXED_FLAGS on, or takes them as parameters and serves all lengths.
#define IS_FIXED $is_fixed
layout(constant_id = 7) const uint CAPACITY = 1u;  // in points
layout(constant_id = 8) const uint MOST_LINES = 1u;
// The quads that a thread loads while its workgroup works on the lines before: none, or all that it has.
layout(constant_id = 9) const uint AHEAD = 0u;
layout(constant_id = 10) const uint FIXED_FLAGS = 0u;
layout(constant_id = 11) const uint FIXED_SIZE = 1u;
layout(constant_id = 12) const uint FIXED_LINE_BITS = 0u;
layout(constant_id = 13) const uint FIXED_PITCH = 1u;
layout(constant_id = 14) const uint FIXED_RADICES = 0u;  // a byte each
layout(constant_id = 15) const uint FIXED_FURTHER_RADICES = 0u;
layout(constant_id = 16) const uint FIXED_LOADING = 0u;  // see `hand_of`
layout(constant_id = 17) const uint FIXED_STORING = 0u;

#if IS_FIXED
#define SETTING(constant, word) constant
#define UNROLLED [[unroll]]
#else
#define SETTING(constant, word) own(word)
#define UNROLLED [[dont_unroll]]
#endif
uint flags = SETTING(FIXED_FLAGS, 0u);  // not a constant: glslang mistranslates `true && constant`
#define SIZE SETTING(FIXED_SIZE, 1u)
#define LINE_BITS SETTING(FIXED_LINE_BITS, 2u)
#define PITCH SETTING(FIXED_PITCH, 3u)
#define RADICES SETTING(FIXED_RADICES, 4u)
#define FURTHER_RADICES SETTING(FIXED_FURTHER_RADICES, 5u)
#define LOADING SETTING(FIXED_LOADING, 6u)
#define STORING SETTING(FIXED_STORING, 7u)
#define LINES (1u << LINE_BITS)
#define LENGTH (CONVOLVES != 0 ? $chirp_parts.x / 2u : SIZE)
#define LINES_IN_ALL $lines.x
#define LINES_AT_ONCE $lines.y  // those of all workgroups, which take further ones in rounds
// Each with the multiplier and shift that divide by it.
#define INNER uvec3($inner.x, $by_inner)
#define COLUMNS uvec3($columns.x, $by_columns)
#define BEFORE uvec3($before.x, $by_before)
#define TAKEN $ends.x  // the body's elements along the axis, after which come zeros
#define GIVEN $ends.y  // the epilogue's
#define WHOLE $whole.x  // n
#define BEHIND $whole.y  // how far the filter reaches below zero
#define SCALE real_of($scale)
#define STAGES_CIRCLE Circle(SIZE * (has(CONTINUES) ? BEFORE.x : 1u), real_of($stages_quarter))
#define HALVES_CIRCLE Circle(2u * LENGTH, real_of($halves_quarter))
#define CHIRP_CIRCLE Circle($chirp_parts.x, real_of($chirp_quarter))
#define CHIRP_INVERSE $chirp_inverse

// As `Flag` in passes.py.
const uint LOADS_ACROSS = 1u, STORES_ACROSS = 2u, HAS_INNER = 4u, HAS_COLUMNS = 8u, CONTINUES = 16u;
const uint CONJUGATES_FIRST = 32u, CONJUGATES_LAST = 64u, LOADS_PAIRS = 128u, STORES_PAIRS = 256u;
const uint LOADS_VECTORS = 512u, STORES_VECTORS = 1024u, TAKES_HALF = 2048u, GIVES_HALF = 4096u;
const uint CHIRPS_FIRST = 8192u, CHIRPS_LAST = 16384u, MAKES_FILTER = 32768u, IS_PADDED = 65536u, IS_CUT = 131072u;
#define has(flag) ((flags & (flag)) != 0u)

struct Place { uint outer; uvec4 along; uint inner; };

uvec4 addresses(uint access, Place place) {
    uint line = offset_in(0u, access, place.outer) + (has(HAS_INNER) ? offset_in(2u, access, place.inner) : 0u);
    return access_start(access) + line + offsets_in(1u, access, place.along);
}

$body
$epilogue

Real real_of(uvec2 bits) { return $real_of_bits; }
Complex lane_value(body_values values, uint lane) { return $lane_value; }
void set_result(inout Quad results[$results], uint lane, Complex z) { $set_result }
#if CONVOLVES
Complex filter_at(uint k) { return $filter_at; }
#endif

shared Complex points[CAPACITY];
// Whether any line has numbers near an end of the range, and then the largest magnitude in each.
shared bool is_extreme;
shared uint magnitudes[MOST_LINES];

// For numbers within a workgroup.
struct Divisor { uint value; uint multiplier; };
Divisor divisor(uint value) { return Divisor(value, 0x80000000u / value + 1u); }

uint over(uint x, Divisor by) {
    uint high, low;
    umulExtended(2u * x, by.multiplier, high, low);
    return IS_FIXED != 0 ? x / by.value : high;
}

// For any number.
uint over(uint x, uvec3 by) {
    uint high, low;
    umulExtended(x, by.y, high, low);
    return by.x == 1u ? x : (high + ((x - high) >> 1)) >> by.z;
}

struct Line { uint outer; uint column; uint inner; uint frequency; };

// `frequency` is the part of the results' index that earlier passes have settled.
Line line_of(uint line) {
    uint index = min(line, LINES_IN_ALL - 1u);
    uint upper = has(HAS_INNER) ? over(index, INNER) : index, outer = has(HAS_COLUMNS) ? over(upper, COLUMNS) : upper;
    uint column = has(HAS_COLUMNS) ? upper - outer * COLUMNS.x : 0u;
    return Line(outer, column, index - upper * INNER.x, has(CONTINUES) ? column - over(column, BEFORE) * BEFORE.x : 0u);
}

#define taken_at(line, j) (has(HAS_COLUMNS) ? (line).column + (j) * COLUMNS.x : (j))
#define given_at(line, j) \
    (((line).column - (line).frequency) * LENGTH + (has(CONTINUES) ? (line).frequency + (j) * BEFORE.x : (j)))

// In shared memory a line has a row for each value of its first digit. Rows are an odd number of points apart, so a
// step in either digit reaches another bank.
const uint MOST_STAGES = 8u;
uint radix_of(uint stage) { return ((stage < 4u ? RADICES : FURTHER_RADICES) >> (8u * (stage % 4u))) & 255u; }
Divisor row, digits[MOST_STAGES];
uint stage_count, row_pitch, spare_place, carries[MOST_STAGES];

void lay_out() {
    uint first = max(radix_of(0u), 1u), done = first;
    row = divisor(SIZE / first);
    row_pitch = row.value | 1u;
    spare_place = first * row_pitch;
    stage_count = min(radix_of(0u), 1u);
    uint span = row.value, wrap = spare_place;
    [[unroll]] for (uint stage = 1u; stage < MOST_STAGES; stage++) {
        uint radix = max(radix_of(stage), 1u);
        stage_count += min(radix_of(stage), 1u);
        digits[stage] = divisor(done);
        carries[stage] = radix == 1u ? 0u : span / radix - wrap;
        wrap = span;
        span /= radix;
        done *= radix;
    }
}

uint natural(uint j) { return j + over(j, row) * (row_pitch - row.value); }

// Where the stages leave frequency k. Only `known` of its digits may be other than zero.
uint reversed(uint k, uint known) {
    uint place = k * row_pitch;
    [[unroll]] for (uint stage = 1u; stage < MOST_STAGES; stage++)
        if (IS_FIXED == 0 || stage < known) place += over(k, digits[stage]) * carries[stage];
    return place;
}

#define result_place(k) (CONVOLVES != 0 ? natural(k) : reversed(k, stage_count))
// The transform of real numbers needs only half the rows. The others would hold the conjugates.
#define SKIPS_ROWS (CONVOLVES == 0 && has(GIVES_HALF) && !has(LOADS_PAIRS | HAS_COLUMNS) && stage_count > 1u)

// Each line has a team of threads, whose members lie LINES apart. The mask tells the compiler their range.
#define THREAD (gl_LocalInvocationID.x & (THREADS - 1u))
#define OWN_LINE (THREAD & (LINES - 1u))
#define MEMBER (THREAD >> LINE_BITS)
#define TEAM (THREADS >> LINE_BITS)
// A member's part of `count` items, each of which is `item` in turn.
#define EACH_ITEM(item, count) \
    for (uint start = 0u, item = MEMBER; start < (count); start += TEAM, item += TEAM) \
        if (start + TEAM <= (count) || item < (count))

// Four elements of one line: as many points or, if they are real and in pairs, half as many. Those of all threads lie
// before point `end`.
struct Hand { uint line; uvec4 point; uvec4 element; uint end; };

// `how` has the logarithm of the threads that share a line, and in its upper half the hands that each has there.
uint hand_count(uint how) { return ((how >> 16) << (LINE_BITS + (how & 31u))) / THREADS; }

Hand hand_of(uint which, uint how, bool is_across, bool in_pairs, bool is_vector) {
    uint bits = how & 31u, sweep = which / (how >> 16), run = (in_pairs ? 2u : 4u) << bits;
    uint line = is_across ? OWN_LINE : (THREAD >> bits) + sweep * (THREADS >> bits);
    uint member = is_across ? MEMBER : THREAD & ((1u << bits) - 1u), start = (which - sweep * (how >> 16)) * run;
    uvec4 steps = in_pairs ? LANES / 2u : LANES;
    uvec4 point = start + (is_vector ? 2u * member + steps : member + (steps << bits));
    return Hand(line, point, in_pairs ? 2u * point + LANES % 2u : point, start + run);
}

const bool TAKES_REALS = $takes_reals, GIVES_REALS = $gives_reals;
// Half a spectrum has one point more than the pairs that it stands for.
#define LOADS_SPARE (GIVES_REALS && has(STORES_PAIRS))
#define STORES_SPARE (TAKES_REALS && has(LOADS_PAIRS))
#define LOADED (LENGTH + uint(LOADS_SPARE))
#define loading_hand(which) hand_of(which, LOADING, has(LOADS_ACROSS), STORES_SPARE, has(LOADS_VECTORS))

body_loads fetch(uint first_line, uint which) {
    Hand hand = loading_hand(which);
    Line line = line_of(first_line + hand.line);
    uvec4 along = taken_at(line, hand.element);
    if (IS_FIXED == 0 || CONVOLVES != 0 || has(IS_PADDED) || hand.end > LOADED) {
        along = min(along, TAKEN - 1u);
        if (has(LOADS_VECTORS)) along.x &= ~3u;
    }
    return body_fetch(Place(line.outer, along, line.inner));
}

const uint HUGE = uint(2 * BIAS_$f - 36) * FIELD_$f, TINY = 56u * FIELD_$f;

// `sizes` has the largest magnitude of any hand, and one less than the least that is not zero.
void put(uint first_line, uint which, body_loads loads, inout uvec2 sizes) {
    Hand hand = loading_hand(which);
    Line line = line_of(first_line + hand.line);
    Quad no_results[1];
    body_values values = body_evaluate(loads, no_results);
    Complex before = Complex(0.0);
    Real sum = 0.0;
    uint size = 0u;
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
        uint t = taken_at(line, hand.element[lane]), j = hand.point[lane];
        Complex z = has(IS_PADDED) && t >= TAKEN ? Complex(0.0) : lane_value(values, lane);
        // Without pairs, a real result is twice the real part of what half the spectrum gives.
        if (!TAKES_REALS && has(TAKES_HALF) && (t == 0u || 2u * t == WHOLE))
            z = Complex(LOADS_SPARE ? z.x : multiply_$f(z.x, 0.5), 0.0);
        if (!TAKES_REALS && has(CONJUGATES_FIRST)) z = conj_$c(z);
#ifdef FLUSHES_$f
        size = max(size, magnitude_$c(z));
#else
        sum += TAKES_REALS ? abs(z.x) : abs(z.x) + abs(z.y);
        size = magnitude_$f(sum);
#endif
        if ((!STORES_SPARE || lane % 2u == 1u) && (hand.end <= LOADED || j < LOADED)) {
            uint at = LOADS_SPARE && hand.end > LENGTH && j == LENGTH ? spare_place : natural(j);
            points[hand.line * PITCH + at] = STORES_SPARE ? Complex(before.x, z.x) : z;
        }
        before = z;
    }
    sizes = uvec2(max(sizes.x, size), min(sizes.y, size - 1u));
}

// Lines are moved away from the ends of the range, where sums would overflow or lose bits, and back afterwards.
void rescale(Real factor, int direction) {
    int shift = magnitudes[OWN_LINE] > HUGE ? -60 : magnitudes[OWN_LINE] < TINY ? 60 : 0;
    [[dont_unroll]] EACH_ITEM(j, PITCH) {
        uint at = OWN_LINE * PITCH + j;
        points[at] = scaled_$c(scaled_$c(points[at], factor), two_to_$f(direction * shift));
    }
    barrier();
}

void measure() {
    if (MEMBER == 0u) magnitudes[OWN_LINE] = 0u;
    barrier();
    uint size = 0u;
    [[dont_unroll]] EACH_ITEM(j, LOADED)
        size = max(size, magnitude_$c(points[OWN_LINE * PITCH + (j == LENGTH ? spare_place : natural(j))]));
    atomicMax(magnitudes[OWN_LINE], size);
    barrier();
}

// From the transform of pairs of real numbers to twice the first half of their own. The way back is its conjugate.
void mix_halves(bool is_first) {
    $over_halves EACH_ITEM(k, LENGTH / 2u + 1u) {
        uint at = OWN_LINE * PITCH + (is_first ? natural(k) : result_place(k));
        uint opposite = is_first ? natural(LENGTH - k) : result_place(LENGTH - k);
        opposite = OWN_LINE * PITCH + (k == 0u ? spare_place : opposite);
        Complex a = points[at], b = points[k == 0u && !is_first ? at : opposite];
        Complex sum = Complex(a.x + b.x, a.y - b.y);
        Complex turned = times(Complex(a.x - b.x, a.y + b.y), root(k, HALVES_CIRCLE));
        points[opposite] = Complex(sum.x - turned.y, -sum.y - turned.x);
        points[at] = Complex(sum.x + turned.y, sum.y - turned.x);
    }
    barrier();
}

// Several points at once hide each other's latency.
#define EACH_AT_ONCE(item, count) \
    [[dont_unroll]] for (uint start = MEMBER; start < (count); start += (IS_FIXED + 1u) * TEAM) \
        [[unroll]] for (uint turn = 0u, item = start; turn <= IS_FIXED; turn++, item += TEAM)

void chirp_first(Line line) {
    EACH_AT_ONCE(j, LENGTH) {
        uint at = OWN_LINE * PITCH + natural(min(j, LENGTH - 1u)), t = CONVOLVES != 0 ? j : taken_at(line, j);
        bool is_behind = has(MAKES_FILTER) && WHOLE - t <= BEHIND;
        Complex z = chirp(is_behind ? WHOLE - t : t, CHIRP_CIRCLE, CHIRP_INVERSE);
        if (j < LENGTH) z = has(MAKES_FILTER) ? conjugate(z) : times(points[at], z);
        if (j < LENGTH) points[at] = CONVOLVES != 0 || t < TAKEN || is_behind ? z : Complex(0.0);
    }
    [[dont_unroll]] for (uint j = LENGTH + MEMBER; j < SIZE; j += TEAM)
        points[OWN_LINE * PITCH + natural(j)] = Complex(0.0);
    barrier();
}

void chirp_last(Line line) {
    uint count = CONVOLVES != 0 ? min(LENGTH, GIVEN) : LENGTH;
    EACH_AT_ONCE(k, count) {
        uint at = OWN_LINE * PITCH + result_place(min(k, count - 1u));
        Complex z = chirp(CONVOLVES != 0 ? k : given_at(line, k), CHIRP_CIRCLE, CHIRP_INVERSE);
        if (k < count) points[at] = times(conjugate(points[at]), z);
    }
    barrier();
}

// The way back takes the transposes of the stages, in the opposite order. A fixed kernel turns within the last.
const uint FORTH = 0u, TURNING = 1u, BACK = 2u;
struct Stage { uint done; uint gap; uint way; bool is_twiddled; bool is_filtered; };

$butterflies

// A butterfly takes the points that share the digits `k` of their frequency, and those of their time that are `within`.
void run_stage(uint which, uint way, Line line) {
    uint radix = radix_of(which), done = 1u;
    [[unroll]] for (uint other = 0u; other < MOST_STAGES; other++) done *= other < which ? radix_of(other) : 1u;
    uint span = SIZE / (done * radix), all_rows = radix_of(0u);
    bool is_twiddled = which > 0u || has(CONTINUES), is_filtered = way != FORTH && which + 1u == stage_count;
    Stage stage = Stage(done, which == 0u ? row_pitch : span, way, is_twiddled, is_filtered);
    bool skips = SKIPS_ROWS && which > 0u;
    Divisor rows = divisor(all_rows / 2u + 1u), frequencies = divisor(skips ? done / all_rows * rows.value : done);
    UNROLLED EACH_ITEM(item, frequencies.value * span) {
        uint within = over(item, frequencies), k = item - within * frequencies.value;
        if (skips) k += over(k, rows) * (all_rows - rows.value);
        uint turn = (has(CONTINUES) ? line.frequency + k * BEFORE.x : k) * span;
        Complex w1 = Complex(0.0), w4 = w1;
        if (is_twiddled) w1 = root(turn, STAGES_CIRCLE);
        if (is_twiddled && radix > 5u) w4 = root(4u * turn, STAGES_CIRCLE);
        uint at = OWN_LINE * PITCH + reversed(k, which) + within;
#define ON_RADIX(n) case n: butterfly_##n(stage, at, k, w1, w4); break;
        switch (int(radix)) { $radices }
    }
    barrier();
}

void store(uint first_line, Real factor) {
    uint count = STORES_SPARE ? LENGTH + 1u : has(GIVES_HALF) && !has(HAS_COLUMNS) ? LENGTH / 2u + 1u : LENGTH;
    Complex scale = Complex(factor, has(CONJUGATES_LAST) ? -factor : factor);
    $over_stores for (uint which = 0u; which < hand_count(STORING); which++) {
        Hand hand = hand_of(which, STORING, has(STORES_ACROSS), LOADS_SPARE, has(STORES_VECTORS));
        Line line = line_of(first_line + hand.line);
        uvec4 along = given_at(line, hand.element);
        bool may_pass = IS_FIXED == 0 || CONVOLVES != 0 || hand.end > count;
        if (first_line + hand.line >= LINES_IN_ALL || (may_pass && hand.point.x >= count)) continue;
        Quad results[$results];
        uint wanted = 0u;
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
            uint k = may_pass ? min(hand.point[lane], count - 1u) : hand.point[lane];
            wanted += uint(k == hand.point[lane] && (!has(IS_CUT) || along[lane] < GIVEN));
            bool is_mirrored = SKIPS_ROWS && 2u * (k - over(k, digits[1]) * digits[1].value) > digits[1].value;
            uint at = result_place(is_mirrored ? LENGTH - k : k);
            if (STORES_SPARE && may_pass && k == LENGTH) at = spare_place;
            Complex z = points[hand.line * PITCH + at];
            z = Complex(multiply_$f(z.x, scale.x), multiply_$f(z.y, is_mirrored ? -scale.y : scale.y));
            if (has(GIVES_HALF) && !STORES_SPARE && (along[lane] == 0u || 2u * along[lane] == WHOLE)) z.y = 0.0;
            set_result(results, lane, LOADS_SPARE && lane % 2u == 1u ? z.yx : z);
        }
        Place place = Place(line.outer, may_pass || has(IS_CUT) ? min(along, GIVEN - 1u) : along, line.inner);
        epilogue_store(place, epilogue_evaluate(epilogue_fetch(place), results), wanted);
    }
}

void main() {
    if (is_spare_group()) return;
    lay_out();
    uint first_line = group_number() << LINE_BITS;
    body_loads ahead[AHEAD + 1u];
    [[unroll]] for (uint which = 0u; which < AHEAD; which++) ahead[which] = fetch(first_line, which);
    if (THREAD == 0u) is_extreme = false;
    bool has_next;
    [[dont_unroll]] do {
        barrier();
        uvec2 sizes = uvec2(0u, ~0u);
        [[unroll]] for (uint which = 0u; which < AHEAD; which++) put(first_line, which, ahead[which], sizes);
        [[dont_unroll]] for (uint which = 0u; AHEAD == 0u && !has(MAKES_FILTER) && which < hand_count(LOADING); which++)
            put(first_line, which, fetch(first_line, which), sizes);
        if (sizes.x > HUGE || sizes.y < TINY) is_extreme = true;
        has_next = IS_FIXED != 0 && LINES_IN_ALL - first_line > LINES_AT_ONCE;
        if (has_next) {
            [[unroll]] for (uint which = 0u; which < AHEAD; which++)
                ahead[which] = fetch(first_line + LINES_AT_ONCE, which);
        }
        barrier();

        bool is_rescaled = is_extreme;
        if (is_rescaled) {
            measure();
            rescale(1.0, 1);
        }
        Line line = line_of(first_line + OWN_LINE);
        if (LOADS_SPARE) mix_halves(true);
        if (CONVOLVES != 0 || has(CHIRPS_FIRST)) chirp_first(line);
#if IS_FIXED
        $stages
#else
        [[dont_unroll]] for (uint step = 0u; step < stage_count << CONVOLVES; step++)
            run_stage(min(step, 2u * stage_count - 1u - step), step < stage_count ? FORTH : BACK, line);
#endif
        if (CONVOLVES != 0 || has(CHIRPS_LAST)) chirp_last(line);
        if (STORES_SPARE) mix_halves(false);
        if (is_rescaled) rescale(SCALE, -1);
        store(first_line, is_rescaled ? 1.0 : SCALE);
        first_line += LINES_AT_ONCE;
    } while (has_next);
}

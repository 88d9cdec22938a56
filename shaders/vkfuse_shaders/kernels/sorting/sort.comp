// One stage of a merge sort of entries.
//
// A stage cuts each row's COUNT entries into spans, and leaves the first KEPT of each span in order. Spans that fit a
// tile go through a bitonic network in shared memory, several to a workgroup; it skips what cannot reach the first
// KEPT. A longer span is two ordered halves, and each workgroup merges one tile of the result (a merge path).
layout(constant_id = 7) const uint ORIGIN = 0u;
layout(constant_id = 8) const bool LAST = true;
layout(constant_id = 9) const bool MERGES = false;
// Where the entries come from: the array; the earlier stage; the hands whose leaders that stage kept (leaders.comp).
const uint FROM_ARRAY = 0u, FROM_EARLIER = 1u, FROM_HANDS = 2u;
const uint TILE = ${tile}u;
const uint SHARE = TILE / THREADS;

#define ROWS own(0u)
#define COUNT own(1u)
#define HALF_SPAN own(2u)
#define SPANS own(3u)
#define KEPT own(4u)
#define COUNT_AFTER own(5u)
#define ORDER own(6u)
#define GIVES_INDICES own(7u)
#define LENGTH $length.x
#define HANDS $hands.x
#define HAND_SIZE $hands.y

shared uint tile[(WIDTH == 8u ? 3u : 2u) * TILE];

Entry held(uint at) { return Entry(WIDTH == 8u ? tile[(WIDTH / 8u) * 2u * TILE + at] : 0u, tile[at], tile[TILE + at]); }

void hold(uint at, Entry entry) {
    if (WIDTH == 8u) tile[(WIDTH / 8u) * 2u * TILE + at] = entry.x;
    tile[at] = entry.y;
    tile[TILE + at] = entry.z;
}

Entry fetch(uint row, uint at) {
    if (ORIGIN == FROM_EARLIER) return earlier_entry(row * COUNT + at);
    if (ORIGIN == FROM_HANDS) {
        at = earlier_entry(row * (COUNT / HAND_SIZE) + at / HAND_SIZE).z % HANDS + at % HAND_SIZE * HANDS;
        if (at >= LENGTH) return PADDING;
    }
    return Entry(order_key(element(row, at), WIDTH, ORDER), at);
}

void deliver(uint row, uint at, Entry entry) {
    at += row * COUNT_AFTER;
    if (LAST) write_result(at, GIVES_INDICES != 0u ? uvec2(entry.z, 0u) : element(row, entry.z));
    else write_later(at, entry);
}

void order_pair(uint first, uint second) {
    Entry a = held(first), b = held(second);
    if (precedes(b, a)) {
        hold(first, b);
        hold(second, a);
    }
}

// Number `n` of the positions that lie in the first `live` of each `size`. Both are powers of two.
uint among_first(uint n, uint live, uint size) { return ((n >> findMSB(live)) * size) | (n & (live - 1u)); }

void sort_spans(uint thread) {
    uint span = 2u * HALF_SPAN, span_bits = findMSB(span), first_span = group_number() * (TILE >> span_bits);
    [[dont_unroll]] for (uint at = thread; at < TILE; at += THREADS) {
        uint number = first_span + (at >> span_bits), row = number / SPANS;
        uint source = (number - row * SPANS) * span + (at & (span - 1u));
        Entry entry = PADDING;
        if (row < ROWS && source < COUNT) entry = fetch(row, source);
        hold(at, entry);
    }
    barrier();
    uint wanted = 1u << findMSB(2u * KEPT - 1u);
    [[dont_unroll]] for (uint size = 2u; size <= span; size *= 2u) {
        // Each of the first half meets its mirror image in the second. Both end up bitonic, the first the less.
        uint width = min(size / 2u, wanted), live = min(size, wanted), blocks = TILE >> findMSB(size);
        [[dont_unroll]] for (uint pair = thread; pair < blocks * width; pair += THREADS) {
            uint first = among_first(pair, width, size);
            order_pair(first, (first ^ (width - 1u)) + size / 2u);
        }
        barrier();
        [[dont_unroll]] for (uint gap = width / 2u; gap > 0u; gap /= 2u) {
            [[dont_unroll]] for (uint pair = thread; pair < blocks * live / 2u; pair += THREADS) {
                uint first = among_first(among_first(pair, gap, 2u * gap), live, size);
                order_pair(first, first + gap);
            }
            barrier();
        }
    }
    [[dont_unroll]] for (uint n = thread; n < (TILE >> span_bits) * wanted; n += THREADS) {
        uint at = among_first(n, wanted, span), rank = at & (span - 1u);
        uint number = first_span + (at >> span_bits), row = number / SPANS;
        uint target = (number - row * SPANS) * KEPT + rank;
        if (row < ROWS && rank < KEPT && target < COUNT_AFTER) deliver(row, target, held(at));
    }
}

// How many of the first `rank` merged entries come from the first of two ordered runs that lie end to end.
#define SPLIT(result, ENTRY, rank, first_count, second_count) {                                \
    uint high = min(rank, first_count);                                                        \
    result = rank - min(rank, second_count);                                                   \
    [[dont_unroll]] while (result < high) {                                                    \
        uint middle = result + ((high - result) >> 1);                                         \
        if (precedes(ENTRY(middle), ENTRY(first_count + rank - 1u - middle))) result = middle + 1u; \
        else high = middle;                                                                    \
    }                                                                                          \
}

void merge_halves(uint thread) {
    uint tiles = (KEPT + TILE - 1u) / TILE, number = group_number() / tiles;
    uint row = number / SPANS, span = number - row * SPANS, start = span * 2u * HALF_SPAN;
    uint first_count = min(HALF_SPAN, COUNT - start), second_count = min(HALF_SPAN, COUNT - start - first_count);
    uint total = min(KEPT, first_count + second_count);
    uint begin = min(total, (group_number() - number * tiles) * TILE), count = min(TILE, total - begin);
    if (thread < 2u) {
        uint rank = begin + thread * count, taken;
#define IN_SPAN(at) fetch(row, start + at)
        SPLIT(taken, IN_SPAN, rank, first_count, second_count)
        tile[thread] = taken;
    }
    barrier();
    uint skipped = tile[0], firsts = tile[1] - skipped, seconds = count - firsts;
    barrier();
    [[dont_unroll]] for (uint at = thread; at < count; at += THREADS)
        hold(at, fetch(row, start + (at < firsts ? skipped + at : first_count + (begin - skipped) + (at - firsts))));
    barrier();

    uint rank = min(thread * SHARE, count), i;
    SPLIT(i, held, rank, firsts, seconds)
    uint j = firsts + rank - i;
    Entry merged[SHARE];
    Entry a = i < firsts ? held(i) : PADDING, b = j < count ? held(j) : PADDING;
    [[unroll]] for (uint n = 0u; n < SHARE; n++) {
        bool takes_a = precedes(a, b);
        merged[n] = takes_a ? a : b;
        i += uint(takes_a);
        j += uint(!takes_a);
        Entry next = (takes_a ? i < firsts : j < count) ? held(takes_a ? i : j) : PADDING;
        a = takes_a ? next : a;
        b = takes_a ? b : next;
    }
    // Through shared memory once more, so that neighbouring threads write neighbouring entries.
    barrier();
    [[unroll]] for (uint n = 0u; n < SHARE; n++) hold(thread * SHARE + n, merged[n]);
    barrier();
    [[dont_unroll]] for (uint at = thread; at < count; at += THREADS) deliver(row, span * KEPT + begin + at, held(at));
}

void main() {
    if (is_spare_group()) return;
    if (MERGES) merge_halves(gl_LocalInvocationID.x);
    else sort_spans(gl_LocalInvocationID.x);
}

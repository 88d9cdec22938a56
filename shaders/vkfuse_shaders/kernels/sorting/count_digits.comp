// totals[row, digit, span] = how many elements of a span of tiles have that digit, and
// rests[row, tile, digit] = how many of those lie in this tile and the later ones of its span.
// So a tile's elements of one digit start at the running sum of `totals`, less its `rests`.
shared uint counts[DIGITS];

void main() {
    if (is_spare_group()) return;
    uint thread = gl_LocalInvocationID.x, row = group_number() / SPANS, span = group_number() - row * SPANS;
    uint first = span << SPAN_BITS, count = 0u;
    counts[thread] = 0u;
    [[dont_unroll]] for (uint tile = min(TILES, span + 1u << SPAN_BITS); tile-- > first; ) {
        uvec2 bits[SHARE];
        uint start = tile * TILE + thread;
        [[unroll]] for (uint n = 0u; n < SHARE; n++) bits[n] = element(row, start + n * THREADS);
        barrier();
        [[unroll]] for (uint n = 0u; n < SHARE; n++)
            if (start + n * THREADS < LENGTH) atomicAdd(counts[digit_of(bits[n])], 1u);
        barrier();
        count = counts[thread];
        write_$rests((row * TILES + tile) * DIGITS + thread, uvec2(count, 0u));
    }
    write_$totals((row * DIGITS + thread) * SPANS + span, uvec2(count, 0u));
}

// Joins the means of a row's chunks, each by its share of the total. A thread takes a quad of the result.
#define QUERIES own(0u)
#define COLUMNS own(1u)
#define CHUNKS own(2u)
#define QUADS own(3u)

$results

void main() {
    uint index = group_number() * THREADS + gl_LocalInvocationID.x, across = (COLUMNS + 3u) / 4u;
    if (is_spare_group() || index >= QUADS) return;
    uint column = index % across * 4u, row = index / across % QUERIES, matrix = index / across / QUERIES;
    uint pitch = 4u * across + 4u, first = (matrix * CHUNKS * QUERIES + row) * pitch;
#define PART(chunk, at) uintBitsToFloat($read(uvec4(first + (chunk) * QUERIES * pitch + at), VECTOR).low)

    // Eight chunks at a time, so that their loads overlap.
    float largest = NOTHING, total = 0.0, shrink = 0.5;
    vec4 sums = vec4(0.0);
    [[dont_unroll]] for (uint done = 0u; done < CHUNKS; done += 8u) {
        vec4 means[8];
        vec2 counts[8];
        float earlier = largest, grown = inverse_of(shrink);
        [[unroll]] for (uint n = 0u; n < 8u; n++) {
            means[n] = PART(min(done + n, CHUNKS - 1u), column);
            counts[n] = PART(min(done + n, CHUNKS - 1u), 4u * across).xy;
            largest = largest_of(largest, counts[n].x);
        }
        float kept = power_of(earlier, shift_of(largest)), weights[8];
        total *= kept;
        [[unroll]] for (uint n = 0u; n < 8u; n++) {
            weights[n] = counts[n].y * power_of(counts[n].x, shift_of(largest));
            if (done + n < CHUNKS) total += weights[n];
        }
        shrink = shrink_of(total);
        sums *= defined(kept) * (shrink * grown);
        [[unroll]] for (uint n = 0u; n < 8u; n++)
            if (done + n < CHUNKS) sums += defined(weights[n]) * shrink * means[n];
    }
    uint start = access_start(0u) + offset_in(0u, 0u, matrix) + offset_in(1u, 0u, row);
    store(start + min(column + LANES, COLUMNS - 1u), mode(0u), completed(means_of(sums, factor_of(total, shrink)), total), COLUMNS - column);
}

// out[s, i, j] = epilogue(sum over k of filters[s, i, k] * images[s, j, k]), for groups with too few filters to fill a
// tile, as in a depthwise convolution. A thread takes four columns of one filter, a workgroup's width apart.
$product

void main() {
    if (is_spare_group()) return;
    uint layer = group_number() / TILES, first = 4u * THREADS * (group_number() % TILES) + gl_LocalInvocationID.x;
    Place place = Place(layer / M, layer % M, min(first + THREADS * LANES, N - 1u));
    uint weights = start_of(A, place.stack) + place.row * steps_of(A).x, start = start_of(B, place.stack);
    uvec4 columns[4];
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) columns[lane] = window_part(start, place.columns[lane]);

    real4 totals = real4(0.0);
    [[dont_unroll]] for (uint k = 0u; k < K; k += TERMS_AHEAD) {
        list_terms(k, K);
        real4 sums = real4(0.0);
        [[dont_unroll]] for (uint step = 0u; step < min(TERMS_AHEAD, K - k); step++) {
            uvec4 term = term_parts[step], at;
            bvec4 is_hit;
            [[unroll]] for (uint lane = 0u; lane < 4u; lane++) {
                is_hit[lane] = hits(columns[lane], term);
                at[lane] = is_hit[lane] ? columns[lane].x + term.x : start;
            }
            Quad pixels = READ_B(at, GATHER), weight = READ_A(uvec4(weights + (k + step) * steps_of(A).y), SPLAT);
            real4 values;
            [[unroll]] for (uint lane = 0u; lane < 4u; lane++) values[lane] = as_real(lane_of(pixels, lane));
            values = mix(real4(0.0), values, is_hit);
            [[unroll]] for (uint lane = 0u; lane < 4u; lane++)
                sums[lane] = OF_REAL(add)(OF_REAL(multiply)(as_real(lane_of(weight, 0u)), values[lane]), sums[lane]);
        }
#ifdef FLUSHES
        [[unroll]] for (uint lane = 0u; lane < 4u; lane++) totals[lane] = OF_REAL(add)(totals[lane], sums[lane]);
#else
        add_precisely(totals, sums);
#endif
        barrier();
    }
    if (first < N) finish(place, totals, (N - first + THREADS - 1u) / THREADS);
}

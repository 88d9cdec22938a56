// The running states of complex reductions, each the bits of four real numbers. Sums keep a real state for each part.

// A product is z * 2^k, with z in two parts and near 1 unless it is zero, infinite or NaN: partial products come in no
// useful order, so they must not overflow. k and a mark that it has terms take the spare words, which for doubles are
// the last 32 bits of each small part.
#if $is_double
#define spare_words_c128(state) (state).low.yw
#else
#define spare_words_c64(state) (state).high.xy
#endif

Quad product_of_$c($real4 z, float exponent) {
    int k = magnitude_$c(z.xz) - 1u < INFINITE_$f - 1u ? exponent_$c(z.xz) : 0;
    $real2 large = shifted_$c(z.xz, -k), small = z.yw * two_to_$f(clamp(-k, -8, 8));
    Quad state = quad_$f($real4(large, small).xzyw);
    spare_words_$c(state) = uvec2(floatBitsToUint(exponent + float(k)), 1u);
    return state;
}

$real4 parts_$c(Quad state) {
    spare_words_$c(state) = uvec2(0u);
    return values_$f(state);
}

// An empty product is left out, since 1 + 0i times an infinity has a NaN in it.
Quad product_merge_$c(Quad first, Quad second) {
    uvec2 a_words = spare_words_$c(first), b_words = spare_words_$c(second);
    $real4 a = parts_$c(first), b = parts_$c(second), none = $real4(0.0), product = long_mad_$c(a, b, none);
    if (!isfinite_$c(product.xz) || iszero_$c(product.xz)) product = long_$c(multiply_$c(a.xz, b.xz));
    Quad merged = product_of_$c(product, uintBitsToFloat(a_words.x) + uintBitsToFloat(b_words.x));
    return a_words.y == 0u ? second : b_words.y == 0u ? first : merged;
}

$real2 product_$c(Quad state) {
    return shifted_$c(values_$f(state).xz, int(clamp(uintBitsToFloat(spare_words_$c(state).x), -4096.0, 4096.0)));
}

// An extreme so far, and one more than the number of its term. The empty state has 0 there.
Quad candidate_$c($real2 z, uint term) {
    Quad state = quad_$f($real4(z, 0.0, 0.0));
    state.low.z = term + 1u;
    return state;
}

// A NaN wins, or with `omits_nan` loses. Of two that tie, the earlier wins.
Quad extreme_$c(Quad first, Quad second, bool is_greatest, bool omits_nan) {
    $real2 a = values_$f(first).xy, b = values_$f(second).xy;
    bool a_is_nan = isnan_$c(a), b_is_nan = isnan_$c(b), ties = any(bvec2(equal_$c(a, b), a_is_nan));
    bool b_is_better = is_greatest ? less_$c(a, b) : less_$c(b, a);
    bool takes_b = a_is_nan != b_is_nan ? b_is_nan != omits_nan : ties ? second.low.z < first.low.z : b_is_better;
    return first.low.z == 0u || (second.low.z != 0u && takes_b) ? second : first;
}

// Multiplies all the slices of a job, the next one on its way while this one is multiplied.
layout(constant_id = 11) const uint BUFFERS = 2u;
layout(constant_id = 12) const uint SLICES_PER_FOLD = 32u;

// The kernel's own parts.
void multiply(uint which);
void fold();

void advance(uint k, uint listed_from, inout uint which, bool is_ragged) {
    if (is_ragged) fetch(k + TILE_K, listed_from, true); else fetch(k + TILE_K, listed_from, false);
    multiply(which);
    if (BUFFERS == 2u) which ^= 1u; else barrier();
    if (is_ragged) deposit(k + TILE_K, which, true); else deposit(k + TILE_K, which, false);
    barrier();
}

// With `peels`, whole slices have a loop without branches. That costs registers, which the largest plain tiles lack.
void walk(Job job, bool peels) {
    uint k = job.k, which = 0u;
    aim(job.stack, job.origin);
#ifdef CONVOLUTION
    list_terms(k, K);
#endif
    fetch(k, k, true);
    deposit(k, which, true);
    barrier();
    [[dont_unroll]] while (k < job.k_end) {
        uint fold_end = min(job.k_end, k + SLICES_PER_FOLD * TILE_K), ahead = k + TILE_K;
#ifdef CONVOLUTION
        list_terms(ahead, K);
#endif
        if (peels) {
            [[dont_unroll]] for (; k < fold_end && k + 2u * TILE_K <= K; k += TILE_K) advance(k, ahead, which, false);
        }
        [[dont_unroll]] for (; k < fold_end; k += TILE_K) advance(k, ahead, which, peels || k + 2u * TILE_K > K);
        fold();
    }
}

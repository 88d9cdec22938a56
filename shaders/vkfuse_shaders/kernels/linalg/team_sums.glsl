// Sums and maxima over runs of `width` neighbouring threads. All of a run get the same answer.
shared real4 shares[THREADS];

real4 joined(real4 own, uint width, bool takes_maximum) {
#ifdef HAS_SUBGROUPS
    if (width <= gl_SubgroupSize) {
        for (uint apart = 1u; apart < width; apart *= 2u) {
            real4 other = subgroupShuffleXor(own, apart);
            own = takes_maximum ? max(own, other) : own + other;
        }
        return own;
    }
#endif
    if (width == 1u) return own;
    shares[thread] = own;
    barrier();
    uint first = thread & ~(width - 1u);
    real4 total = shares[first];
    for (uint other = first + 1u; other < first + width; other++)
        total = takes_maximum ? max(total, shares[other]) : total + shares[other];
    barrier();
    return total;
}

int largest_of(int own, uint width) { return int(joined(real4(own), width, true).x); }
Scalar sum_down(Scalar own) { return of_parts(joined(real4(parts(own), 0.0, 0.0), lanes_down, false).xy); }

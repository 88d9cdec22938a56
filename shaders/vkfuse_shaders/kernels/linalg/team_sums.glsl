// Sums and maxima over runs of `width` neighbouring threads. All of a run get the same answer.
#ifdef HAS_SUBGROUPS
const uint SHUFFLED = 32u;
#else
const uint SHUFFLED = 1u;
#endif

shared real4 shares[THREADS / SHUFFLED];

#define join(a, b) (takes_maximum ? max(a, b) : a + b)

real4 joined(real4 own, uint width, bool takes_maximum) {
#ifdef HAS_SUBGROUPS
    for (uint apart = 1u; apart < min(width, SHUFFLED); apart *= 2u) own = join(own, subgroupShuffleXor(own, apart));
#endif
    if (width <= SHUFFLED) return own;
    shares[thread / SHUFFLED] = own;
    barrier();
    uint first = (thread & ~(width - 1u)) / SHUFFLED;
    real4 total = shares[first];
    for (uint other = first + 1u; other < first + width / SHUFFLED; other++) total = join(total, shares[other]);
    barrier();
    return total;
}

int largest_of(int own, uint width) { return int(joined(real4(own), width, true).x); }
Scalar sum_down(Scalar own) { return of_parts(joined(real4(parts(own), 0.0, 0.0), lanes_down, false).xy); }

// One butterfly of radix $n. Its points are variables and not an array, which NVIDIA would keep in memory if it held
// dvec2. `w4` comes from its own angle, so that no factor is a product of more than a few.
void butterfly_$n(Stage stage, uint at, uint frequency, Complex w1, Complex w4) {
#define EACH_POINT(step) $each
#define TAKE(j) Complex v##j = points[at + j * stage.gap];
#define TWIDDLE(j) if (j > 0) v##j = times(v##j, w##j);
#define FILTER(j) v##j = conjugate(times(v##j, filter_at(frequency + j * stage.done)));
#define PUT(j) points[at + j * stage.gap] = v##j;
#define DFT { $dft }
    EACH_POINT(TAKE)
    Complex w0 = w1, w2 = squared(w1), w3 = times(w2, w1);
    if ($n <= 5) w4 = squared(w2);
    $powers
    if (stage.is_twiddled && stage.way != BACK) { EACH_POINT(TWIDDLE) }
#if CONVOLVES && IS_FIXED
    if (stage.way == TURNING) DFT
#endif
#if CONVOLVES
    if (stage.is_filtered) { EACH_POINT(FILTER) }
#endif
    DFT
#if CONVOLVES
    if (stage.is_twiddled && stage.way != FORTH) { EACH_POINT(TWIDDLE) }
#endif
    EACH_POINT(PUT)
#undef EACH_POINT
#undef DFT
}

// y = (x - mean) / sqrt(var + eps) * gain + bias, with one workgroup for each image.
shared float partial[THREADS];

// The mean over the image, from each thread's sum. The order is fixed, so every run gives the same bits.
float average(float mine) {
    uint thread = gl_LocalInvocationID.x;
    barrier();
    partial[thread] = mine;
    for (uint gap = THREADS / 2u; gap > 0u; gap /= 2u) {
        barrier();
        if (thread < gap) partial[thread] += partial[thread + gap];
    }
    barrier();
    return partial[0] / float(pixels);
}

void run(uint image) {
    uint first = image * pixels + gl_LocalInvocationID.x, end = (image + 1u) * pixels;
    precise float total = 0.0;
    for (uint i = first; i < end; i += THREADS) total += float(read_x(i));
    float centre = average(total);

    // What rounding took from the mean. Beside a small spread it is not small.
    precise float left = 0.0;
    for (uint i = first; i < end; i += THREADS) left += float(read_x(i)) - centre;
    float rest = average(left);

    precise float squares = 0.0;
    for (uint i = first; i < end; i += THREADS) {
        precise float centred = float(read_x(i)) - centre - rest;
        squares += centred * centred;
    }
    float scale = gain / sqrt(average(squares) + eps);

    for (uint i = first; i < end; i += THREADS) {
        precise float y = (float(read_x(i)) - centre - rest) * scale + bias;
        write_y(i, y);
    }
}

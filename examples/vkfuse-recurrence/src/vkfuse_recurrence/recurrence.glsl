// h[t] = a[t] * h[t - 1] + b[t], with one thread for each line.
void run(uint workgroup) {
    uint line = workgroup * THREADS + gl_LocalInvocationID.x;
    if (line >= lines) return;
    precise float h = 0.0;
    for (uint t = 0u; t < steps; t++) {
        uint i = line * steps + (reverse != 0u ? steps - 1u - t : t);
        h = read_a(i) * h + read_b(i);
        write_h(i, h);
    }
}

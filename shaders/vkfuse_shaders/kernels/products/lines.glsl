// Where pack.comp has put the rows of a and the columns of b, which are both called lines, and their scales.
// Pairs are (a, b).
#define LINE_COUNTS $line_counts
#define ARE_SHARED $are_shared  // by all the matrices of the stack
#ifdef IMAGES
// The lines of the operand IMAGES are the pixels of padded images. These pairs are (down, along).
#define OUTPUTS $outputs
#define PADDED $padded
#define HOPS $hops  // from one output's first tap to the next's
#define TAP_COUNTS $tap_counts
#define TAP_STEPS $tap_steps  // in lines
#endif

uint matrix_of(uint operand, uint stack) { return ARE_SHARED[operand] != 0u ? stack / STACK : stack - FIRST; }

uint line_of(uint operand, uint outer) {
#ifdef IMAGES
    if (operand != IMAGES) return outer;
    uint row = outer / OUTPUTS.y, image = row / OUTPUTS.x;
    return (image * PADDED.x + (row - image * OUTPUTS.x) * HOPS.x) * PADDED.y + (outer - row * OUTPUTS.y) * HOPS.y;
#else
    return outer;
#endif
}

#ifdef SCALED
// A power of two, or zero if float16 cannot hold the line. Then matmul.comp computes the quads that it reaches.
float scale_of(uint operand, uint stack, uint outer) {
    uint line = line_of(operand, min(outer, (operand == A ? M : N) - 1u));
    uint at = matrix_of(operand, stack) * LINE_COUNTS[operand] + line;
    return uintBitsToFloat(operand == A ? READ_SCALE_A(at).x : READ_SCALE_B(at).x);
}

vec4 scales_of_columns(uint stack, uint first) {
    vec4 scales;
    [[unroll]] for (uint lane = 0u; lane < 4u; lane++) scales[lane] = scale_of(B, stack, first + lane);
    return scales;
}

bool has_zero(vec4 scales) { return any(equal(floatBitsToUint(scales), uvec4(0u))); }
#endif

// matmul.comp's product of float16 on tensor cores, with the slices in shared memory.
const bool IS_TRANSPOSED = false;
$product

void multiply(uint which) {
    [[unroll]] for (uint step = 0u; step < TILE_K / MATRIX_K; step++) {
        Right b[ALONG];
        [[unroll]] for (uint j = 0u; j < ALONG; j++) b[j] = right(which, part_origin().y + j * MATRIX_N, step);
        [[unroll]] for (uint i = 0u; i < DOWN; i++) {
            Left a = left(which, part_origin().x + i * MATRIX_M, step);
            [[unroll]] for (uint j = 0u; j < ALONG; j++) sums[i * ALONG + j] = coopMatMulAdd(a, b[j], sums[i * ALONG + j]);
        }
    }
}

void fold() {}

void main() {
    if (is_spare_group()) return;
    Job job = job_of(group_number());
    clear_sums();
    walk(job, true);
    hold_parameters(HIDDEN_ZERO);
    finish_part(job);
}

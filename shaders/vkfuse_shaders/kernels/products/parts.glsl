// A subgroup's sums, and their way to the epilogue. If IS_TRANSPOSED, the rows of each matrix are columns of the result.
const uint DOWN = PART_M / MATRIX_M, ALONG = PART_N / MATRIX_N;

const int ORDER = IS_TRANSPOSED ? gl_CooperativeMatrixLayoutColumnMajor : gl_CooperativeMatrixLayoutRowMajor;

Sums sums[DOWN * ALONG];

uvec2 part_origin() { return uvec2(gl_SubgroupID / (TILE_N / PART_N) * PART_M, gl_SubgroupID % (TILE_N / PART_N) * PART_N); }

void clear_sums() { [[unroll]] for (uint index = 0u; index < DOWN * ALONG; index++) sums[index] = Sums(0.0); }

vec4 inverse_of(vec4 powers_of_two) { return uintBitsToFloat((254u << 23) - floatBitsToUint(powers_of_two)); }

// Which thread holds which sum is not known, so they pass through shared memory, a strip at a time. A thread takes
// several rows of one quad of columns, and has the epilogue's loads for all of them in flight at once.
void finish_part(Job job) {
    const uint ACROSS = STRIP / 4u, APART = LANE_COUNT / ACROSS, TURNS = MATRIX_M / APART;
    uvec2 within = uvec2(gl_SubgroupInvocationID / ACROSS, gl_SubgroupInvocationID % ACROSS * 4u);
    uvec2 origin = job.origin + part_origin() + within;
    uint first = gl_SubgroupID * OWN_CELLS;
    [[dont_unroll]] for (uint j = 0u; j < ALONG; j += 2u) {
        uint column = origin.y + j * MATRIX_N;
        uvec4 columns = lanes_from(column, 1u, N);
        bool is_own = column < N;
#ifdef SCALED
        vec4 column_scales = scales_of_columns(job.stack, column);
        is_own = is_own && !has_zero(column_scales);
#endif
        [[dont_unroll]] for (uint i = 0u; i < DOWN; i++) {
            uint top = origin.x + i * MATRIX_M;
            epilogue_loads loads[TURNS];
            float row_scales[TURNS];
            [[unroll]] for (uint turn = 0u; turn < TURNS; turn++) {
                loads[turn] = epilogue_fetch(Place(job.stack, min(top + turn * APART, M - 1u), columns));
#ifdef SCALED
                row_scales[turn] = scale_of(A, job.stack, top + turn * APART);
#endif
            }
            [[unroll]] for (uint index = 0u; index < DOWN * ALONG; index += 2u) {
                if (index != i * ALONG + j) continue;
                coopMatStore(sums[index], cells, first, STRIP_PITCH, ORDER);
                coopMatStore(sums[index + 1u], cells, first + MATRIX_N / 2u, STRIP_PITCH, ORDER);
            }
            subgroupBarrier();
            [[unroll]] for (uint turn = 0u; turn < TURNS; turn++) {
                uint row = top + turn * APART, held = first + (within.x + turn * APART) * STRIP_PITCH + within.y / 2u;
                vec4 values = uintBitsToFloat(uvec4(cells[held], cells[held + 1u]));
                bool is_wanted = is_own && row < M;
#ifdef SCALED
                values *= inverse_of(row_scales[turn] * column_scales);
                is_wanted = is_wanted && floatBitsToUint(row_scales[turn]) != 0u;
#endif
                epilogue_values results = epilogue_evaluate(loads[turn], Quad[1](QUAD(values)));
                if (is_wanted) epilogue_store(Place(job.stack, row, columns), results, N - column);
            }
            subgroupBarrier();
        }
    }
}

// What kernels of products share. An output's stack walks space 0, its row space 1 and its column space 2.
#define M own(0u)
#define N own(1u)
#define K own(2u)
#define TILES own(3u)
$defines

// The first two accesses, which have strides in space 0 only.
const uint A = 0u, B = 1u;

// An operand's strides along its own outer index and along k.
uvec2 steps_of(uint operand) { return operand == A ? $steps_a : $steps_b; }
uint start_of(uint operand, uint stack) { return access_start(operand) + offset_in(0u, operand, stack); }

real as_real(uvec2 bits) { $as_real }

// Sums of products are written as a * b + c, which drivers fuse: NVIDIA's then keeps subnormals, and its fma does not.
// `precise` forbids fusing in all that a value is made from, so the sums meet it only as arguments of this.
void add_precisely(inout real4 totals, real4 sums) {
    precise real4 total = totals + sums;
    totals = total;
}

struct Place { uint stack; uint row; uvec4 columns; };

uvec4 addresses(uint access, Place place) {
    return start_of(access, place.stack) + offset_in(1u, access, place.row) + offsets_in(2u, access, place.columns);
}

$epilogue

void finish(Place place, real4 sums, uint count) {
    Quad product[1] = Quad[1](QUAD(sums));
    epilogue_store(place, epilogue_evaluate(epilogue_fetch(place), product), count);
}

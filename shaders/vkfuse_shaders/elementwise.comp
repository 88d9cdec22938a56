// out[i] = body(inputs[i]). A thread takes four neighbouring elements at a time, ROUNDS times.
#define COUNT own(0u)
#define ROUNDS own(1u)

uvec4 addresses(uint access, uvec4 place) { return access_start(access) + offsets_in(0u, access, place); }

$body

void main() {
    if (is_spare_group()) return;
    uint first = 4u * (group_number() * ROUNDS * THREADS + gl_LocalInvocationID.x);
    uint end = min(COUNT, first + 4u * ROUNDS * THREADS);
    Quad no_results[1];
    [[dont_unroll]] for (; first < end; first += 4u * THREADS) {
        uvec4 place = min(first + LANES, COUNT - 1u);
        body_store(place, body_evaluate(body_fetch(place), no_results), COUNT - first);
    }
}

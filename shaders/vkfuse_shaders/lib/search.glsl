// How many of the first `size` elements of an ascending table lie below a value, or with `or_equal`, not above it.
uint search_$name(uvec2 bits, uint size, bool or_equal) {
    uvec2 wanted = order_key(bits, ${width}u, ${order}u);
    uint low = 0u, high = size;
    [[dont_unroll]] while (low < high) {
        uint middle = low + ((high - low) >> 1);
        uvec2 key = order_key(read_$name(middle), ${width}u, ${order}u);
        if (less_u64(key, wanted) || (or_equal && key == wanted)) low = middle + 1u;
        else high = middle;
    }
    return low;
}

// What is sorted: an element's key with its index in the row. No two entries are equal, so their order is the stable
// one. Rows walk space 0 and their elements space 1. A stage reads the earlier entries and writes the later ones.
const uint WIDTH = ${width}u;

// (the key's low word, its high word, the index). Padding comes after all others.
#define Entry uvec3
const Entry PADDING = Entry(~0u);

bool precedes(Entry a, Entry b) { return a.y != b.y ? a.y < b.y : WIDTH == 8u && a.x != b.x ? a.x < b.x : a.z < b.z; }

#define element(row, index) read_$x(access_start(0u) + offset_in(0u, 0u, row) + offset_in(1u, 0u, index))
#define write_result write_$result

Entry earlier_entry(uint at) {
#if $width == 8
    return Entry(read_$earlier(at), read_$earlier_indices(at).x);
#else
    return Entry(0u, read_$earlier(at));
#endif
}

void write_later(uint at, Entry entry) {
#if $width == 8
    write_$later(at, entry.xy);
    write_$later_indices(at, uvec2(entry.z, 0u));
#else
    write_$later(at, entry.yz);
#endif
}

// Counts the blocks in a baseline JPEG's scan, without decoding their values. The tables and terms are those of ITU T.81.

#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum {
    PEEK = 11,                       // bits that one look-up takes in
    MAX_BLOCKS = 10,                 // of an MCU
    MCU_BYTES = MAX_BLOCKS * 64 * 4, // at most: a code has 16 bits, and its value 11
    WINDOW_BYTES = 16384,
    NO_JUMP = 64,                    // as a `reach`, which no block has room for
};

typedef struct {
    uint8_t bits; // of a code and its value, or 0 if there is no such code
    uint8_t symbol;
} Code;

// All the AC codes that lie within PEEK bits, up to the end of a block.
typedef struct {
    uint8_t bits;
    uint8_t reach;   // the coefficients that they pass
    uint8_t advance; // the same, and 64 more if they end the block
    uint8_t unused;
} Jump;

typedef struct {
    const uint8_t *counts; // of the codes of each length, in the file, where the symbols follow them
    int is_ac, is_built;
    Code codes[1 << PEEK];
    Jump jumps[1 << PEEK];
} Table;

typedef struct {
    Table tables[2][4]; // by class and number
    Table *dc[MAX_BLOCKS], *ac[MAX_BLOCKS];
    const uint8_t *frame;
    int is_progressive;
    size_t blocks, mcus, interval;
} Header;

// The data between two markers, without its stuffed bytes, a part at a time.
typedef struct {
    const uint8_t *next, *end;
    size_t length, bit;
    int is_at_marker;
    uint8_t bytes[WINDOW_BYTES + MCU_BYTES + 16];
} Window;

static size_t word_at(const uint8_t *data) { return data[0] << 8 | data[1]; }

static Code code_of(const Table *table, int length, uint8_t symbol) {
    int size = symbol & 15, is_valid = table->is_ac ? size <= 10 && (size || symbol % 0xF0 == 0) : symbol <= 11;
    return (Code){is_valid ? length + size : 0, symbol};
}

static Code long_code(const Table *table, uint64_t bits) {
    const uint8_t *symbols = table->counts + 16;
    for (unsigned length = 1, first = 0; length <= 16; length++) {
        unsigned place = (bits >> (64 - length)) - first, count = table->counts[length - 1];
        if (place < count)
            return code_of(table, length, symbols[place]);
        first = (first + count) << 1, symbols += count;
    }
    return (Code){0, 0};
}

static inline Code next_code(const Table *table, uint64_t bits) {
    Code code = table->codes[bits >> (64 - PEEK)];
    return code.bits ? code : long_code(table, bits);
}

static Jump jump_at(const Table *table, unsigned start) {
    Jump jump = {0};
    while (jump.bits < PEEK && jump.advance < 64) {
        Code code = table->codes[start << jump.bits & ((1 << PEEK) - 1)];
        if (!code.bits || jump.bits + code.bits - (code.symbol & 15) > PEEK)
            break;
        jump.bits += code.bits;
        jump.reach += code.symbol ? (code.symbol >> 4) + 1 : 0;
        jump.advance = jump.reach + (code.symbol ? 0 : 64);
    }
    return jump.bits ? jump : (Jump){.reach = NO_JUMP};
}

static int build(Table *table) {
    if (!table->counts || table->is_built)
        return table->is_built;
    memset(table->codes, 0, sizeof table->codes);
    const uint8_t *symbol = table->counts + 16;
    for (unsigned length = 1, code = 0; length <= 16; length++, code <<= 1) {
        unsigned end = code + table->counts[length - 1];
        if (end >= 1u << length) // the code of all ones is reserved
            return 0;
        for (; code < end; code++, symbol++)
            for (unsigned rest = 0; length <= PEEK && rest < 1u << (PEEK - length); rest++)
                table->codes[code << (PEEK - length) | rest] = code_of(table, length, *symbol);
    }
    for (unsigned start = 0; table->is_ac && start < 1 << PEEK; start++)
        table->jumps[start] = jump_at(table, start);
    return table->is_built = 1;
}

static int read_tables(Header *header, const uint8_t *data, size_t length) {
    while (length) {
        if (length < 17 || data[0] & ~0x13)
            return 0;
        size_t own = 17;
        for (int place = 1; place <= 16; place++)
            own += data[place];
        if (own > length || own > 17 + 256)
            return 0;
        header->tables[data[0] >> 4][data[0] & 3].counts = data + 1;
        data += own, length -= own;
    }
    return 1;
}

// The one scan must hold every component, in the frame's order, and all of its coefficients.
static int read_scan_header(Header *header, const uint8_t *data, size_t length) {
    const uint8_t *frame = header->frame;
    if (!frame || length != 4u + 2 * frame[5] || data[0] != frame[5] || memcmp(data + length - 3, "\0\77\0", 3))
        return 0;
    size_t width = 8, height = 8; // of an MCU
    for (int place = 0; place < frame[5]; place++) {
        const uint8_t *component = frame + 6 + 3 * place, *choice = data + 1 + 2 * place;
        size_t across = component[1] >> 4, down = component[1] & 15, end = header->blocks + across * down;
        if (choice[0] != component[0] || choice[1] & ~0x33 || !across || !down || end > MAX_BLOCKS)
            return 0;
        Table *dc = &header->tables[0][choice[1] >> 4], *ac = &header->tables[1][choice[1] & 3];
        if (!build(dc) || !build(ac))
            return 0;
        for (; header->blocks < end; header->blocks++)
            header->dc[header->blocks] = dc, header->ac[header->blocks] = ac;
        width = 8 * across > width ? 8 * across : width;
        height = 8 * down > height ? 8 * down : height;
    }
    header->mcus = ((word_at(frame + 1) + height - 1) / height) * ((word_at(frame + 3) + width - 1) / width);
    return header->mcus && (frame[5] > 1 || header->blocks == 1);
}

// Returns where the scan's data begins, or NULL.
static const uint8_t *read_header(Header *header, const uint8_t *next, const uint8_t *end) {
    for (int place = 0; place < 8; place++) {
        Table *table = &header->tables[place / 4][place % 4];
        table->counts = NULL, table->is_ac = place / 4, table->is_built = 0;
    }
    header->frame = NULL, header->blocks = header->interval = header->is_progressive = 0;
    while (end - next >= 4 && next[0] == 0xFF && word_at(next + 2) >= 2) {
        const uint8_t marker = next[1], *data = next + 4;
        size_t length = word_at(next + 2) - 2;
        if (length > (size_t)(end - data))
            return NULL;
        next = data + length;
        if (marker == 0xDA)
            return header->is_progressive || read_scan_header(header, data, length) ? next : NULL;
        if (marker >= 0xC0 && marker <= 0xC2 && !header->frame && length > 6 && length == 6u + 3 * data[5])
            header->frame = data, header->is_progressive = marker == 0xC2;
        else if (marker == 0xDD && length == 2)
            header->interval = word_at(data);
        else if (marker == 0xC4 ? !read_tables(header, data, length)
                                : marker != 0xDB && marker != 0xFE && marker >> 4 != 0xE)
            return NULL;
    }
    return NULL;
}

// Afterwards the window holds at least the next MCU, or all that there is before a marker.
static void refill(Window *window) {
    size_t used = window->bit / 8;
    memmove(window->bytes, window->bytes + used, window->length - used);
    window->length -= used, window->bit %= 8;
    while (window->length < WINDOW_BYTES && !window->is_at_marker) {
        size_t room = WINDOW_BYTES - window->length, left = window->end - window->next;
        size_t count = room < left ? room : left;
        const uint8_t *found = memchr(window->next, 0xFF, count);
        count = found ? (size_t)(found - window->next) : count;
        memcpy(window->bytes + window->length, window->next, count);
        window->length += count, window->next += count;
        if (found && window->end - found >= 2 && !found[1])
            window->bytes[window->length++] = 0xFF, window->next += 2;
        else
            window->is_at_marker = found || window->next == window->end;
    }
}

// At least 57 of them, from the highest down.
static inline uint64_t bits_at(const uint8_t *bytes, size_t bit) {
    uint64_t word;
    memcpy(&word, bytes + bit / 8, sizeof word);
    return (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? __builtin_bswap64(word) : word) << bit % 8;
}

static int pass_mcu(const Header *header, Window *window) {
    const uint8_t *bytes = window->bytes;
    size_t bit = window->bit;
    uint64_t bits = bits_at(bytes, bit);
    for (size_t block = 0; block < header->blocks; block++) {
        const Table *ac = header->ac[block];
        Code code = next_code(header->dc[block], bits);
        if (!code.bits)
            return 0;
        // Read from before the code, so that the read need not wait for the look-up.
        bits = bits_at(bytes, bit) << code.bits, bit += code.bits;
        for (unsigned place = 1; place < 64;) {
            Jump jump = ac->jumps[bits >> (64 - PEEK)];
            if (__builtin_expect(place + jump.reach >= 64, 0)) { // a long code, or the block's last coefficient
                code = next_code(ac, bits);
                jump.bits = code.bits, jump.advance = code.symbol ? (code.symbol >> 4) + 1u : 64 - place;
                if (!code.bits || place + jump.advance > 64u - (code.symbol == 0xF0))
                    return 0;
            }
            bits = bits_at(bytes, bit) << jump.bits, bit += jump.bits, place += jump.advance;
        }
    }
    window->bit = bit;
    return bit <= 8 * window->length;
}

static int restart(Window *window, size_t number) {
    const uint8_t marker[] = {0xFF, 0xD0 + number % 8};
    if (8 * window->length - window->bit >= 8 || window->end - window->next < 2 || memcmp(window->next, marker, 2))
        return 0;
    window->next += 2, window->length = window->bit = window->is_at_marker = 0;
    return 1;
}

// Spare bytes do no harm. Any other marker might change how a decoder reads the scan.
static int is_end_marker_next(Window *window) {
    while (!window->is_at_marker)
        window->bit = 8 * window->length, refill(window);
    while (window->next < window->end && *window->next == 0xFF)
        window->next++;
    return window->next < window->end && *window->next == 0xD9;
}

static int is_safe(const uint8_t *file, size_t length) {
    Header header;
    Window window = {.end = file + length};
    if (length < 2 || !(window.next = read_header(&header, file + 2, window.end)))
        return 0;
    if (header.is_progressive) // which takes another decoder, where damage has shown no earlier picture
        return 1;
    size_t restarts = 0;
    for (size_t mcu = 0; mcu < header.mcus; mcu++) {
        if (header.interval && mcu == (restarts + 1) * header.interval && !restart(&window, restarts++))
            return 0;
        if (!window.is_at_marker && window.length - window.bit / 8 <= MCU_BYTES)
            refill(&window);
        if (!pass_mcu(&header, &window))
            return 0;
    }
    if (header.mcus == (restarts + 1) * header.interval)
        restart(&window, restarts); // some cameras write one after the last interval too
    return is_end_marker_next(&window);
}

// Whether each JPEG has valid codes for every block of its picture, or is progressive.
void check_scans(size_t count, const uint8_t *const *files, const size_t *lengths, uint8_t *are_safe) {
    for (size_t place = 0; place < count; place++)
        are_safe[place] = is_safe(files[place], lengths[place]);
}

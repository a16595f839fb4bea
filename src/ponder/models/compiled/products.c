// Matrix products for x86. A `cell` is the unit: a float32, or two bfloat16 neighbours along the depth, which AVX-512
// multiplies at once. A panel is [depth / SHARE, PANEL] cells, and a packed matrix is its panels one after another.
//
// In a float32 product, the weight's first `halved` columns have cells of bfloat16, which are widened in registers.
// Every sum runs along the depth in one order: a row's result does not depend on the other rows, or on the threads.
#include <immintrin.h>

#include "vectors.h"
#include "nibbles.h"

// ROWS by PANEL is the part of a product that stays in registers.
enum { ROWS = 6, VECTORS = LANES == 16 ? 4 : 2, PANEL = VECTORS * LANES };
enum { SHARE = 4 / BYTES, LINE = 16 };     // numbers in a cell, and cells in a cache line
enum { DEPTH = 768, CHUNK = 512 };         // the most cells and rows that a thread takes at a time
enum { PACKED, DEPTH_LAST, DEPTH_FIRST };  // layouts: panels, [side, depth] or [depth, side]

typedef float cell __attribute__((may_alias));  // only ever moved
typedef float held __attribute__((vector_size(LANES * 4)));  // gcc would copy a `vector` from register to register
typedef struct { const void *numbers; i64 layout, side, depth, halved; const Nibbles *nibbles; } Matrix;

static _Thread_local struct { _Alignas(64) cell panel[DEPTH][PANEL]; float sums[CHUNK][PANEL]; } own;

#if BYTES == 2
static inline words low_halves(const number *x) { return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((void *)x)); }
static inline words cells(const number *x, const number *next) {
    return low_halves(x) | (next ? low_halves(next) << 16 : (words){0});
}
static inline held add_product(held sum, cell a, held b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
}
static inline void write(number *to, const vector *from) {
    UNROLLED(j, 2) _mm512_storeu_si512(to + 32 * j, (__m512i)_mm512_cvtne2ps_pbh(from[2 * j + 1], from[2 * j]));
}
#else
static inline words cells(const number *x, const number *next) { return *(const words *)x; }
static inline held add_product(held sum, cell a, held b) { return sum + a * b; }
static inline void write(number *to, const vector *from) { memcpy(to, from, PANEL * BYTES); }
#endif

static inline held widened(words pairs, int odd) { return odd ? (held)(pairs & 0xFFFF0000) : (held)(pairs << 16); }

// How many of the first rows have only float32 numbers that bfloat16 has too.
void count_exact(i64 *count, const uint32_t *numbers, i64 rows, i64 depth) {
    for (*count = 0; *count < rows; ++*count, numbers += depth) {
        uint32_t bits = 0;
        EACH(k, depth) bits |= numbers[k];
        if (bits << 16) return;
    }
}

// Where a packed matrix has cell `start` of the panel at `column`.
static inline i64 place(Matrix m, i64 column, i64 start) {
    i64 deep = ROUND_UP(m.depth, SHARE) / SHARE;
    return column < m.halved ? (column * deep + start * PANEL) / 2 : (column - m.halved / 2) * deep + start * PANEL;
}

// `count` cells of the panel at `column`, from cell `start` on.
static void pack_part(cell *to, Matrix m, i64 column, i64 start, i64 count) {
    if (m.layout == DEPTH_LAST) {
        const cell *from = (const cell *)m.numbers + column * m.depth / SHARE + start;
        EACH(j, VECTORS) for (i64 k = 0; k < count; k += LANES)
            transpose(to + k * PANEL + j * LANES, PANEL, from + j * LANES * m.depth / SHARE + k, m.depth / SHARE);
        return;
    }
    EACH(k, count) {
        const number *from = (const number *)m.numbers + SHARE * (start + k) * m.side + column;
        UNROLLED(row, SHARE) UNROLLED(line, PANEL * BYTES / 64)
            __builtin_prefetch(from + (32 + row) * m.side + line * LINE * SHARE);
        int last = SHARE * (start + k) + 1 >= m.depth;
        UNROLLED(j, VECTORS)
            ((words *)(to + k * PANEL))[j] = cells(from + j * LANES, last ? NULL : from + m.side + j * LANES);
    }
}

// The same from 4 bits, by way of a square of blocks.
static void unpack_part(cell *to, Matrix m, i64 column, i64 start, i64 count) {
    _Alignas(64) number square[BLOCK][BLOCK];
    Matrix wide = {square, m.layout, BLOCK, BLOCK};
    int last = m.layout == DEPTH_LAST;
    i64 stride = (last ? m.depth : m.side) / BLOCK;
    for (i64 k = 0; k < count; k += BLOCK / SHARE) {
        i64 deep = (start + k) * SHARE, first = last ? column * stride + deep / BLOCK : deep * stride + column / BLOCK;
        EACH(row, last ? PANEL : BLOCK) {
            __builtin_prefetch(m.nibbles->codes + (first + (row + BLOCK) * stride) * BLOCK / 2, 0, 2);
            unpack(square[row], m.nibbles, first + row * stride);
        }
        pack_part(to + k * PANEL, wide, last ? 0 : column % BLOCK, 0, BLOCK / SHARE);
    }
}

void pack(cell *to, const number *from, i64 layout, i64 side, i64 depth, i64 halved) {
    i64 deep = ROUND_UP(depth, SHARE) / SHARE;
    Matrix m = {from, layout, side, depth, halved};
#pragma omp parallel for collapse(2)
    for (i64 start = 0; start < deep; start += 32) for (i64 column = 0; column < side; column += PANEL) {
        words *part = (words *)(to + place(m, column, start)), whole[32][VECTORS];
        pack_part((cell *)(column < halved ? *whole : part), m, column, start, MIN(32, deep - start));
        if (column < halved) EACH(k, 16) EACH(j, VECTORS) *part++ = whole[2 * k][j] >> 16 | whole[2 * k + 1][j];
    }
}

// c[rows, PANEL] = (or +=) a b. A cell of `a` is at row * down + k * across. Each k fetches a little from `ahead`.
static inline __attribute__((always_inline)) void multiply(float *c, i64 stride, int add, int rows, const cell *a,
                                                           i64 down, i64 across, const cell *b, i64 count,
                                                           const cell *ahead, int halved) {
    held sums[ROWS][VECTORS];
    UNROLLED(i, rows) UNROLLED(j, VECTORS) sums[i][j] = (held){0}, __builtin_prefetch(c + i * stride + j * LANES);
    EACH(k, count >> halved) UNROLLED(odd, 1 << halved) {
        held right[VECTORS];
        UNROLLED(j, VECTORS) right[j] = load_once(b + k * PANEL + j * LANES);
        if (halved) UNROLLED(j, VECTORS) right[j] = widened((words)right[j], odd);
        if (!odd) __builtin_prefetch(ahead + k * PANEL / 4, 0, 2);
        const cell *left = a + ((k << halved) + odd) * across;
        UNROLLED(i, rows) UNROLLED(j, VECTORS) sums[i][j] = add_product(sums[i][j], left[i * down], right[j]);
    }
    UNROLLED(i, rows) UNROLLED(j, VECTORS) {
        vector *to = (vector *)(c + i * stride) + j;
        *to = sums[i][j] + (add ? *to : (vector){0});
    }
}

// A copy of that for each number of rows and each kind of cell. Inlined, they would lack registers for their addresses.
static __attribute__((noinline)) void tile(float *c, i64 stride, int add, int rows, const cell *a, i64 down, i64 across,
                                           const cell *b, i64 count, const cell *ahead, int halved) {
    UNROLLED(kind, BYTES / 2) UNROLLED(more, ROWS - kind) if (halved == kind && rows == 1 + more)
        multiply(c, stride, add, 1 + more, a, down, across, b, count, ahead, kind);
}

// c[rows, PANEL] = (or +=) the rows of `a` from `first` on, times the panel of `b` at `column`.
static void task(float *c, i64 stride, int add, Matrix a, i64 first, i64 rows, Matrix b, i64 column) {
    int halved = BYTES == 4 && column < b.halved, most = ROWS - halved;  // widening takes registers
    i64 deep = ROUND_UP(b.depth, SHARE) / SHARE, passes = ROUND_UP(rows, most) / most;
    i64 down = a.layout == PACKED ? 1 : deep, across = a.layout == PACKED ? PANEL : 1;
    Matrix in_cells = {b.numbers, b.layout, b.side, b.depth >> halved};
    for (i64 start = 0; start < deep; start += DEPTH, add = 1) {
        i64 count = MIN(DEPTH, deep - start), stored = count >> halved;
        const cell *left = (const cell *)a.numbers + first * deep + start * across, *right = *own.panel;
        if (b.layout == PACKED) right = (const cell *)b.numbers + place(b, column, start);
        else if (b.nibbles) unpack_part(*own.panel, b, column, start, count);
        else pack_part(*own.panel, in_cells, column, start >> halved, stored);
        const cell *next = b.layout == PACKED ? right + stored * PANEL : NULL;
        if (b.layout == DEPTH_LAST && !b.nibbles)  // as much of the next panel, whose rows lie together
            next = (const cell *)b.numbers + (((column + PANEL) * deep + start * PANEL) >> halved);
        for (i64 row = 0, pass = 0, some; row < rows; row += some, pass++) {
            // While the first rows work through this part of `b`, the next is on its way from memory.
            const cell *ahead = next && pass < 4 ? next + stored * pass * PANEL / 4 : right;
            some = (rows - row + passes - pass - 1) / (passes - pass);  // evenly, since few rows leave the units idle
            tile(c + row * stride, stride, add, some, left + row * down, down, across, right, count, ahead, halved);
        }
    }
}

// out[rows, columns] = x[rows, depth] b + bias
static void all_tasks(number *out, const number *x, const number *bias, i64 rows, Matrix b) {
    i64 chunks = rows / CHUNK + 1, chunk = rows / chunks + 1, columns = b.side;
    Matrix a = {x, DEPTH_LAST, rows, b.depth};
#pragma omp parallel for collapse(2) schedule(guided)
    for (i64 first = 0; first < rows; first += chunk) for (i64 column = 0; column < columns; column += PANEL) {
        float (*sums)[PANEL] = own.sums;
        i64 count = MIN(chunk, rows - first);
        task(*sums, PANEL, 0, a, first, count, b, column);
        EACH(row, count) {
            if (bias) SIMD(i, PANEL) sums[row][i] += wide(bias[column + i]);
            write(out + (first + row) * columns + column, (vector *)sums[row]);
        }
    }
}

void product(number *out, const number *x, const number *bias, i64 rows, const number *weight, i64 layout, i64 columns,
             i64 depth, i64 halved) {
    all_tasks(out, x, bias, rows, (Matrix){weight, layout, columns, depth, halved});
}

void nibble_product(number *out, const number *x, const number *bias, i64 rows, i64 layout, i64 columns, i64 depth,
                    const uint8_t *codes, const uint8_t *scales, const float *levels, const float *scale_levels,
                    const float *factors, const float *offset) {
    Nibbles nibbles = {codes, scales, levels, scale_levels, factors, *offset};
    all_tasks(out, x, bias, rows, (Matrix){NULL, layout, columns, depth, 0, &nibbles});
}

// total[rows, columns] += the product of two packed matrices, in float32
void add_outer(float *total, const number *left, const number *right, i64 rows, i64 columns, i64 depth) {
    Matrix a = {left, PACKED, rows, depth}, b = {right, PACKED, columns, depth};
#pragma omp parallel for collapse(2) schedule(dynamic, 3)
    for (i64 first = 0; first < rows; first += PANEL) for (i64 column = 0; column < columns; column += PANEL)
        task(total + first * columns + column, columns, 1, a, first, PANEL, b, column);
}

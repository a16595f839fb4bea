// Decoding attention: each new token reads the pool where it lies.
#include "vectors.h"

enum { KEYS = 128, AHEAD = 32 };  // keys that are scored at a time, and that are on their way from memory
enum { PARTS = ROUND_UP(WIDTH, 2 * LANES) / LANES };

// A token goes to `position` in `slot`. It reads the first `lent` places from the slot `lender`.
typedef struct { i64 slot, position, lender, lent; } Row;
typedef struct { vector part[PARTS]; } Head;

// Two bfloat16 numbers share a word, so the quickest way to widen them deals them to two vectors in turn.
static inline Head widened(const number *x) {
    Head head;
    UNROLLED(i, PARTS) {
        i64 start = (BYTES == 2 ? i / 2 * 2 : i) * LANES, left = (WIDTH - start) * BYTES;
        words bits = {0};
        if (left >= (i64)sizeof bits) bits = *(const words *)(x + start);
        else if (left > 0) memcpy(&bits, x + start, left);
        if (BYTES == 2 && i % 2) bits &= 0xFFFF0000;
        else if (BYTES == 2) bits <<= 16;
        head.part[i] = (vector)bits;
    }
    return head;
}

static inline void write(number *to, const Head *head, float scale) {
    const float *dealt = (const float *)head->part;
    number ordered[PARTS * LANES];
    EACH(pair, PARTS / 2) SIMD(lane, LANES) UNROLLED(odd, 2) {
        i64 i = (2 * pair + odd) * LANES + lane;
        ordered[BYTES == 2 ? 2 * (pair * LANES + lane) + odd : i] = narrow(dealt[i] * scale);
    }
    memcpy(to, ordered, WIDTH * BYTES);
}

static inline void prefetch(const number *head) {
    UNROLLED(line, WIDTH * BYTES / 64) __builtin_prefetch((const char *)head + 64 * line);
}

// The sum of each of LANES vectors, by adding halves.
static inline vector totals(vector *each) {
    UNROLLED(round, __builtin_ctz(LANES)) UNROLLED(i, LANES / 2) {
        int size = LANES / 2 >> round;
        vector a = each[i], b = each[i + size];
        if (i < size) each[i] = interleave(a, b, size, 0) + interleave(a, b, size, 1);
    }
    return each[0];
}

typedef struct {
    Head query, result;
    float scores[KEYS], top;
    vector sums;
} Query;

// Turns scores into weights against the largest so far, and fades what was weighed against an earlier one.
static inline void weigh(Query *query, i64 count, float softcap) {
    float *scores = query->scores, tops[LANES], top = query->top;
    i64 vectors = ROUND_UP(count, LANES) / LANES;
    if (softcap) EACH(j, count) scores[j] = softcap * tanhf(scores[j] / softcap);
    for (i64 j = count; j < vectors * LANES; j++) scores[j] = -INFINITY;
    SIMD(i, LANES) tops[i] = top;
    EACH(j, vectors) SIMD(i, LANES) tops[i] = MAX(tops[i], scores[j * LANES + i]);
    EACH(i, LANES) top = MAX(top, tops[i]);
    float fade = exponential(query->top - top);
    query->top = top, query->sums *= fade;
    UNROLLED(i, PARTS) query->result.part[i] *= fade;
    EACH(j, vectors) SIMD(i, LANES) scores[j * LANES + i] = exponential(scores[j * LANES + i] - top);
    EACH(j, vectors) query->sums += ((vector *)scores)[j];
}

// The GROUP of query heads that share a key head.
static void attend(number *out, const number *query, const number *keys, const number *values, Row row, i64 slot_size,
                   i64 window, float scale, float softcap) {
    Query each[GROUP];
    EACH(g, GROUP) each[g] = (Query){.query = widened(query + g * WIDTH), .top = LOWEST};
    for (i64 start = MAX(row.position + 1 - window, 0), count; start <= row.position; start += count) {
        i64 at = (start < row.lent ? row.lender : row.slot) * slot_size + start * WIDTH;
        count = MIN(KEYS, (start < row.lent ? row.lent : row.position + 1) - start);
        for (i64 first = 0; first < count; first += LANES) {
            vector products[GROUP][LANES];
            EACH(j, LANES) {
                i64 place = at + MIN(first + j, count - 1) * WIDTH;
                Head key = widened(keys + place);
                prefetch(keys + place + AHEAD * WIDTH), prefetch(values + place);
                UNROLLED(g, GROUP) {
                    vector sum = each[g].query.part[0] * key.part[0];
                    UNROLLED(i, PARTS - 1) sum += each[g].query.part[i + 1] * key.part[i + 1];
                    products[g][j] = sum;
                }
            }
            EACH(g, GROUP) *(vector *)(each[g].scores + first) = totals(products[g]) * scale;
        }
        Head sums[GROUP];  // a copy that can stay in registers
        EACH(g, GROUP) weigh(each + g, count, softcap);
        UNROLLED(g, GROUP) UNROLLED(i, PARTS) sums[g].part[i] = each[g].result.part[i];
        EACH(j, count) {
            Head value = widened(values + at + j * WIDTH);
            UNROLLED(g, GROUP) UNROLLED(i, PARTS) sums[g].part[i] += each[g].scores[j] * value.part[i];
        }
        UNROLLED(g, GROUP) UNROLLED(i, PARTS) each[g].result.part[i] = sums[g].part[i];
    }
    EACH(g, GROUP) {
        float sum = 0;
        EACH(i, LANES) sum += each[g].sums[i];
        write(out + g * WIDTH, &each[g].result, 1 / sum);
    }
}

// `keys` and `values` are one layer's: [slots, heads, length, WIDTH].
void step(number *out, const number *query, const number *key, const number *value, number *keys, number *values,
          const Row *rows, i64 count, i64 heads, i64 length, i64 window, float scale, float softcap) {
    i64 slot_size = heads * length * WIDTH;
#pragma omp parallel
    {
#pragma omp for collapse(2)
        EACH(row, count) EACH(head, heads) {
            i64 to = rows[row].slot * slot_size + (head * length + rows[row].position) * WIDTH;
            memcpy(keys + to, key + (row * heads + head) * WIDTH, WIDTH * BYTES);
            memcpy(values + to, value + (row * heads + head) * WIDTH, WIDTH * BYTES);
        }
#pragma omp for collapse(2) schedule(guided)
        EACH(head, heads) EACH(row, count) {
            i64 at = (row * heads + head) * GROUP * WIDTH, own = head * length * WIDTH;
            attend(out + at, query + at, keys + own, values + own, rows[row], slot_size, window, scale, softcap);
        }
    }
}

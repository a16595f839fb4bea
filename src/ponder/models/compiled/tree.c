// Attention over a prefix tree, and its gradient, by FlashAttention's method: no score is kept.
//
// A task is a tile of consecutive nodes and one key head. Each of its queries is a column, so that a softmax runs
// down the columns in whole vectors. Tensors are [nodes, heads, WIDTH]. The first `past` nodes have no queries.
#include <omp.h>

#include "vectors.h"

// ROWS by STRIP is the part of a product that stays in registers.
enum { ROWS = 4, VECTORS = LANES == 16 ? 4 : 2, STRIP = LANES * VECTORS };
enum { KEYS = 64, COLUMNS = 192, PADDED = ROUND_UP(WIDTH, STRIP), STRIPS = COLUMNS / STRIP };

typedef float Columns[STRIPS][PADDED][STRIP];
typedef struct { i64 path, start, count; } Tile;  // where its path is among all, and its own places on that path

typedef struct {
    const i64 *path;
    i64 start, end, first, window;  // it has queries from `start` to `end`, and keys from `first`
    i64 head, key_heads, strips, columns;
    i64 at[COLUMNS];  // each column's (node, head), as a row of the queries
    int place[COLUMNS];
    _Alignas(64) Columns query, above, result;
    float query_rows[COLUMNS][PADDED], above_rows[COLUMNS][PADDED], result_rows[COLUMNS][PADDED];
    float key[KEYS][PADDED], value[KEYS][PADDED], scores[KEYS][STRIP], slopes[KEYS][STRIP], top[COLUMNS], sum[COLUMNS];
} Task;
static _Thread_local Task own;  // too large for some threads' stacks

// c[rows, columns] = (or +=) a[rows, depth] b[depth, columns]. A number of `a` is at row * down + k * across.
static inline void multiply(float *c, const float *a, i64 down, i64 across, const float *b, i64 rows, i64 depth,
                            i64 columns, int add) {
    for (i64 row = 0; row < rows; row += ROWS)
        for (i64 column = 0; column < columns; column += STRIP) {
            vector sums[ROWS][VECTORS];
            vector *to = (vector *)(c + row * columns + column);
            UNROLLED(i, ROWS) UNROLLED(j, VECTORS) sums[i][j] = add ? to[i * columns / LANES + j] : (vector){0};
            EACH(k, depth) UNROLLED(j, VECTORS) {
                vector once = load_once(b + k * columns + column + j * LANES);
                UNROLLED(i, ROWS) sums[i][j] += a[(row + i) * down + k * across] * once;
            }
            UNROLLED(i, ROWS) UNROLLED(j, VECTORS) to[i * columns / LANES + j] = sums[i][j];
        }
}

static void begin(Task *task, Tile tile, const i64 *paths, i64 past, i64 head, i64 key_heads, i64 group, i64 window) {
    task->path = paths + tile.path, task->head = head, task->key_heads = key_heads, task->window = window;
    task->start = tile.start, task->end = tile.start + tile.count, task->first = MAX(tile.start + 1 - window, 0);
    task->columns = tile.count * group, task->strips = ROUND_UP(task->columns, STRIP) / STRIP;
    EACH(column, task->strips * STRIP) {
        task->place[column] = MIN(tile.start + column / group, task->end - 1);
        task->at[column] = ((task->path[task->place[column]] - past) * key_heads + head) * group + column % group;
    }
}

#define EACH_SQUARE(column, i) \
    for (i64 column = 0; column < task->strips * STRIP; column += LANES) for (i64 i = 0; i < WIDTH; i += LANES)

// Columns past the tile's last are zero, and so add nothing to any gradient.
static void read_columns(const Task *task, float (*rows)[PADDED], Columns columns, const number *from, float scale) {
    EACH(column, task->strips * STRIP) {
        const number *x = from + task->at[column] * WIDTH;
        if (column < task->columns) SIMD(i, WIDTH) rows[column][i] = wide(x[i]) * scale;
        else memset(rows[column], 0, sizeof *rows);
    }
    EACH_SQUARE(column, i) transpose(&columns[column / STRIP][i][column % STRIP], STRIP, &rows[column][i], PADDED);
}

static void write_result(Task *task, number *to, float scale) {
    float (*rows)[PADDED] = task->result_rows;
    EACH_SQUARE(column, i) transpose(&rows[column][i], PADDED, &task->result[column / STRIP][i][column % STRIP], STRIP);
    EACH(column, task->columns) {
        number *x = to + task->at[column] * WIDTH;
        SIMD(i, WIDTH) x[i] = narrow(rows[column][i] * scale);
    }
}

// One key is taken from all of them. That changes no softmax, and keeps the differences of keys as large as Qwen's.
static void read_keys(Task *task, const number *key, const number *value, i64 start) {
    const number *origin = key + (task->path[task->start] * task->key_heads + task->head) * WIDTH;
    EACH(row, MIN(KEYS, ROUND_UP(task->end - start, ROWS))) {
        i64 at = (task->path[MIN(start + row, task->end - 1)] * task->key_heads + task->head) * WIDTH;
        SIMD(i, WIDTH) task->key[row][i] = wide(key[at + i]) - wide(origin[i]);
        SIMD(i, WIDTH) task->value[row][i] = wide(value[at + i]);
    }
}

// A strip's scores for the keys from `start`. Returns how many of those keys it needs.
static i64 score(Task *task, i64 strip, i64 start) {
    const int *place = task->place + strip * STRIP;
    i64 count = MIN(KEYS, ROUND_UP(MAX(place[STRIP - 1] + 1 - start, 0), ROWS));
    multiply(*task->scores, *task->key, PADDED, 1, *task->query[strip], count, WIDTH, STRIP, 0);
    if (start + count > place[0] + 1 || place[STRIP - 1] - start >= task->window)
        EACH(row, count) SIMD(j, STRIP) {
            uint32_t behind = place[j] - (int)(start + row);  // a key that is ahead wraps round, past any window
            task->scores[row][j] = behind < (uint32_t)task->window ? task->scores[row][j] : -INFINITY;
        }
    return count;
}

// Turns scores into weights against the largest so far, and fades what was weighed against an earlier one.
static void weigh(Task *task, i64 strip, i64 keys) {
    float top[STRIP], sum[STRIP], fade[STRIP], (*scores)[STRIP] = task->scores;
    SIMD(j, STRIP) top[j] = task->top[strip * STRIP + j];
    EACH(row, keys) SIMD(j, STRIP) top[j] = MAX(top[j], scores[row][j]);
    SIMD(j, STRIP) fade[j] = exponential(task->top[strip * STRIP + j] - top[j]);
    SIMD(j, STRIP) sum[j] = task->sum[strip * STRIP + j] * fade[j];
    EACH(row, keys) SIMD(j, STRIP) sum[j] += scores[row][j] = exponential(scores[row][j] - top[j]);
    SIMD(j, STRIP) task->top[strip * STRIP + j] = top[j], task->sum[strip * STRIP + j] = sum[j];
    EACH(i, WIDTH) SIMD(j, STRIP) task->result[strip][i][j] *= fade[j];
}

void tree(number *out, float *log_sums, const number *query, const number *key, const number *value, const i64 *paths,
          i64 past, const Tile *tiles, i64 count, i64 key_heads, i64 group, i64 window, float scale) {
#pragma omp parallel for schedule(dynamic)
    EACH(index, count * key_heads) {
        Task *task = &own;
        begin(task, tiles[index / key_heads], paths, past, index % key_heads, key_heads, group, window);
        read_columns(task, task->query_rows, task->query, query, scale);
        EACH(column, COLUMNS) task->top[column] = LOWEST, task->sum[column] = 0;
        memset(task->result, 0, task->strips * sizeof *task->result);
        for (i64 start = task->first; start < task->end; start += KEYS) {
            read_keys(task, key, value, start);
            EACH(strip, task->strips) {
                i64 keys = score(task, strip, start);
                weigh(task, strip, keys);
                multiply(*task->result[strip], *task->value, 1, PADDED, *task->scores, WIDTH, keys, STRIP, 1);
            }
        }
        EACH(strip, task->strips) EACH(i, WIDTH) SIMD(j, STRIP)
            task->result[strip][i][j] /= task->sum[strip * STRIP + j];
        write_result(task, out, 1);
        EACH(column, task->columns) log_sums[task->at[column]] = task->top[column] + logf(task->sum[column]);
    }
}

// `spare` is [threads, 2, room, PADDED], for a task's share of the keys' and values' gradients. Shares are added in
// the tasks' order, so the number of threads changes nothing.
void tree_back(number *for_query, float *for_key, float *for_value, float *spare, i64 threads, i64 room,
               const number *above, const number *out, const float *log_sums, const number *query, const number *key,
               const number *value, const i64 *paths, i64 past, const Tile *tiles, i64 count, i64 key_heads,
               i64 group, i64 window, float scale) {
#pragma omp parallel for schedule(dynamic) ordered num_threads(threads)
    EACH(index, count * key_heads) {
        Task *task = &own;
        float *of_keys = spare + omp_get_thread_num() * 2 * room * PADDED, *of_values = of_keys + room * PADDED;
        begin(task, tiles[index / key_heads], paths, past, index % key_heads, key_heads, group, window);
        read_columns(task, task->query_rows, task->query, query, scale);
        read_columns(task, task->above_rows, task->above, above, 1);
        read_columns(task, task->result_rows, task->result, out, 1);
        EACH(column, COLUMNS) task->top[column] = column < task->columns ? log_sums[task->at[column]] : INFINITY;
        // A score's gradient is its probability times (above . value - above . out).
        memset(task->sum, 0, sizeof task->sum);
        EACH(strip, task->strips) EACH(i, WIDTH) SIMD(j, STRIP)
            task->sum[strip * STRIP + j] += task->above[strip][i][j] * task->result[strip][i][j];
        memset(task->result, 0, task->strips * sizeof *task->result);
        for (i64 start = task->first; start < task->end; start += KEYS) {
            float *for_keys = of_keys + (start - task->first) * PADDED;
            float *for_values = of_values + (start - task->first) * PADDED;
            memset(for_keys, 0, sizeof task->key), memset(for_values, 0, sizeof task->value);
            read_keys(task, key, value, start);
            EACH(strip, task->strips) {
                i64 keys = score(task, strip, start);
                multiply(*task->slopes, *task->value, PADDED, 1, *task->above[strip], keys, WIDTH, STRIP, 0);
                EACH(row, keys) SIMD(j, STRIP) {
                    task->scores[row][j] = exponential(task->scores[row][j] - task->top[strip * STRIP + j]);
                    task->slopes[row][j] = (task->slopes[row][j] - task->sum[strip * STRIP + j]) * task->scores[row][j];
                }
                multiply(*task->result[strip], *task->key, 1, PADDED, *task->slopes, WIDTH, keys, STRIP, 1);
                multiply(for_keys, *task->slopes, STRIP, 1, task->query_rows[strip * STRIP], keys, STRIP, PADDED, 1);
                multiply(for_values, *task->scores, STRIP, 1, task->above_rows[strip * STRIP], keys, STRIP, PADDED, 1);
            }
        }
        write_result(task, for_query, scale);
#pragma omp ordered
        EACH(row, task->end - task->first) {
            i64 at = (task->path[task->first + row] * key_heads + task->head) * WIDTH;
            SIMD(i, WIDTH) for_key[at + i] += of_keys[row * PADDED + i];
            SIMD(i, WIDTH) for_value[at + i] += of_values[row * PADDED + i];
        }
    }
}

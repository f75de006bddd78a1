/* The loops of a plan: over its requests, its tiles and its work items. batch.py and schedule.py call them, and word
   the errors. Every vector is a dense array of int64 that the plan owns. Nothing is kept between calls. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>

/* The fields of `WorkItem`, and then what else `Tiles` has. */
enum Field {
  FIRST_QUERY, QUERY_COUNT, KEY_COUNT, FIRST_PAGE, FIRST_ROW, SLOT, KV_START, KV_END, UNMASKED_START, UNMASKED_END,
  MASK_START, PREFIX, GAP, REQUEST, PART, FIRST_TOKEN, LAST_TOKEN, FIRST_POSITION, LAST_POSITION, FIELDS
};
enum { RECORD = 16, MERGE_RECORD = 8, FEW_ITEMS = 256 };

#define VECTOR(name) __attribute__((cleanup(PyBuffer_Release))) Py_buffer name = {0}
#define SCRATCH __attribute__((cleanup(free_scratch)))
#define OWNED __attribute__((cleanup(release)))

static void free_scratch(void *pointer) { PyMem_Free(*(void **)pointer); }
static void release(PyObject **object) { Py_XDECREF(*object); }
static int64_t length_of(const Py_buffer *vector) { return vector->len / (int64_t)sizeof(int64_t); }
static int64_t ceil_div(int64_t a, int64_t b) { return a <= b ? a > 0 : (a + b - 1) / b; }
static PyObject *mismatch(void) { return PyErr_Format(PyExc_ValueError, "The plan's sizes do not match."); }

static PyObject *ascends(PyObject *module, PyObject *args) {
  VECTOR(vector);
  long long limit;
  if (!PyArg_ParseTuple(args, "y*L", &vector, &limit)) return NULL;
  int64_t before = 0;
  for (const int64_t *at = vector.buf, *end = at + length_of(&vector); at < end; before = *at++)
    if (*at < before) Py_RETURN_FALSE;
  return PyBool_FromLong(before <= limit);
}

static PyObject *count_keys(PyObject *module, PyObject *args) {
  VECTOR(indptr); VECTOR(last_pages); VECTOR(out);
  long long page_size;
  if (!PyArg_ParseTuple(args, "y*y*Lw*", &indptr, &last_pages, &page_size, &out)) return NULL;
  int64_t requests = length_of(&out), *counts = out.buf;
  if (length_of(&indptr) != requests + 1 || length_of(&last_pages) != requests) return mismatch();
  const int64_t *starts = indptr.buf, *last = last_pages.buf;
  for (int64_t at = 0; at < requests; at++) {
    int64_t pages = starts[at + 1] - starts[at];
    if (last[at] > page_size || last[at] < (pages > 0)) return PyLong_FromLongLong(at);
    counts[at] = pages ? (pages - 1) * page_size + last[at] : 0;
  }
  return PyLong_FromLong(-1);
}

static PyObject *measure(PyObject *module, PyObject *args) {
  VECTOR(indptr); VECTOR(key_counts);
  if (!PyArg_ParseTuple(args, "y*y*", &indptr, &key_counts)) return NULL;
  if (length_of(&indptr) != length_of(&key_counts) + 1) return mismatch();
  const int64_t *starts = indptr.buf, *keys = key_counts.buf;
  long long most = 0, weighted = 0, weights = 0;
  for (int64_t at = 0; at < length_of(&key_counts); at++) {
    int64_t queries = starts[at + 1] - starts[at];
    most = Py_MAX(most, queries), weighted += queries * (keys[at] + 1), weights += keys[at] + 1;
  }
  return Py_BuildValue("LLL", most, weighted, weights);
}

static PyObject *cut_tiles(PyObject *module, PyObject *args) {
  VECTOR(indptr); VECTOR(key_counts); VECTOR(first_pages);
  long long group, rows;
  if (!PyArg_ParseTuple(args, "y*y*y*LL", &indptr, &key_counts, &first_pages, &group, &rows)) return NULL;
  int64_t requests = length_of(&key_counts), count = 0;
  if (length_of(&indptr) != requests + 1 || length_of(&first_pages) != requests || group < 1 || rows < 1)
    return mismatch();
  const int64_t *starts = indptr.buf, *keys = key_counts.buf, *pages = first_pages.buf;
  for (int64_t at = 0; at < requests; at++) count += ceil_div((starts[at + 1] - starts[at]) * group, rows);
  PyObject *result = PyByteArray_FromStringAndSize(NULL, count * FIELDS * sizeof(int32_t));
  if (!result) return NULL;
  int32_t *tile = (int32_t *)PyByteArray_AS_STRING(result);
  for (int64_t at = 0; at < requests; at++) {
    int64_t start = starts[at], queries = starts[at + 1] - start;
    for (int64_t row = 0; row < queries * group; row += rows, tile += FIELDS) {
      int64_t first = row ? row / group : 0;
      int64_t last = row + rows < queries * group ? (row + rows - 1) / group : queries - 1;
      const int32_t fields[FIELDS] = {
          [FIRST_QUERY] = start, [QUERY_COUNT] = queries, [KEY_COUNT] = keys[at], [FIRST_PAGE] = pages[at],
          [FIRST_ROW] = row, [SLOT] = -1, [KV_END] = keys[at], [UNMASKED_END] = keys[at], [REQUEST] = at,
          [FIRST_TOKEN] = start + first, [LAST_TOKEN] = start + last,
          [FIRST_POSITION] = keys[at] - queries + first, [LAST_POSITION] = keys[at] - queries + last};
      memcpy(tile, fields, sizeof fields);
    }
  }
  return result;
}

typedef struct {
  uint32_t rank, place; /* The larger the value, the lower the rank. */
} Ranked;

static Ranked ranked(int64_t value, int64_t place) { return (Ranked){INT32_MAX - value, place}; }
static int64_t value_of(Ranked entry) { return INT32_MAX - (int64_t)entry.rank; }
/* With room for `sort`. NULL if there is no memory. */
static Ranked *new_ranking(int64_t count) { return count > INT32_MAX ? NULL : PyMem_New(Ranked, 2 * count); }

/* A stable radix sort, the largest value first. The result is in either half of `entries`. */
static Ranked *sort(Ranked *entries, int64_t count) {
  Ranked *spare = entries + count;
  uint32_t differing = 0;
  for (int64_t at = 0; at < count; at++) differing |= entries[at].rank ^ entries[0].rank;
  for (int shift = 0; shift < 32; shift += 8) {
    if (!(differing >> shift & 255)) continue;
    uint32_t next[257] = {0};
    for (int64_t at = 0; at < count; at++) next[(entries[at].rank >> shift & 255) + 1]++;
    for (int digit = 1; digit < 256; digit++) next[digit] += next[digit - 1];
    for (int64_t at = 0; at < count; at++) spare[next[entries[at].rank >> shift & 255]++] = entries[at];
    Ranked *sorted = spare;
    spare = entries, entries = sorted;
  }
  return entries;
}

typedef struct {
  const int32_t (*tiles)[FIELDS];
  int64_t count, most, total; /* tiles; the keys of the longest; the keys of all */
  double width, room;         /* the work items that fill the device; the slots of the workspace */
  long long tile_rows, shortest, grain, start_keys, merge_keys;
} Work;

typedef struct {
  int64_t items, merges, slots;
} Counts;

static int64_t keys_of(const int32_t *tile) { return Py_MAX((int64_t)tile[KV_END] - tile[KV_START], 1); }

/* The size of a tile's equal KV splits, rounded up to the grain. */
static int64_t even_size(const Work *work, int64_t keys, int64_t parts) {
  return ((ceil_div(keys, parts) - 1) | (work->grain - 1)) + 1;
}

static Counts count_splits(const Work *work, int64_t limit) {
  Counts counts = {0};
  for (int64_t at = 0; at < work->count; at++) {
    int64_t parts = ceil_div(keys_of(work->tiles[at]), limit);
    counts.items += parts, counts.merges += parts > 1, counts.slots += parts > 1 ? parts : 0;
  }
  return counts;
}

/* The estimated run time, in keys, or -1 if there is no memory. The longest programs go first, and a wave lasts as
   long as its longest. */
static int64_t duration(const Work *work, int64_t limit) {
  Counts counts = count_splits(work, limit);
  SCRATCH Ranked *times = new_ranking(counts.items);
  if (!times) return -1;
  for (int64_t at = 0, item = 0; at < work->count; at++) {
    int64_t keys = keys_of(work->tiles[at]), parts = ceil_div(keys, limit);
    Ranked time = ranked(even_size(work, keys, parts) + (parts > 1 ? 3 * work->tile_rows : 0), 0);
    while (parts--) times[item++] = time;
  }
  const Ranked *sorted = sort(times, counts.items);
  int64_t total = counts.merges ? work->merge_keys : 0, waves = ceil(counts.items / work->width);
  for (int64_t wave = 0; wave < waves; wave++)
    total += value_of(sorted[Py_MIN((int64_t)(wave * work->width), counts.items - 1)]) + work->start_keys;
  return total;
}

/* The most keys of a KV split that is `share` of a processor's keys long, as far as the workspace allows. */
static int64_t limit_for(const Work *work, double share) {
  int64_t limit = ceil(fmax(work->shortest, work->total / work->width * share) / work->grain) * work->grain;
  /* There are at most two slots for each added work item, so an ample workspace needs no count. */
  while (limit < work->most && 2 * work->width / share > work->room && count_splits(work, limit).slots > work->room)
    limit *= 2;
  return Py_MIN(limit, work->most);
}

/* The quickest limit among the ascending `shares`, and of equals the largest. -1 if there is no memory. */
static int64_t balanced_limit(const Work *work, const double *shares, int64_t count) {
  if (!count || work->most <= work->total / work->width * shares[0]) return limit_for(work, 1);
  int64_t best = 0, least = INT64_MAX, previous = 0;
  while (count--) {
    int64_t limit = limit_for(work, shares[count]);
    if (limit == previous) continue;
    int64_t time = duration(work, previous = limit);
    if (time < 0) return -1;
    if (time < least) best = limit, least = time;
  }
  return best;
}

/* Writes the records in the tiles' order. Gives the most KV splits of any tile. */
static int64_t split_tiles(const Work *work, int64_t limit, int is_fixed, int32_t *record, int32_t *merge) {
  int64_t slot = 0, most_parts = 0;
  for (int64_t at = 0; at < work->count; at++) {
    const int32_t *tile = work->tiles[at];
    int64_t keys = keys_of(tile), parts = ceil_div(keys, limit), size = is_fixed ? limit : even_size(work, keys, parts);
    most_parts = Py_MAX(most_parts, parts);
    if (parts > 1) {
      const int32_t words[MERGE_RECORD] = {tile[FIRST_QUERY], tile[QUERY_COUNT], tile[FIRST_ROW], slot, parts};
      memcpy(merge, words, sizeof words);
      merge += MERGE_RECORD;
    }
    for (int64_t part = 0; part < parts; part++, record += RECORD) {
      memcpy(record, tile, FIRST_TOKEN * sizeof *tile);
      memset(record + FIRST_TOKEN, 0, (RECORD - FIRST_TOKEN) * sizeof *record);
      if (work->most <= limit) continue;
      int64_t start = tile[KV_START] + part * size, end = Py_MIN(start + size, tile[KV_END]);
      record[KV_START] = start, record[KV_END] = end, record[UNMASKED_END] = Py_MIN(tile[UNMASKED_END], end);
      record[PART] = part, record[SLOT] = parts > 1 ? slot++ : -1;
    }
  }
  return most_parts;
}

/* Many work items are ranked by 14 bits of their length, so that the sort takes fewer passes. */
static void longest_first(const Work *work, Counts counts, int32_t (*records)[RECORD], Ranked *ranking) {
  int shift = 0;
  while (counts.items > FEW_ITEMS && work->most >> shift >> 14) shift++;
  for (int64_t at = 0; at < counts.items; at++) {
    int64_t keys = (int64_t)records[at][KV_END] - records[at][KV_START];
    ranking[at] = ranked(((counts.merges ? keys : Py_MAX(keys, 1)) - 1) >> shift, at);
  }
  /* The records move in place, one cycle at a time: a large batch's time goes to touching fresh memory. */
  Ranked *sorted = sort(ranking, counts.items);
  for (int64_t at = 0; at < counts.items; at++) {
    int32_t first[RECORD];
    memcpy(first, records[at], sizeof first);
    for (int64_t to = at, from; (from = sorted[to].place) != to; to = from) {
      memcpy(records[to], from == at ? first : records[from], sizeof first);
      sorted[to].place = to;
    }
  }
}

static PyObject *schedule(PyObject *module, PyObject *args) {
  VECTOR(tiles); VECTOR(shares);
  Work work = {0};
  long long split;
  if (!PyArg_ParseTuple(args, "y*Ly*ddLLLLL", &tiles, &split, &shares, &work.width, &work.room, &work.tile_rows,
                        &work.shortest, &work.grain, &work.start_keys, &work.merge_keys))
    return NULL;
  work.tiles = tiles.buf, work.count = tiles.len / sizeof *work.tiles;
  for (int64_t at = 0; at < work.count; at++)
    work.most = Py_MAX(work.most, keys_of(work.tiles[at])), work.total += keys_of(work.tiles[at]);
  int64_t limit = split ? split : balanced_limit(&work, shares.buf, shares.len / sizeof(double));
  if (limit < 0) return PyErr_NoMemory();

  Counts counts = count_splits(&work, limit);
  SCRATCH Ranked *ranking = new_ranking(counts.items);
  if (!ranking) return PyErr_NoMemory();
  OWNED PyObject *records = PyBytes_FromStringAndSize(NULL, counts.items * RECORD * sizeof(int32_t));
  if (!records) return NULL;
  OWNED PyObject *merges = PyBytes_FromStringAndSize(NULL, counts.merges * MERGE_RECORD * sizeof(int32_t));
  if (!merges) return NULL;
  int32_t *first = (int32_t *)PyBytes_AS_STRING(records);
  long long most_parts = split_tiles(&work, limit, split > 0, first, (int32_t *)PyBytes_AS_STRING(merges));
  longest_first(&work, counts, (int32_t(*)[RECORD])first, ranking);
  return Py_BuildValue("OOLLLLi", records, merges, (long long)counts.items, (long long)counts.merges,
                       (long long)counts.slots, most_parts, counts.items ? first[KV_END] - first[KV_START] : 0);
}

static PyMethodDef functions[] = {
    {"ascends", ascends, METH_VARARGS},     {"count_keys", count_keys, METH_VARARGS},
    {"measure", measure, METH_VARARGS},     {"cut_tiles", cut_tiles, METH_VARARGS},
    {"schedule", schedule, METH_VARARGS},   {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "ferrule.attention._planning", NULL, -1, functions};

PyMODINIT_FUNC PyInit__planning(void) { return PyModule_Create(&definition); }

/* Calls a Halide kernel for each tile of a layout, on PyTorch's threads. This file is linked into every kernel.
 *
 * Halide's strides and sizes have 32 bits, and its rank is fixed. Here offsets have 64, and axes are not limited.
 */
#include <stdint.h>
#include <stdlib.h>

typedef struct {
  int32_t min, extent, stride;
  uint32_t flags;
} Dimension;

/* Halide's halide_buffer_t. */
typedef struct {
  uint64_t device;
  const void *device_interface;
  void *host;
  uint64_t flags;
  uint8_t code, bits;
  uint16_t lanes;
  int32_t rank;
  Dimension *dimensions;
  void *padding;
} Buffer;

typedef int (*Entry)(void **arguments);
typedef void (*Work)(int64_t begin, int64_t end, void *context);
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain, Work work, void *context);

/* These are in the order of `pack_walk` in tile_loop.py, and every field is one word. */
enum Kind { MEMORY, NUMBER, COUNTER };
typedef struct {
  int64_t kind, word, offset, itemsize, strides[2], whole[2];
} Port;
typedef struct {
  Entry spare; /* the fallback for a tile that the kernel refuses */
  int64_t sizes[2], sides[2], grain, port_count, rank;
  int64_t rest[]; /* the ports, the number of tiles along each axis, and each port's steps from tile to tile */
} Walk;

typedef struct {
  const Walk *walk;
  int64_t *words;
  int status;
} Run;

enum { DONE, SPARED, FAILED };
#define UINT_CODE 1
#define ALIGNMENT 128
#define HIDDEN __attribute__((visibility("hidden")))

int ferrule_kernel_argv(void **arguments);

/* Null where threads cannot be used. */
ParallelFor ferrule_parallel_for;

static void run_tiles(int64_t begin, int64_t end, void *context) {
  Run *run = context;
  const Walk *walk = run->walk;
  int64_t count = walk->port_count, rank = walk->rank, place[rank], counters[count][3];
  const Port *ports = (const Port *)walk->rest;
  const int64_t *tiles = (const int64_t *)(ports + count), *steps = tiles + rank;
  int32_t extents[2];
  Buffer buffers[count];
  Dimension dimensions[count][2];
  void *arguments[count + 2];
  for (int axis = 0; axis < 2; axis++) arguments[axis] = &extents[axis];
  for (int64_t axis = 0, rest = begin; axis < rank; rest /= tiles[axis++]) place[axis] = rest % tiles[axis];

  for (int64_t tile = begin; tile < end; tile++) {
    for (int axis = 0; axis < 2; axis++) {
      int64_t left = walk->sizes[axis] - place[axis] * walk->sides[axis];
      extents[axis] = left < walk->sides[axis] ? left : walk->sides[axis];
    }
    for (int64_t i = 0; i < count; i++) {
      const Port *port = &ports[i];
      int64_t offset = port->offset;
      for (int64_t axis = 0; axis < rank; axis++) offset += place[axis] * steps[i * rank + axis];
      for (int axis = 0; axis < 2; axis++)
        dimensions[i][axis] = (Dimension){0, port->whole[axis] ? extents[axis] : 1, port->strides[axis], 0};
      void *host = run->words + port->word;
      if (port->kind == MEMORY) host = (void *)(run->words[port->word] + offset * port->itemsize);
      if (port->kind == COUNTER) {
        counters[i][0] = offset, counters[i][1] = port->strides[0], counters[i][2] = port->strides[1];
        dimensions[i][0] = (Dimension){0, 3, 1, 0}, dimensions[i][1] = (Dimension){0, 1, 3, 0};
        host = counters[i];
      }
      buffers[i] = (Buffer){0, NULL, host, 0, UINT_CODE, 8 * port->itemsize, 1, 2, dimensions[i], NULL};
      arguments[i + 2] = &buffers[i];
    }
    if (ferrule_kernel_argv(arguments))
      __atomic_fetch_or(&run->status, walk->spare && !walk->spare(arguments) ? SPARED : FAILED, __ATOMIC_RELAXED);
    for (int64_t axis = 0; axis < rank && ++place[axis] == tiles[axis]; axis++) place[axis] = 0;
  }
}

static int share(int64_t begin, int64_t end, int64_t grain, Work work, void *context) {
  if (ferrule_parallel_for && end - begin > grain) return ferrule_parallel_for(begin, end, grain, work, context);
  work(begin, end, context);
  return 0;
}

/* `words` has the address or the value of each operand. */
int ferrule_run(const Walk *walk, int64_t *words) {
  const int64_t *tiles = (const int64_t *)((const Port *)walk->rest + walk->port_count);
  int64_t total = 1;
  for (int64_t axis = 0; axis < walk->rank; axis++) total *= tiles[axis];
  Run run = {walk, words, DONE};
  return share(0, total, walk->grain, run_tiles, &run) ? FAILED : run.status;
}

/* The rest replaces Halide's runtime, whose thread pool would ignore PyTorch's thread limit and forks. */

typedef struct {
  int (*task)(void *user, int index, uint8_t *closure);
  uint8_t *closure;
  int status;
} Loop;

static void run_tasks(int64_t begin, int64_t end, void *context) {
  Loop *loop = context;
  for (int64_t index = begin; index < end; index++)
    if (loop->task(NULL, index, loop->closure)) __atomic_store_n(&loop->status, -1, __ATOMIC_RELAXED);
}

HIDDEN int halide_do_par_for(void *user, int (*task)(void *, int, uint8_t *), int min, int size, uint8_t *closure) {
  Loop loop = {task, closure, 0};
  return share(min, (int64_t)min + size, 1, run_tasks, &loop) ? -1 : loop.status;
}

/* Padded, as Halide may read a vector past the end. Called per tile, and aligned_alloc skips the thread's cache. */
HIDDEN void *halide_malloc(void *user, size_t size) {
  void *block = malloc(size + 2 * ALIGNMENT);
  if (!block) return NULL;
  void **aligned = (void **)(((uintptr_t)block + ALIGNMENT) / ALIGNMENT * ALIGNMENT);
  aligned[-1] = block;
  return aligned;
}

HIDDEN void halide_free(void *user, void *memory) {
  if (memory) free(((void **)memory)[-1]);
}

/* The return status reports errors. Halide's handler would abort the process. */
HIDDEN void halide_error(void *user, const char *message) {}

/* ferrule's runtime, for C. It needs only the CUDA driver, which it opens on first use. Any thread may call it. */
#ifndef FERRULE_RUNTIME_H
#define FERRULE_RUNTIME_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Changes with any structure in these headers. All the bundles in one program must agree on it. */
#define FERRULE_ABI 1

typedef enum ferrule_status {
  FERRULE_OK = 0,
  FERRULE_NO_DRIVER = 1,     /* or no GPU */
  FERRULE_NO_TARGET = 2,     /* the bundle has nothing for this GPU */
  FERRULE_DAMAGED = 3,       /* a binary is not the one that was exported */
  FERRULE_BAD_ARGUMENTS = 4, /* nothing was launched */
  FERRULE_NO_SCRATCH = 5,    /* nothing was launched */
  FERRULE_DRIVER_ERROR = 6,
  FERRULE_PYTHON_ERROR = 7 /* in a lazy host */
} ferrule_status;

/* Where a call runs. Zeroed, or as a null pointer, it is the default stream of the current device. */
typedef struct ferrule_queue {
  void *stream; /* a CUstream or cudaStream_t */
  /* Scratch, for the calls that need it. It must stay valid until the stream has run the call. Null means failure. */
  void *(*allocate)(void *user, size_t bytes, size_t alignment, void *stream);
  /* Optional. Called for each allocation once the launches are queued, as cudaFreeAsync would be. */
  void (*release)(void *user, void *memory, void *stream);
  void *user;
  bool has_device; /* whether to run on `device`, rather than on the thread's current one */
  int device;
} ferrule_queue;

/* Strides count elements. */
typedef struct ferrule_tensor {
  const void *data;
  int rank;
  const int64_t *shape, *strides;
} ferrule_tensor;

typedef enum ferrule_type {
  FERRULE_POINTER, FERRULE_U1, FERRULE_I8, FERRULE_I16, FERRULE_I32, FERRULE_I64, FERRULE_U8, FERRULE_U16, FERRULE_U32,
  FERRULE_U64, FERRULE_FP16, FERRULE_BF16, FERRULE_FP32, FERRULE_FP64, FERRULE_DESCRIPTOR
} ferrule_type;

/* A parameter of a binary. Every field but `type` is for descriptors. */
typedef struct ferrule_parameter {
  int32_t type, rank, may_round, mapped, mends, swizzle, element_size, element_type, box[5];
} ferrule_parameter;

/* The launch record: all that it takes to load and launch one binary. */
typedef struct ferrule_record {
  const char *binary; /* its file in the bundle */
  const unsigned char *image;
  int64_t size, crc32, capability; /* as in 90 for sm_90 */
  const char *symbol;
  const char *config; /* the values that were compiled in, as a JSON object */
  int64_t warps, shared, cluster, cooperative, pdl;
  int64_t global_scratch_size, global_scratch_align, profile_scratch_size, profile_scratch_align; /* for each block */
  const ferrule_parameter *parameters;
  int64_t parameter_count;
} ferrule_record;

/* Why this thread's last call failed. */
const char *ferrule_last_error(void);

/* The record of the last launch in this thread's last call. Null if that call launched nothing. */
const ferrule_record *ferrule_last_record(void);

#ifdef __cplusplus
}
#endif
#endif

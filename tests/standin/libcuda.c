/* A stand-in for the CUDA driver: two devices that run nothing and write down every launch.
 *
 * It is built against the real cuda.h, so it also checks the constants and layouts that ferrule spells out by hand.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <elf.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { DEVICES = 2, MAX_PARAMETERS = 1024, SHARED_LIMIT = 227 * 1024 };
#define CAPTURED ((CUstream)0xca97) /* the one stream that is */

struct CUctx_st {
  int device;
};

struct CUmod_st {
  CUcontext context;
  unsigned char *image;
  uint64_t hash;
  bool unloaded; /* handles are never freed, so a stale one is an error rather than a crash */
};

struct CUfunc_st {
  CUmodule module;
  char *name;
  bool large_clusters;
  unsigned count, sizes[MAX_PARAMETERS];
};

static struct CUctx_st primary[DEVICES] = {{0}, {1}};
static _Thread_local CUcontext current;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *journal;
static char *journal_text;
static size_t journal_size;

/* Python reads and writes these directly. */
int standin_recording = 1, standin_next_failure, standin_version;
long standin_launch_count, standin_allocation_count;

/* Hands over the launches since the last call, one JSON object a line. The caller frees the text. */
char *standin_take(void) {
  pthread_mutex_lock(&lock);
  if (journal) fclose(journal);
  char *text = journal_text;
  journal = NULL;
  journal_text = NULL;
  pthread_mutex_unlock(&lock);
  return text;
}

void standin_free(char *text) { free(text); }

/* For a program that knows nothing of the stand-in. It also gets its second device from STANDIN_SECOND_*. */
__attribute__((destructor)) static void save_journal(void) {
  FILE *file = getenv("STANDIN_JOURNAL") && journal ? fopen(getenv("STANDIN_JOURNAL"), "a") : NULL;
  char *text = file ? standin_take() : NULL;
  if (file) fputs(text, file), fclose(file), free(text);
}

/* Memory is the host's, at addresses that repeat from run to run. */
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  static _Atomic CUdeviceptr next = 0x200000000000;
  standin_allocation_count++;
  size = (size / 4096 + 1) * 4096;
  void *place = (void *)(*address = (next += size) - size);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
  return mmap(place, size, PROT_READ | PROT_WRITE, flags, -1, 0) == place ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { return memcpy((void *)to, from, size), CUDA_SUCCESS; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { return memcpy(to, (void *)from, size), CUDA_SUCCESS; }

/* Devices and contexts */

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) {
  return *version = standin_version ?: atoi(getenv("STANDIN_VERSION") ?: "13020"), CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) { return *count = DEVICES, CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult code, const char **text) {
  switch (code) {
    case CUDA_ERROR_INVALID_VALUE: *text = "invalid argument"; break;
    case CUDA_ERROR_INVALID_DEVICE: *text = "invalid device ordinal"; break;
    case CUDA_ERROR_INVALID_CONTEXT: *text = "invalid device context"; break;
    case CUDA_ERROR_INVALID_HANDLE: *text = "invalid resource handle"; break;
    case CUDA_ERROR_INVALID_CLUSTER_SIZE: *text = "invalid cluster size"; break;
    case CUDA_ERROR_ILLEGAL_ADDRESS: *text = "an illegal memory access was encountered"; break;
    case CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: *text = "too many resources requested for launch"; break;
    default: *text = "stand-in error";
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
  if (index < 0 || index >= DEVICES) return CUDA_ERROR_INVALID_DEVICE;
  return *device = index, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  return snprintf(name, size, "%s", (device ? getenv("STANDIN_SECOND_NAME") : NULL) ?: "Stand-in GPU"), CUDA_SUCCESS;
}

static int capability(CUdevice device) { return atoi((device ? getenv("STANDIN_SECOND_CAPABILITY") : NULL) ?: "90"); }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability(device) / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability(device) % 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = SHARED_LIMIT; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = SHARED_LIMIT + 1024; break;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: *value = 65536; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: *value = 1980000; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = 2619000; break;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 5120; break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  if (device < 0 || device >= DEVICES) return CUDA_ERROR_INVALID_DEVICE;
  return *context = &primary[device], CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
  return context || (context = current) ? *id = 1 + context->device, CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return *value = 0, CUDA_SUCCESS; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_SUCCESS; }

CUresult cuCtxGetDevice(CUdevice *device) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  return *device = current->device, CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return *status = stream == CAPTURED ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE, CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_INVALID_VALUE;
  return *(CUdeviceptr *)answer = address, CUDA_SUCCESS;
}

/* Binaries */

static uint64_t mix(uint64_t hash, const void *bytes, size_t size) {
  for (size_t i = 0; i < size; i++) hash = (hash ^ ((const unsigned char *)bytes)[i]) * 0x100000001b3;
  return hash;
}

CUresult cuModuleLoadData(CUmodule *out, const void *image) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (memcmp(image, ELFMAG, SELFMAG)) return CUDA_ERROR_INVALID_IMAGE;
  /* The call carries no length, but a cubin ends with one of its two header tables. */
  const Elf64_Ehdr *header = image;
  size_t sections_end = header->e_shoff + header->e_shnum * header->e_shentsize;
  size_t segments_end = header->e_phoff + header->e_phnum * header->e_phentsize;
  size_t size = sections_end > segments_end ? sections_end : segments_end;
  *out = malloc(sizeof **out);
  **out = (struct CUmod_st){current, memcpy(malloc(size), image, size), mix(1, image, size), false};
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  if (module->unloaded) return CUDA_ERROR_INVALID_HANDLE;
  module->unloaded = true;
  free(module->image);
  return CUDA_SUCCESS;
}

/* A kernel's info section is a run of records: format, attribute, 16 bits of value or payload length, payload. */
static void read_parameter_sizes(CUfunction function, const unsigned char *record, const unsigned char *end) {
  enum { HAS_PAYLOAD = 4, PARAMETER_INFO = 0x17 };
  while (record < end) {
    struct { uint32_t index; uint16_t ordinal, offset; uint32_t flags : 18, size : 14; } info;
    if (record[0] == HAS_PAYLOAD && record[1] == PARAMETER_INFO) {
      memcpy(&info, record + 4, sizeof info);
      if (info.ordinal >= MAX_PARAMETERS) abort();
      function->sizes[info.ordinal] = info.size;
      function->count++;
    }
    record += 4 + (record[0] == HAS_PAYLOAD ? record[2] | record[3] << 8 : 0);
  }
}

CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
  static const char prefix[] = ".nv.info.";
  const unsigned char *image = module->image;
  const Elf64_Ehdr *header = (const void *)image;
  const Elf64_Shdr *sections = (const void *)(image + header->e_shoff);
  const char *titles = (const char *)image + sections[header->e_shstrndx].sh_offset;
  for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
    const char *title = titles + section->sh_name;
    if (strncmp(title, prefix, strlen(prefix)) || strcmp(title + strlen(prefix), name)) continue;
    *out = malloc(sizeof **out);
    **out = (struct CUfunc_st){.module = module, .name = strdup(name)};
    read_parameter_sizes(*out, image + section->sh_offset, image + section->sh_offset + section->sh_size);
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) function->large_clusters = value;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

/* Not a real map: the address, a word in which a cleared bit shows, and a digest of everything else. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if ((uintptr_t)map % 64 || (uintptr_t)address % 16) return CUDA_ERROR_INVALID_VALUE;
  for (unsigned axis = 0; axis < rank; axis++)
    if (!shape[axis] || (axis && strides[axis - 1] % 16)) return CUDA_ERROR_INVALID_VALUE;
  int options[] = {type, rank, interleave, swizzle, promotion, fill};
  uint64_t hash = mix(mix(1, options, sizeof options), shape, rank * sizeof *shape);
  hash = mix(mix(hash, strides, (rank - 1) * sizeof *strides), box, rank * sizeof *box);
  *map = (CUtensorMap){{(uintptr_t)address, UINT64_MAX, mix(hash, steps, rank * sizeof *steps)}};
  return CUDA_SUCCESS;
}

/* Launching */

static CUresult check_launch(const CUlaunchConfig *config, CUfunction function) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (!function || function->module->unloaded || function->module->context != current) return CUDA_ERROR_INVALID_HANDLE;
  if (!config->gridDimX || !config->gridDimY || !config->gridDimZ || config->gridDimX > INT32_MAX ||
      config->gridDimY > 65535 || config->gridDimZ > 65535 || config->sharedMemBytes > SHARED_LIMIT)
    return CUDA_ERROR_INVALID_VALUE;
  for (const CUlaunchAttribute *each = config->attrs; each < config->attrs + config->numAttrs; each++)
    if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION &&
        (each->value.clusterDim.x > (function->large_clusters ? 16 : 8) || config->gridDimX % each->value.clusterDim.x))
      return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  return CUDA_SUCCESS;
}

static void write_attribute(const CUlaunchAttribute *attribute) {
  const CUlaunchAttributeValue *value = &attribute->value;
  switch (attribute->id) {
    case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
      fprintf(journal, "[\"cooperative\", %d]", value->cooperative);
      break;
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
      fprintf(journal, "[\"pdl\", %d]", value->programmaticStreamSerializationAllowed);
      break;
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
      fprintf(journal, "[\"cluster\", %u, %u, %u]", value->clusterDim.x, value->clusterDim.y, value->clusterDim.z);
      break;
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
      fprintf(journal, "[\"cluster_policy\", %d]", value->clusterSchedulingPolicyPreference);
      break;
    default:
      fprintf(journal, "[\"attribute_%d\", %d]", attribute->id, *(const int *)value);
  }
}

static void write_launch(const CUlaunchConfig *config, CUfunction function, void **parameters) {
  if (!journal) journal = open_memstream(&journal_text, &journal_size);
  fprintf(journal, "{\"binary\": \"%016lx\", \"name\": \"%s\", \"device\": %d, \"stream\": %lu, \"shared\": %u, ",
          function->module->hash, function->name, current->device, (uintptr_t)config->hStream, config->sharedMemBytes);
  fprintf(journal, "\"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"attributes\": [", config->gridDimX,
          config->gridDimY, config->gridDimZ, config->blockDimX, config->blockDimY, config->blockDimZ);
  for (unsigned i = 0; i < config->numAttrs; i++) {
    if (i) fputs(", ", journal);
    write_attribute(&config->attrs[i]);
  }
  fputs("], \"parameters\": [", journal);
  for (unsigned i = 0; i < function->count; i++) {
    fputs(i ? ", \"" : "\"", journal);
    for (unsigned at = 0; at < function->sizes[i]; at++) fprintf(journal, "%02x", ((unsigned char *)parameters[i])[at]);
    fputc('"', journal);
  }
  fputs("]}\n", journal);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  pthread_mutex_lock(&lock);
  CUresult code = standin_next_failure ? (CUresult)standin_next_failure : check_launch(config, function);
  standin_next_failure = 0;
  if (!code) standin_launch_count++;
  if (!code && standin_recording) write_launch(config, function, parameters);
  pthread_mutex_unlock(&lock);
  return code;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void **parameters, void **extra) {
  CUlaunchConfig config = {x, y, z, block_x, block_y, block_z, shared, stream};
  return cuLaunchKernelEx(&config, function, parameters, extra);
}

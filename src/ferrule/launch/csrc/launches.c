/* Hands one launch to the driver. */
#include "native.h"

enum { ATTRIBUTE_COOPERATIVE = 2, ATTRIBUTE_CLUSTER = 4, ATTRIBUTE_CLUSTER_POLICY = 5, ATTRIBUTE_PDL = 6 };
enum { POLICY_SPREAD = 1, FUNCTION_ALLOWS_LARGE_CLUSTERS = 14, LARGEST_PORTABLE_CLUSTER = 8 };

typedef struct {
  int id, padding;
  unsigned value[16];
} LaunchAttribute;

struct LaunchConfig {
  unsigned grid[3], block[3], shared;
  void *stream;
  LaunchAttribute *attributes;
  unsigned attribute_count;
};

/* Runs without the GIL. Returns the driver's status. `descriptors` is NULL if the binary takes none. */
int launch_binary(Entry *entry, const long grid[3], void *stream, Call *call, Descriptor *descriptors) {
  LaunchAttribute attributes[4];
  unsigned count = 0;
  if (entry->pdl) attributes[count++] = (LaunchAttribute){ATTRIBUTE_PDL, 0, {1}};
  if (entry->cooperative) attributes[count++] = (LaunchAttribute){ATTRIBUTE_COOPERATIVE, 0, {1}};
  if (entry->cluster > 1) {
    attributes[count++] = (LaunchAttribute){ATTRIBUTE_CLUSTER, 0, {entry->cluster, 1, 1}};
    attributes[count++] = (LaunchAttribute){ATTRIBUTE_CLUSTER_POLICY, 0, {POLICY_SPREAD}};
  }
  LaunchConfig config = {
      {grid[0] * entry->cluster, grid[1], grid[2]}, {entry->threads, 1, 1}, entry->shared, stream, attributes, count};

  /* Every Triton kernel ends with two scratch pointers. Kernels that use them are not launched from here. */
  void *addresses[MAX_PARAMETERS + 2 + MAX_DESCRIPTORS * (3 + 4 * MAX_RANK)];
  call->parameters[call->parameter_count] = call->parameters[call->parameter_count + 1] = 0;
  for (Py_ssize_t i = 0; i < call->parameter_count + 2; i++) addresses[i] = &call->parameters[i];

  /* A context that the caller made current for this same device is left in place. */
  void *current;
  int device, code = cuda.cuCtxGetCurrent(&current);
  if (code) return code;
  bool switching = current != entry->context && (!current || cuda.cuCtxGetDevice(&device) || device != entry->device);
  if (switching && (code = cuda.cuCtxSetCurrent(entry->context))) return code;
  if (descriptors) code = spread_descriptors(entry, call, descriptors, addresses);
  if (!code && entry->cluster > LARGEST_PORTABLE_CLUSTER)
    code = cuda.cuFuncSetAttribute(entry->function, FUNCTION_ALLOWS_LARGE_CLUSTERS, 1);
  if (!code && !count)
    code = cuda.cuLaunchKernel(entry->function, grid[0], grid[1], grid[2], entry->threads, 1, 1, entry->shared, stream,
                               addresses, NULL);
  else if (!code)
    code = cuda.cuLaunchKernelEx(&config, entry->function, addresses, NULL);
  if (switching) cuda.cuCtxSetCurrent(current);
  return code;
}

#include "loading.hpp"

#include <map>
#include <mutex>
#include <vector>

namespace ferrule {
namespace {

enum { multiprocessor_count = 16, capability_major = 75, capability_minor = 76, shared_memory_opt_in = 97 };
enum { static_shared_size = 1, dynamic_shared_limit = 8, large_clusters_allowed = 14, prefer_shared = 1 };
constexpr int plain_shared_limit = 48 << 10, largest_portable_cluster = 8;

std::mutex loading;

int primary_context(int index, void*& context) {
  static std::mutex retaining;
  static auto& retained = *new std::map<int, void*>;
  std::lock_guard<std::mutex> lock(retaining);
  int device, code = 0;
  if (!(context = retained[index]) && !(code = driver().cuDeviceGet(&device, index)) &&
      !(code = driver().cuDevicePrimaryCtxRetain(&context, device)))
    retained[index] = context;
  return code;
}

uint32_t crc32_of(const unsigned char* bytes, int64_t size) {
  uint32_t table[256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; byte++) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; bit++) table[byte] = (table[byte] >> 1) ^ (table[byte] & 1 ? 0xedb88320u : 0);
  }
  for (int64_t at = 0; at < size; at++) crc = table[(crc ^ bytes[at]) & 0xff] ^ (crc >> 8);
  return ~crc;
}

// Picks the target tuned for this model, or else the first of its architecture. A newer one is not compatible.
ferrule_status describe(const Bundle& bundle, Loaded& loaded) {
  const Driver& cuda = driver();
  char name[256] = "";
  int device, major, minor, code;
  if ((code = cuda.cuCtxGetDevice(&device)) || (code = cuda.cuDeviceGetName(name, sizeof name - 1, device)) ||
      (code = cuda.cuDeviceGetAttribute(&major, capability_major, device)) ||
      (code = cuda.cuDeviceGetAttribute(&minor, capability_minor, device)) ||
      (code = cuda.cuDeviceGetAttribute(&loaded.multiprocessors, multiprocessor_count, device)) ||
      (code = cuda.cuDeviceGetAttribute(&loaded.shared_limit, shared_memory_opt_in, device)))
    return fail(FERRULE_DRIVER_ERROR, "%s: cannot ask about the GPU: %s.", bundle.name, cuda.message(code));
  const int capability = 10 * major + minor;
  const std::string architecture = "sm_" + std::to_string(capability);
  const std::string model = name + (" (" + architecture + ", " + std::to_string(loaded.multiprocessors) + " SMs)");
  std::string offered;
  loaded.target = -1;
  for (int index = 0; index < bundle.target_count; index++) {
    const Target& target = bundle.targets[index];
    if (target.capability == capability && (loaded.target < 0 || model == target.model)) loaded.target = index;
    if (!index || target.capability != bundle.targets[index - 1].capability)
      offered += (index ? ", sm_" : "sm_") + std::to_string(target.capability);
  }
  if (loaded.target >= 0) return FERRULE_OK;
  return fail(FERRULE_NO_TARGET, "%s has binaries for %s, but cuda:%d is a %s. Export it with the target %s.",
              bundle.name, offered.c_str(), device, model.c_str(), architecture.c_str());
}

}  // namespace

void Context::enter(const ferrule_queue& queue) {
  if (!cuda.is_usable) {
    status = fail(FERRULE_NO_DRIVER, "Cannot launch: %s.", cuda.trouble.c_str());
    return;
  }
  int device = 0;
  const bool has_context = !cuda.cuCtxGetId(nullptr, &id);
  if (has_context && (!queue.has_device || (!cuda.cuCtxGetDevice(&device) && device == queue.device))) return;
  device = queue.has_device ? queue.device : 0;
  void* primary;
  int code = cuda.cuCtxGetCurrent(&before_);
  if (!code && !(code = primary_context(device, primary)) && !(code = cuda.cuCtxSetCurrent(primary))) {
    switched_ = queue.has_device;  // a thread with no device keeps the first, as in CUDA's own runtime
    code = cuda.cuCtxGetId(nullptr, &id);
  }
  if (code) status = fail(FERRULE_DRIVER_ERROR, "Cannot open cuda:%d: %s.", device, cuda.message(code));
}

ferrule_status add_loaded(Bundle& bundle, const Context& context, Loaded*& found) {
  if (bundle.abi != FERRULE_ABI)
    return fail(FERRULE_DAMAGED,
                "A bundle is for version %lld of the runtime, and this program has version %d. Export "
                "all of its bundles with one release of ferrule.",
                static_cast<long long>(bundle.abi), FERRULE_ABI);
  std::lock_guard<std::mutex> lock(loading);
  if ((found = find_loaded(bundle, context))) return FERRULE_OK;
  auto fresh = std::make_unique<Loaded>();
  if (ferrule_status status = describe(bundle, *fresh)) return status;
  fresh->next = bundle.loaded;
  fresh->context = context.id;
  fresh->functions.reset(new std::atomic<void*>[bundle.record_count]());
  __atomic_store_n(&bundle.loaded, found = fresh.release(), __ATOMIC_RELEASE);
  return FERRULE_OK;
}

// Modules are never unloaded, since a captured graph may hold their functions.
ferrule_status load(const Bundle& bundle, Loaded& loaded, Word index, void*& function) {
  std::lock_guard<std::mutex> lock(loading);
  if ((function = loaded.functions[index].load())) return FERRULE_OK;
  const ferrule_record& record = bundle.records[index];
  if (crc32_of(record.image, record.size) != record.crc32)
    return fail(FERRULE_DAMAGED, "%s is damaged: %s does not have its checksum. Export the bundle again.", bundle.name,
                record.binary);
  const Driver& cuda = driver();
  void* module;
  int fixed, code = cuda.cuModuleLoadData(&module, record.image);
  if (!code) code = cuda.cuModuleGetFunction(&function, module, record.symbol);
  if (!code && record.shared > plain_shared_limit && !(code = cuda.cuFuncSetCacheConfig(function, prefer_shared)) &&
      !(code = cuda.cuFuncGetAttribute(&fixed, static_shared_size, function)))
    code = cuda.cuFuncSetAttribute(function, dynamic_shared_limit, loaded.shared_limit - fixed);
  if (!code && record.cluster > largest_portable_cluster)
    code = cuda.cuFuncSetAttribute(function, large_clusters_allowed, 1);
  if (code)
    return fail(FERRULE_DRIVER_ERROR, "%s: the driver, of CUDA %d.%d, cannot load %s from %s: %s.", bundle.name,
                cuda.version / 1000, cuda.version % 1000 / 10, record.symbol, record.binary, cuda.message(code));
  loaded.functions[index].store(function, std::memory_order_release);
  return FERRULE_OK;
}

}  // namespace ferrule

#include "launching.hpp"

#include <alloca.h>

#include <memory>
#include <new>

namespace ferrule {
namespace {

enum { cooperative = 2, cluster_size = 4, cluster_policy = 5, pdl = 6, spread = 1 };
enum { tf32 = 11, promote_128_bytes = 2, last_flawed_driver = 13010, small_tensor_bytes = 128 << 10, flawed_bit = 21 };
constexpr int most_axes = 5;

struct alignas(64) TensorMap {
  uint64_t words[16];
};

// Rounds once, from the double, as Python does.
FERRULE_RARE uint16_t half_of(double real) {
  const uint16_t sign = std::signbit(real) ? 0x8000 : 0;
  const double size = std::fabs(real);
  if (!(size < 65520)) return sign | (std::isnan(real) ? 0x7e00 : 0x7c00);
  const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
  // The leading one, and a carry from rounding, add themselves to the exponent's field.
  return uint16_t(sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent)))));
}

Word narrowed(int type, Word word) {
  const float single = float(real_of(word));
  uint32_t bits;
  std::memcpy(&bits, &single, sizeof bits);
  return type == FERRULE_FP32 ? bits : type == FERRULE_BF16 ? bits >> 16 : half_of(real_of(word));  // Triton truncates
}

// The driver counts axes from the innermost, and strides in bytes.
__attribute__((noinline)) int encode(const ferrule_parameter& form, const Word* words, TensorMap& map) {
  static const uint32_t every_element[most_axes] = {1, 1, 1, 1, 1};
  const Word *sizes = words + 1, *steps = sizes + form.rank, *flags = steps + form.rank;
  uint64_t shape[most_axes], strides[most_axes + 1] = {};
  uint32_t box[most_axes], last_byte = 0;  // wraps, as in Triton
  for (int axis = 0, from = form.rank - 1; from >= 0; axis++, from--) {
    shape[axis] = uint64_t(sizes[from]);
    strides[axis] = uint64_t(steps[from]) * form.element_size;
    box[axis] = form.box[from];
    last_byte += uint32_t((shape[axis] - 1) * strides[axis]);
  }
  const Driver& cuda = driver();
  const int code =
      cuda.cuTensorMapEncodeTiled(&map, flags[1] ? tf32 : form.element_type, form.rank, words[0], shape, strides + 1,
                                  box, every_element, 0, form.swizzle, promote_128_bytes, int(flags[0]));
  if (!code && form.mends && cuda.version <= last_flawed_driver && int32_t(last_byte + 1) < small_tensor_bytes)
    map.words[1] &= ~(uint64_t(1) << flawed_bit);
  return code;
}

// A cache of tensor maps. Encoding one doubles a call's own work, and weights and static buffers come again and again.
struct Maps {
  struct Slot {
    TensorMap map;
    ferrule_parameter form;
    Word words[3 + 2 * most_axes];
    uint64_t launch;  // the last to use it
  };
  static constexpr int slot_bits = 9;

  // Null if the driver refuses, or if another descriptor of this launch has the slot.
  FERRULE_INLINE TensorMap* find(const ferrule_parameter& form, const Word* words) {
    const uint64_t mixed = uint64_t(words[0]) + uint64_t(words[1]) + reinterpret_cast<uintptr_t>(&form);
    Slot& slot = slots[mixed * 0x9e3779b97f4a7c15 >> (64 - slot_bits)];
    if (__builtin_memcmp(&slot.form, &form, sizeof form) != 0) return replace(slot, form, words);
    Word differs = 0;
#pragma GCC unroll 16
    for (int at = 0; at < 3 + 2 * most_axes; at++) {
      if (at % 2 && at == 3 + 2 * form.rank) break;  // the count is odd, which spares every other test
      differs |= slot.words[at] ^ words[at];
    }
    return differs ? replace(slot, form, words) : (slot.launch = launch, &slot.map);
  }

  __attribute__((noinline)) TensorMap* replace(Slot& slot, const ferrule_parameter& form, const Word* words) {
    if (slot.launch == launch) return nullptr;
    const bool is_encoded = !encode(form, words, slot.map);
    slot.form = is_encoded ? form : ferrule_parameter{};
    std::copy_n(words, 3 + 2 * form.rank, slot.words);
    slot.launch = launch;
    return is_encoded ? &slot.map : nullptr;
  }

  Slot slots[1 << slot_bits];
  uint64_t launch;
};

// These two have no destructors, since a call may come from another destructor while its thread or the program ends.
thread_local Maps* thread_maps;
thread_local bool is_ending;

FERRULE_RARE Maps* new_maps() {
  if (is_ending) return nullptr;
  thread_local struct Owner {
    ~Owner() { delete thread_maps, thread_maps = nullptr, is_ending = true; }
  } owner;
  return thread_maps = new (std::nothrow) Maps();
}

}  // namespace

// The host is little-endian, so a word serves as a parameter of any smaller width.
ferrule_status launch(const Driver& cuda, const ferrule_record& record, Plan::Launch& planned, void* stream) {
  void **parameters = static_cast<void**>(alloca(sizeof(void*) * (2 * planned.word_count + 2))), **next = parameters;
  Word* word = planned.words;
  Maps* maps = nullptr;
  for (const ferrule_parameter *each = record.parameters, *end = each + record.parameter_count; each < end; each++) {
    const ferrule_parameter& parameter = *each;
    if (parameter.type < FERRULE_FP16) {
      *next++ = word++;
      continue;
    }
    if (parameter.type != FERRULE_DESCRIPTOR) {
      if (parameter.type != FERRULE_FP64) *word = narrowed(parameter.type, *word);
      *next++ = word++;
      continue;
    }
    const int extents = 2 * parameter.rank;
    if (!parameter.mapped) {  // a GPU without TMA takes its fields as they are
      for (int field = 0; field < 2 + extents + parameter.may_round; field++) *next++ = word + field;
    } else {
      if (!maps && ((maps = thread_maps) || (maps = new_maps()))) maps->launch++;
      TensorMap* map = maps ? maps->find(parameter, word) : nullptr;
      if (!map) {
        size_t size = sizeof(TensorMap) + alignof(TensorMap);
        void* room = alloca(size);
        map = new (std::align(alignof(TensorMap), sizeof(TensorMap), room, size)) TensorMap;
        if (int code = encode(parameter, word, *map))
          return fail(FERRULE_DRIVER_ERROR, "%s: the driver refused the descriptor that is parameter %d: %s.",
                      record.symbol, int(each - record.parameters), cuda.message(code));
      }
      *next++ = map;
    }
    for (Word* const last = word + extents; word < last; word += 2) *next++ = word + 1, *next++ = word + 2;
    word += 3;
  }
  *next++ = &planned.scratch[0];
  *next++ = &planned.scratch[1];

  const unsigned x = unsigned(planned.grid[0] * record.cluster), y = unsigned(planned.grid[1]),
                 z = unsigned(planned.grid[2]);
  const unsigned threads = unsigned(32 * record.warps), shared = unsigned(record.shared);
  void* const function = planned.function;
  int code;
  if (!record.pdl && !record.cooperative && record.cluster == 1) {
    code = cuda.cuLaunchKernel(function, x, y, z, threads, 1, 1, shared, stream, parameters, nullptr);
  } else {
    LaunchAttribute attributes[4];
    unsigned count = 0;
    if (record.pdl) attributes[count++] = {pdl, 0, {1}};
    if (record.cooperative) attributes[count++] = {cooperative, 0, {1}};
    if (record.cluster > 1) {
      attributes[count++] = {cluster_size, 0, {unsigned(record.cluster), 1, 1}};
      attributes[count++] = {cluster_policy, 0, {spread}};
    }
    const LaunchConfig config = {{x, y, z}, {threads, 1, 1}, shared, stream, attributes, count};
    code = cuda.cuLaunchKernelEx(&config, function, parameters, nullptr);
  }
  return code ? fail(FERRULE_DRIVER_ERROR, "%s: the driver refused the launch: %s.", record.symbol, cuda.message(code))
              : FERRULE_OK;
}

}  // namespace ferrule

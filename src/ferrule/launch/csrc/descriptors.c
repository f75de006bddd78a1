/* Host-side TMA descriptors. Each expands to several kernel parameters, as its binary's Encoding says. */
#include "native.h"

enum { TYPE_TF32 = 11, FILL_ZERO = 0, FILL_NAN = 1, PROMOTE_128_BYTES = 2 };
enum { LAST_FLAWED_DRIVER = 13010, SMALL_TENSOR_BYTES = 128 * 1024, FLAWED_BIT = 21 };

/* descriptor([type], **fields): Triton's constructor has checks that cost more than the launch. */
PyObject *make_descriptor(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
  if (count > 1 || (count && !PyType_Check(args[0])) || !keywords)
    return PyErr_Format(PyExc_TypeError, "expected the fields, by keyword");
  PyObject *descriptor = PyType_GenericAlloc((PyTypeObject *)(count ? args[0] : hooks.descriptor_type), 0);
  PyObject *fields = descriptor ? PyObject_GenericGetDict(descriptor, NULL) : NULL;
  for (Py_ssize_t i = 0; fields && i < PyTuple_GET_SIZE(keywords); i++)
    if (PyDict_SetItem(fields, PyTuple_GET_ITEM(keywords, i), args[count + i]) < 0) Py_CLEAR(fields);
  if (!fields) Py_CLEAR(descriptor);
  Py_XDECREF(fields);
  return descriptor;
}

int note_descriptor(Call *call, PyObject *descriptor) {
  if (call->descriptor_count == MAX_DESCRIPTORS) return DECLINED;
  call->descriptors[call->descriptor_count++] = descriptor;
  return DONE;
}

/* Reads a list or tuple of `rank` ints, or of up to MAX_RANK if `rank` is negative. Returns the count, or -1. */
static int read_integers(PyObject *descriptor, PyObject *field, int rank, int64_t *out) {
  PyObject *items = PyObject_GetAttr(descriptor, field);
  Py_ssize_t count = items && (PyList_Check(items) || PyTuple_Check(items)) ? PySequence_Fast_GET_SIZE(items) : -1;
  if (count > MAX_RANK || (rank >= 0 && count != rank)) count = -1;
  for (Py_ssize_t i = 0; i < count; i++) {
    int overflow = 1;
    PyObject *item = PySequence_Fast_GET_ITEM(items, i);
    if (PyLong_Check(item)) out[i] = PyLong_AsLongLongAndOverflow(item, &overflow);
    if (overflow) count = -1;
  }
  Py_XDECREF(items);
  return count;
}

/* Declines, with no exception, unless the base is a plain tensor. */
static int read_base(PyObject *descriptor, Reading *reading) {
  PyObject *base = PyObject_GetAttr(descriptor, name.base);
  const Accessors *accessors = base ? accessors_of(Py_TYPE(base)) : NULL;
  int status = accessors ? read_tensor(accessors, base, reading) : PyErr_Occurred() ? decline_on_error() : DECLINED;
  Py_XDECREF(base);
  return status;
}

/* Keys a descriptor. Its binary depends only on the base's dtype and the block shape. */
int put_descriptor(Call *call, PyObject *descriptor) {
  Reading base;
  int64_t block[MAX_RANK];
  TRY(read_base(descriptor, &base));
  int rank = read_integers(descriptor, name.block_shape, -1, block);
  if (rank < 0) return PyErr_Occurred() ? decline_on_error() : DECLINED;
  TRY(put_word(call, WORD(TAG_DESCRIPTOR, rank)));
  TRY(put_word(call, (uintptr_t)Py_TYPE(descriptor)));
  TRY(put_word(call, base.word));
  for (int axis = 0; axis < rank; axis++) TRY(put_word(call, block[axis]));
  call->saw_device = true;
  return note_descriptor(call, descriptor);
}

static int read_option(PyObject *descriptor, PyObject *field, PyObject *wanted, uint8_t *flag) {
  PyObject *value = PyObject_GetAttr(descriptor, field);
  int answer = !value ? -1 : wanted ? PyObject_RichCompareBool(value, wanted, Py_EQ) : PyObject_IsTrue(value);
  Py_XDECREF(value);
  *flag = answer > 0;
  return answer < 0 ? FAILED : DONE;
}

/* Declines a descriptor whose sizes or strides the binary cannot take. */
int read_descriptor(PyObject *descriptor, const Encoding *encoding, Descriptor *out) {
  int rank = encoding->rank;
  if (read_integers(descriptor, name.shape, rank, out->shape) < 0 ||
      read_integers(descriptor, name.strides, rank, out->strides) < 0)
    return PyErr_Occurred() ? FAILED : DECLINED;
  for (int axis = 0; axis < rank; axis++)
    if (out->shape[axis] != (int32_t)out->shape[axis]) return DECLINED;
  if (encoding->mapped && out->strides[rank - 1] != 1) return DECLINED;
  PyObject *base = PyObject_GetAttr(descriptor, name.base);
  int status = base ? read_address(base, &out->address) : FAILED;
  Py_XDECREF(base);
  TRY(status);
  TRY(read_option(descriptor, name.padding, name.nan, &out->pads_with_nan));
  out->rounds = false;
  return encoding->may_round ? read_option(descriptor, name.round_f32_to_tf32, NULL, &out->rounds) : DONE;
}

/* The driver counts axes from the innermost, and strides in bytes. Returns its status. */
static int encode(const Encoding *encoding, Descriptor *descriptor) {
  static const uint32_t every_element[MAX_RANK] = {1, 1, 1, 1, 1};
  uint64_t shape[MAX_RANK], strides[MAX_RANK + 1] = {0};
  uint32_t box[MAX_RANK], last_byte = 0; /* wraps, as in Triton */
  for (int axis = 0, from = encoding->rank - 1; from >= 0; axis++, from--) {
    shape[axis] = descriptor->shape[from];
    strides[axis] = descriptor->strides[from] * encoding->element_size;
    box[axis] = encoding->box[from];
    last_byte += (shape[axis] - 1) * strides[axis];
  }
  int version, code = cuda.cuTensorMapEncodeTiled(
      descriptor->map, descriptor->rounds ? TYPE_TF32 : encoding->element_type, encoding->rank, descriptor->address,
      shape, strides + 1, box, every_element, 0, encoding->swizzle, PROMOTE_128_BYTES,
      descriptor->pads_with_nan ? FILL_NAN : FILL_ZERO);
  if (!code && encoding->mends && (int32_t)(last_byte + 1) < SMALL_TENSOR_BYTES &&
      !(code = cuda.cuDriverGetVersion(&version)) && version <= LAST_FLAWED_DRIVER)
    descriptor->map[1] &= ~((uint64_t)1 << FLAWED_BIT);
  return code;
}

static void **put_extents(void **next, Descriptor *descriptor, int rank) {
  for (int axis = 0; axis < rank; axis++) *next++ = &descriptor->shape[axis];
  for (int axis = 0; axis < rank; axis++) *next++ = &descriptor->strides[axis];
  return next;
}

/* Builds the array of parameter pointers, with the descriptors expanded in place. Needs the context, not the GIL. */
int spread_descriptors(Entry *entry, Call *call, Descriptor *descriptors, void **next) {
  Py_ssize_t plain = 0;
  for (int i = 0; i < entry->descriptor_count; i++) {
    const Encoding *encoding = encodings_of(entry) + i;
    Descriptor *descriptor = &descriptors[i];
    while (plain < encoding->position) *next++ = &call->parameters[plain++];
    if (encoding->mapped) {
      if ((descriptor->refusal = encode(encoding, descriptor))) return descriptor->refusal;
      *next++ = descriptor->map;
    } else {
      *next++ = &descriptor->address;
      next = put_extents(next, descriptor, encoding->rank);
      *next++ = &descriptor->pads_with_nan;
      if (encoding->may_round) *next++ = &descriptor->rounds;
    }
    next = put_extents(next, descriptor, encoding->rank);
  }
  while (plain < call->parameter_count + 2) *next++ = &call->parameters[plain++];
  return 0;
}

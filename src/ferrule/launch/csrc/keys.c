/* Reduces a call to its cache key, an array of 64-bit words, and to its kernel parameters.
 *
 * Calls with equal keys must get the same binary from Triton. A key may tell more calls apart than Triton does, as long
 * as the number of different keys stays small.
 */
#include "native.h"

/* The driver copies as many low bytes of a parameter as the binary declares. */
static inline int put_parameter(Call *call, uint64_t word, uint64_t bytes) {
  if (call->parameter_count == MAX_PARAMETERS) return DECLINED;
  call->parameters[call->parameter_count++] = bytes;
  return put_word(call, word);
}

static inline uint64_t double_bits(double value) {
  uint64_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline uint32_t float_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static int put_token(Call *call, PyObject *value) {
  bool may_be_known = PyUnicode_CheckExact(value) || Py_TYPE(value)->tp_hash == PyBaseObject_Type.tp_hash;
  PyObject *token = may_be_known ? PyDict_GetItemWithError(hooks.known_tokens, value) : NULL;
  if (token) return put_word(call, WORD(TAG_TOKEN, PyLong_AsLong(token)));
  token = PyObject_CallOneArg(hooks.constant_token, value);
  if (!token) return decline_on_error();
  long number = PyLong_AsLong(token);
  Py_DECREF(token);
  return put_word(call, WORD(TAG_TOKEN, number));
}

/* Keys a constant by type and exact value: 1, 1.0 and True differ, and so do 0.0 and -0.0. */
int put_constant(Call *call, PyObject *value, int depth) {
  if (PyLong_CheckExact(value)) {
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow) return put_token(call, value);
    TRY(put_word(call, TAG_INT_VALUE));
    return put_word(call, number);
  }
  if (value == Py_None) return put_word(call, TAG_NONE);
  if (PyBool_Check(value)) return put_word(call, WORD(TAG_BOOL, value == Py_True));
  if (PyFloat_CheckExact(value)) {
    TRY(put_word(call, TAG_FLOAT_VALUE));
    return put_word(call, double_bits(PyFloat_AS_DOUBLE(value)));
  }
  if (!PyTuple_CheckExact(value)) return put_token(call, value);
  if (depth == MAX_NESTING) return DECLINED;
  TRY(put_word(call, WORD(TAG_TUPLE, PyTuple_GET_SIZE(value))));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); i++)
    TRY(put_constant(call, PyTuple_GET_ITEM(value, i), depth + 1));
  return DONE;
}

/* Any other object: Python returns (token, address or None, whether it has a device, whether it is a descriptor). */
static int put_object(Call *call, PyObject *value) {
  PyObject *answer = PyObject_CallOneArg(hooks.read_object, value), *address;
  if (!answer) return decline_on_error();
  long token;
  int has_device, is_descriptor, status;
  if (!PyArg_ParseTuple(answer, "lOpp", &token, &address, &has_device, &is_descriptor)) {
    status = FAILED;
  } else if (address == Py_None) {
    status = put_word(call, WORD(TAG_OBJECT, token));
    if (status == DONE && is_descriptor) status = note_descriptor(call, value);
  } else {
    uint64_t number = PyLong_AsUnsignedLongLong(address);
    status = PyErr_Occurred() ? decline_on_error()
                              : put_parameter(call, WORD(TAG_OBJECT, token) | (number % 16 ? 0 : ALIGNED), number);
  }
  if (status == DONE) call->saw_device |= has_device;
  Py_DECREF(answer);
  return status;
}

/* `kept` caches this argument's reading between layers, and is updated. */
static inline int put_tensor(Call *call, const Accessors *accessors, PyObject *value, Reading *kept) {
  if (kept->object != value) {
    TRY(read_tensor(accessors, value, kept));
    kept->object = value;
  }
  call->saw_device = true;
  return put_parameter(call, kept->word, kept->address);
}

static int put_pointer(Call *call, PyObject *value, Reading *kept) {
  const Accessors *accessors = accessors_of(Py_TYPE(value));
  if (accessors) return put_tensor(call, accessors, value, kept);
  return PyErr_Occurred() ? FAILED : put_object(call, value);
}

typedef struct {
  enum Tag width;
  uint64_t bytes;
} Integer;

static inline int read_integer(PyObject *value, Integer *out) {
#if PY_VERSION_HEX >= 0x030C0000
  if (PyUnstable_Long_IsCompact((PyLongObject *)value)) { /* under 2**30 */
    *out = (Integer){TAG_I32, PyUnstable_Long_CompactValue((PyLongObject *)value)};
    return DONE;
  }
#endif
  int overflow;
  long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (!overflow) {
    *out = (Integer){number == (int32_t)number ? TAG_I32 : TAG_I64, number};
    return DONE;
  }
  *out = (Integer){TAG_U64, PyLong_AsUnsignedLongLong(value)};
  return PyErr_Occurred() ? decline_on_error() : DONE;
}

static inline int put_integer(Call *call, PyObject *value, bool keep_one) {
  Integer integer;
  TRY(read_integer(value, &integer));
  if (integer.bytes == 1 && !keep_one) return put_word(call, TAG_ONE);
  return put_parameter(call, integer.width | (integer.bytes % 16 || keep_one ? 0 : ALIGNED), integer.bytes);
}

static int put_inferred(Call *call, PyObject *value, bool keep_one, Reading *kept, int depth) {
  if (PyBool_Check(value)) return put_parameter(call, TAG_BOOL, value == Py_True);
  if (PyLong_Check(value)) return put_integer(call, value, keep_one);
  if (value == Py_None) return put_word(call, TAG_NONE);
  if (PyTuple_Check(value)) {
    if (depth == MAX_NESTING) return DECLINED;
    if (!PyTuple_CheckExact(value)) TRY(put_token(call, (PyObject *)Py_TYPE(value)));
    TRY(put_word(call, WORD(TAG_TUPLE, PyTuple_GET_SIZE(value))));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); i++) {
      Reading fresh = {0};
      /* do_not_specialize does not reach inside a tuple. */
      TRY(put_inferred(call, PyTuple_GET_ITEM(value, i), false, &fresh, depth + 1));
    }
    return DONE;
  }
  const Accessors *accessors = PyFloat_CheckExact(value) ? NULL : accessors_of(Py_TYPE(value));
  if (accessors) return put_tensor(call, accessors, value, kept);
  if (PyFloat_Check(value)) return put_parameter(call, TAG_FLOAT, float_bits((float)PyFloat_AS_DOUBLE(value)));
  if (PyErr_Occurred()) return FAILED;
  PyObject *type = (PyObject *)Py_TYPE(value);
  bool is_descriptor = type == hooks.descriptor_type || PyObject_HasAttr(type, name.has_implied_layout);
  int status = is_descriptor ? put_descriptor(call, value) : DECLINED;
  return status == DECLINED ? put_object(call, value) : status;
}

static int put_annotated_integer(Call *call, PyObject *value, enum Kind kind, bool keep_one) {
  static const struct { int64_t least; uint64_t most; } ranges[] = {
      [KIND_POINTER] = {0, UINT64_MAX},    [KIND_BOOL] = {0, 1},
      [KIND_I8] = {INT8_MIN, INT8_MAX},    [KIND_I16] = {INT16_MIN, INT16_MAX},
      [KIND_I32] = {INT32_MIN, INT32_MAX}, [KIND_I64] = {INT64_MIN, INT64_MAX},
      [KIND_U8] = {0, UINT8_MAX},          [KIND_U16] = {0, UINT16_MAX},
      [KIND_U32] = {0, UINT32_MAX},        [KIND_U64] = {0, UINT64_MAX},
  };
  Integer integer;
  if (!PyLong_Check(value)) return DECLINED;
  TRY(read_integer(value, &integer));
  bool negative = integer.width != TAG_U64 && (int64_t)integer.bytes < 0;
  if (negative ? (int64_t)integer.bytes < ranges[kind].least : integer.bytes > ranges[kind].most) return DECLINED;
  /* A 1 stays a runtime argument here, but Triton still gives it a separate cache key. */
  uint64_t word = PyBool_Check(value) ? TAG_BOOL : integer.bytes == 1 ? TAG_ONE : TAG_I64;
  return put_parameter(call, word | (integer.bytes % 16 || keep_one ? 0 : ALIGNED), integer.bytes);
}

static int put_annotated_float(Call *call, PyObject *value, enum Kind kind) {
  double number = PyFloat_AsDouble(value);
  if (number == -1.0 && PyErr_Occurred()) return decline_on_error();
  uint64_t bytes = 0;
  if (kind == KIND_FP64) bytes = double_bits(number);
  else if (kind == KIND_FP32) bytes = float_bits((float)number);
  else if (kind == KIND_BF16) bytes = float_bits((float)number) >> 16; /* Triton truncates */
  else if (PyFloat_Pack2(number, (char *)&bytes, 1) < 0) return decline_on_error();
  return put_parameter(call, TAG_FLOAT, bytes);
}

static int put_argument(Call *call, PyObject *value, uint8_t declared, Reading *kept) {
  enum Kind kind = declared & ~KEEP_ONE;
  if (kind == KIND_INFERRED) { /* most arguments are of these two classes, and need no further call */
    if (PyLong_CheckExact(value)) return put_integer(call, value, declared & KEEP_ONE);
    if (Py_IS_TYPE(value, latest_class.type)) return put_tensor(call, latest_class.accessors, value, kept);
  }
  switch (kind) {
    case KIND_INFERRED:
      return put_inferred(call, value, declared & KEEP_ONE, kept, 0);
    case KIND_CONSTEXPR:
      return put_constant(call, value, 0);
    case KIND_POINTER: {
      if (value == Py_None) return put_parameter(call, TAG_NONE, 0);
      if (PyLong_Check(value)) return put_annotated_integer(call, value, kind, false);
      Py_ssize_t before = call->parameter_count;
      TRY(put_pointer(call, value, kept));
      return call->parameter_count > before ? DONE : DECLINED; /* an object without an address */
    }
    case KIND_FP16: case KIND_BF16: case KIND_FP32: case KIND_FP64:
      return put_annotated_float(call, value, kind);
    case KIND_UNSUPPORTED:
      return DECLINED;
    default:
      return put_annotated_integer(call, value, kind, declared & KEEP_ONE);
  }
}

/* Fills call->bound. Keywords that name no parameter are launch options, and go into the key. */
int bind_arguments(Call *call, Node *node, Py_ssize_t count) {
  if (call->arg_count > node->positional) return DECLINED;
  memcpy(call->bound, call->args, call->arg_count * sizeof(PyObject *));
  memset(call->bound + call->arg_count, 0, (count - call->arg_count) * sizeof(PyObject *));
  /* A parameter named like an option, such as num_warps, sets the option only when passed by keyword. */
  TRY(put_word(call, call->arg_count));
  for (Py_ssize_t i = 0; i < call->keyword_count; i++) {
    PyObject *position = PyDict_GetItemWithError(node->positions, call->keywords[i]);
    if (position) {
      PyObject **slot = &call->bound[PyLong_AsLong(position)];
      if (*slot) return DECLINED;
      *slot = call->keyword_values[i];
    } else {
      TRY(put_token(call, call->keywords[i]));
      TRY(put_constant(call, call->keyword_values[i], 0));
    }
  }
  return put_word(call, TAG_ABSENT);
}

/* `result` is a new reference, or NULL. */
int put_result_of(Call *call, PyObject *result) {
  if (!result) return decline_on_error();
  int status = put_constant(call, result, 0);
  Py_DECREF(result);
  return status;
}

/* log_bucket(log, value): as `log(value)`, with no Python frame for a size. */
PyObject *log_bucket(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "expected a function and a value");
  int overflow; /* an overflow returns -1 */
  long long size = PyLong_CheckExact(args[1]) ? PyLong_AsLongLongAndOverflow(args[1], &overflow) : -1;
  if (size < 0) return PyObject_CallOneArg(args[0], args[1]);
  return PyLong_FromUnsignedLongLong(size < 2 ? size : 1ull << (64 - __builtin_clzll(size - 1)));
}

static int put_tuning_key(Call *call, Node *node) {
  PyObject *buckets = Py_NewRef(node->buckets); /* a bucket runs Python, during which the tuple may be replaced */
  int status = DONE;
  for (Py_ssize_t i = 0; status == DONE && i < PyTuple_GET_SIZE(node->key_positions); i++) {
    PyObject *value = call->bound[PyLong_AsLong(PyTuple_GET_ITEM(node->key_positions, i))];
    PyObject *bucket = i < PyTuple_GET_SIZE(buckets) ? PyTuple_GET_ITEM(buckets, i) : Py_None;
    if (!value) continue;
    status = bucket == Py_None ? put_constant(call, value, 0) : put_result_of(call, PyObject_CallOneArg(bucket, value));
  }
  Py_DECREF(buckets);
  TRY(status);
  return put_result_of(call, PyObject_CallNoArgs(hooks.deterministic));
}

static int put_arguments(Call *call, Node *node, enum Role role, Py_ssize_t start, Py_ssize_t end) {
  const uint8_t *kinds = (const uint8_t *)PyBytes_AS_STRING(node->kinds);
  for (Py_ssize_t i = start; i < end; i++) {
    if (!call->bound[i]) {
      if (role == ROLE_TUNER) { /* the config or an inner layer may still supply it */
        TRY(put_word(call, TAG_ABSENT));
        continue;
      }
      call->bound[i] = PyTuple_GET_ITEM(node->defaults, i);
      if (call->bound[i] == hooks.missing) return DECLINED;
      TRY(put_word(call, TAG_DEFAULT));
    }
    TRY(put_argument(call, call->bound[i], kinds[i], &call->readings[i]));
  }
  return DONE;
}

/* A plan's constant arguments are keyed and packed once: the result depends only on the parameters' kinds. */
static int put_tail(Call *call, Node *node, enum Role role, Tail *tail) {
  uint64_t *words = call->words + call->word_count, *parameters = call->parameters + call->parameter_count;
  if (tail->kinds == node->kinds) {
    if ((call->word_count += tail->word_count) > MAX_WORDS) return DECLINED;
    if ((call->parameter_count += tail->parameter_count) > MAX_PARAMETERS) return DECLINED;
    memcpy(words, tail->numbers, tail->word_count * sizeof(uint64_t));
    memcpy(parameters, tail->numbers + tail->word_count, tail->parameter_count * sizeof(uint64_t));
    return DONE;
  }
  TRY(put_arguments(call, node, role, tail->start, tail->end));
  if (tail->kinds) return DONE;
  tail->word_count = call->words + call->word_count - words;
  tail->parameter_count = call->parameters + call->parameter_count - parameters;
  tail->numbers = PyMem_New(uint64_t, tail->word_count + tail->parameter_count);
  if (!tail->numbers) return PyErr_NoMemory(), FAILED;
  memcpy(tail->numbers, words, tail->word_count * sizeof(uint64_t));
  memcpy(tail->numbers + tail->word_count, parameters, tail->parameter_count * sizeof(uint64_t));
  tail->kinds = Py_NewRef(node->kinds);
  return DONE;
}

int describe_call(Call *call, Node *node, enum Role role) {
  Py_ssize_t count = PyTuple_GET_SIZE(node->names);
  if (call->warmup || count > MAX_PARAMETERS) return DECLINED;
  call->word_count = call->parameter_count = call->descriptor_count = 0;
  call->saw_device = false;
  TRY(bind_arguments(call, node, count));
  for (; call->reading_count < count; call->reading_count++) call->readings[call->reading_count].object = NULL;
  TRY(put_arguments(call, node, role, 0, call->tail ? call->tail->start : count));
  if (call->tail) {
    TRY(put_tail(call, node, role, call->tail));
    TRY(put_arguments(call, node, role, call->tail->end, count));
  }
  if (!call->saw_device) TRY(put_result_of(call, PyObject_CallNoArgs(hooks.current_device)));
  return role == ROLE_TUNER ? put_tuning_key(call, node) : DONE;
}

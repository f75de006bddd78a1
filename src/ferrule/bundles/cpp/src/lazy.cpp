// The C++ side of a lazy host. bundles/lazy.py is the other.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <alloca.h>
#include <unistd.h>

#include <cstdlib>
#include <vector>

#include "ferrule/lazy.hpp"
#include "ferrule/plan.hpp"

namespace ferrule {
namespace {

struct Release {
  void operator()(PyObject* object) const { Py_XDECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

class Python {
 public:
  Python() {
    static std::once_flag once;
    std::call_once(once, [] {
      if (Py_IsInitialized()) return;
      PyConfig config;
      PyConfig_InitPythonConfig(&config);
      config.install_signal_handlers = 0;  // they are the host's
#ifdef FERRULE_PYTHON                      // the interpreter that has ferrule, which also runs the compile workers
      PyConfig_SetBytesString(&config, &config.program_name, FERRULE_PYTHON);
#endif
      const PyStatus status = Py_InitializeFromConfig(&config);
      PyConfig_Clear(&config);
      if (PyStatus_Exception(status))
        throw Error(FERRULE_PYTHON_ERROR,
                    std::string("Python cannot start: ") + (status.err_msg ? status.err_msg : ""));
      PyEval_SaveThread();
    });
    if (!Py_IsInitialized()) throw Error(FERRULE_PYTHON_ERROR, "Python has ended, so no kernel can be prepared.");
    state_ = PyGILState_Ensure();
  }
  ~Python() { PyGILState_Release(state_); }
  Python(const Python&) = delete;

  // Takes over a new reference. Null means that Python raised.
  Object own(PyObject* object) const {
    if (object) return Object(object);
    PyObject *type, *value, *trace;
    PyErr_Fetch(&type, &value, &trace);
    PyErr_NormalizeException(&type, &value, &trace);
    const Object held[] = {Object(type), Object(value), Object(trace)};
    const Object text(PyUnicode_FromFormat("%s: %S", Py_TYPE(value)->tp_name, value));
    const Object bytes(text ? PyUnicode_AsEncodedString(text.get(), "utf-8", "backslashreplace") : nullptr);
    PyErr_Clear();
    throw Error(FERRULE_PYTHON_ERROR, bytes ? PyBytes_AS_STRING(bytes.get()) : Py_TYPE(value)->tp_name);
  }

  template <class... Values>
  Object call(const char* function, const char* format, Values... values) const {
    return own(
        PyObject_CallMethod(own(PyImport_ImportModule("ferrule.bundles.lazy")).get(), function, format, values...));
  }

 private:
  PyGILState_STATE state_;
};

// Registered after a module's imports, so that it runs before their libraries' destructors.
void stop_at_exit() {
  static const pid_t owner = getpid();
  std::atexit([] {
    try {
      if (Py_IsInitialized() && getpid() == owner) Python().call("stop", nullptr);
    } catch (const Error&) {
    }
  });
}

// An argument as a Python tuple: its kind, its word, its element type, and its sizes and strides as bytes.
PyObject* described(const Argument& argument) {
  const ferrule_tensor& view = argument.view;
  const Py_ssize_t bytes = view.rank * sizeof(Word);
  auto text = [&](const Word* numbers) { return bytes ? reinterpret_cast<const char*>(numbers) : ""; };
  const long long word = argument.kind == Argument::tensor ? reinterpret_cast<Word>(view.data) : argument.word;
  return Py_BuildValue("iLsy#y#", int(argument.kind), word, argument.element, text(view.shape), bytes,
                       text(view.strides), bytes);
}

// Writes an argument's input words. Returns their end, or null if the argument does not suit the parameter.
Word* put(const Signature& parameter, const Argument& argument, Word* next) {
  const ferrule_tensor& view = argument.view;
  if (parameter.is_tensor) {
    if (argument.kind != Argument::tensor || argument.element_code != parameter.type_code) return nullptr;
    if (parameter.is_measured && view.rank != parameter.rank) return nullptr;
    *next++ = reinterpret_cast<Word>(view.data);
    for (int axis = 0; parameter.is_measured && axis < view.rank; axis++)
      next[axis] = view.shape[axis], next[view.rank + axis] = view.strides[axis];
    return next + 2 * parameter.rank;
  }
  const bool is_integer = argument.kind == Argument::integer;
  *next = argument.word;
  switch (parameter.type_code) {
    case code_of("int"):
      return is_integer ? next + 1 : nullptr;
    case code_of("uint"):
      return argument.kind == Argument::large_integer || (is_integer && *next >= 0) ? next + 1 : nullptr;
    case code_of("float"):
      if (is_integer) *next = word_of(double(argument.word));
      return is_integer || argument.kind == Argument::real ? next + 1 : nullptr;
    default:
      return argument.kind == Argument::boolean ? next + 1 : nullptr;
  }
}

ferrule_status run(Bundle& bundle, const Queue& queue, const Argument* arguments, size_t count, Mode mode) {
  const Function& function = *bundle.functions;
  if (Word(count) != function.parameter_count)
    return fail(FERRULE_BAD_ARGUMENTS, "%s takes %d arguments, not %zu.", function.name, int(function.parameter_count),
                count);
  Word *inputs = static_cast<Word*>(alloca(sizeof(Word) * function.programs->code->input_count)), *next = inputs + 2;
  for (size_t at = 0; at < count; at++) {
    const Signature& wanted = function.parameters[at];
    if ((next = put(wanted, arguments[at], next))) continue;
    if (!wanted.is_tensor)
      return fail(FERRULE_BAD_ARGUMENTS, "%s: %s must be a number of the type %s.", function.name, wanted.name,
                  wanted.type);
    return fail(FERRULE_BAD_ARGUMENTS, "%s: %s must be a %s tensor with %d dimension(s).", function.name, wanted.name,
                wanted.type, int(wanted.rank));
  }
  return ferrule_run(&bundle, 0, &queue, inputs, mode);
}

}  // namespace

const Record* Kernel::call(const Queue& queue, const Argument* arguments, size_t count) {
  if (Bundle* latest = latest_.load(std::memory_order_acquire)) {
    const ferrule_status status = run(*latest, queue, arguments, count, Mode::where_it_has_run);
    if (status != FERRULE_NO_TARGET) return checked(status);
  }
  int device;
  checked(locate(&queue, device));
  if (device >= most_devices) throw Error(FERRULE_BAD_ARGUMENTS, name_ + ": a lazy host can use up to 64 GPUs.");
  Bundle* bundle = ready_[device].load(std::memory_order_acquire);
  int has_run = false;
  if (!bundle) {
    bool capturing;
    checked(locate(&queue, device, &capturing));
    if (capturing)
      throw Error(FERRULE_BAD_ARGUMENTS, name_ + ": the first call tunes, so it cannot be captured. Make one before.");
    const Python python;
    const Object given = python.own(PyList_New(Py_ssize_t(count)));
    for (size_t at = 0; at < count; at++)
      PyList_SET_ITEM(given.get(), at, python.own(described(arguments[at])).release());
    const auto stream = static_cast<unsigned long long>(reinterpret_cast<uintptr_t>(queue.stream));
    const Object answer =
        python.call("first_call", "ssiKO", module_.c_str(), name_.c_str(), device, stream, given.get());
    unsigned long long address;
    if (!PyArg_ParseTuple(answer.get(), "Kp", &address, &has_run)) python.own(nullptr);
    ready_[device].store(bundle = reinterpret_cast<Bundle*>(address), std::memory_order_release);
    latest_.store(bundle, std::memory_order_release);
  }
  return checked(run(*bundle, queue, arguments, count, has_run ? Mode::rehearse : Mode::launch));
}

void Module::start(const Queue& queue) {
  if (std::lock_guard<std::mutex> lock(lock_); started_) return;
  int device;
  checked(locate(&queue, device));
  std::vector<std::string> names;
  {
    const Python python;
    const Object found = python.call("start", "sii", name_.c_str(), device, FERRULE_ABI);
    stop_at_exit();
    for (Py_ssize_t at = 0; at < PyList_Size(found.get()); at++)
      names.push_back(PyUnicode_AsUTF8(PyList_GET_ITEM(found.get(), at)));
  }
  std::lock_guard<std::mutex> lock(lock_);
  for (const std::string& name : names)
    if (!kernels_[name]) kernels_[name].reset(new Kernel(name_, name));
  started_ = true;
}

Kernel& Module::operator[](const std::string& name) {
  start();
  if (auto found = kernels_.find(name); found != kernels_.end()) return *found->second;
  std::string choices;
  for (const auto& each : kernels_) choices += (choices.empty() ? "" : ", ") + each.first;
  throw Error(FERRULE_BAD_ARGUMENTS, name_ + " exports nothing named '" + name + "'. Choose from: " + choices + ".");
}

}  // namespace ferrule

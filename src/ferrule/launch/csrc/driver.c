/* The CUDA driver, opened when the first binary needs it. */
#include "native.h"

#include <dlfcn.h>

Driver cuda;

static int open_driver(void) {
  if (cuda.cuLaunchKernelEx) return 0;
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name) (*(void **)&cuda.name = dlsym(library, #name))
  if (library) FIND(cuTensorMapEncodeTiled); /* a driver that lacks it loads no binary that needs it */
  if (library && FIND(cuDeviceGet) && FIND(cuDevicePrimaryCtxRetain) && FIND(cuCtxGetCurrent) &&
      FIND(cuCtxSetCurrent) && FIND(cuCtxGetDevice) && FIND(cuFuncSetAttribute) && FIND(cuGetErrorString) &&
      FIND(cuDriverGetVersion) && FIND(cuLaunchKernel) && FIND(cuLaunchKernelEx))
    return 0;
  PyErr_Format(PyExc_OSError, "Cannot use the CUDA driver: %s. Run `ferrule doctor`.", dlerror());
  return -1;
}

const char *driver_message(int code) {
  const char *text = NULL;
  cuda.cuGetErrorString(code, &text);
  return text ? text : "unknown error";
}

int primary_context(int device, void **context) {
  if (open_driver() < 0) return -1;
  int handle, code = cuda.cuDeviceGet(&handle, device);
  if (!code) code = cuda.cuDevicePrimaryCtxRetain(context, handle);
  if (code) PyErr_Format(PyExc_RuntimeError, "Cannot open cuda:%d: %s.", device, driver_message(code));
  return code ? -1 : 0;
}

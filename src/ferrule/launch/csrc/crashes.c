/* Writes to the crash log when a signal kills the process during a trial, which Python code cannot do. */
#include "native.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static const int fatal[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};
#define FATAL_COUNT (sizeof fatal / sizeof *fatal)

static const int stops[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU};
#define STOP_COUNT (sizeof stops / sizeof *stops)

static struct sigaction previous[FATAL_COUNT], before_stops[STOP_COUNT];
static volatile int note = -1, watching_stops;
static pthread_t watched;

static void stop_watching_stops(void) {
  for (size_t i = 0; watching_stops && i < STOP_COUNT; i++) sigaction(stops[i], &before_stops[i], NULL);
  watching_stops = 0;
}

static void on_stop(int number) {
  static const char text[] = "\nstopped";
  ssize_t ignored = write(note, text, sizeof text - 1);
  (void)ignored;
  stop_watching_stops();
  raise(number);
}

/* Until the trial ends, a stop signal is logged and then passed on. */
PyObject *watch_stops(PyObject *module, PyObject *unused) {
  struct sigaction action = {.sa_handler = on_stop, .sa_flags = SA_ONSTACK};
  if (note >= 0 && !watching_stops) {
    for (size_t i = 0; i < STOP_COUNT; i++) sigaction(stops[i], NULL, &before_stops[i]);
    watching_stops = 1;
    for (size_t i = 0; i < STOP_COUNT; i++) sigaction(stops[i], &action, NULL);
  }
  Py_RETURN_NONE;
}

static void stop_watching(void) {
  stop_watching_stops();
  for (size_t i = 0; note >= 0 && i < FATAL_COUNT; i++) sigaction(fatal[i], &previous[i], NULL);
  note = -1;
}

static void on_fatal_signal(int number, siginfo_t *info, void *unused) {
  bool fault = info->si_code > 0;
  /* A signal that another process sent, or that another thread caused, is not blamed on the trial. */
  if ((fault || info->si_pid == getpid()) && pthread_equal(pthread_self(), watched)) {
    static const char text[] = "\ncrashed";
    ssize_t ignored = write(note, text, sizeof text - 1);
    (void)ignored;
  }
  stop_watching();
  if (!fault) raise(number); /* a fault happens again on return, and reaches the earlier handler */
}

/* watch_crashes(fd) starts watching the calling thread; watch_crashes(-1) stops. */
PyObject *watch_crashes(PyObject *module, PyObject *descriptor) {
  long fd = PyLong_AsLong(descriptor);
  if (PyErr_Occurred()) return NULL;
  stop_watching();
  if (fd >= 0) {
    struct sigaction action = {.sa_sigaction = on_fatal_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    watched = pthread_self();
    note = fd;
    for (size_t i = 0; i < FATAL_COUNT; i++) sigaction(fatal[i], &action, &previous[i]);
  }
  Py_RETURN_NONE;
}

// The stand-in libcuda.so.1. The bindings find every driver function through cuGetProcAddress_v2, and this one asks
// tests/standin/entries.py, in the interpreter that loaded the library. A C program gets an interpreter of its own.

// Declared here, so that building needs no Python headers.
int Py_IsInitialized(void);
void Py_InitializeEx(int signals);
void* PyEval_SaveThread(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);
void* PyImport_ImportModule(const char* name);
void* PyObject_CallMethod(void* object, const char* name, const char* format, ...);
int PyArg_ParseTuple(void* tuple, const char* format, ...);
void Py_DecRef(void* object);
void PyErr_Print(void);
void abort(void);

static int succeed(void) { return 0; }

// NVRTC calls this one by name, and crashes if it is missing.
int cuGetExportTable(const void** table, const void* id) { return 801; }

#if DRIVER_MAJOR >= 12
int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long long flags, int* status) {
    if (!Py_IsInitialized()) {
        Py_InitializeEx(0);
        PyEval_SaveThread();
    }
    int state = PyGILState_Ensure();
    void* module = PyImport_ImportModule("tests.standin.entries");
    void* reply = module ? PyObject_CallMethod(module, "resolve", "sin", name, version, (long)succeed) : 0;
    int result, outcome;
    long address;
    if (!reply || !PyArg_ParseTuple(reply, "ili", &result, &address, &outcome)) {
        PyErr_Print();
        abort();
    }
    *function = (void*)address;
    if (status) *status = outcome;
    Py_DecRef(reply);
    Py_DecRef(module);
    PyGILState_Release(state);
    return result;
}
#else
// Older bindings look these up by name instead.
int cuInit(unsigned flags) { return succeed(); }
int cuDriverGetVersion(int* version) { *version = 1000 * DRIVER_MAJOR + 80; return 0; }
#endif

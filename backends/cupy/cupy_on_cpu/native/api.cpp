// The functions of CUDA that cannot be ctypes callbacks: those that CuPy calls while Python shuts
// down, and those that raise. Their signatures are those of CuPy's Cython wrappers.
#include <cstdint>
#include <cstdlib>

extern "C" {

// From Python's stable ABI, declared here so that its headers need not be installed.
struct PyObject;
PyObject* Py_BuildValue(const char* format, ...);
PyObject* PyObject_CallFunction(PyObject* function, const char* format, ...);
long PyLong_AsLong(PyObject*);
void Py_DecRef(PyObject*);

static thread_local int device;
static PyObject *find, *launch;

PyObject* emu_none() { return Py_BuildValue(""); }
int emu_zero() { return 0; }

intptr_t emu_handle() {
    static intptr_t last = 16;  // CUDA gives the first few a meaning
    return ++last;
}

int emu_get_device() { return device; }

PyObject* emu_set_device(int id) {
    device = id;
    return emu_none();
}

void* emu_malloc(size_t size) { return std::aligned_alloc(512, (size / 512 + 1) * 512); }

PyObject* emu_free(void* address) {
    std::free(address);
    return emu_none();
}

void emu_set_handlers(PyObject* finder, PyObject* launcher) { find = finder, launch = launcher; }

intptr_t emu_get_function(intptr_t module, PyObject* name) {
    PyObject* handle = PyObject_CallFunction(find, "nO", module, name);
    if (!handle) return 0;
    const intptr_t value = PyLong_AsLong(handle);
    Py_DecRef(handle);
    return value;
}

PyObject* emu_launch_kernel(intptr_t kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                            unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                            intptr_t /* stream */, intptr_t arguments) {
    return PyObject_CallFunction(launch, "n(III)(III)In", kernel, grid_x, grid_y, grid_z, block_x,
                                 block_y, block_z, shared, arguments);
}
}

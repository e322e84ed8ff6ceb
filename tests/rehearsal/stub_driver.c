// A libcuda that runs nothing, and prints the name, grid and block of each kernel it is given.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuInit)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cuStreamIsCapturing)

int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 1 << 16; return 0; }
int cuModuleLoadData(void **module, const void *image) { *module = (void *)1; return 0; }

// Attribute 0 is the most threads that a block may have.
int cuFuncGetAttribute(int *value, int attribute, void *function) {
    *value = attribute == 0 ? 1024 : 0;
    return 0;
}

int cuModuleGetFunction(char **function, void *module, const char *name) {
    *function = strdup(name);
    return 0;
}

int cuPointerGetAttribute(uint64_t *address, int attribute, uint64_t pointer) {
    *address = pointer;
    return 0;
}

// A launch's configuration begins with the three sizes of its grid, and the three of its block.
int cuLaunchKernelEx(const unsigned *sizes, const char *function, void **arguments, void **extra) {
    printf("launched %s %u %u\n", function, sizes[0], sizes[3]);
    return fflush(stdout);
}

/* Enough of the CUDA driver API to allocate, fill and read back memory. It is host memory. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <stdio.h>
#include <unistd.h>

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    ILLEGAL_ADDRESS = 700,
    COMPAT_NOT_SUPPORTED_ON_DEVICE = 804,
    UNKNOWN = 999,
};

typedef unsigned long long CUdeviceptr;

static int devices, active, sticky;
static __thread void *current;

static int setting(const char *name) {
    const char *value = getenv(name);
    return value ? atoi(value) : 0;
}

/* As in the real driver, the list ends at its first entry that names no device. */
static int visible_devices(void) {
    int installed = setting("SIMULATED_GPU_COUNT"), count = 0;
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    if (!entry) return installed;
    while (entry && count < installed) {
        int is_index = *entry >= '0' && *entry <= '9' && atoi(entry) < installed;
        if (!is_index && strncmp(entry, "GPU-", 4)) break;
        count++;
        if ((entry = strchr(entry, ','))) entry++;
    }
    return count;
}

static int check_device(int device) {
    if (!devices) return NOT_INITIALIZED;
    return device >= 0 && device < devices ? SUCCESS : INVALID_DEVICE;
}

static int check_context(void) {
    if (!devices) return NOT_INITIALIZED;
    return current ? sticky : INVALID_CONTEXT;
}

/* A kernel that goes wrong after its launch has returned. */
void simulate_bad_kernel(void) { sticky = ILLEGAL_ADDRESS; }
void simulate_sticky_error(int code) { sticky = code; }

static int has_fallen_off_the_bus(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/gpu-lost", getenv("HOME"));
    return !access(path, F_OK);
}

int cuInit(unsigned int flags) {
    if (flags) return INVALID_VALUE;
#ifdef COMPAT
    return COMPAT_NOT_SUPPORTED_ON_DEVICE;
#endif
    if (setting("SIMULATED_BAD_GPU")) return COMPAT_NOT_SUPPORTED_ON_DEVICE;
    if (has_fallen_off_the_bus()) return UNKNOWN;
    devices = visible_devices();
    return devices ? SUCCESS : NO_DEVICE;
}

int cuDeviceGetCount(int *count) {
    if (!devices) return NOT_INITIALIZED;
    *count = devices;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    int error = check_device(ordinal);
    if (!error) *device = ordinal;
    return error;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    int error = check_device(device);
    if (!error) *context = &devices, active = 1;
    return error;
}

int cuDevicePrimaryCtxGetState(int device, unsigned int *flags, int *is_active) {
    int error = check_device(device);
    if (!error) *flags = 0, *is_active = active;
    return error;
}

int cuDevicePrimaryCtxRelease_v2(int device) { return check_device(device); }

int cuCtxSetCurrent(void *context) {
    if (!devices) return NOT_INITIALIZED;
    /* Catches a pointer that the caller cut down to 32 bits. */
    if (context && context != &devices) return INVALID_CONTEXT;
    current = context;
    return SUCCESS;
}

int cuCtxSynchronize(void) { return check_context(); }

int cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes) {
    int error = check_context();
    if (error) return error;
    if (!bytes) return INVALID_VALUE;
    *pointer = (uintptr_t)malloc(bytes);
    return *pointer ? SUCCESS : OUT_OF_MEMORY;
}

int cuMemFree_v2(CUdeviceptr pointer) {
    int error = check_context();
    if (!error) free((void *)(uintptr_t)pointer);
    return error;
}

int cuMemsetD32_v2(CUdeviceptr pointer, unsigned int value, size_t count) {
    int error = check_context();
    for (size_t i = 0; !error && i < count; i++) ((uint32_t *)(uintptr_t)pointer)[i] = value;
    return error;
}

int cuMemcpyDtoH_v2(void *host, CUdeviceptr pointer, size_t bytes) {
    int error = check_context();
    if (!error) memcpy(host, (void *)(uintptr_t)pointer, bytes);
    return error;
}

#define NAME(code) case code: *name = "CUDA_ERROR_" #code; return SUCCESS

int cuGetErrorName(int error, const char **name) {
    switch (error) {
        case SUCCESS: *name = "CUDA_SUCCESS"; return SUCCESS;
        NAME(INVALID_VALUE);
        NAME(OUT_OF_MEMORY);
        NAME(NOT_INITIALIZED);
        NAME(NO_DEVICE);
        NAME(INVALID_DEVICE);
        NAME(INVALID_CONTEXT);
        NAME(ILLEGAL_ADDRESS);
        NAME(UNKNOWN);
        NAME(COMPAT_NOT_SUPPORTED_ON_DEVICE);
    }
    *name = NULL;
    return INVALID_VALUE;
}

int cuDriverGetVersion(int *version) {
    *version = 12080;
    return 0;
}

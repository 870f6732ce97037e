/* A stand-in for libcuda and NVML, with three GPUs on the PCI buses 0xa0, 0xa1 and 0xa2.

   The file gpu<N> in the working directory holds GPU N's memory, one "PID MIB" on each line. Pid 0 is memory that
   the driver lists under no process. A GPU without its file is lost, and while the file gpus-hang exists, NVML hangs.
   The file gpu<N>-errors gives GPU N two uncorrected errors. GPU 2 has no ECC. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { GPUS = 3, NVML_ERROR_NOT_SUPPORTED = 3, NVML_ERROR_GPU_IS_LOST = 15 };
enum { CUDA_ERROR_NO_DEVICE = 100, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803 };
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char name[32]; } PciInfo;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned pid; unsigned long long used; } Process;

static int visible[GPUS], visible_count;

int cuInit(unsigned flags) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!access("driver-broken", F_OK)) return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
    visible_count = sscanf(list ? list : "0,1,2", "%d,%d,%d", visible, visible + 1, visible + 2);
    return visible_count > 0 ? 0 : CUDA_ERROR_NO_DEVICE;
}
int cuDeviceGetCount(int *count) { *count = visible_count; return 0; }
int cuDeviceGet(int *device, int index) { *device = visible[index]; return 0; }
int cuDeviceGetPCIBusId(char *text, int size, int device) { snprintf(text, size, "0000:A%d:00.0", device); return 0; }

static int read_gpu(long gpu, Memory *memory, unsigned *count, Process *processes) {
    char path[32];
    unsigned pid;
    unsigned long long mib;
    snprintf(path, sizeof path, "gpu%ld", gpu);
    FILE *file = fopen(path, "r");
    if (!file) return NVML_ERROR_GPU_IS_LOST;
    *memory = (Memory){80ULL << 30, 0, 500 << 20}; /* the driver reserves some */
    *count = 0;
    while (fscanf(file, "%u %llu", &pid, &mib) == 2) {
        memory->used += mib << 20;
        if (pid && processes) processes[(*count)++] = (Process){pid, mib << 20};
    }
    memory->free = memory->total - memory->used;
    return fclose(file);
}

int nvmlInit_v2(void) {
    while (!access("gpus-hang", F_OK)) usleep(10000);
    return 0;
}
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index; return 0; }
int nvmlDeviceGetPciInfo_v3(long gpu, PciInfo *info) { *info = (PciInfo){.bus = 0xa0 + gpu}; return 0; }
int nvmlDeviceGetMemoryInfo(long gpu, Memory *memory) { return read_gpu(gpu, memory, &(unsigned){0}, NULL); }
int nvmlDeviceGetComputeRunningProcesses(long gpu, unsigned *count, Process *processes) {
    return read_gpu(gpu, &(Memory){0}, count, processes);
}
int nvmlDeviceGetGraphicsRunningProcesses(long gpu, unsigned *count, Process *processes) { *count = 0; return 0; }
int nvmlDeviceGetTotalEccErrors(long gpu, int uncorrected, int lifetime, unsigned long long *count) {
    char path[32];
    if (gpu == 2) return NVML_ERROR_NOT_SUPPORTED;
    snprintf(path, sizeof path, "gpu%ld-errors", gpu);
    *count = !uncorrected || lifetime ? 7 : access(path, F_OK) ? 0 : 2; /* a sound GPU may have the other kinds */
    return 0;
}

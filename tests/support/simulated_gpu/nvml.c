// A stand-in libnvidia-ml.so.1 for the real Python binding. See `GPU` for the quirks.

#include "ledger.h"

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { MIG_SLOTS = 3, MIG_INSTANCES = 2, FOREIGN_PID_OFFSET = 5000000 };

typedef struct {
  unsigned pid;
  unsigned long long used;
  unsigned gpu_instance, compute_instance;
} ProcessInfo;

typedef struct {
  char legacy_bus_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char bus_id[32];
} PciInfo;

// A handle's low byte is its GPU plus one. The next is its MIG instance plus one, or zero.
typedef intptr_t Handle;
static int instance_of(Handle handle) { return (handle >> 8) - 1; }

long nvml_queries;  // for tests to read: every function that is given a handle looks it up
static int gpu_of(Handle handle) {
  nvml_queries++;
  return (handle & 0xff) - 1;
}

int nvmlInitWithFlags(unsigned flags) {
  const char* error = getenv("SIMULATED_NVML_INIT_ERROR");
  load_gpus();
  return error ? atoi(error) : SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = gpu_count;
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* handle) {
  *handle = index + 1;
  return has_quirk(index, "no-permission") ? NO_PERMISSION : SUCCESS;
}

int nvmlDeviceGetName(Handle handle, char* name, unsigned length) {
  const char* suffix = instance_of(handle) < 0 ? "" : " MIG";
  snprintf(name, length, "%s%s", gpus[gpu_of(handle)].name, suffix);
  return SUCCESS;
}

int nvmlDeviceGetUUID(Handle handle, char* uuid, unsigned length) {
  int instance = instance_of(handle);
  write_uuid(uuid, instance < 0 ? "GPU" : "MIG", uuid_byte(gpu_of(handle)) + 16 * (instance + 1));
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Handle handle, unsigned long long total_free_used[3]) {
  int gpu = gpu_of(handle);
  if (has_quirk(gpu, "unified")) return NOT_SUPPORTED;
  if (has_quirk(gpu, "mig") && instance_of(handle) < 0) return NO_PERMISSION;
  int share = has_quirk(gpu, "mig") ? MIG_INSTANCES : 1;
  FILE* lock = lock_machine();
  total_free_used[0] = gpus[gpu].total / share;
  total_free_used[1] = read_free(gpu) / share;
  total_free_used[2] = total_free_used[0] - total_free_used[1];
  fclose(lock);
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v2(Handle handle, unsigned* count, ProcessInfo* infos) {
  int gpu = gpu_of(handle);
  if (has_quirk(gpu, "no-process-list")) return NOT_SUPPORTED;
  Usage usages[MAX_PROCESSES];
  FILE* lock = lock_machine();
  unsigned capacity = *count;
  *count = read_usages(gpu, usages);
  fclose(lock);
  if (*count > capacity) return INSUFFICIENT_SIZE;
  for (unsigned i = 0; i < *count; i++) {
    infos[i].pid = usages[i].pid + (has_quirk(gpu, "foreign-pids") ? FOREIGN_PID_OFFSET : 0);
    infos[i].used = has_quirk(gpu, "unknown-usage") ? -1ULL : usages[i].bytes;
  }
  return SUCCESS;
}

#ifndef OLD_DRIVER

int nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned* count, ProcessInfo* infos) {
  return nvmlDeviceGetComputeRunningProcesses_v2(handle, count, infos);
}

int nvmlDeviceGetPciInfo_v3(Handle handle, PciInfo* info) {
  snprintf(info->bus_id, sizeof info->bus_id, "00000000:%02X:00.0", gpu_of(handle) + 1);
  return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(Handle handle, int* major, int* minor) {
  *major = 6, *minor = 1;
  return SUCCESS;
}

int nvmlDeviceGetComputeMode(Handle handle, int* mode) {
  *mode = has_quirk(gpu_of(handle), "exclusive") ? 3 : 0;
  return SUCCESS;
}

int nvmlDeviceGetMigMode(Handle handle, unsigned* current, unsigned* pending) {
  *current = *pending = 1;
  return has_quirk(gpu_of(handle), "mig") ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Handle handle, unsigned* count) {
  *count = MIG_SLOTS;
  return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Handle handle, unsigned slot, Handle* instance) {
  *instance = handle | (slot + 1) << 8;
  return slot < MIG_INSTANCES ? SUCCESS : NOT_FOUND;
}

#endif

// A stand-in libcuda.so.1: CUDA's numbering of the GPUs, and memory that is really the host's.

#include <ctype.h>
#include <sys/mman.h>

#include "ledger.h"

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101 };
enum { HEADER = 4096 };  // a page in front of each allocation, which records its size

static int visible[MAX_GPUS], visible_count = -1;
static uint64_t held[MAX_GPUS];
static __thread int current;

static int find_gpu(const char* entry, const int* order) {
  if (isdigit(*entry)) return atoi(entry) < gpu_count ? order[atoi(entry)] : -1;
  char uuid[UUID_TEXT];
  for (int gpu = 0; gpu < gpu_count; gpu++) {
    write_uuid(uuid, "GPU", uuid_byte(gpu));
    if (strncmp(uuid, entry, strlen(entry)) == 0) return gpu;
  }
  return -1;
}

// Like the real one, it reads the environment once.
int cuInit(unsigned flags) {
  if (visible_count >= 0) return SUCCESS;
  load_gpus();
  const char* ordering = getenv("CUDA_DEVICE_ORDER");
  bool by_speed = !ordering || strcmp(ordering, "PCI_BUS_ID") != 0;
  int order[MAX_GPUS];
  for (int gpu = 0; gpu < gpu_count; gpu++) {
    int place = gpu;
    for (; by_speed && place > 0 && gpus[order[place - 1]].speed < gpus[gpu].speed; place--)
      order[place] = order[place - 1];
    order[place] = gpu;
  }

  const char* variable = getenv("CUDA_VISIBLE_DEVICES");
  if (!variable) {
    memcpy(visible, order, sizeof order);
    visible_count = gpu_count;
    return SUCCESS;
  }
  visible_count = 0;
  char* entries = strdup(variable);
  char* first = strtok(entries, ", ");
  for (char* entry = first; entry; entry = strtok(NULL, ", ")) {
    int gpu = find_gpu(entry, order);
    if (gpu < 0 || !isdigit(*entry) != !isdigit(*first)) break;
    bool repeated = false;
    for (int i = 0; i < visible_count; i++) repeated |= visible[i] == gpu;
    if (repeated) {
      visible_count = 0;
      break;
    }
    visible[visible_count++] = gpu;
  }
  free(entries);
  return SUCCESS;
}

int cuDeviceGetCount(int* count) {
  *count = visible_count;
  return visible_count < 0 ? NOT_INITIALIZED : SUCCESS;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal < visible_count ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetUuid_v2(unsigned char* uuid, int device) {
  memset(uuid, uuid_byte(visible[device]), 16);
  return SUCCESS;
}

// A context is its device's ordinal, plus one so that it is never null.
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  *context = device + 1;
  FILE* lock = lock_machine();
  write_held(visible[device], held[visible[device]]);
  fclose(lock);
  return SUCCESS;
}

int cuCtxSetCurrent(intptr_t context) {
  current = visible[context - 1];
  return SUCCESS;
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  FILE* lock = lock_machine();
  *free = read_free(current);
  *total = gpus[current].total;
  fclose(lock);
  return SUCCESS;
}

int cuMemAlloc_v2(char** pointer, size_t size) {
  FILE* lock = lock_machine();
  bool fits = size <= read_free(current);
  if (fits) write_held(current, held[current] += size);
  fclose(lock);
  if (!fits) return OUT_OF_MEMORY;
  // Pages cost nothing until they are written, so a GPU can be larger than the host.
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char* start = mmap(NULL, HEADER + size, PROT_READ | PROT_WRITE, flags, -1, 0);
  *(size_t*)start = size;
  *pointer = start + HEADER;
  return SUCCESS;
}

int cuMemFree_v2(char* pointer) {
  size_t size = *(size_t*)(pointer - HEADER);
  munmap(pointer - HEADER, HEADER + size);
  FILE* lock = lock_machine();
  write_held(current, held[current] -= size);
  fclose(lock);
  return SUCCESS;
}

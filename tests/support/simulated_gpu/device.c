// A TensorFlow PluggableDevice of type "GPU" on top of the stand-in CUDA driver.
//
// Everything is synchronous: a copy is a memcpy, and so streams and events have nothing to do.

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/experimental/stream_executor/stream_executor.h"

int cuInit(unsigned flags);
int cuDeviceGetCount(int* count);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxSetCurrent(void* context);
int cuMemGetInfo_v2(size_t* free, size_t* total);
int cuMemAlloc_v2(void** pointer, size_t size);
int cuMemFree_v2(void* pointer);

typedef const SP_Device* Device;
typedef SP_DeviceMemoryBase Memory;

static void allocate(Device device, uint64_t size, int64_t space, Memory* memory) {
  *memory = (Memory){.struct_size = SP_DEVICE_MEMORY_BASE_STRUCT_SIZE};
  cuCtxSetCurrent(device->device_handle);
  if (cuMemAlloc_v2(&memory->opaque, size) == 0) memory->size = size;
}

static void deallocate(Device device, Memory* memory) {
  cuCtxSetCurrent(device->device_handle);
  if (memory->opaque) cuMemFree_v2(memory->opaque);
}

static TF_Bool memory_usage(Device device, int64_t* free, int64_t* total) {
  cuCtxSetCurrent(device->device_handle);
  return cuMemGetInfo_v2((size_t*)free, (size_t*)total) == 0;
}

static void* host_allocate(Device device, uint64_t size) { return aligned_alloc(256, size); }
static void host_deallocate(Device device, void* memory) { free(memory); }
static TF_Bool no_statistics(Device device, SP_AllocatorStats* statistics) { return false; }

_Atomic long copies_to_host, bytes_to_device;  // for tests to read

static void to_host(Device d, void* to, const Memory* from, uint64_t size, TF_Status* s) {
  copies_to_host++;
  memcpy(to, from->opaque, size);
}
static void to_device(Device d, Memory* to, const void* from, uint64_t size, TF_Status* s) {
  bytes_to_device += size;
  memcpy(to->opaque, from, size);
}
static void across(Device d, Memory* to, const Memory* from, uint64_t size, TF_Status* s) {
  memcpy(to->opaque, from->opaque, size);
}
static void queue_to_host(Device d, SP_Stream q, void* to, const Memory* from, uint64_t size,
                          TF_Status* s) {
  to_host(d, to, from, size, s);
}
static void queue_to_device(Device d, SP_Stream q, Memory* to, const void* from, uint64_t size,
                            TF_Status* s) {
  to_device(d, to, from, size, s);
}
static void queue_across(Device d, SP_Stream q, Memory* to, const Memory* from, uint64_t size,
                         TF_Status* s) {
  across(d, to, from, size, s);
}

static void set_bytes(Device d, SP_Stream q, Memory* to, uint8_t byte, uint64_t size,
                      TF_Status* s) {
  memset(to->opaque, byte, size);
}
static void set_words(Device d, SP_Stream q, Memory* to, uint32_t word, uint64_t size,
                      TF_Status* s) {
  for (uint64_t i = 0; i < size / sizeof word; i++) ((uint32_t*)to->opaque)[i] = word;
}
static void set_zero(Device d, SP_Stream q, Memory* to, uint64_t size, TF_Status* s) {
  set_bytes(d, q, to, 0, size, s);
}

static TF_Bool call_back(Device d, SP_Stream q, SE_StatusCallbackFn callback, void* argument) {
  TF_Status* status = TF_NewStatus();
  callback(argument, status);
  TF_DeleteStatus(status);
  return true;
}

// These three serve for streams, events and timers alike, whatever the callback's other arguments.
static void create_handle(Device device, void** handle, TF_Status* status) { *handle = malloc(1); }
static void destroy_handle(Device device, void* handle) { free(handle); }
static void nothing(void) {}

static SE_EventStatus always_complete(Device device, SP_Event event) { return SE_EVENT_COMPLETE; }
static uint64_t no_time(SP_Timer timer) { return 0; }

static void create_executor(const SP_Platform* platform, SE_CreateStreamExecutorParams* params,
                            TF_Status* status) {
  *params->stream_executor = (SP_StreamExecutor){
      .struct_size = SP_STREAMEXECUTOR_STRUCT_SIZE,
      .allocate = allocate,
      .deallocate = deallocate,
      .host_memory_allocate = host_allocate,
      .host_memory_deallocate = host_deallocate,
      .get_allocator_stats = no_statistics,
      .device_memory_usage = memory_usage,
      .sync_memcpy_dtoh = to_host,
      .sync_memcpy_htod = to_device,
      .sync_memcpy_dtod = across,
      .memcpy_dtoh = queue_to_host,
      .memcpy_htod = queue_to_device,
      .memcpy_dtod = queue_across,
      .mem_zero = set_zero,
      .memset = set_bytes,
      .memset32 = set_words,
      .host_callback = call_back,
      .get_event_status = always_complete,
      .create_stream = (void*)create_handle,
      .create_event = (void*)create_handle,
      .create_timer = (void*)create_handle,
      .destroy_stream = (void*)destroy_handle,
      .destroy_event = (void*)destroy_handle,
      .destroy_timer = (void*)destroy_handle,
      .create_stream_dependency = (void*)nothing,
      .get_stream_status = (void*)nothing,
      .record_event = (void*)nothing,
      .wait_for_event = (void*)nothing,
      .start_timer = (void*)nothing,
      .stop_timer = (void*)nothing,
      .block_host_for_event = (void*)nothing,
      .block_host_until_done = (void*)nothing,
      .synchronize_all_activity = (void*)nothing,
  };
}

static void count_devices(const SP_Platform* platform, int* count, TF_Status* status) {
  cuInit(0);
  cuDeviceGetCount(count);
}

static void create_device(const SP_Platform* platform, SE_CreateDeviceParams* params,
                          TF_Status* status) {
  *params->device = (SP_Device){.struct_size = SP_DEVICE_STRUCT_SIZE, .ordinal = params->ordinal};
  cuDevicePrimaryCtxRetain(&params->device->device_handle, params->ordinal);
}

static void create_device_functions(const SP_Platform* platform, SE_CreateDeviceFnsParams* params,
                                    TF_Status* status) {
  params->device_fns->struct_size = SP_DEVICE_FNS_STRUCT_SIZE;
}

static void create_timer_functions(const SP_Platform* platform, SP_TimerFns* timer,
                                   TF_Status* status) {
  *timer = (SP_TimerFns){.struct_size = SP_TIMER_FNS_STRUCT_SIZE, .nanoseconds = no_time};
}

void SE_InitPlugin(SE_PlatformRegistrationParams* params, TF_Status* status) {
  *params->platform = (SP_Platform){
      .struct_size = SP_PLATFORM_STRUCT_SIZE,
      .name = "SIMULATED",
      .type = "GPU",
      .use_bfc_allocator = !getenv("SIMULATED_GPU_FAILS_FAST"),
  };
  *params->platform_fns = (SP_PlatformFns){
      .struct_size = SP_PLATFORM_FNS_STRUCT_SIZE,
      .get_device_count = count_devices,
      .create_device = create_device,
      .create_device_fns = create_device_functions,
      .create_stream_executor = create_executor,
      .create_timer_fns = create_timer_functions,
      .destroy_device = (void*)nothing,
      .destroy_device_fns = (void*)nothing,
      .destroy_stream_executor = (void*)nothing,
      .destroy_timer_fns = (void*)nothing,
  };
  params->destroy_platform = (void*)nothing;
  params->destroy_platform_fns = (void*)nothing;
}

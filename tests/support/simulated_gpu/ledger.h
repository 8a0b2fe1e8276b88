// The simulated machine's GPUs and who holds their memory, shared between processes as files.
//
// $SIMULATED_GPUS/GPUs       one line for each GPU, in bus order: total, speed, quirks, name
// $SIMULATED_GPUS/held.C.PID  how many bytes process PID holds on GPU C

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { MAX_GPUS = 8, MAX_PROCESSES = 64, UUID_TEXT = 48 };

typedef struct {
  uint64_t total;
  int speed;
  char quirks[128], name[64];
} Gpu;

typedef struct {
  int pid;
  uint64_t bytes;
} Usage;

static Gpu gpus[MAX_GPUS];
static int gpu_count;

static inline FILE* open_in_machine(const char* name, const char* mode) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("SIMULATED_GPUS"), name);
  return fopen(path, mode);
}

static inline void load_gpus(void) {
  FILE* file = open_in_machine("gpus", "r");
  Gpu* gpu = gpus;
  while (file && gpu < gpus + MAX_GPUS &&
         fscanf(file, "%lu %d %127s %63[^\n]", &gpu->total, &gpu->speed, gpu->quirks,
                gpu->name) == 4)
    gpu++;
  gpu_count = gpu - gpus;
  if (file) fclose(file);
}

static inline bool has_quirk(int gpu, const char* quirk) {
  return strstr(gpus[gpu].quirks, quirk) != NULL;
}

// Every byte of GPU 0's UUID is 0xa0, of GPU 1's 0xa1, and so on.
static inline unsigned char uuid_byte(int gpu) { return 0xa0 + gpu; }

static inline void write_uuid(char* text, const char* prefix, unsigned char byte) {
  text += sprintf(text, "%s", prefix);
  for (int i = 0; i < 16; i++)
    text += sprintf(text, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x", byte);
}

// Closing the returned file releases the lock.
static inline FILE* lock_machine(void) {
  FILE* file = open_in_machine("gpus", "r");
  flock(fileno(file), LOCK_EX);
  return file;
}

// The functions below need the lock.

static inline int read_usages(int gpu, Usage* usages) {
  int count = 0, on_gpu, pid;
  DIR* folder = opendir(getenv("SIMULATED_GPUS"));
  for (struct dirent* entry; count < MAX_PROCESSES && (entry = readdir(folder));) {
    if (sscanf(entry->d_name, "held.%d.%d", &on_gpu, &pid) != 2 || on_gpu != gpu) continue;
    if (kill(pid, 0) != 0 && errno == ESRCH) continue;  // a dead process holds nothing
    FILE* file = open_in_machine(entry->d_name, "r");
    usages[count].pid = pid;
    count += fscanf(file, "%lu", &usages[count].bytes) == 1;
    fclose(file);
  }
  closedir(folder);
  return count;
}

static inline uint64_t read_free(int gpu) {
  Usage usages[MAX_PROCESSES];
  uint64_t free = gpus[gpu].total;
  for (int i = read_usages(gpu, usages); i-- > 0;) free -= usages[i].bytes;
  return free;
}

static inline void write_held(int gpu, uint64_t bytes) {
  char name[64];
  snprintf(name, sizeof name, "held.%d.%d", gpu, getpid());
  FILE* file = open_in_machine(name, "w");
  fprintf(file, "%lu", bytes);
  fclose(file);
}

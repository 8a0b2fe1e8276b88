// The simulated machine's cards and who holds their memory, shared between processes as files.
//
// $SIMULATED_GPUS/cards       one line for each card, in bus order: total, speed, quirks, name
// $SIMULATED_GPUS/held.C.PID  how many bytes process PID holds on card C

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

enum { MAX_CARDS = 8, MAX_HOLDERS = 64, UUID_TEXT = 48 };

typedef struct {
  uint64_t total;
  int speed;
  char quirks[128], name[64];
} Card;

typedef struct {
  int pid;
  uint64_t bytes;
} Holder;

static Card cards[MAX_CARDS];
static int card_count;

static inline FILE* open_in_machine(const char* name, const char* mode) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("SIMULATED_GPUS"), name);
  return fopen(path, mode);
}

static inline void load_cards(void) {
  FILE* file = open_in_machine("cards", "r");
  Card* card = cards;
  while (file && card < cards + MAX_CARDS &&
         fscanf(file, "%lu %d %127s %63[^\n]", &card->total, &card->speed, card->quirks,
                card->name) == 4)
    card++;
  card_count = card - cards;
  if (file) fclose(file);
}

static inline bool has_quirk(int card, const char* quirk) {
  return strstr(cards[card].quirks, quirk) != NULL;
}

// Every byte of card 0's UUID is 0xa0, of card 1's 0xa1, and so on.
static inline unsigned char uuid_byte(int card) { return 0xa0 + card; }

static inline void write_uuid(char* text, const char* prefix, unsigned char byte) {
  text += sprintf(text, "%s", prefix);
  for (int i = 0; i < 16; i++)
    text += sprintf(text, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x", byte);
}

// Closing the returned file releases the lock.
static inline FILE* lock_machine(void) {
  FILE* file = open_in_machine("cards", "r");
  flock(fileno(file), LOCK_EX);
  return file;
}

// The functions below need the lock.

static inline int read_holders(int card, Holder* holders) {
  int count = 0, on_card, pid;
  DIR* folder = opendir(getenv("SIMULATED_GPUS"));
  for (struct dirent* entry; count < MAX_HOLDERS && (entry = readdir(folder));) {
    if (sscanf(entry->d_name, "held.%d.%d", &on_card, &pid) != 2 || on_card != card) continue;
    if (kill(pid, 0) != 0 && errno == ESRCH) continue;  // a dead process holds nothing
    FILE* file = open_in_machine(entry->d_name, "r");
    holders[count].pid = pid;
    count += fscanf(file, "%lu", &holders[count].bytes) == 1;
    fclose(file);
  }
  closedir(folder);
  return count;
}

static inline uint64_t read_free(int card) {
  Holder holders[MAX_HOLDERS];
  uint64_t free = cards[card].total;
  for (int i = read_holders(card, holders); i-- > 0;) free -= holders[i].bytes;
  return free;
}

static inline void write_held(int card, uint64_t bytes) {
  char name[64];
  snprintf(name, sizeof name, "held.%d.%d", card, getpid());
  FILE* file = open_in_machine(name, "w");
  fprintf(file, "%lu", bytes);
  fclose(file);
}

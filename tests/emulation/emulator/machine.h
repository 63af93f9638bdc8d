/* The state of a SIMT machine, and what its instructions are made of. opcodes.py writes a Handler for each opcode from
 * these parts, and machine.c schedules them.
 *
 * A register is 64 bits in each of 32 lanes. Immediates, parameters and special registers are registers too, which are
 * filled when a block starts.
 *
 * Races are found by shadow memory, so they show whatever the schedule. Two accesses race if one writes, they are of
 * different threads, and no bar.sync (or, within a warp, bar.warp.sync) lies between them. Shuffles order nothing.
 */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* PTX's names for the types. */
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

/* machine.py mirrors these enums, and the structs down to Launch. */
enum { PLAIN, BRANCH, EXIT, BARRIER, WARP_BARRIER, COLLECTIVE, ATOMIC };
enum { NO_FAULT, OUT_OF_BOUNDS, MISALIGNED, RACE, UNINITIALISED, DEADLOCK, ENDLESS, ZERO_DIVISOR };
enum { TID, CTAID, NCTAID, LANEID, FIRST_CONSTANT };
enum { LANES = 32, MOST_WARPS = 32, MOST_OPERANDS = 10, WINDOW_BITS = 44, SECTOR_BYTES = 32 };

typedef struct Warp Warp;
typedef struct Instruction Instruction;
typedef void Handler(Warp *warp, const Instruction *instruction, u32 mask);

struct Instruction {
    Handler *handler;             /* NULL if the scheduler does all the work */
    s64 kind;
    s64 guard, negated;           /* the predicate's register, or -1 */
    s64 offset;                   /* from the address, or a branch's target */
    s64 operands[MOST_OPERANDS];  /* registers */
};

/* What one instruction did in a launch, and its first fault. */
typedef struct {
    s64 issued, sectors;
    s64 fault, block, thread, address;
} Tally;

/* Who made an access, and after how many barriers of the block and of the warp. Blocks count from 1 here. */
enum { NOBODY = 0, SEVERAL = -1 };
typedef struct {
    s32 block;
    s16 warp, thread;
    u32 epoch, warp_epoch;
} Stamp;

typedef struct {
    Stamp write, read;
} Shadow;

/* The addresses of one tensor, or of a block's shared memory. */
typedef struct {
    u64 first, bytes;
    u8 *data;
    Shadow *shadows;  /* one for each element */
    u64 element_bytes;
    u64 poison;       /* the bits of an element that was never written */
} Window;

typedef struct {
    Instruction *code;
    Tally *tallies;
    u64 *constants;
    Window *windows;
    s64 constant_count, register_count, window_count;
    s64 blocks, warps, shared_bytes, shared_element_bytes;
    s64 order, fuel;
} Launch;

typedef struct Block Block;
typedef u64 Register[LANES];

struct Warp {
    Launch *launch;
    Block *block;
    Register *registers;
    int index;
    int pc[LANES];
    u32 alive;                   /* lanes */
    u32 waiting;                 /* lanes at an instruction that needs the whole warp */
    const Instruction *barrier;  /* at which the warp waits, or NULL */
    u32 epoch;
};

struct Block {
    int index;
    int running;  /* warps */
    u32 epoch;
    Window shared;
    Warp warps[MOST_WARPS];
};

#define INLINE static inline __attribute__((always_inline))
#define EACH_LANE(mask) for (int lane = 0; lane < LANES; lane++) if ((mask) >> lane & 1)
#define OPERAND(k) warp->registers[instruction->operands[k]]
#define R(k) OPERAND(k)[lane]

static inline void report(int fault, Warp *warp, const Instruction *instruction, int lane, u64 address) {
    Tally *tally = warp->launch->tallies + (instruction - warp->launch->code);
    if (tally->fault) return;
    tally->fault = fault;
    tally->block = warp->block->index;
    tally->thread = warp->index * LANES + lane;
    tally->address = address;
}

/* Arithmetic */

INLINE f32 as_f32(u64 bits) { return (union { u32 bits; f32 value; }){.bits = bits}.value; }
INLINE f64 as_f64(u64 bits) { return (union { u64 bits; f64 value; }){.bits = bits}.value; }
INLINE u64 bits_of_f32(f32 value) { return (union { u32 bits; f32 value; }){.value = value}.bits; }
INLINE u64 bits_of_f64(f64 value) { return (union { u64 bits; f64 value; }){.value = value}.bits; }
INLINE f32 flush_to_zero(f32 value) { return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; }

#define DIVISOR(value) ((value) ? (value) : (report(ZERO_DIVISOR, warp, instruction, lane, 0), 1))

INLINE u64 insert_bits(u64 field, u64 base, u8 position, u8 length) {
    u64 ones = (1ull << length) - 1;
    return (base & ~(ones << position)) | (field & ones) << position;
}

/* Each nibble of the selector picks one of eight bytes. Its top bit asks for that byte's sign instead. */
INLINE u32 permute_bytes(u64 bytes, u32 selector) {
    u32 result = 0;
    for (int k = 0; k < 4; k++) {
        u8 nibble = selector >> 4 * k;
        u8 byte = bytes >> 8 * (nibble & 7);
        if (nibble & 8) byte = byte & 128 ? 255 : 0;
        result |= (u32)byte << 8 * k;
    }
    return result;
}

/* Collectives of a part of a warp are not modelled. */
INLINE void require_whole_warp(Warp *warp, const Instruction *instruction, u32 mask, u32 members) {
    if (~mask || ~members) report(DEADLOCK, warp, instruction, 0, 0);
}

/* Memory */

typedef enum { GLOBAL, SHARED } Space;

/* The window that holds an access, or NULL after a fault. A global address has its tensor's number in its high bits. */
INLINE Window *locate(Warp *warp, const Instruction *instruction, int lane, Space space, u64 address, u64 bytes) {
    Window *window = &warp->block->shared;
    if (space == GLOBAL) {
        u64 number = (address >> WINDOW_BITS) - 1;
        window = number < (u64)warp->launch->window_count ? warp->launch->windows + number : NULL;
    }
    bool is_inside = window && address >= window->first && address + bytes <= window->first + window->bytes;
    if (is_inside && address % bytes == 0) return window;
    report(is_inside ? MISALIGNED : OUT_OF_BOUNDS, warp, instruction, lane, address);
    return NULL;
}

INLINE bool are_equal(const void *a, const void *b, u64 bytes) {
    if (bytes == 8) return !memcmp(a, b, 8);  /* a constant size is compared inline */
    if (bytes == 4) return !memcmp(a, b, 4);
    return !memcmp(a, b, bytes);
}

INLINE bool are_concurrent(Stamp before, Stamp now) {
    if (before.block != now.block) return before.block != NOBODY;
    if (before.thread == now.thread || before.epoch != now.epoch) return false;
    return before.warp != now.warp || before.warp_epoch == now.warp_epoch;
}

/* Both of these note an access to one element, and return its fault. */
INLINE int note_write(Shadow *shadow, Stamp now, bool is_copy) {
    bool races = are_concurrent(shadow->read, now) || (are_concurrent(shadow->write, now) && !is_copy);
    shadow->write = now;
    return races ? RACE : NO_FAULT;
}

INLINE int note_read(Shadow *shadow, Stamp now, bool began_unwritten) {
    if (!are_concurrent(shadow->read, now)) {
        shadow->read = now;
    } else if (shadow->read.block != now.block) {
        shadow->read.block = SEVERAL;
    } else {
        shadow->read.thread = SEVERAL;
        if (shadow->read.warp != now.warp) shadow->read.warp = SEVERAL;
    }
    if (shadow->write.block == NOBODY) return began_unwritten ? UNINITIALISED : NO_FAULT;
    return are_concurrent(shadow->write, now) ? RACE : NO_FAULT;
}

/* Check one lane's access, and return the host's address of it, or NULL. `written` is NULL for a load. */
INLINE u8 *access_memory(
    Warp *warp, const Instruction *instruction, int lane, Space space, u64 bytes, const u8 *written
) {
    u64 address = R(0) + instruction->offset;
    if (space == SHARED) address = (u32)address;
    Window *window = locate(warp, instruction, lane, space, address, bytes);
    if (!window) return NULL;

    u64 element_bytes = window->element_bytes;
    u8 *data = window->data + (address - window->first);
    Shadow *shadow = window->shadows + ((address - window->first) >> __builtin_ctzll(element_bytes));
    Stamp now = {warp->block->index + 1, warp->index, warp->index * LANES + lane, warp->block->epoch, warp->epoch};
    for (u64 at = 0; at < bytes; at += element_bytes, shadow++) {
        int fault;
        if (written) {
            /* Triton lets threads that hold the same number all store it to shared memory. */
            fault = note_write(shadow, now, space == SHARED && are_equal(data + at, written + at, element_bytes));
        } else {
            fault = note_read(shadow, now, space == SHARED || are_equal(data + at, &window->poison, element_bytes));
        }
        if (fault) report(fault, warp, instruction, lane, address);
    }
    return data;
}

static inline void count_sectors(Warp *warp, const Instruction *instruction, u32 mask) {
    u64 sectors[LANES];
    int count = 0;
    EACH_LANE(mask) {
        u64 sector = (R(0) + instruction->offset) / SECTOR_BYTES;
        int known = count;
        while (known && sectors[known - 1] != sector) known--;
        if (!known) sectors[count++] = sector;
    }
    warp->launch->tallies[instruction - warp->launch->code].sectors += count;
}

/* Operand 0 is the address. The next `count` operands are numbers of `size` bytes. */
INLINE void load(Warp *warp, const Instruction *instruction, u32 mask, Space space, int size, int count, bool extends) {
    if (space == GLOBAL) count_sectors(warp, instruction, mask);
    EACH_LANE(mask) {
        u8 *data = access_memory(warp, instruction, lane, space, size * count, NULL);
        if (!data) continue;
        for (int k = 0; k < count; k++) {
            u64 bits = 0;
            memcpy(&bits, data + k * size, size);
            int spare = 64 - 8 * size;
            R(1 + k) = extends ? (u64)((s64)(bits << spare) >> spare) : bits;
        }
    }
}

INLINE void store(Warp *warp, const Instruction *instruction, u32 mask, Space space, int size, int count) {
    if (space == GLOBAL) count_sectors(warp, instruction, mask);
    EACH_LANE(mask) {
        u8 written[SECTOR_BYTES];
        for (int k = 0; k < count; k++) memcpy(written + k * size, &R(1 + k), size);
        u8 *data = access_memory(warp, instruction, lane, space, size * count, written);
        if (data) memcpy(data, written, size * count);
    }
}

/* Operand 0 is the address, 1 gets the integer that was there, and 2 is added to it. */
INLINE void add_atomically(Warp *warp, const Instruction *instruction, u32 mask, int size) {
    EACH_LANE(mask) {
        u64 address = R(0) + instruction->offset;
        Window *window = locate(warp, instruction, lane, GLOBAL, address, size);
        if (!window) continue;
        u8 *data = window->data + (address - window->first);
        u64 before = 0;
        memcpy(&before, data, size);
        u64 after = before + R(2);
        memcpy(data, &after, size);
        R(1) = before;
    }
}

/* The scheduler: runs a launch one warp at a time, with divergence and barriers. */
#include "machine.h"

enum { RESIDENT_BLOCKS = 6 };  /* they take turns, so that each gets some of a queue's tasks */
enum { UPWARDS, DOWNWARDS };   /* any other order is the seed of a random one */

static int lowest_pc(const Warp *warp, u32 lanes) {
    int lowest = INT32_MAX;
    EACH_LANE(lanes) if (warp->pc[lane] < lowest) lowest = warp->pc[lane];
    return lowest;
}

static u32 lanes_at(const Warp *warp, u32 lanes, int pc) {
    u32 found = 0;
    EACH_LANE(lanes) if (warp->pc[lane] == pc) found |= 1u << lane;
    return found;
}

static void move_lanes(Warp *warp, u32 lanes, int pc) {
    EACH_LANE(lanes) warp->pc[lane] = pc;
}

static u32 lanes_past_guard(const Warp *warp, const Instruction *instruction) {
    if (instruction->guard < 0) return ~0u;
    u32 holds = 0;
    for (int lane = 0; lane < LANES; lane++) holds |= (u32)(warp->registers[instruction->guard][lane] & 1) << lane;
    return instruction->negated ? ~holds : holds;
}

/* Run the `active` lanes from `pc` until they branch, must wait, or reach the lanes that stand at `rejoin`.
 * Returns whether the warp's turn is over. */
static bool run_lanes(Warp *warp, u32 active, int pc, int rejoin) {
    Launch *launch = warp->launch;
    for (; pc != rejoin; pc++) {
        const Instruction *instruction = launch->code + pc;
        int kind = instruction->kind;
        bool needs_whole_warp = kind == BARRIER || kind == WARP_BARRIER || kind == COLLECTIVE;
        if (needs_whole_warp && active != warp->alive) {
            warp->waiting |= active;
            break;
        }
        if (--launch->fuel < 0) {
            report(ENDLESS, warp, instruction, 0, 0);
            warp->alive = 0;
            return true;
        }
        launch->tallies[pc].issued++;
        u32 mask = active & lanes_past_guard(warp, instruction);
        if (!mask) continue;
        if (instruction->handler) instruction->handler(warp, instruction, mask);
        if (kind == WARP_BARRIER) warp->epoch++;
        if (kind == PLAIN || kind == COLLECTIVE || kind == WARP_BARRIER) continue;

        move_lanes(warp, active, pc + 1);
        if (kind == BRANCH) move_lanes(warp, mask, instruction->offset);
        if (kind == EXIT) warp->alive &= ~mask;
        if (kind == BARRIER) warp->barrier = instruction;
        return kind == BARRIER || kind == ATOMIC;
    }
    move_lanes(warp, active, pc);
    return false;
}

/* Run a warp until it ends, meets a barrier or has done an atomic. Lanes that have parted go lowest address first. */
static void run_warp(Warp *warp) {
    bool is_turn_over = false;
    while (warp->alive && !is_turn_over) {
        bool do_all_wait = warp->waiting == warp->alive;
        if (do_all_wait) warp->waiting = 0;
        u32 ready = warp->alive & ~warp->waiting;
        int pc = lowest_pc(warp, ready);
        u32 active = lanes_at(warp, ready, pc);
        if (do_all_wait && active != ready) {  /* each part waits for the other, at a different instruction */
            report(DEADLOCK, warp, warp->launch->code + pc, 0, 0);
            warp->alive = 0;
            break;
        }
        is_turn_over = run_lanes(warp, active, pc, lowest_pc(warp, ready & ~active));
    }
    if (!warp->alive) warp->block->running--;
}

/* Open the barrier once every running warp has reached one. All the block's warps must be at the same. */
static void open_barrier(const Launch *launch, Block *block) {
    const Instruction *barrier = NULL;
    int arrived = 0;
    for (Warp *warp = block->warps; warp < block->warps + launch->warps; warp++) {
        if (!warp->barrier) continue;
        if (barrier && warp->barrier != barrier) report(DEADLOCK, warp, warp->barrier, 0, 0);
        barrier = warp->barrier;
        arrived++;
    }
    if (!arrived || arrived < block->running) return;
    if (arrived < launch->warps) report(DEADLOCK, block->warps, barrier, 0, 0);
    block->epoch++;
    for (int k = 0; k < launch->warps; k++) block->warps[k].barrier = NULL;
}

/* Give each of a block's warps a turn. */
static void advance_block(const Launch *launch, Block *block, unsigned *seed) {
    u32 count = launch->warps;
    u32 shift = rand_r(seed);
    u32 stride = 2u * rand_r(seed) + 1;  /* odd, and the count is a power of two, so every warp is met */
    for (u32 k = 0; k < count; k++) {
        u32 index = (shift + k * stride) % count;
        if (launch->order == UPWARDS) index = k;
        if (launch->order == DOWNWARDS) index = count - 1 - k;
        Warp *warp = block->warps + index;
        if (warp->alive && !warp->barrier) run_warp(warp);
    }
    open_barrier(launch, block);
}

static void start_warp(Launch *launch, Block *block, int index) {
    Warp *warp = block->warps + index;
    Register *registers = warp->registers;
    *warp = (Warp){.launch = launch, .block = block, .registers = registers, .index = index, .alive = ~0u};
    memset(registers, 0xff, launch->register_count * sizeof(Register));  /* NaN, or -1 */
    for (int lane = 0; lane < LANES; lane++) {
        registers[TID][lane] = LANES * index + lane;
        registers[CTAID][lane] = block->index;
        registers[NCTAID][lane] = launch->blocks;
        registers[LANEID][lane] = lane;
        for (int k = 0; k < launch->constant_count; k++) registers[FIRST_CONSTANT + k][lane] = launch->constants[k];
    }
}

static void start_block(Launch *launch, Block *block, int index) {
    block->index = index;
    block->running = launch->warps;
    block->epoch = 0;
    memset(block->shared.data, 0xff, block->shared.bytes);
    memset(block->shared.shadows, 0, block->shared.bytes / block->shared.element_bytes * sizeof(Shadow));
    for (int k = 0; k < launch->warps; k++) start_warp(launch, block, k);
}

static void allocate_block(const Launch *launch, Block *block) {
    u64 room = launch->shared_bytes + 1;  /* malloc(0) may give NULL */
    *block = (Block){0};
    block->shared.bytes = launch->shared_bytes;
    block->shared.element_bytes = launch->shared_element_bytes;
    block->shared.data = malloc(room);
    block->shared.shadows = malloc(room * sizeof(Shadow));
    for (int k = 0; k < launch->warps; k++) {
        block->warps[k].registers = aligned_alloc(64, launch->register_count * sizeof(Register));
    }
}

static void free_block(const Launch *launch, Block *block) {
    free(block->shared.data);
    free(block->shared.shadows);
    for (int k = 0; k < launch->warps; k++) free(block->warps[k].registers);
}

void run(Launch *launch) {
    Block resident[RESIDENT_BLOCKS];
    int slots = launch->blocks < RESIDENT_BLOCKS ? launch->blocks : RESIDENT_BLOCKS;
    for (int k = 0; k < slots; k++) allocate_block(launch, resident + k);

    unsigned seed = launch->order;
    bool is_random = launch->order != UPWARDS && launch->order != DOWNWARDS;
    int started = 0;
    int finished = 0;
    for (u64 turn = 0; finished < launch->blocks; turn++) {
        Block *block = resident + (is_random ? (u64)rand_r(&seed) : turn) % slots;
        if (!block->running) {
            if (started == launch->blocks) continue;
            start_block(launch, block, launch->order % 2 ? launch->blocks - 1 - started : started);
            started++;
        }
        advance_block(launch, block, &seed);
        if (!block->running) finished++;
    }
    for (int k = 0; k < slots; k++) free_block(launch, resident + k);
}

/* libnvidia-ml.so.1: describes the board. Without a board it answers as on a machine with no driver. */
#include <signal.h>
#include <stdio.h>

#include "board.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, TIMEOUT = 10 };
enum { XID_EVENT = 8, SAMPLE_MILLISECONDS = 500 };
enum load { IDLE, SPINNING, MOVING_MEMORY };

typedef const unsigned *handle; /* points to the GPU's index */
struct pci { char short_bus[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; };
struct process { unsigned pid; uint64_t memory; unsigned gpu_instance, compute_instance; };
struct event { handle gpu; uint64_t type, data; };

static const unsigned indices[MAX_RANKS] = {0, 1, 2, 3, 4, 5, 6, 7};
static struct board *board;
static int64_t xids_read; /* each reader gets every event */

static int runs_on(struct stream *stream, handle gpu) {
    return stream->gpu == *gpu && stream->pid && kill(stream->pid, 0) == 0;
}

/* A wait in a collective is a kernel too, so it reads the same as an endless one. */
static enum load load_of(handle gpu) {
    enum load load = IDLE;
    int64_t since = milliseconds() - SAMPLE_MILLISECONDS;
    for (struct stream *each = board->streams; each < board->streams + board->ranks; each++) {
        if (!runs_on(each, gpu)) continue;
        if (each->moved_memory_at > since) return MOVING_MEMORY;
        if (each->completed < each->launched || each->worked_at > since) load = SPINNING;
    }
    return load;
}

int nvmlInitWithFlags(unsigned flags) { return board || (board = open_board()) ? SUCCESS : DRIVER_NOT_LOADED; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = board->gpus, SUCCESS; }
int nvmlDeviceGetIndex(handle gpu, unsigned *index) { return *index = *gpu, SUCCESS; }
int nvmlDeviceGetMinorNumber(handle gpu, unsigned *minor) { return *minor = *gpu, SUCCESS; }
int nvmlDeviceGetName(handle gpu, char *name, unsigned size) { return snprintf(name, size, "Simulated"), SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *gpu) {
    if (index >= board->gpus) return INVALID_ARGUMENT;
    *gpu = &indices[index];
    return SUCCESS;
}

int nvmlDeviceGetUUID(handle gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-00000000-0000-0000-0000-%012u", *gpu);
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(handle gpu, struct pci *pci) {
    *pci = (struct pci){.bus = 0xE0 + *gpu};
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", pci->bus);
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(handle gpu, unsigned percent[2]) {
    enum load load = load_of(gpu);
    percent[0] = load == IDLE ? 0 : 100;
    percent[1] = load == MOVING_MEMORY ? 45 : 0;
    return SUCCESS;
}

int nvmlDeviceGetPowerUsage(handle gpu, unsigned *milliwatts) {
    static const unsigned watts[] = {[IDLE] = 70, [SPINNING] = 90, [MOVING_MEMORY] = 400};
    *milliwatts = 1000 * watts[load_of(gpu)];
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(handle gpu, unsigned *count, struct process *processes) {
    unsigned room = *count;
    *count = 0;
    for (struct stream *each = board->streams; each < board->streams + board->ranks; each++)
        if (runs_on(each, gpu) && ++*count <= room) processes[*count - 1] = (struct process){each->pid, 1 << 30, -1, -1};
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlEventSetCreate(void **events) { return xids_read = board->xid_count, *events = &xids_read, SUCCESS; }
int nvmlDeviceRegisterEvents(handle gpu, uint64_t types, void *events) { return SUCCESS; }

int nvmlEventSetWait_v2(void *events, struct event *event, unsigned patience) {
    for (int64_t until = milliseconds() + patience; xids_read == board->xid_count; usleep(20000))
        if (milliseconds() >= until) return TIMEOUT;
    int64_t slot = xids_read++ % MAX_XIDS;
    *event = (struct event){&indices[board->xids[slot].gpu], XID_EVENT, board->xids[slot].code};
    return SUCCESS;
}

/* A stand-in for libnvidia-ml.so, written from NVML's public interface. Its answers are those of
 * driver 580 for an H100, apart from the card's name and size, its NVLink and its faults.
 *
 * Its GPUs are the PCI devices bound to "nvidia". In FAULTS, a file ADDRESS.lost makes one fall off
 * the bus, and ADDRESS.xid holds an Xid that is delivered once. ADDRESS.nvlink holds the
 * address of the GPU at the far end of its only NVLink. ADDRESS.mig switches MIG mode on. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FAULTS "/run/lab-gpu"
#define MOST 16
#define XID_EVENT 0x8ULL
#define SUPPORTED_EVENTS 0xff9fULL

enum {
    SUCCESS = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    TIMEOUT = 10,
    FUNCTION_NOT_FOUND = 13,
    GPU_IS_LOST = 15,
    LIB_RM_VERSION_MISMATCH = 18,
};

struct gpu { char address[16], uuid[48]; unsigned domain, bus, slot; };
struct event_set { int watched[MOST]; };
struct pci_info { char legacy_id[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
struct event { struct gpu *device; unsigned long long type, data; unsigned instance, compute; };

static struct gpu gpus[MOST];
static unsigned count;
static int users;

static const char *fault(const struct gpu *gpu, const char *kind) {
    static char path[64];
    snprintf(path, sizeof path, FAULTS "/%s.%s", gpu->address, kind);
    return path;
}

static int state(const struct gpu *gpu) {
    if (!users) return UNINITIALIZED;
    if (gpu < gpus || gpu >= gpus + count) return INVALID_ARGUMENT;
    return access(fault(gpu, "lost"), F_OK) == 0 ? GPU_IS_LOST : SUCCESS;
}

#define REQUIRE(gpu) do { int result = state(gpu); if (result) return result; } while (0)

static int copy(char *to, unsigned room, const char *text) {
    if (strlen(text) >= room) return INSUFFICIENT_SIZE;
    strcpy(to, text);
    return SUCCESS;
}

int nvmlInit_v2(void) {
    char loaded[32] = "";
    FILE *file = fopen("/sys/module/nvidia/version", "r");
    if (!file) return DRIVER_NOT_LOADED;
    int read = fscanf(file, "%31s", loaded);
    fclose(file);
    if (read != 1 || strcmp(loaded, VERSION)) return LIB_RM_VERSION_MISMATCH;

    glob_t bound = {0};
    glob("/sys/module/nvidia/drivers/pci:nvidia/*", 0, NULL, &bound);
    for (count = 0; count < bound.gl_pathc && count < MOST; count++) {
        struct gpu *gpu = &gpus[count];
        copy(gpu->address, sizeof gpu->address, strrchr(bound.gl_pathv[count], '/') + 1);
        sscanf(gpu->address, "%x:%x:%x", &gpu->domain, &gpu->bus, &gpu->slot);
        sprintf(gpu->uuid, "GPU-00000000-0000-0000-0000-0000000000%02x", gpu->bus & 0xff);
    }
    globfree(&bound);
    users++;
    return SUCCESS;
}

int nvmlShutdown(void) { return users ? (users--, SUCCESS) : UNINITIALIZED; }

int nvmlSystemGetDriverVersion(char *text, unsigned room) {
    return users ? copy(text, room, VERSION) : UNINITIALIZED;
}

int nvmlDeviceGetCount_v2(unsigned *number) {
    if (!users) return UNINITIALIZED;
    *number = count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **gpu) {
    return index < count ? state(*gpu = &gpus[index]) : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, struct gpu **gpu) {
    for (unsigned index = 0; index < count; index++)
        if (!strcmp(gpus[index].uuid, uuid)) return state(*gpu = &gpus[index]);
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(struct gpu *gpu, char *text, unsigned room) {
    REQUIRE(gpu);
    return copy(text, room, gpu->uuid);
}

int nvmlDeviceGetName(struct gpu *gpu, char *text, unsigned room) {
    REQUIRE(gpu);
    return copy(text, room, "NVIDIA L4");
}

int nvmlDeviceGetPciInfo_v3(struct gpu *gpu, struct pci_info *info) {
    REQUIRE(gpu);
    *info = (struct pci_info){"", gpu->domain, gpu->bus, gpu->slot, 0x27b810de, 0x16c110de, ""};
    sprintf(info->bus_id, "%08X:%02X:%02X.0", gpu->domain, gpu->bus, gpu->slot);
    return copy(info->legacy_id, sizeof info->legacy_id, info->bus_id + 4);
}

#ifndef WITHOUT_MEMORY_INFO
int nvmlDeviceGetMemoryInfo_v2(struct gpu *gpu, struct memory *memory) {
    REQUIRE(gpu);
    if (memory->version != (sizeof *memory | 2 << 24)) return FUNCTION_NOT_FOUND;
    memory->total = 23034ULL << 20;
    memory->reserved = 480ULL << 20;
    memory->free = memory->total - memory->reserved;
    memory->used = 0;
    return SUCCESS;
}
#endif

int nvmlDeviceGetMigMode(struct gpu *gpu, unsigned *current, unsigned *pending) {
    REQUIRE(gpu);
    *current = *pending = access(fault(gpu, "mig"), F_OK) == 0;
    return SUCCESS;
}

int nvmlDeviceGetNvLinkState(struct gpu *gpu, unsigned link, unsigned *is_active) {
    REQUIRE(gpu);
    if (access(fault(gpu, "nvlink"), F_OK)) return NOT_SUPPORTED;
    *is_active = link == 0;
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(struct gpu *gpu, unsigned link, struct pci_info *info) {
    REQUIRE(gpu);
    char peer[16] = "";
    FILE *file = link == 0 ? fopen(fault(gpu, "nvlink"), "r") : NULL;
    if (!file) return NOT_SUPPORTED;
    int read = fscanf(file, "%15s", peer);
    fclose(file);
    for (unsigned index = 0; read == 1 && index < count; index++)
        if (!strcmp(gpus[index].address, peer)) return nvmlDeviceGetPciInfo_v3(&gpus[index], info);
    return NOT_SUPPORTED;
}

int nvmlEventSetCreate(struct event_set **set) {
    if (!users) return UNINITIALIZED;
    *set = calloc(1, sizeof **set);
    return SUCCESS;
}

int nvmlEventSetFree(struct event_set *set) {
    free(set);
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(struct gpu *gpu, unsigned long long types, struct event_set *set) {
    REQUIRE(gpu);
    if (types & ~SUPPORTED_EVENTS) return NOT_SUPPORTED;
    set->watched[gpu - gpus] = (types & XID_EVENT) != 0;
    return SUCCESS;
}

int nvmlEventSetWait_v2(struct event_set *set, struct event *event, unsigned milliseconds) {
    for (unsigned waited = 0;; waited += 10, usleep(10000)) {
        for (unsigned index = 0; index < count; index++) {
            if (!set->watched[index]) continue;
            REQUIRE(&gpus[index]);
            FILE *file = fopen(fault(&gpus[index], "xid"), "r");
            if (!file) continue;
            *event = (struct event){&gpus[index], XID_EVENT, 0, ~0U, ~0U};
            int read = fscanf(file, "%llu", &event->data);
            fclose(file);
            unlink(fault(&gpus[index], "xid"));
            if (read == 1) return SUCCESS;
        }
        if (waited >= milliseconds) return TIMEOUT;
    }
}

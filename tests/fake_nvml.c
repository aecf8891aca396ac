// A simulated NVML. It is compiled against NVIDIA's header, so its calls and structures are
// NVIDIA's.
//
// The folder in FAKE_NVML has a file `cards`, with a line for each card and MIG instance:
//   UUID BUS BYTES PARENT NAME      PARENT is the line of an instance's card, or else -1
// and for each a folder named by its UUID. There a file named by a process's id holds its bytes.
#include <dirent.h>
#include <errno.h>
#include <nvml.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST = 16, PATH_BYTES = 4096 };
struct nvmlDevice_st {
    char uuid[64], name[64];
    unsigned bus;
    int parent;
    unsigned long long memory;
};
static struct nvmlDevice_st cards[MOST];
static int count;

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%s/cards", getenv("FAKE_NVML") ?: "");
    FILE *file = flags ? NULL : fopen(path, "r");
    if (!file) return NVML_ERROR_DRIVER_NOT_LOADED;
    struct nvmlDevice_st *card = cards;
    while (card < cards + MOST && fscanf(file, "%63s %u %llu %d %63[^\n]", card->uuid, &card->bus,
                                         &card->memory, &card->parent, card->name) == 5)
        card++;
    count = card - cards;
    fclose(file);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

static nvmlReturn_t text(const char *own, char *to, unsigned room) {
    return snprintf(to, room, "%s", own) < (int)room ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

static nvmlReturn_t nth(int parent, unsigned index, nvmlDevice_t *device) {
    for (*device = cards; *device < cards + count; ++*device)
        if ((*device)->parent == parent && !index--) return NVML_SUCCESS;
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *to, unsigned room) { return text("0.1", to, room); }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *found) {
    nvmlDevice_t unused;
    for (*found = 0; !nth(-1, *found, &unused);) ++*found;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    return nth(-1, index, device);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
    for (*device = cards; *device < cards + count; ++*device)
        if (!strcmp((*device)->uuid, uuid)) return NVML_SUCCESS;
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *to, unsigned room) {
    return text(device->uuid, to, room);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *to, unsigned room) {
    return text(device->name, to, room);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    *pci = (nvmlPciInfo_t){.bus = device->bus};
    snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, 0, device->bus, 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    *memory = (nvmlMemory_t){.total = device->memory, .free = device->memory};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    nvmlDevice_t unused;
    *current = *pending = NVML_DEVICE_MIG_ENABLE;
    return nth(device - cards, 0, &unused) ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *most) {
    *most = 7;
    return device ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index,
                                                 nvmlDevice_t *instance) {
    return nth(device - cards, index, instance);
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *room,
                                                     nvmlProcessInfo_t *infos) {
    char path[PATH_BYTES];
    int length = snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML"), device->uuid);
    DIR *folder = opendir(path);
    unsigned found = 0;
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        nvmlProcessInfo_t info = {.pid = atoi(entry->d_name)};
        if (!info.pid || (kill(info.pid, 0) && errno == ESRCH)) continue;
        snprintf(path + length, sizeof path - length, "/%u", info.pid);
        FILE *file = fopen(path, "r");
        if (!file) continue;
        if (fscanf(file, "%llu", &info.usedGpuMemory) != 1)
            info.usedGpuMemory = NVML_VALUE_NOT_AVAILABLE;
        fclose(file);
        if (found < *room) infos[found] = info;
        found++;
    }
    if (folder) closedir(folder);
    nvmlReturn_t status = found > *room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
    *room = found;
    return status;
}

nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t device,
                                                 unsigned long long *millijoules) {
    static unsigned long long total;
    *millijoules = total += 123000;
    return device ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

/* A stand-in for libnvidia-ml.so.1, checked against NVIDIA's header. nvml.py builds it and writes its state.
 *
 * The state is `key value` lines. A key that is absent is not supported, and the value `!N` fails with error N.
 * With -DOLD, it lacks the functions that drivers gained after R470.
 */
#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <fcntl.h>
#include <nvml.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

struct nvmlDevice_st { int gpu; char prefix[24]; };
struct nvmlEventSet_st { FILE *xids; int lock; unsigned long long gpus; };
struct nvmlGpmSample_st { nvmlDevice_t device; struct timespec taken; };
typedef struct { char key[48], value[96]; } entry;
typedef unsigned long long u64;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct nvmlDevice_st devices[64][8]; /* a GPU, then its MIG slices */
static entry *entries;
static size_t size;
static char loaded[64], library[96];
static int users, held, samples, sets;

static const char *path(const char *name) {
    static __thread char text[4096];
    snprintf(text, sizeof text, "%s/%s", getenv("FAKE_NVML"), name);
    return text;
}

static int by_key(const void *a, const void *b) { return strcmp(a, b); }

static void refresh(void) {
    char name[64] = "";
    pthread_mutex_lock(&mutex);
    FILE *file = readlink(path("state"), name, 63) > 0 && strcmp(name, loaded) ? fopen(path(name), "re") : NULL;
    if (file) {
        entry next;
        for (size = 0; fscanf(file, "%47s %95[^\n]", next.key, next.value) == 2; entries[size++] = next)
            entries = realloc(entries, (size + 1) * sizeof next);
        qsort(entries, size, sizeof next, by_key);
        strcpy(loaded, name);
        fclose(file);
    }
    pthread_mutex_unlock(&mutex);
}

static __thread char value[96];

/* Leaves the key's value in `value`. */
static nvmlReturn_t find(nvmlDevice_t device, const char *format, ...) {
    char key[48];
    va_list arguments;
    va_start(arguments, format);
    int start = sprintf(key, "%s", device ? device->prefix : "");
    vsnprintf(key + start, sizeof key - start, format, arguments);
    va_end(arguments);
    pthread_mutex_lock(&mutex);
    entry *found = bsearch(key, entries, size, sizeof *entries, by_key);
    strcpy(value, found ? found->value : "!3");
    pthread_mutex_unlock(&mutex);
    return value[0] == '!' ? atoi(value + 1) : NVML_SUCCESS;
}

static u64 number(void) { return strtoull(value, NULL, 10); }
static u64 option(nvmlDevice_t device, const char *key) { return find(device, key) ? 0 : number(); }

static void note(const char *name, const char *text) {
    FILE *file = fopen(path(name), "ae");
    if (file) fprintf(file, "%s\n", text), fclose(file);
}

static int hold(const char *name) {
    int file = open(path(name), O_RDONLY | O_CLOEXEC);
    flock(file, LOCK_SH);
    return file;
}

static nvmlReturn_t faults(nvmlDevice_t device) {
    if (option(device, "crash")) raise(SIGKILL);
    for (int forever = option(device, "hang") == 2; forever || option(device, "hang"); refresh()) usleep(20000);
    return option(device, "error");
}

static nvmlReturn_t enter(const char *function, nvmlDevice_t device) {
    refresh();
    if (!users) return note("violations", function), NVML_ERROR_UNINITIALIZED;
    nvmlReturn_t error = faults(NULL);
    return error || !device ? error : faults(&devices[device->gpu][0]);
}

#define TRY(call) do { nvmlReturn_t error = (call); if (error) return error; } while (0)
#define GET(out, ...) do { TRY(find(device, __VA_ARGS__)); out = number(); } while (0)
#define API(name, body, ...) nvmlReturn_t nvml##name(__VA_ARGS__) { TRY(enter(#name, NULL)); body; return 0; }
#define DEVICE(name, body, ...) \
    nvmlReturn_t nvml##name(nvmlDevice_t device, __VA_ARGS__) { TRY(enter(#name, device)); body; return 0; }
#define NUMBER(name, type, key) DEVICE(Device##name, GET(*out, key), type *out)
#define TEXT(name, key) \
    DEVICE(Device##name, TRY(find(device, key)); snprintf(out, length, "%s", value), char *out, unsigned length)

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    refresh();
    char pid[16];
    sprintf(pid, "%d", getpid());
    note("inits", pid);
    TRY(faults(NULL));
    usleep(option(NULL, "init_ms") * 1000);
    find(NULL, "driver"); /* A process keeps the library that it first loaded. */
    if (!library[0]) strcpy(library, value);
    if (strcmp(library, value)) return NVML_ERROR_LIB_RM_VERSION_MISMATCH;
    pthread_mutex_lock(&mutex);
    if (!users++) held = hold("held");
    pthread_mutex_unlock(&mutex);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown(void) {
    if (!users) return note("violations", "Shutdown"), NVML_ERROR_UNINITIALIZED;
    pthread_mutex_lock(&mutex);
    if (!--users) close(held);
    if (!users && (samples || sets)) note("violations", "a sample or an event set was not freed");
    pthread_mutex_unlock(&mutex);
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t result) { return "Unknown Error"; }

static nvmlDevice_t handle(int gpu, int slice) {
    nvmlDevice_t device = &devices[gpu][slice];
    pthread_mutex_lock(&mutex);
    device->gpu = gpu;
    if (!device->prefix[0]) sprintf(device->prefix, slice ? "%d.mig%d." : "%d.", gpu, slice - 1);
    pthread_mutex_unlock(&mutex);
    return device;
}

API(SystemGetDriverVersion, TRY(find(NULL, "driver")); snprintf(out, length, "%s", value), char *out, unsigned length)
API(SystemGetCudaDriverVersion, *out = option(NULL, "cuda"), int *out)
API(DeviceGetCount_v2, *out = option(NULL, "count"), unsigned *out)
API(DeviceGetHandleByIndex_v2,
    if (index >= option(NULL, "count")) return NVML_ERROR_INVALID_ARGUMENT;
    TRY(faults(*out = handle(index, 0))), unsigned index, nvmlDevice_t *out)

TEXT(GetUUID, "uuid")
TEXT(GetName, "model")
TEXT(GetSerial, "serial")
TEXT(GetVbiosVersion, "vbios")
NUMBER(GetMinorNumber, unsigned, "minor")
NUMBER(GetPowerUsage, unsigned, "power_mw")
NUMBER(GetEnforcedPowerLimit, unsigned, "power_limit_mw")
NUMBER(GetCurrPcieLinkWidth, unsigned, "pcie_width")
NUMBER(GetMaxPcieLinkWidth, unsigned, "pcie_width_max")
NUMBER(GetPcieReplayCounter, unsigned, "pcie_replays")
NUMBER(GetCurrentClocksThrottleReasons, u64, "clock_reasons")
NUMBER(GetRetiredPagesPendingStatus, nvmlEnableState_t, "retired_pending")
NUMBER(GetGpuInstanceId, unsigned, "instance")
DEVICE(DeviceGetPciInfo_v3, GET(out->bus, "bus"); out->domain = out->device = 0, nvmlPciInfo_t *out)
DEVICE(DeviceGetTemperature, GET(*out, "temperature"), nvmlTemperatureSensors_t sensor, unsigned *out)
DEVICE(DeviceGetTemperatureThreshold,
    GET(*out, type == NVML_TEMPERATURE_THRESHOLD_SLOWDOWN ? "slowdown_temperature"
        : type == NVML_TEMPERATURE_THRESHOLD_MEM_MAX ? "memory_max_temperature" : "?"),
    nvmlTemperatureThresholds_t type, unsigned *out)
DEVICE(DeviceGetClockInfo, GET(*out, type == NVML_CLOCK_SM ? "sm_clock" : "?"), nvmlClockType_t type, unsigned *out)
DEVICE(DeviceGetMaxClockInfo, GET(*out, type == NVML_CLOCK_SM ? "sm_clock_max" : "?"),
    nvmlClockType_t type, unsigned *out)
DEVICE(DeviceGetUtilizationRates, GET(out->gpu, "util_percent"), nvmlUtilization_t *out)
DEVICE(DeviceGetMemoryInfo, GET(out->used, "memory_used"); GET(out->total, "memory_total"), nvmlMemory_t *out)
DEVICE(DeviceGetTotalEccErrors,
    if (counter != NVML_VOLATILE_ECC) return NVML_ERROR_NOT_SUPPORTED;
    GET(*out, type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? "ecc_correctable" : "ecc_uncorrectable"),
    nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter, u64 *out)
DEVICE(DeviceGetRemappedRows,
    GET(*corrected, "rows_correctable"); GET(*uncorrected, "rows_uncorrectable");
    GET(*pending, "remap_pending"); GET(*failed, "remap_failed"),
    unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed)
DEVICE(DeviceGetNvLinkState, GET(*out, "link%u", link), unsigned link, nvmlEnableState_t *out)
DEVICE(DeviceGetNvLinkRemotePciInfo_v2,
    GET(out->bus, "peers.link%u", link); out->domain = out->device = out->bus == 0xff ? 0xff : 0,
    unsigned link, nvmlPciInfo_t *out)
DEVICE(DeviceGetMigMode, GET(*current = *pending, "mig_mode"), unsigned *current, unsigned *pending)
DEVICE(DeviceGetMaxMigDeviceCount, *out = 7, unsigned *out)
DEVICE(DeviceGetMigDeviceHandleByIndex,
    if (index > 6 || find(*out = handle(device->gpu, index + 1), "instance")) return NVML_ERROR_NOT_FOUND,
    unsigned index, nvmlDevice_t *out)

#define PROCESSES(version, type) DEVICE(DeviceGetComputeRunningProcesses_##version, \
    unsigned room = *count; \
    GET(*count, "processes"); \
    if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE; \
    for (unsigned i = 0; i < *count; i++) { GET(out[i].pid, "pid%u", i); GET(out[i].usedGpuMemory, "used%u", i); }, \
    unsigned *count, type *out)
PROCESSES(v2, nvmlProcessInfo_v2_t)

static nvmlReturn_t field(nvmlDevice_t device, nvmlFieldValue_t *out) {
#define FIELD(id, ...) case NVML_FI_DEV_##id: GET(out->value.ullVal, __VA_ARGS__); return NVML_SUCCESS;
    out->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
    unsigned id = out->fieldId, major = 0, minor = 0;
    /* The headers of CUDA 12.9 and 13.0.0 have five fields at 251 that later ones have at 269, after power smoothing. */
    sscanf(library, "%u.%u", &major, &minor);
    if ((major == 575 || (major == 580 && minor < 82)) && id >= 251 && id <= 273) id = id < 256 ? id + 18 : id - 5;
    if (id >= NVML_FI_PWR_SMOOTHING_ENABLED && id <= NVML_FI_PWR_SMOOTHING_ADMIN_OVERRIDE_RAMP_DOWN_HYST_VAL) {
        GET(out->value.ullVal, "power_smoothing");
        return NVML_SUCCESS;
    }
    switch (id) {
        FIELD(RETIRED_SBE, "retired_single")
        FIELD(RETIRED_DBE, "retired_double")
        FIELD(MEMORY_TEMP, "memory_temperature")
        FIELD(PERF_POLICY_POWER, "power_cap_ns")
        FIELD(PERF_POLICY_THERMAL, "software_thermal_ns")
        FIELD(NVLINK_LINK_COUNT, "links")
        FIELD(NVLINK_THROUGHPUT_DATA_TX, out->scopeId == ~0u ? "nvlink_sent_kib" : "?")
        FIELD(NVLINK_THROUGHPUT_DATA_RX, out->scopeId == ~0u ? "nvlink_received_kib" : "?")
        FIELD(NVLINK_REPLAY_ERROR_COUNT_TOTAL, "nvlink_replays_total")
        FIELD(NVLINK_RECOVERY_ERROR_COUNT_TOTAL, "nvlink_recoveries_total")
#ifndef OLD
        case NVML_FI_DEV_TEMPERATURE_SLOWDOWN_TLIMIT:
            out->valueType = NVML_VALUE_TYPE_SIGNED_INT;
            GET(out->value.siVal, "slowdown_margin");
            return NVML_SUCCESS;
        FIELD(RETIRED_PENDING, "retired_pending")
        FIELD(REMAPPED_COR, "rows_correctable")
        FIELD(REMAPPED_UNC, "rows_uncorrectable")
        FIELD(REMAPPED_PENDING, "remap_pending")
        FIELD(REMAPPED_FAILURE, "remap_failed")
        FIELD(CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN, "software_thermal_ns")
        FIELD(CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN, "hardware_thermal_ns")
        FIELD(CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN, "power_brake_ns")
        FIELD(GET_GPU_RECOVERY_ACTION, "recovery_action")
        FIELD(NVLINK_GET_STATE, "link%u", out->scopeId)
        FIELD(NVLINK_ERROR_DL_REPLAY, "replays_per_link")
        FIELD(NVLINK_ERROR_DL_RECOVERY, "recoveries_per_link")
        FIELD(NVLINK_COUNT_LINK_RECOVERY_EVENTS, "recovery_events_per_link")
        FIELD(NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS, "failed_recoveries_per_link")
        FIELD(NVLINK_ERROR_DL_CRC, "crc_errors_per_link")
        FIELD(NVLINK_COUNT_EFFECTIVE_ERRORS, "effective_errors_per_link")
#endif
    }
    return NVML_ERROR_NOT_SUPPORTED;
}
DEVICE(DeviceGetFieldValues, for (int i = 0; i < count; i++) out[i].nvmlReturn = field(device, out + i),
    int count, nvmlFieldValue_t *out)

API(EventSetCreate,
    *out = calloc(1, sizeof **out); (*out)->xids = fopen(path("xids"), "re"); fseek((*out)->xids, 0, SEEK_END); sets++,
    nvmlEventSet_t *out)
DEVICE(DeviceRegisterEvents, if (types & nvmlEventTypeXidCriticalError) set->gpus |= 1ull << device->gpu,
    u64 types, nvmlEventSet_t set)

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
    if (!users) note("violations", "EventSetFree");
    if (set->lock) close(set->lock);
    fclose(set->xids), free(set), sets--;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *out, unsigned milliseconds) {
    TRY(enter("EventSetWait", NULL));
    if (!set->lock) set->lock = hold("watching");
    for (unsigned gpu, waited = 0; waited < milliseconds; waited += 25, usleep(25000)) {
        clearerr(set->xids);
        while (fscanf(set->xids, "%u %llu", &gpu, &out->eventData) == 2) {
            out->device = handle(gpu, 0), out->eventType = nvmlEventTypeXidCriticalError;
            if (set->gpus >> gpu & 1) return NVML_SUCCESS;
        }
    }
    return NVML_ERROR_TIMEOUT;
}

#ifndef OLD
#define VERSION(wanted) if (out->version != wanted) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH
PROCESSES(v3, nvmlProcessInfo_t)
DEVICE(DeviceGetNvLinkRemoteDeviceType,
    TRY(find(device, "peers.link%u", link)); *out = number() == 0xff ? NVML_NVLINK_DEVICE_TYPE_SWITCH : 0,
    unsigned link, nvmlIntNvLinkDeviceType_t *out)
NUMBER(GetCurrentClocksEventReasons, u64, "clock_reasons")
DEVICE(DeviceGetTemperatureV, VERSION(nvmlTemperature_v1); GET(out->temperature, "temperature"), nvmlTemperature_t *out)
DEVICE(DeviceGetMemoryInfo_v2, VERSION(nvmlMemory_v2); GET(out->used, "memory_used"); GET(out->total, "memory_total"),
    nvmlMemory_v2_t *out)
DEVICE(DeviceGetSramEccErrorStatus,
    VERSION(nvmlEccSramErrorStatus_v1); GET(out->bThresholdExceeded, "sram_threshold_exceeded"),
    nvmlEccSramErrorStatus_t *out)
NUMBER(GetNumaNodeId, unsigned, "numa_node")
DEVICE(DeviceGetMarginTemperature, VERSION(nvmlMarginTemperature_v1); GET(out->marginTemperature, "temperature_margin"),
    nvmlMarginTemperature_t *out)
DEVICE(DeviceGetRepairStatus,
    VERSION(nvmlRepairStatus_v1);
    GET(out->bChannelRepairPending, "channel_repair_pending"); GET(out->bTpcRepairPending, "tpc_repair_pending"),
    nvmlRepairStatus_t *out)
DEVICE(DeviceGetUnrepairableMemoryFlag_v1, GET(out->bUnrepairableMemory, "unrepairable_memory"),
    nvmlUnrepairableMemoryStatus_v1_t *out)
DEVICE(DeviceGetGpuFabricInfoV,
    if (out->version != nvmlGpuFabricInfo_v2) {
        VERSION(nvmlGpuFabricInfo_v3);
        GET(out->healthSummary, "fabric_summary");
    }
    GET(out->state, "fabric_state"); GET(out->status, "fabric_status"); GET(out->healthMask, "fabric_mask"),
    nvmlGpuFabricInfoV_t *out)

DEVICE(GpmQueryDeviceSupport, out->isSupportedDevice = option(device, "gpm"), nvmlGpmSupport_t *out)
API(GpmSampleAlloc, *out = calloc(1, sizeof **out); samples++, nvmlGpmSample_t *out)
DEVICE(GpmSampleGet, out->device = device; clock_gettime(CLOCK_MONOTONIC, &out->taken), nvmlGpmSample_t out)

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
    if (!users) note("violations", "GpmSampleFree");
    free(sample), samples--;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t device, unsigned instance, nvmlGpmSample_t out) {
    for (int slice = 1; slice < 8; slice++)
        if (!find(handle(device->gpu, slice), "instance") && number() == instance)
            return nvmlGpmSampleGet(handle(device->gpu, slice), out);
    return NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *out) {
    static const char *keys[NVML_GPM_METRIC_MAX] = {
        [NVML_GPM_METRIC_GRAPHICS_UTIL] = "graphics", [NVML_GPM_METRIC_SM_UTIL] = "sm",
        [NVML_GPM_METRIC_SM_OCCUPANCY] = "occupancy", [NVML_GPM_METRIC_ANY_TENSOR_UTIL] = "tensor",
        [NVML_GPM_METRIC_DRAM_BW_UTIL] = "dram"};
    TRY(enter("GpmMetricsGet", NULL));
    VERSION(NVML_GPM_METRICS_GET_VERSION);
    struct timespec from = out->sample1->taken, to = out->sample2->taken;
    if (to.tv_sec - from.tv_sec + (to.tv_nsec - from.tv_nsec) / 1e9 <= 0.1) note("violations", "GPM samples too close");
    for (unsigned i = 0; i < out->numMetrics; i++) {
        out->metrics[i].nvmlReturn = find(out->sample1->device, "%s_percent", keys[out->metrics[i].metricId] ?: "?");
        out->metrics[i].value = number();
    }
    return NVML_SUCCESS;
}
#endif

/* A stand-in for libnvidia-ml.so.1, with four A100s. Tests steer it through files in $FAKE_NVML:
 *
 *   init_error     holds the code that initialisation returns
 *   hang_init      initialisation blocks while this exists
 *   crash          the next utilisation call aborts the process
 *   error_<gpu>    holds the code that every call for that GPU returns
 *   hang_<gpu>     that GPU's power call never returns
 *   xid_<gpu>      holds an Xid, which is delivered once
 *   unavailable_<gpu>, action_event_<gpu>  hold the data of a newer type of event (-1 for none), from Hopper on
 *   events_error_<gpu>, wait_error_<gpu>   hold the code that registering for events, or waiting for them, returns
 *   fan_error_<gpu>, replays_error_<gpu>, sram_error_<gpu>, link_error_<gpu>, field_error_<gpu>  the same for one call
 *   retired_<gpu>  holds the pages retired for double-bit errors; it then has 2 more, and a retirement pending
 *   sram_<gpu>, uncorrected_<gpu>  hold the SRAM threshold flag and the volatile count
 *   swapped_<gpu>, ecc_off_<gpu>   that GPU is another one, or has ECC off
 *   reset_<gpu>    its energy counter has started again
 *   width_<gpu>    holds its PCIe lanes
 *   idle           no GPU is busy
 *   gpus           holds their number, up to 8
 *   generation     holds 1 for Hopper or 2 for Blackwell, which add GPM, a fabric and other NVLink fields
 *   vgpu           they are vGPU guests, with no sensors
 *   no_ecc         their memory has no ECC, as on most GeForce cards
 *   mig_<gpu>      that GPU is split into instances 3 and 5
 *   pid_<gpu>      holds the id of a process on it
 *   link_down_<gpu>, recovery_<gpu> and fabric_<gpu> hold a link's number, an action and a state
 *
 * It writes the file `shut_down`, and counts the calls that block in `blocking_calls` and the rare ones in
 * `rare_calls`. It aborts if two threads use one event set.
 * Like an older driver, it lacks some symbols. No GPU has a fan, and GPU 1 has no memory sensor.
 */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10 };
enum { AMPERE, HOPPER, BLACKWELL, GPUS = 8 };
typedef unsigned long long u64;
typedef struct { int index, instance; u64 reads; } Gpu;
typedef struct { pthread_t thread; u64 types[GPUS]; } EventSet;
typedef struct { unsigned version; u64 counts[11]; unsigned exceeded; } Sram;
typedef struct { unsigned pid; u64 bytes; unsigned gi, ci; } Process;
typedef struct { unsigned version; char cluster[16]; unsigned status, clique; unsigned char state; } Fabric;
typedef struct { unsigned id, status; double value; char *names[3]; } GpmMetric;
typedef struct { unsigned version, count; u64 *first, *second; GpmMetric metrics[]; } GpmRequest;
typedef struct { unsigned id, scope; long long time, latency; unsigned type, status; u64 value; } Field;
typedef struct { Gpu *gpu; u64 type, data; unsigned gi, ci; } Event;
typedef struct { char legacy[16]; unsigned numbers[5]; char bus_id[32]; } Pci;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;

static Gpu gpus[GPUS] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}}, slices[GPUS][2];
static int generation, vgpu, samples_held;

/* The number in a control file: 0 if there is no file, -1 if it holds none. */
static int control(const char *name, int gpu, int consume) {
    char path[4096];
    int value = -1;
    snprintf(path, sizeof path, gpu < 0 ? "%s/%s" : "%s/%s_%d", getenv("FAKE_NVML"), name, gpu);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    if (fscanf(file, "%d", &value) != 1) value = -1;
    fclose(file);
    if (consume) unlink(path);
    return value;
}

static void append(const char *name, int number) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML"), name);
    FILE *file = fopen(path, "a");
    fprintf(file, "%d\n", number);
    fclose(file);
}

static u64 microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000ULL + now.tv_nsec / 1000;
}

#define HAS_MIG(gpu) control("mig", (gpu)->index, 0)
#define SWAPPED(gpu) control("swapped", (gpu)->index, 0)
#define LINKS (vgpu ? 0 : generation ? 18 : 12)
#define FAIL_IF(name, gpu) do { int code = control(name, (gpu)->index, 0); if (code) return code; } while (0)
#define CHECK(gpu) FAIL_IF("error", gpu)
#define CHECK_ECC(gpu) CHECK(gpu); if (control("no_ecc", -1, 0)) return NOT_SUPPORTED
#define GETTER(name, type, value) int nvmlDeviceGet##name(Gpu *gpu, type *out) { CHECK(gpu); *out = (value); return OK; }
#define CHOOSER(name, ...) int nvmlDeviceGet##name(Gpu *gpu, unsigned which, unsigned *out) { \
    CHECK(gpu); *out = (unsigned[]){__VA_ARGS__}[which]; return OK; }

int nvmlInitWithFlags(unsigned flags) {
    while (control("hang_init", -1, 0)) usleep(10000);
    puts("a driver that chatters on standard output");
    fflush(stdout);
    generation = control("generation", -1, 0), vgpu = control("vgpu", -1, 0);
    return control("init_error", -1, 0);
}
int nvmlShutdown(void) { append("shut_down", samples_held); return OK; }
const char *nvmlErrorString(int code) { return "fake error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "580.105.08"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = control("gpus", -1, 0) ?: 4; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **out) { CHECK(&gpus[index]); *out = &gpus[index]; return OK; }
int nvmlDeviceGetPciInfo_v3(Gpu *gpu, Pci *out) { CHECK(gpu); sprintf(out->bus_id, "00000000:%X:00.0", 0x9a + gpu->index); return OK; }

int nvmlDeviceGetUUID(Gpu *gpu, char *out, unsigned size) {
    CHECK(gpu);
    if (SWAPPED(gpu)) return snprintf(out, size, "GPU-spare-%d", gpu->index), OK;
    snprintf(out, size, gpu->instance ? "MIG-fake-%d-%d" : "GPU-fake-%d", gpu->index, gpu->instance);
    return OK;
}

int nvmlDeviceGetName(Gpu *gpu, char *out, unsigned size) {
    CHECK(gpu);
    snprintf(out, size, "NVIDIA %s%s", (char *[]){"A100-SXM4-40GB", "H100", "B200"}[generation], gpu->instance ? " MIG 3g.20gb" : "");
    return OK;
}

int nvmlDeviceGetSerial(Gpu *gpu, char *out, unsigned size) { CHECK(gpu); snprintf(out, size, "165%d00%d", !!SWAPPED(gpu), gpu->index); return OK; }
int nvmlDeviceGetVbiosVersion(Gpu *gpu, char *out, unsigned size) { CHECK(gpu); snprintf(out, size, "92.00.19.00.10"); return OK; }
int nvmlDeviceGetEccMode(Gpu *gpu, unsigned *now, unsigned *next) { CHECK(gpu); *now = *next = !control("ecc_off", gpu->index, 0); return OK; }

GETTER(VirtualizationMode, unsigned, vgpu ? 2 : 1)
GETTER(MaxMigDeviceCount, unsigned, 7)
GETTER(GpuInstanceId, unsigned, gpu->instance)
GETTER(EnforcedPowerLimit, unsigned, 400000)
GETTER(PowerManagementDefaultLimit, unsigned, 400000)
GETTER(TotalEnergyConsumption, u64, (control("reset", gpu->index, 0) ? 0 : 5000000000000ULL) + 250000 * gpu->reads)
GETTER(CurrentClocksThrottleReasons, u64, 0x4)
GETTER(CurrPcieLinkGeneration, unsigned, 4)
GETTER(CurrPcieLinkWidth, unsigned, control("width", gpu->index, 0) ?: 16)
CHOOSER(TemperatureThreshold, 92, 89, 95, 85)
CHOOSER(ClockInfo, 1395, 1395, 1215, 1275)
CHOOSER(MaxClockInfo, 1410, 1410, 1215, 1290)

int nvmlDeviceGetFanSpeed(Gpu *gpu, unsigned *out) { CHECK(gpu); FAIL_IF("fan_error", gpu); return NOT_SUPPORTED; }
int nvmlDeviceGetPcieReplayCounter(Gpu *gpu, unsigned *out) { CHECK(gpu); FAIL_IF("replays_error", gpu); *out = 3; return OK; }

int nvmlDeviceGetTemperature(Gpu *gpu, unsigned sensor, unsigned *out) {
    CHECK(gpu);
    *out = 60 + gpu->index;
    return vgpu ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned out[2]) {
    if (control("crash", -1, 1)) _exit(134);
    CHECK(gpu);
    out[0] = control("idle", -1, 0) ? 0 : 97, out[1] = 40;
    return HAS_MIG(gpu) ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetPowerUsage(Gpu *gpu, unsigned *out) {
    if (control("hang", gpu->index, 0)) for (;;) pause();
    CHECK(gpu);
    *out = 250500 + 10 * (gpu->reads++ % 50);
    return vgpu ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, Memory *out) {
    CHECK(gpu);
    if (gpu->instance) *out = (Memory){out->version, 20ULL << 30, 0, (20ULL - gpu->instance) << 30, (u64)gpu->instance << 30};
    else *out = (Memory){out->version, 41ULL << 30, 1ULL << 30, 30ULL << 30, 10ULL << 30};
    return !gpu->instance && HAS_MIG(gpu) ? NO_PERMISSION : OK;
}

int nvmlDeviceGetTotalEccErrors(Gpu *gpu, unsigned uncorrected, unsigned lifetime, u64 *out) {
    CHECK_ECC(gpu);
    *out = lifetime ? (uncorrected ? 4 : 999) : uncorrected ? control("uncorrected", gpu->index, 0) : 7;
    return OK;
}

int nvmlDeviceGetRetiredPages(Gpu *gpu, unsigned double_bit, unsigned *count, u64 *addresses) {
    CHECK(gpu);
    int retired = control("retired", gpu->index, 0);
    *count = double_bit ? retired : 2;
    return !retired ? NOT_SUPPORTED : addresses ? OK : TOO_SMALL;
}

int nvmlDeviceGetRetiredPagesPendingStatus(Gpu *gpu, unsigned *out) {
    CHECK(gpu);
    *out = 1;
    return control("retired", gpu->index, 0) ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetSramEccErrorStatus(Gpu *gpu, Sram *out) {
    CHECK_ECC(gpu);
    FAIL_IF("sram_error", gpu);
    append("rare_calls", gpu->index);
    out->exceeded = control("sram", gpu->index, 0);
    return out->version == (1 << 24 | sizeof(Sram)) ? OK : INVALID;
}

int nvmlDeviceGetRemappedRows(Gpu *gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    CHECK_ECC(gpu);
    *corrected = 2, *uncorrected = 1, *pending = 0, *failed = 0;
    return OK;
}

/* A field's value, or -1 if it is unsupported. Link 0 sleeps, and each link has one error of each kind per number. */
static long long field_value(Gpu *gpu, unsigned id, unsigned link, int down) {
    int is_down = down && link == down, is_new = generation == BLACKWELL;
    switch (id) {
    case 82: return gpu->index == 1 || vgpu ? -1 : 70;
    case 91: return LINKS;
    case 138: case 139: return link == 0xFFFFFFFF && !is_new ? (long long)microseconds() : -1;
    case 161: case 162: case 163: return generation == HOPPER && !is_down ? (long long)id - 160 : -1;
    case 165: return generation ? (is_down ? 0 : link ? 1 : 2) : -1;
    case 202: case 204: return is_new ? (long long)microseconds() : -1;
    case 208: return is_new ? 3 : -1;
    case 215: return is_new ? 2 : -1;
    case 230: return generation ? control("recovery", gpu->index, 0) : -1;
    }
    return -1;
}

int nvmlDeviceGetFieldValues(Gpu *gpu, int count, Field *fields) {
    CHECK(gpu);
    int down = count > 2 ? control("link_down", gpu->index, 0) : 0;
    for (Field *field = fields; field < fields + count; field++) {
        long long value = field_value(gpu, field->id, field->scope, down);
        field->status = value < 0 ? NOT_SUPPORTED : OK;
        if (field->id == 194) field->status = control("field_error", gpu->index, 0) ?: field->status;
        field->type = field->id == 82 ? 1 : 3;
        field->value = value < 0 ? 0 : value;
    }
    return OK;
}

int nvmlDeviceGetNvLinkState(Gpu *gpu, unsigned link, unsigned *out) {
    *out = !link || link != control("link_down", gpu->index, 0);
    return link < LINKS ? OK : INVALID;
}

int nvmlDeviceGetNvLinkErrorCounter(Gpu *gpu, unsigned link, unsigned counter, u64 *out) {
    FAIL_IF("link_error", gpu);
    *out = counter + 1;
    return generation == AMPERE ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetPcieThroughput(Gpu *gpu, unsigned receiving, unsigned *out) {
    CHECK(gpu);
    append("blocking_calls", gpu->index);
    usleep(20000);
    *out = receiving ? 2000 : 1000;
    return OK;
}

int nvmlDeviceGetGpuFabricInfoV(Gpu *gpu, Fabric *out) {
    CHECK(gpu);
    out->state = generation ? control("fabric", gpu->index, 0) ?: 3 : 0;
    return OK;
}

int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *current, unsigned *pending) {
    CHECK(gpu);
    *current = *pending = HAS_MIG(gpu);
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *gpu, unsigned slot, Gpu **out) {
    if (slot != 0 && slot != 2) return NOT_FOUND;
    *out = &slices[gpu->index][slot / 2];
    **out = (Gpu){gpu->index, 3 + slot};
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *count, Process *out) {
    CHECK(gpu);
    if (!gpu->instance && HAS_MIG(gpu)) return NO_PERMISSION;
    int pid = gpu->instance == 3 ? 0 : control("pid", gpu->index, 0);
    *count = pid > 0;
    if (!pid) return OK;
    if (!out) return TOO_SMALL;
    *out = (Process){pid, 9ULL << 30, gpu->instance ?: 0xFFFFFFFF, gpu->instance ? 0 : 0xFFFFFFFF};
    return OK;
}

int nvmlGpmQueryDeviceSupport(Gpu *gpu, unsigned out[2]) { CHECK(gpu); out[1] = generation != AMPERE; return OK; }
int nvmlGpmSampleAlloc(u64 **out) { __sync_fetch_and_add(&samples_held, 1); *out = calloc(1, sizeof(u64)); return OK; }
int nvmlGpmSampleFree(u64 *sample) { __sync_fetch_and_sub(&samples_held, 1); free(sample); return OK; }
int nvmlGpmSampleGet(Gpu *gpu, u64 *sample) { CHECK(gpu); *sample = microseconds(); return OK; }
int nvmlGpmMigSampleGet(Gpu *gpu, unsigned instance, u64 *sample) { return nvmlGpmSampleGet(gpu, sample); }

/* Each metric reads ten times its id, but Blackwell's occupancy is no number. */
int nvmlGpmMetricsGet(GpmRequest *request) {
    if (request->version != 1 || !*request->first || *request->second < *request->first + 100000) return INVALID;
    for (GpmMetric *metric = request->metrics; metric < request->metrics + request->count; metric++)
        *metric = (GpmMetric){metric->id, OK, metric->id == 3 && generation == BLACKWELL ? NAN : 10.0 * metric->id};
    return OK;
}

#define EVENT_TYPES (generation ? 0xC01FULL : 0x1FULL)
GETTER(SupportedEventTypes, u64, EVENT_TYPES)

int nvmlEventSetCreate(EventSet **out) { *out = calloc(1, sizeof(EventSet)); (*out)->thread = pthread_self(); return OK; }

int nvmlDeviceRegisterEvents(Gpu *gpu, u64 types, EventSet *set) {
    if (set->thread != pthread_self()) abort();
    CHECK(gpu);
    FAIL_IF("events_error", gpu);
    if (types & ~EVENT_TYPES) return NOT_SUPPORTED;
    set->types[gpu->index] |= types;
    return OK;
}

int nvmlEventSetWait_v2(EventSet *set, Event *out, unsigned timeout_ms) {
    static const struct { u64 type; char *name; } kinds[] = {{0x8, "xid"}, {0x4000, "unavailable"}, {0x8000, "action_event"}};
    if (set->thread != pthread_self()) abort();
    for (Gpu *gpu = gpus; gpu < gpus + GPUS; gpu++) {
        if (set->types[gpu->index]) FAIL_IF("wait_error", gpu);
        for (int kind = 0; kind < 3; kind++) {
            int data = set->types[gpu->index] & kinds[kind].type ? control(kinds[kind].name, gpu->index, 1) : 0;
            if (data) { *out = (Event){gpu, kinds[kind].type, data < 0 ? 0 : data}; return OK; }
        }
    }
    return TIMEOUT;
}

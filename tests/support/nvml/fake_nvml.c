/* A stand-in for libnvidia-ml.so.1, with four GPUs. Tests steer it through files in $FAKE_NVML:
 *
 *   init_error     holds the code that initialisation returns
 *   hang_init      initialisation blocks while this exists
 *   crash          the next utilisation call aborts the process
 *   error_<gpu>    holds the code that every call for that GPU returns
 *   hang_<gpu>     that GPU's power call never returns
 *   xid_<gpu>      holds an Xid, which is delivered once
 *
 * Like an older driver, it lacks some symbols. No GPU has a fan, and GPU 1 has no memory sensor.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, TIMEOUT = 10, GPUS = 4 };
typedef unsigned long long u64;
typedef struct { int index, registered; u64 reads; } Gpu;
typedef struct { unsigned id, scope; long long time, latency; unsigned type, status; u64 value; } Field;
typedef struct { Gpu *gpu; u64 type, data; unsigned gi, ci; } Event;
typedef struct { char legacy[16]; unsigned numbers[5]; char bus_id[32]; } Pci;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;

static Gpu gpus[GPUS] = {{0}, {1}, {2}, {3}};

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

#define CHECK(gpu) do { int code = control("error", (gpu)->index, 0); if (code) return code; } while (0)
#define GETTER(name, type, value) int nvmlDeviceGet##name(Gpu *gpu, type *out) { CHECK(gpu); *out = (value); return OK; }
#define CHOOSER(name, ...) int nvmlDeviceGet##name(Gpu *gpu, unsigned which, unsigned *out) { \
    CHECK(gpu); *out = (unsigned[]){__VA_ARGS__}[which]; return OK; }

int nvmlInitWithFlags(unsigned flags) {
    while (control("hang_init", -1, 0)) usleep(10000);
    puts("a driver that chatters on standard output");
    fflush(stdout);
    return control("init_error", -1, 0);
}
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "fake error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "580.105.08"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = GPUS; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **out) { CHECK(&gpus[index]); *out = &gpus[index]; return OK; }
int nvmlDeviceGetUUID(Gpu *gpu, char *out, unsigned size) { CHECK(gpu); snprintf(out, size, "GPU-fake-%d", gpu->index); return OK; }
int nvmlDeviceGetName(Gpu *gpu, char *out, unsigned size) { CHECK(gpu); snprintf(out, size, "NVIDIA A100-SXM4-40GB"); return OK; }
int nvmlDeviceGetPciInfo_v3(Gpu *gpu, Pci *out) { CHECK(gpu); sprintf(out->bus_id, "00000000:9%X:00.0", 10 + gpu->index); return OK; }

GETTER(EnforcedPowerLimit, unsigned, 400000)
GETTER(PowerManagementDefaultLimit, unsigned, 400000)
GETTER(TotalEnergyConsumption, u64, 5000000000000ULL + 250000 * gpu->reads)
GETTER(CurrentClocksThrottleReasons, u64, 0x4)
GETTER(CurrPcieLinkGeneration, unsigned, 4)
GETTER(CurrPcieLinkWidth, unsigned, 16)
GETTER(PcieReplayCounter, unsigned, 3)
CHOOSER(Temperature, 60 + gpu->index)
CHOOSER(TemperatureThreshold, 92, 89, 95, 85)
CHOOSER(ClockInfo, 1395, 1395, 1215, 1275)
CHOOSER(MaxClockInfo, 1410, 1410, 1215, 1290)

int nvmlDeviceGetFanSpeed(Gpu *gpu, unsigned *out) { CHECK(gpu); return NOT_SUPPORTED; }

int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned out[2]) {
    if (control("crash", -1, 1)) _exit(134);
    CHECK(gpu);
    out[0] = 97, out[1] = 40;
    return OK;
}

int nvmlDeviceGetPowerUsage(Gpu *gpu, unsigned *out) {
    if (control("hang", gpu->index, 0)) for (;;) pause();
    CHECK(gpu);
    *out = 250500 + 10 * (gpu->reads++ % 50);
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, Memory *out) {
    CHECK(gpu);
    *out = (Memory){out->version, 41ULL << 30, 1ULL << 30, 30ULL << 30, 10ULL << 30};
    return OK;
}

int nvmlDeviceGetTotalEccErrors(Gpu *gpu, unsigned uncorrected, unsigned lifetime, u64 *out) {
    CHECK(gpu);
    *out = lifetime ? 999 : uncorrected ? 0 : 7;
    return OK;
}

int nvmlDeviceGetRemappedRows(Gpu *gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    CHECK(gpu);
    *corrected = 2, *uncorrected = 1, *pending = 0, *failed = 0;
    return OK;
}

int nvmlDeviceGetFieldValues(Gpu *gpu, int count, Field *fields) {
    CHECK(gpu);
    for (Field *field = fields; field < fields + count; field++) {
        int supported = field->id == 82 && gpu->index != 1;
        field->status = supported ? OK : NOT_SUPPORTED;
        field->type = 1;
        field->value = supported ? 70 : 0;
    }
    return OK;
}

int nvmlEventSetCreate(void **out) { *out = gpus; return OK; }
int nvmlDeviceRegisterEvents(Gpu *gpu, u64 types, void *set) { CHECK(gpu); gpu->registered = types == 0x8; return OK; }

int nvmlEventSetWait_v2(void *set, Event *out, unsigned timeout_ms) {
    for (Gpu *gpu = gpus; gpu < gpus + GPUS; gpu++) {
        int xid = gpu->registered ? control("xid", gpu->index, 1) : 0;
        if (xid) { *out = (Event){gpu, 0x8, xid}; return OK; }
    }
    return TIMEOUT;
}

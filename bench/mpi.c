// Times an MPI collective on float32 as `oarlock bench` times its own, with the same flags, the
// same batches and the same checks. docs/command.md describes the method.
//
//     mpirun -n 2 ./mpi all_reduce --sizes 64,1024 --seconds 0.5 [--rewrite] [--counted]
//
// Sizes are plain numbers of bytes, and the output is always JSON. With --counted, reduce_scatter
// calls MPI_Reduce_scatter and not MPI_Reduce_scatter_block, as their algorithms differ.

#include <float.h>
#include <getopt.h>
#include <limits.h>
#include <math.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { TILE = 1021, NUMBER_MAX = 8, BATCH_US = 1000, BATCH_CALLS_MAX = 1000, SAMPLES_MIN = 3 };
static const double WARM_UP = 0.2;
static const float UNIT = 1.0f / 16384;

typedef enum { ALL_REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, UNKNOWN } Collective;
static const char *const NAMES[] = {"all_reduce", "broadcast", "all_gather", "reduce_scatter",
                                    "all_to_all"};

static Collective collective;
static int rank, ranks, rewrite, counted;

// One collective at one size. A buffer is one part, or a part for each rank.
typedef struct {
    int part_len, input_parts, output_parts; // With no output parts, the call is in place.
    float *input, *output, *tiles;
    int *counts;
    int root, round;
    long calls, calls_at_write, calls_per_write;
} Workload;

static void fail(const char *message) {
    fprintf(stderr, "rank %d: %s\n", rank, message);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static void *resize(void *memory, size_t bytes) {
    memory = realloc(memory, bytes ? bytes : 1);
    if (!memory) fail("out of memory; give smaller --sizes");
    return memory;
}

static double now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static long min(long a, long b) { return a < b ? a : b; }

static float value(int round, int of_rank, int part, int index) {
    uint64_t hash = 1, words[] = {round, of_rank, part, index, 0};
    for (int i = 0; i < 5; i++) hash = (hash ^ (hash >> 29) ^ words[i]) * 0x9e3779b97f4a7c15;
    return ((hash >> 32) % NUMBER_MAX + 1) * UNIT;
}

static float expected(int round, int root, int part, int index) {
    if (collective == BROADCAST) return value(round, root, 0, index);
    if (collective == ALL_GATHER) return value(round, part, 0, index);
    if (collective == ALL_TO_ALL) return value(round, part, rank, index);
    float sum = 0;
    for (int r = 0; r < ranks; r++)
        sum += value(round, r, collective == ALL_REDUCE ? 0 : rank, index);
    return sum;
}

static Workload workload_new(long bytes) {
    Workload w = {.input_parts = 1, .calls_per_write = LONG_MAX};
    if (collective == REDUCE_SCATTER || collective == ALL_TO_ALL) w.input_parts = ranks;
    if (collective == ALL_GATHER || collective == ALL_TO_ALL) w.output_parts = ranks;
    if (collective == REDUCE_SCATTER) w.output_parts = 1;
    long len = bytes / (long)sizeof(float) / (w.output_parts ? ranks : 1);
    if (len < 1 || len > INT_MAX) fail("a part must have from 1 to INT_MAX values; change --sizes");
    w.part_len = len;
    w.input = resize(NULL, sizeof(float) * len * w.input_parts);
    w.output = resize(NULL, sizeof(float) * len * w.output_parts);
    w.tiles = resize(NULL, sizeof(float) * TILE * w.input_parts);
    w.counts = resize(NULL, sizeof(int) * ranks);
    for (int r = 0; r < ranks; r++) w.counts[r] = len;
    if (collective == ALL_REDUCE && ranks > 1) // Each sum multiplies by the number of ranks.
        w.calls_per_write = (log2(FLT_MAX) - log2(NUMBER_MAX * UNIT) - 1) / log2(ranks);
    return w;
}

static void write_input(Workload *w) {
    for (long part = 0; part < w->input_parts; part++)
        for (long at = 0; at < w->part_len; at += TILE)
            memcpy(w->input + part * w->part_len + at, w->tiles + part * TILE,
                   sizeof(float) * min(TILE, w->part_len - at));
    w->calls_at_write = w->calls;
}

static void call(Workload *w, long count) {
    const MPI_Comm all = MPI_COMM_WORLD;
    float *in = w->input, *out = w->output;
    const int len = w->part_len;
    w->calls += count;
    while (count--) {
        if (collective == ALL_REDUCE)
            MPI_Allreduce(MPI_IN_PLACE, in, len, MPI_FLOAT, MPI_SUM, all);
        else if (collective == BROADCAST)
            MPI_Bcast(in, len, MPI_FLOAT, w->root, all);
        else if (collective == ALL_GATHER)
            MPI_Allgather(in, len, MPI_FLOAT, out, len, MPI_FLOAT, all);
        else if (collective == ALL_TO_ALL)
            MPI_Alltoall(in, len, MPI_FLOAT, out, len, MPI_FLOAT, all);
        else if (counted)
            MPI_Reduce_scatter(in, out, w->counts, MPI_FLOAT, MPI_SUM, all);
        else
            MPI_Reduce_scatter_block(in, out, len, MPI_FLOAT, MPI_SUM, all);
        w->root = w->root + 1 == ranks ? 0 : w->root + 1;
    }
}

// Makes a call on new values, and checks every element. These sums are exact in any order.
static void check(Workload *w) {
    const int root = w->root, round = ++w->round;
    for (int i = 0; i < TILE * w->input_parts; i++)
        w->tiles[i] = value(round, rank, i / TILE, i % TILE);
    write_input(w);
    call(w, 1);

    const float *result = w->output_parts ? w->output : w->input;
    for (long part = 0; part < (w->output_parts ? w->output_parts : 1); part++) {
        float tile[TILE];
        for (int i = 0; i < TILE; i++) tile[i] = expected(round, root, part, i);
        const float *got = result + part * w->part_len;
        for (long at = 0; at < w->part_len; at += TILE)
            if (memcmp(got + at, tile, sizeof(float) * min(TILE, w->part_len - at)))
                fail("the result is wrong");
    }
}

static double timed(Workload *w, long calls) {
    const double start = now_us();
    call(w, calls);
    return now_us() - start;
}

// Returns the time that this rank spent in the calls.
static double batch(Workload *w, long calls) {
    if (!rewrite && w->calls_per_write - (w->calls - w->calls_at_write) < calls) {
        write_input(w);
        call(w, 1); // Puts the caches back as a call leaves them.
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (!rewrite) return timed(w, calls);
    double total = 0;
    while (calls--) {
        write_input(w);
        total += timed(w, 1);
    }
    return total;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_us(Workload *w, double duration_us) {
    const long cycle = collective == BROADCAST ? ranks : 1;
    const double start = now_us();
    double fastest = INFINITY, elapsed = 0, *samples = NULL;
    size_t count = 0, capacity = 0;
    while (count < SAMPLES_MIN || elapsed < duration_us) {
        long calls = fmax(1, fmin(BATCH_US / fastest, BATCH_CALLS_MAX));
        calls = min((calls + cycle - 1) / cycle * cycle, w->calls_per_write - 1);
        const double mean = batch(w, calls) / calls;

        double slowest[] = {mean, now_us() - start};
        MPI_Allreduce(MPI_IN_PLACE, slowest, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        elapsed = slowest[1];
        if (count == capacity) samples = resize(samples, sizeof(double) * (capacity += 4096));
        if (isfinite(fastest) && elapsed >= duration_us * WARM_UP) samples[count++] = slowest[0];
        fastest = fmin(fastest, slowest[0]);
    }
    qsort(samples, count, sizeof(double), ascending);
    const double median = samples[count / 2];
    free(samples);
    return median;
}

static void measure(long bytes, double seconds) {
    Workload w = workload_new(bytes);
    check(&w);
    const double median = median_us(&w, seconds * 1e6);
    check(&w);
    if (rank == 0) {
        bytes = sizeof(float) * w.part_len * (w.output_parts ? ranks : 1);
        printf("{\"op\":\"%s\",\"bytes\":%ld,\"ranks\":%d,\"median_us\":%.4f,\"calls\":%ld}\n",
               NAMES[collective], bytes, ranks, median, w.calls);
        fflush(stdout);
    }
    free(w.input), free(w.output), free(w.tiles), free(w.counts);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    const struct option options[] = {
        {"sizes", required_argument, NULL, 's'}, {"seconds", required_argument, NULL, 't'},
        {"rewrite", no_argument, &rewrite, true}, {"counted", no_argument, &counted, true},
        {"json", no_argument, NULL, 0},           {NULL, 0, NULL, 0},
    };
    char *sizes = NULL;
    double seconds = 0.5;
    for (int flag; (flag = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (flag == 's') sizes = optarg;
        if (flag == 't') seconds = atof(optarg);
        if (flag == '?') fail("the flags are --sizes, --seconds, --rewrite and --counted");
    }
    const char *name = optind < argc ? argv[optind] : "";
    while (collective < UNKNOWN && strcmp(name, NAMES[collective])) collective++;
    if (collective == UNKNOWN)
        fail("name all_reduce, broadcast, all_gather, reduce_scatter or all_to_all");

    do {
        const long bytes = sizes ? strtol(sizes, &sizes, 10) : 0;
        if (!bytes || (*sizes && *sizes != ',')) fail("give --sizes in bytes, such as 64,1024");
        measure(bytes, seconds);
    } while (*sizes++);
    MPI_Finalize();
}

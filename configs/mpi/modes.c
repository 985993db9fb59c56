/* A stand-in for an N-body code. Like one, it reads a parameter file, divides its state among MPI ranks, advances in
 * steps, and restarts from its last checkpoint. Each step adds noise to Gaussian modes; the output is their log power.
 *
 *     mpicc -O2 -o modes modes.c -lm
 */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BAND_COUNT = 4, MODES_PER_RANK = 128, MAX_TEXT_LENGTH = 4096 };

static FILE *open_file(const char *path, const char *mode) {
    FILE *file = fopen(path, mode);
    if (!file) {
        perror(path);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return file;
}

/* Return the text after "KEY = " in the parameter file `path`. */
static char *read_value(const char *path, const char *key) {
    char line[MAX_TEXT_LENGTH], name[MAX_TEXT_LENGTH], value[MAX_TEXT_LENGTH] = "";
    FILE *file = open_file(path, "r");
    while (fgets(line, sizeof line, file) && (sscanf(line, "%s = %[^\n]", name, value) != 2 || strcmp(name, key)))
        value[0] = 0;
    fclose(file);
    return strdup(value);
}

int main(int argc, char **argv) {
    int rank, rank_count, step = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
    double omega_m = atof(read_value(argv[1], "omega_m")), sigma_8 = atof(read_value(argv[1], "sigma_8"));
    double step_seconds = atof(getenv("STEP_SECONDS") ? getenv("STEP_SECONDS") : "0");
    long seed = atol(read_value(argv[1], "seed"));
    int step_count = atoi(read_value(argv[1], "steps"));
    char state_path[MAX_TEXT_LENGTH], temporary_path[MAX_TEXT_LENGTH];
    snprintf(state_path, sizeof state_path, "%s/state", read_value(argv[1], "restart_directory"));
    snprintf(temporary_path, sizeof temporary_path, "%s/state.tmp", read_value(argv[1], "restart_directory"));

    int local_count = BAND_COUNT * MODES_PER_RANK, total_count = local_count * rank_count;
    double modes[BAND_COUNT * MODES_PER_RANK], *all_modes = calloc(total_count, sizeof(double));
    FILE *file = rank ? NULL : fopen(state_path, "rb");
    if (file && !(fread(&step, sizeof step, 1, file) && fread(all_modes, total_count * sizeof(double), 1, file)))
        MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Bcast(&step, 1, MPI_INT, 0, MPI_COMM_WORLD);
    MPI_Scatter(all_modes, local_count, MPI_DOUBLE, modes, local_count, MPI_DOUBLE, 0, MPI_COMM_WORLD);

    FILE *log = rank ? NULL : open_file(read_value(argv[1], "log"), "a");
    while (step++ < step_count) {
        if (log) fprintf(log, "started %.17g %ld %d %d\n", omega_m, seed, step, rank_count), fflush(log);
        /* The noise depends on the seed, the step and the rank alone, so that a restart changes no result. */
        unsigned short generator[3] = {seed, seed >> 16, 257 * step + 8191 * rank};
        for (int index = 0; index < local_count; index++) {
            double power = pow(sigma_8 / 0.8, 2) * pow(omega_m / 0.3, 0.5 * (index % BAND_COUNT));
            double radius = sqrt(-2 * log1p(-erand48(generator)));
            modes[index] += sqrt(power / step_count) * radius * cos(2 * M_PI * erand48(generator));
        }
        usleep(1e6 * step_seconds);
        MPI_Gather(modes, local_count, MPI_DOUBLE, all_modes, local_count, MPI_DOUBLE, 0, MPI_COMM_WORLD);
        if (rank) continue;
        /* A kill may come at any moment, so the new checkpoint replaces the old one only when it is complete. */
        file = open_file(temporary_path, "wb");
        fwrite(&step, sizeof step, 1, file);
        fwrite(all_modes, sizeof(double), total_count, file);
        if (fclose(file) || rename(temporary_path, state_path)) MPI_Abort(MPI_COMM_WORLD, 1);
        fprintf(log, "saved %.17g %ld %d %d\n", omega_m, seed, step, rank_count), fflush(log);
    }

    if (!rank) {
        double powers[BAND_COUNT] = {0};
        for (int index = 0; index < total_count; index++) powers[index % BAND_COUNT] += pow(all_modes[index], 2);
        file = open_file(read_value(argv[1], "output"), "w");
        for (int band = 0; band < BAND_COUNT; band++)
            fprintf(file, "%.17g\n", log10(powers[band] * BAND_COUNT / total_count));
        fclose(file);
    }
    return MPI_Finalize();
}

/* The driver's core dump on demand: a write to a pipe dumps, and then aborts unless the flags say not to. */
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static int trigger;

static const char *setting(const char *name, const char *fallback) { return getenv(name) ?: fallback; }

static void expand(const char *pattern, char path[PATH_MAX]) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, HOST_NAME_MAX);
    FILE *text = fmemopen(path, PATH_MAX, "w");
    for (; *pattern; pattern++) {
        if (*pattern != '%' || !pattern[1]) fputc(*pattern, text);
        else if (*++pattern == 'p') fprintf(text, "%d", getpid());
        else if (*pattern == 't') fprintf(text, "%ld", (long)time(NULL));
        else if (*pattern == 'h') fputs(host, text);
    }
    fclose(text);
}

static void *dump_on_demand(void *unused) {
    char request[4096], path[PATH_MAX];
    while (read(trigger, request, sizeof request) > 0) {
        expand(setting("CUDA_COREDUMP_FILE", "core_%t_%h_%p.nvcudmp"), path);
        FILE *dump = fopen(path, "w");
        if (dump) fputs("\177ELF simulated device memory", dump), fclose(dump);
        if (!strstr(setting("CUDA_COREDUMP_GENERATION_FLAGS", ""), "skip_abort")) abort();
    }
    return unused;
}

int offer_core_dumps(void) {
    char path[PATH_MAX];
    pthread_t listener;
    if (strcmp(setting("CUDA_ENABLE_USER_TRIGGERED_COREDUMP", ""), "1")) return 0;
    expand(setting("CUDA_COREDUMP_PIPE", "corepipe_%h_%p"), path);
    if (mkfifo(path, 0600) || (trigger = open(path, O_RDWR)) < 0) return -1;
    return pthread_create(&listener, NULL, dump_on_demand, NULL);
}

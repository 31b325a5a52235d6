// Preloaded, this moves a process's time of day by SKEW seconds, which no namespace can.
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int status = syscall(SYS_clock_gettime, clock, time);
    if (status == 0 && clock == CLOCK_REALTIME) {
        time->tv_sec += SKEW;
    }
    return status;
}

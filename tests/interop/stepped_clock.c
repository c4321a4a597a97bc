/* Preloaded into a Redis, adds to its wall clock the seconds that the file "step" in its folder holds. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

int gettimeofday(struct timeval *now, void *zone) {
    struct timespec real;
    char step[16] = "";
    int file = open("step", O_RDONLY);
    if (file >= 0) {
        read(file, step, sizeof step - 1);
        close(file);
    }
    clock_gettime(CLOCK_REALTIME, &real);
    now->tv_sec = real.tv_sec + atol(step);
    now->tv_usec = real.tv_nsec / 1000;
    return 0;
}

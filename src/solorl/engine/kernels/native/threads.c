/* The kernels' threads. A token takes hundreds of short jobs, and OpenMP makes each wait for every thread, which beside
 * a busy process is several times slower. Here the caller waits only for tasks that a helper has begun. */

#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#define MOST_THREADS 256
#define STACK_BYTES (4 << 20) /* tasks keep their blocks there, and some systems would give only 128 KB */
#define PATIENCE 200e-6       /* seconds before a waiting thread sleeps: longer than Python takes between two jobs */

static struct {
    atomic_bool taken, open;
    _Atomic i64 round, working, sleeping;
    pthread_mutex_t lock;
    pthread_cond_t news;
    i64 helpers, threads;
    void (*task)(const void *, i64);
    const void *job;
    struct {
        _Alignas(LINE) _Atomic i64 next;
        i64 end;
    } shares[MOST_THREADS];
} team;

static void start_afresh(void) {
    memset(&team, 0, sizeof team);
    pthread_mutex_init(&team.lock, 0);
    pthread_cond_init(&team.news, 0);
}

__attribute__((constructor)) static void prepare(void) {
    start_afresh();
    pthread_atfork(0, 0, start_afresh);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* One's own share first, and then what is left of the others'. */
static void work(i64 own) {
    for (i64 other = 0; other < team.threads; other++) {
        i64 whose = (own + other) % team.threads, number;
        while ((number = team.shares[whose].next++) < team.shares[whose].end) team.task(team.job, number);
    }
}

static void await_round_after(i64 seen) {
    for (double start = now(); team.round == seen; sched_yield()) {
        if (now() - start < PATIENCE) continue;
        pthread_mutex_lock(&team.lock);
        team.sleeping++;
        while (team.round == seen) pthread_cond_wait(&team.news, &team.lock);
        team.sleeping--;
        pthread_mutex_unlock(&team.lock);
        return;
    }
}

static void *help(void *own) {
    for (i64 seen = 0;;) {
        await_round_after(seen);
        seen = team.round;
        /* Counted in before looking, so that the job cannot end and be replaced meanwhile. */
        team.working++;
        if (team.open && (intptr_t)own < team.threads) work((intptr_t)own);
        team.working--;
    }
    return 0;
}

/* Signals stay with Python's threads. The share of a helper that cannot be started falls to the others. */
static void hire(i64 helpers) {
    sigset_t all, before;
    pthread_t helper;
    pthread_attr_t roomy;
    pthread_attr_init(&roomy);
    pthread_attr_setstacksize(&roomy, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (team.helpers < helpers && !pthread_create(&helper, &roomy, help, (void *)(intptr_t)(team.helpers + 1)))
        team.helpers++;
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_attr_destroy(&roomy);
}

void share(i64 threads, i64 count, void (*task)(const void *, i64), const void *job) {
    threads = least(least(threads, count), MOST_THREADS);
    if (threads < 2 || atomic_exchange(&team.taken, 1)) {
        for (i64 number = 0; number < count; number++) task(job, number);
        return;
    }
    if (team.helpers < threads - 1) hire(threads - 1);
    team.threads = threads, team.task = task, team.job = job;
    for (i64 t = 0; t < threads; t++) {
        team.shares[t].next = t * count / threads;
        team.shares[t].end = (t + 1) * count / threads;
    }
    team.open = 1;
    team.round++;
    if (team.sleeping) {
        pthread_mutex_lock(&team.lock);
        pthread_cond_broadcast(&team.news);
        pthread_mutex_unlock(&team.lock);
    }
    work(0);
    team.open = 0;
    /* Sleeping frees this core for a helper that has lost its own. */
    for (double start = now(); team.working;)
        if (now() - start < PATIENCE) sched_yield();
        else nanosleep(&(struct timespec){.tv_nsec = 20000}, 0);
    team.taken = 0;
}

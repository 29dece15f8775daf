#pragma once
#include "vectors.h"

/* Call `task(job, number)` for every number below `count`, on up to `threads` threads, and return when all are done.
 * A thread mostly takes consecutive numbers. No result may depend on which thread takes which. */
void share(i64 threads, i64 count, void (*task)(const void *job, i64 number), const void *job);

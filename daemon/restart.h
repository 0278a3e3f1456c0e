/* After a GPU's sticky error only a new process can use it again. */
#pragma once

/* After such an error, calls restart() as soon as no job depends on the daemon. */
void restart_init(void (*restart)(void));

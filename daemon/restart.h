/* After a GPU's sticky error only a new process can use it again. */
#pragma once

/* From now on, such an error has the daemon restart as soon as no job depends on it. */
void restart_init(void);

/*
 * Restarts the daemon after a GPU's sticky error, because only a new process can use that GPU
 * again. It waits on the control loop until no job would be harmed. So does exit_when_idle.
 */
#pragma once

/* After such an error, calls restart() as soon as no job depends on the daemon. */
void restart_init(void (*restart)(void), void (*stop)(void));

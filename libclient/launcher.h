/* What a job's launcher says in the environment. */
#pragma once

#include <stddef.h>

/* The job's id and restart count, or an empty string without a launcher. */
void launcher_token(char *token, size_t size);

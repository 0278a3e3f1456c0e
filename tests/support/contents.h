/* What a trial's buffers hold before its call, and what they must hold after it. */
#pragma once

#include "tests/support/trial.h"

void contents_write(struct trial *trial);
void contents_check(struct trial *trial, bool after_the_call);

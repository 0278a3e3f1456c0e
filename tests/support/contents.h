/* What a trial's buffers hold before its call, and what they must hold after it. */
#pragma once

#include "tests/support/trial.h"

enum contents { CONTENTS_UNTOUCHED, CONTENTS_RESULT, CONTENTS_POISONED };

void contents_write(struct trial *trial);
void contents_check(struct trial *trial, enum contents expected);

/* Whether the first block of the output has all bits set. */
bool contents_look_poisoned(struct trial *trial);

#include "daemon/comm/observer.h"

const struct comm_observer *comm_observer;

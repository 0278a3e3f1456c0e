/*
 * The address that this daemon gives to others, so that they can use it as their coordinator. It
 * follows the settings in force, so only the control loop may ask for it.
 */
#pragma once

#include "daemon/config/address.h"

/* In the form that connector_start() takes; empty if the daemon does not listen. */
const char *advertised_address(char text[HOST_PORT_TEXT_SIZE]);

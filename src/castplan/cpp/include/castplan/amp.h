// Mixed precision for libtorch. This header brings in all of it.
#pragma once

#include <castplan/audit.h>
#include <castplan/autocast.h>
#include <castplan/fp32.h>
#include <castplan/grad_scaler.h>
#include <castplan/operator_rules.h>

#pragma once

// The supported C++ API: load, train and run a model. examples/cpp shows its use.

#include "burnish/core/error.h"
#include "burnish/data/dataset.h"
#include "burnish/generate/generate.h"
#include "burnish/models/model.h"
#include "burnish/objectives/method.h"
#include "burnish/objectives/sft.h"
#include "burnish/train/trainer.h"

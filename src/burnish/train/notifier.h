#pragma once

#include "burnish/objectives/objective.h"

namespace burnish::train {

using objectives::Notify;

/// How a run tells its user of things.
struct Notifier {
  Notify note;  // what asks nothing of the user
  Notify warn;  // what the user should check
};

}  // namespace burnish::train

#pragma once

#include "burnish/objectives/objective.h"

namespace burnish::train {

using objectives::Notify;

/// Where a run sends messages for the user.
struct Notifier {
  Notify note = [](const std::string&) {};  // for information only
  Notify warn = note;                       // something to check
};

}  // namespace burnish::train

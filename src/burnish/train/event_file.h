#pragma once

#include <fstream>
#include <string>

#include "burnish/objectives/metrics.h"
#include "burnish/store/files.h"

namespace burnish::train {

/// Scalars in TensorBoard's format, flushed at once.
class EventFile {
 public:
  /// Starts a new file in the folder. Readers drop what earlier files hold from `first_step` on.
  EventFile(const store::Path& folder, int64_t first_step);

  void write(int64_t step, const objectives::Metrics& scalars);

 private:
  void write_event(int64_t step, const std::string& fields);

  store::Path path_;
  std::ofstream file_;
};

}  // namespace burnish::train

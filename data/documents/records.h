#pragma once

#include <functional>
#include <string>

#include "io/file.h"
#include "io/json.h"

namespace meshtrain::data {

/// `place` is the file and the line or row, for errors.
using TakeRecord = std::function<void(const io::Json& record, const std::string& place)>;

/// Reads whole records from a small file: JSON Lines, a JSON array, Parquet or Arrow. The rows of a
/// CSV file, which has no header, have the fields f0, f1 and so on.
void read_records(const io::Path& path, const TakeRecord& take);

}  // namespace meshtrain::data

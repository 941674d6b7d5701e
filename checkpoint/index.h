#pragma once

#include "checkpoint/manifest.h"

// index.h5: the manifest, and each whole tensor as a virtual dataset for other programs.
namespace meshtrain::checkpoint {

constexpr const char* kIndexName = "index.h5";

void write_index(const io::Path& folder, const Manifest& manifest);
/// Throws Damaged, or a plain InputError for a format that is newer than this program.
Manifest read_index(const io::Path& folder);

}  // namespace meshtrain::checkpoint

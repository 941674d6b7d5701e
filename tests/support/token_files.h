#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/corpus.h"
#include "tests/support/checks.h"

// Writes the token formats as their makers' code does.
namespace meshtrain::test {

using Ids = std::vector<int64_t>;

std::string little_endian(const Ids& ids, int bytes_each);
/// `type` as NumPy spells it, such as "<u2".
std::string as_npy(const Ids& ids, const std::string& type, std::string shape = "");
std::string as_llm_c(const Ids& ids, int bytes_each);
std::string megatron_index(const std::vector<int32_t>& lengths, int type_code, int bytes_each);

/// The ids in each format and in each width that holds `largest`, under names that say which.
std::vector<io::Path> in_every_format(const TempFolder& folder, const Ids& ids, int64_t largest);

Ids ids_of(const io::Path& path, int64_t vocab_size = 1 << 20);

}  // namespace meshtrain::test

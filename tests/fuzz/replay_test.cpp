// tests/fuzz/inputs holds the fuzzer's seeds and finds. A name says what must happen to its input.

#include "diagnostics/error.h"
#include "tests/fuzz/parsers.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

class Parsers : public testing::TestWithParam<Parser> {};

TEST_P(Parsers, ReadTheGoodInputsAndRefuseTheBad) {
  const Parser& parser = GetParam();
  const TempFolder folder;
  for (const io::Path& path :
       std::filesystem::directory_iterator(project_root() / "tests/fuzz/inputs" / parser.name)) {
    SCOPED_TRACE(path);
    const auto feed = [&] { parser.feed(io::read_file(path), folder.path()); };
    if (path.filename().string().starts_with("good-")) {
      EXPECT_NO_THROW(feed());
    } else {
      EXPECT_TRUE(refuses(feed, {folder.path()}));
    }
  }
}

// Copying or printing such a value recurses, which a short input cannot make overflow the stack.
TEST_P(Parsers, SurviveNestingOfAnyDepth) {
  const Parser& parser = GetParam();
  const TempFolder folder;
  const std::string nest = std::string(200'000, '[') + std::string(200'000, ']');
  int tried = 0;
  for (const io::Path& path :
       std::filesystem::directory_iterator(project_root() / "tests/fuzz/inputs" / parser.name)) {
    if (!path.filename().string().starts_with("good-")) continue;
    const std::string input = io::read_file(path);
    for (size_t at = input.find("\n{\""); at != std::string::npos;
         at = input.find("\n{\"", at + 1)) {
      const std::string nested = std::string(input).insert(at + 2, concat("\"a\":", nest, ","));
      try {
        parser.feed(nested, folder.path());
      } catch (const InputError& error) {
        EXPECT_TRUE(contains(error.what(), {folder.path()}));
      }
      ++tried;
    }
  }
  if (parser.name == "config") {
    EXPECT_TRUE(refuses([&] { parser.feed("@@ config.toml\na = " + nest, folder.path()); },
                        {"config.toml:1"}));
  } else {
    EXPECT_GT(tried, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Our, Parsers, testing::ValuesIn(parsers()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace meshtrain::test

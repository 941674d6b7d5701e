#include "data/tasks/task.h"
#include "tests/support/checks.h"

namespace meshtrain::test {
namespace {

constexpr const char* kQuestion =
    R"({"context": "Two is", "choices": ["even", "odd"], "label": 1})";

TEST(Questions, AreReadAsPeopleSaveThem) {
  const TempFolder folder;
  for (const std::string& text :
       {concat(kQuestion, "\n", kQuestion),
        concat("\xEF\xBB\xBF", kQuestion, "\r\n\r\n", kQuestion, "\r\n"),
        concat(" [\n", kQuestion, ",\n", replaced(kQuestion, "1}", "\"1\"}"), "]"),
        concat(kQuestion, "\r", replaced(kQuestion, "1}", "1.0, \"id\": 7}"))}) {
    const auto all = data::read_questions(folder.write("q.jsonl", text), "--choices").all;
    ASSERT_EQ(all.size(), 2) << text;
    EXPECT_EQ(all[1].context, "Two is");
    EXPECT_EQ(all[1].choices.at(all[1].label), "odd");
  }
}

TEST(Questions, ABadOneIsRefusedWithItsLine) {
  const TempFolder folder;
  const std::vector<std::pair<std::string, std::string>> cases{
      {replaced(kQuestion, "1}", "2}"), "from 0 to 1"},
      {replaced(kQuestion, "1}", "0.5}"), "from 0 to 1"},
      {replaced(kQuestion, "1}", "-1}"), "validation split"},
      {replaced(kQuestion, "\"odd\"", "3"), "list of strings"},
      {replaced(kQuestion, "context", "text"), "HellaSwag"},
      {replaced(kQuestion, "}", ""), "JSON"},
      {replaced(kQuestion, "Two", "\xFF"), "JSON"},
      {"7", "JSON object"}};
  for (const auto& [line, cause] : cases) {
    const io::Path file = folder.write("q.jsonl", concat(kQuestion, "\n", line, "\n"));
    EXPECT_TRUE(refuses([&] { data::read_questions(file, "--choices"); }, {"q.jsonl:2", cause}));
  }
  EXPECT_TRUE(refuses([&] { data::read_questions(folder.write("q.jsonl", "\n"), "--choices"); },
                      {"--choices", "no questions"}));
}

TEST(Questions, AFolderGivesItsTestSplitIfThatHasLabels) {
  const TempFolder folder;
  const auto taken = [&] { return data::read_questions(folder.path(), "--choices").files; };
  const std::string unlabelled = replaced(kQuestion, "1}", "-1}");
  for (const char* other :
       {"auxiliary_train/mc_test.jsonl", "dev.jsonl", "README.md", "Set-Test.csv"})
    std::ignore = folder.write(other, "not read");
  const io::Path validation = folder.write("val/a.jsonl", kQuestion);
  const io::Path test = folder.write("Set-Test.jsonl", kQuestion);
  EXPECT_EQ(taken(), std::vector{test});
  io::replace_file(test, unlabelled);
  EXPECT_EQ(taken(), std::vector{validation});
  io::replace_file(test, concat(kQuestion, "\n", unlabelled));
  EXPECT_TRUE(refuses(taken, {"Set-Test.jsonl:2"}));
}

TEST(Questions, OneSpacePartsAChoiceFromItsContext) {
  const auto bytes = data::Tokenizer::load(data::byte_tokenizer_files(), "bytes");
  data::Questions questions{
      .all = {{"a", {"b", " b"}}, {"a \n", {"b"}}, {"", {"b"}}, {"a", {"\xC3\xA9", "long"}}}};
  for (data::Question& question : questions.all) question.always_adds_space = false;
  const data::Task task = data::Task::encode("task", questions, *bytes, std::nullopt, 257);
  using Lists = std::vector<std::vector<int>>;
  EXPECT_EQ(task.questions[0].continuations, (Lists{{' ', 'b'}, {' ', 'b'}}));
  EXPECT_EQ(task.questions[1].context, std::vector<int>{'a'});
  EXPECT_EQ(task.questions[1].continuations, (Lists{{' ', '\n', 'b'}}));
  EXPECT_EQ(task.questions[2].context, std::vector<int>{256});
  const data::Accuracy accuracy = task.accuracy_of({{-1, -3}, {-1}, {-1}, {-1, -3}});
  EXPECT_EQ(accuracy.plain, 1);
  EXPECT_EQ(accuracy.normalized, 0.75);
}

}  // namespace
}  // namespace meshtrain::test
